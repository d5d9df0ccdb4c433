"""Errors as HTTP responses, in the form that OpenAI's clients read."""

from typing import Any

from starlette.responses import JSONResponse

from potluck.core.errors import Failure

_STATUS = {
    "invalid_request": 400,
    "context_length_exceeded": 400,
    "bad_model": 400,
    "invalid_api_key": 401,
    "forbidden": 403,
    "model_not_found": 404,
    "not_found": 404,
    "method_not_allowed": 405,
    "request_too_large": 413,
    "too_many_requests": 429,
    "model_does_not_fit": 503,
    "unavailable": 503,
    "cancelled": 503,
    "disk_error": 507,
}
_RETRY_AFTER_S = 2


def error_body(failure: Failure, param: str | None = None) -> dict[str, Any]:
    status = _STATUS.get(failure.code, 500)
    kind = "server_error" if status >= 500 else "invalid_request_error"
    error = {"message": failure.message, "type": kind, "param": param, "code": failure.code}
    return {"error": error}


def error_response(failure: Failure, param: str | None = None) -> JSONResponse:
    status = _STATUS.get(failure.code, 500)
    headers = {"Retry-After": str(_RETRY_AFTER_S)} if status == 429 else None
    return JSONResponse(error_body(failure, param), status, headers)
