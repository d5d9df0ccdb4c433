"""Reading a request's JSON, within limits."""

import codecs
from typing import TypeVar

from pydantic import BaseModel, ValidationError
from starlette.requests import Request

from potluck.core.errors import Failure
from potluck.core.units import MIB

MAX_BODY_BYTES = 16 * MIB

M = TypeVar("M", bound=BaseModel)


class BadBodyError(Exception):
    def __init__(self, failure: Failure, param: str | None = None) -> None:
        self.failure = failure
        self.param = param


async def read_body(request: Request, model: type[M]) -> M:
    """Whatever its Content-Type says, since `curl -d` calls JSON a form."""
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            message = f"The request is over {MAX_BODY_BYTES // MIB} MiB. Send less."
            raise BadBodyError(Failure("request_too_large", message))
    try:
        return model.model_validate_json(body.removeprefix(codecs.BOM_UTF8))
    except ValidationError as invalid:
        error = invalid.errors(include_url=False, include_input=False)[0]
        param = ".".join(map(str, error["loc"])) or None
        problem = error["msg"].removeprefix("Value error, ")
        message = f"{param}: {problem}." if param else f"{problem}. Send one JSON object, in UTF-8."
        raise BadBodyError(Failure("invalid_request", message), param) from None
