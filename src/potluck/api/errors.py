"""Errors as HTTP responses, each in the form that its route's clients read."""

from typing import Any, Literal

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from potluck.api.middleware import stats_of
from potluck.core.errors import Failure

Dialect = Literal["openai", "anthropic", "ollama", "potluck"]

STATUSES = {
    "invalid_request": 400,
    "context_length_exceeded": 400,
    "bad_model": 400,
    "invalid_api_key": 401,
    "forbidden": 403,
    "model_not_found": 404,
    "job_not_found": 404,
    "not_found": 404,
    "method_not_allowed": 405,
    "request_too_large": 413,
    "too_many_requests": 429,
    "error": 500,
    "model_does_not_fit": 503,
    "unavailable": 503,
    "cancelled": 503,
    "disk_error": 507,
}
UNEXPECTED = Failure(
    "error", "Potluck failed unexpectedly. Please report this, with the node's log."
)
_RETRY_AFTER_S = {429: 2, 503: 5}
_PREFIXES: dict[str, Dialect] = {
    "/v1/messages/": "anthropic",
    "/v1/cluster/": "potluck",
    "/v1/jobs/": "potluck",
    "/v1/": "openai",
    "/api/": "ollama",
    **dict.fromkeys(("/completion/", "/infill/", "/apply-template/"), "openai"),
    **dict.fromkeys(("/tokenize/", "/detokenize/"), "openai"),
}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def dialect_of(path: str) -> Dialect:
    matches = (dialect for prefix, dialect in _PREFIXES.items() if f"{path}/".startswith(prefix))
    return next(matches, "potluck")


def error_body(dialect: Dialect, failure: Failure, param: str | None = None) -> dict[str, Any]:
    status, message = STATUSES.get(failure.code, 500), failure.message
    if dialect == "ollama":
        return {"error": message}
    if dialect == "anthropic":
        if failure.code == "context_length_exceeded":
            message = f"prompt is too long: {message}"  # Clients look for these words.
        kind = _ANTHROPIC_TYPES.get(
            status, "invalid_request_error" if status < 500 else "api_error"
        )
        return {"type": "error", "error": {"type": kind, "message": message}, "request_id": None}
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": failure.code}}


class ErrorResponse(Response):
    """An error whose body takes the form of the dialect that the request's path belongs to."""

    def __init__(self, failure: Failure, param: str | None = None) -> None:
        super().__init__(status_code=STATUSES.get(failure.code, 500))
        self._failure = failure
        self._param = param
        del self.headers["content-length"]  # The body is only known once the path is.
        if self.status_code in _RETRY_AFTER_S:
            self.headers["retry-after"] = str(_RETRY_AFTER_S[self.status_code])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stats_of(scope).error_code = self._failure.code
        body = error_body(dialect_of(scope["path"]), self._failure, self._param)
        await JSONResponse(body, self.status_code, self.headers)(scope, receive, send)
