"""Reading a request's JSON, within limits."""

import codecs
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from pydantic import BaseModel, ValidationError
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from potluck.api.pictures import PictureBody
from potluck.core.errors import Failure
from potluck.core.units import MIB
from potluck.engine.host import note_request_size
from potluck.threads import ThreadPool, in_thread

MAX_BODY_BYTES = 16 * MIB
MAX_PICTURE_BODY_BYTES = 32 * MIB  # The largest picture takes 27 MiB in base64.
MAX_HELD_BYTES = 32 * MAX_BODY_BYTES  # This is for all open requests together.
MAX_DEPTH = 128
MAX_CONTAINERS = 500_000  # Parsed, an empty list takes thirty times its two bytes.
_MAX_ERRORS = 100  # Listing a million would take seconds, and a gigabyte.
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_BRACES_TO_BRACKETS = bytes.maketrans(b"{}", b"[]")
_CHECKER = ThreadPool("bodies", threads=1, backlog=1024)

M = TypeVar("M", bound=BaseModel)


class BadBodyError(Exception):
    """A request that is refused for its body. `param` is the path of the field at fault."""

    def __init__(self, failure: Failure, param: str | None = None) -> None:
        self.failure = failure
        self.param = param


class BodyMemoryLimit:
    """Bounds the total size of request bodies, each of which is held until its response ends."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        own_bytes = sent_bytes = 0

        def hold(size: int) -> None:
            nonlocal own_bytes
            own_bytes += size
            self._held_bytes += size
            note_request_size(own_bytes)
            if size and self._held_bytes > MAX_HELD_BYTES:
                advice = "This node is holding too many large requests. Try again shortly."
                raise BadBodyError(Failure("too_many_requests", advice))

        async def receive_counted() -> Message:
            message = await receive()
            hold(len(message.get("body", b"")))
            return message

        async def send_counted(message: Message) -> None:
            nonlocal sent_bytes
            sent_bytes += len(message.get("body", b""))
            await send(message)

        scope["potluck.hold"] = hold
        try:
            await self._app(scope, receive_counted, send_counted)
        finally:
            self._held_bytes -= own_bytes
            note_request_size(max(own_bytes, sent_bytes))  # A small request can ask for much.


def hold_of(scope: Scope) -> Callable[[int], None]:
    """Counts more bytes as part of a request's body."""
    hold: Callable[[int], None] = scope["potluck.hold"]
    return hold


async def read_body(request: Request, model: type[M]) -> M:
    """Parses the body as JSON whatever its Content-Type, since `curl -d` labels JSON a form."""
    announced = request.headers.get("content-length", "")
    limit = MAX_PICTURE_BODY_BYTES if issubclass(model, PictureBody) else MAX_BODY_BYTES
    _check_size(int(announced) if announced.isdecimal() else 0, limit)
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        _check_size(len(body), limit)
    if len(body) > MIB:  # Its passes over the largest body would delay other streams by 0.2 s.
        await in_thread(lambda: _check_structure(body), _CHECKER)
    else:
        _check_structure(body)
    try:
        parsed = model.model_validate_json(body.removeprefix(codecs.BOM_UTF8))
    except ValidationError as invalid:
        if (count := invalid.error_count()) > _MAX_ERRORS:
            message = f"The request has {count:,} wrong values. GET /openapi.json has its fields."
            raise BadBodyError(Failure("invalid_request", message)) from None
        error = invalid.errors(include_url=False, include_input=False)[0]
        param = ".".join(map(str, error["loc"])) or None
        problem = error["msg"].removeprefix("Value error, ")
        message = f"{param}: {problem}." if param else f"{problem}. Send one JSON object, in UTF-8."
        raise BadBodyError(Failure("invalid_request", message), param) from None
    if len(body) > MAX_BODY_BYTES and isinstance(parsed, PictureBody):
        picture_bytes = sum(len(picture.url()) for picture in parsed.pictures())
        _check_size(len(body) - picture_bytes, MAX_BODY_BYTES)
    return parsed


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        message = (
            f"The request is over {MAX_BODY_BYTES // MIB} MiB, or over "
            f"{MAX_PICTURE_BODY_BYTES // MIB} MiB with its pictures. Send less."
        )
        raise BadBodyError(Failure("request_too_large", message))


def _check_structure(body: bytearray) -> None:
    """Limits depth and containers by counting brackets, before the parser allocates anything."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(_BRACES_TO_BRACKETS, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    # A bracket is inside a string if an odd number of quotes comes before it.
    opens = marks[~(np.logical_xor.accumulate(quotes) | quotes)] == ord("[")
    depths = np.where(opens[: 2 * MAX_CONTAINERS], 1, -1).cumsum()
    if depths.max(initial=0) > MAX_DEPTH:
        message = f"The request's JSON is nested more than {MAX_DEPTH} deep. Flatten it."
        raise BadBodyError(Failure("invalid_request", message))
    if np.count_nonzero(opens) > MAX_CONTAINERS:
        message = f"The request has over {MAX_CONTAINERS:,} lists and objects. Send less."
        raise BadBodyError(Failure("request_too_large", message))
