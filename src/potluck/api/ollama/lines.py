"""Ollama's two ways to answer: every line as it comes, or only the last."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import Response

from potluck.api.errors import error_body
from potluck.api.streams import LINES, Attended, Json, Stream, json_line, json_response


def respond(lines: AsyncGenerator[Json], idle: Json, *, stream: bool) -> Response:
    """`idle` is the keep-alive. Clients parse every line, so a blank one would break them."""

    async def last() -> Response:
        async with aclosing(lines):
            latest = idle
            async for line in lines:
                latest = line
        return json_response(latest)

    async def chunks() -> AsyncGenerator[bytes]:
        async with aclosing(lines):
            async for line in lines:
                yield json_line(line)

    if not stream:
        return Attended(last)
    return Stream(chunks(), LINES, json_line(idle), lambda f: json_line(error_body("ollama", f)))
