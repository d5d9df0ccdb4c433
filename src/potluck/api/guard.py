"""Who may ask: holders of the key where one is set, and otherwise programs on this machine.

A web page can reach loopback too, directly or through a name that it points there. It can't know
the key, so only requests without one are judged by their Host and Origin.
"""

import hmac
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from starlette.datastructures import MutableHeaders
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from potluck.api import sign_ins
from potluck.api.bodies import Intake
from potluck.api.caller import CALLER, Caller
from potluck.api.dashboard import sign_in_page
from potluck.api.errors import error_response
from potluck.api.provenance import Provenance
from potluck.core.errors import Failure
from potluck.core.units import is_loopback

_READING = ("GET", "HEAD")
_PROTECTIONS = {
    "x-frame-options": "DENY",
    "x-content-type-options": "nosniff",
    "cross-origin-resource-policy": "same-origin",
}
_NO_KEY = Failure(
    "invalid_api_key",
    "This node needs its API key. Send `Authorization: Bearer KEY` or `x-api-key: KEY`, or set "
    "POTLUCK_API_KEY for the potluck command.",
)
_OTHER_HOST = Failure(
    "forbidden",
    "Without a key, this node answers only requests for localhost. Start it with --api-key, or "
    "with --allow-host and the name that you use.",
)
_OTHER_PAGE = Failure(
    "forbidden",
    "This node takes no requests from other web pages. To let one in, start it with "
    "--allow-origin and that page's origin, such as http://localhost:3000.",
)


@dataclass(frozen=True)
class Policy:
    api_key: str | None = field(default=None, repr=False)
    owner_token: str | None = field(default=None, repr=False)
    origins: tuple[str, ...] = ()  # In lower case, as are the hosts.
    hosts: tuple[str, ...] = ()
    draining: Callable[[], bool] = lambda: False
    owner_proof: str | None = field(default=None, repr=False)  # As good as the token, here alone.


def guarded(app: ASGIApp, policy: Policy) -> ASGIApp:
    guard = _Guard(Intake(app), policy)
    if not policy.origins:
        return guard
    return CORSMiddleware(
        guard, policy.origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"]
    )


class _Guard:
    def __init__(self, app: ASGIApp, policy: Policy) -> None:
        self._app = app
        self._policy = policy
        self._sign_ins = sign_ins.SignIns()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Provenance(scope)
        shown = request.headers.get("potluck-owner", "")
        owner = any(
            _matches(shown, s) for s in (self._policy.owner_token, self._policy.owner_proof)
        )
        CALLER.set(Caller(request.is_local, owner, scope["path"].startswith("/v1/cluster/")))
        answer = self._answer(scope["method"], scope["path"], request) or self._app
        await answer(scope, receive, partial(_send_protected, send))

    def _answer(self, method: str, path: str, request: Provenance) -> Response | None:
        """None lets the request through."""
        if path == "/health":
            return JSONResponse({"status": "draining"}, 503) if self._policy.draining() else None
        if self._policy.api_key:
            refusal = self._judge_with_key(method, request)
        else:
            refusal = self._judge_without_key(request)
        wants_page = request.opens_dashboard and "text/html" in request.headers.get("accept", "")
        if refusal is _NO_KEY and wants_page:
            return sign_in_page()
        if refusal:
            response = error_response(refusal)
            if refusal is _NO_KEY:
                response.headers["www-authenticate"] = "Bearer"
            return response
        return self._session(method, request) if path == "/session" else None

    def _judge_with_key(self, method: str, request: Provenance) -> Failure | None:
        if self._has_key(request):
            return None
        if not self._sign_ins.has(request):
            return _NO_KEY
        # A page's own GET may come with no header that says so. It changes nothing, though, and
        # no other page can read the answer.
        harmless = method in _READING and not request.from_other_page
        return None if harmless or request.from_own_page or request.opens_dashboard else _OTHER_PAGE

    def _judge_without_key(self, request: Provenance) -> Failure | None:
        if not (is_loopback(request.host_name) or request.host_name in self._policy.hosts):
            return _OTHER_HOST
        welcome = request.opens_dashboard or request.origin in self._policy.origins
        return _OTHER_PAGE if request.from_other_page and not welcome else None

    def _has_key(self, request: Provenance) -> bool:
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        given = (bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
        return any(_matches(text, self._policy.api_key) for text in given)

    def _session(self, method: str, request: Provenance) -> Response:
        if method == "DELETE":
            return self._sign_ins.end(request)
        if method == "POST" and self._has_key(request):  # A cookie alone can't renew itself.
            return self._sign_ins.begin(request)
        return sign_ins.status(self._sign_ins.has(request))


def _matches(header: str, secret: str | None) -> bool:
    """By digests, so that the time taken tells neither the secret's bytes nor its length."""
    if not secret:
        return False
    given = sign_ins.digest(header.strip(" \t").encode("latin-1"))
    return hmac.compare_digest(given, sign_ins.digest(secret.encode()))


async def _send_protected(send: Send, message: Message) -> None:
    if message["type"] == "http.response.start":
        headers = MutableHeaders(scope=message)
        for name, value in _PROTECTIONS.items():
            headers.setdefault(name, value)
    await send(message)
