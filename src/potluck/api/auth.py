"""Who may ask: holders of the key where one is set, and otherwise programs on this machine.

A web page can reach loopback too, directly or through a name that it points there. It can't know
the key, so only requests without one are judged by their Host and Origin.
"""

import hashlib
import hmac
import secrets
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple
from urllib.parse import SplitResult, urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import cookie_parser
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from potluck.api.bodies import BodyMemoryLimit
from potluck.api.dashboard import sign_in_page
from potluck.api.errors import error_response
from potluck.core.errors import Failure
from potluck.core.units import is_loopback

# JOINED: What the guard found out about the request in hand, for the checks further in.


class Caller(NamedTuple):
    local: bool = False  # On this machine, and neither a proxy nor another site's page.
    owner: bool = False  # It has shown that it can read the node's home.
    managing: bool = False  # It came by one of Potluck's own routes, and not by a dialect's.


_STRANGER = Caller()
CALLER: ContextVar[Caller] = ContextVar("caller", default=_STRANGER)


# JOINED: Where a request comes from, by the headers that a web page can neither set nor remove.

_PROXY_HEADERS = ("forwarded", "x-forwarded-", "x-real-ip", "via")


class RequestSource:
    def __init__(self, scope: Scope) -> None:
        self.headers = Headers(scope=scope)
        self._scope = scope
        self._host = self.headers.get("host", "localhost").lower()
        self._site = self.headers.get("sec-fetch-site")
        self.origin = self.headers.get("origin")

    @property
    def host_name(self) -> str:
        return _split(f"//{self._host}").hostname or ""

    @property
    def host_port(self) -> int:
        try:
            return _split(f"//{self._host}").port or 0
        except ValueError:
            return 0

    @property
    def from_own_page(self) -> bool:
        """Over plain HTTP, browsers send Sec-Fetch-Site to loopback alone, so Origin counts too."""
        if self._site is not None:
            return self._site == "same-origin"
        return self.origin is not None and self._is_ours(self.origin)

    @property
    def from_other_page(self) -> bool:
        """Another port of localhost is another page."""
        if self.from_own_page:
            return False
        referer = self.headers.get("referer")
        return (
            self.origin is not None
            or self._site not in (None, "none")
            or (referer is not None and not self._is_ours(referer))
        )

    @property
    def opens_dashboard(self) -> bool:
        return (
            (self._scope["method"], self._scope["path"]) == ("GET", "/")
            and self.headers.get("sec-fetch-dest", "document") == "document"
            and self.origin is None
        )

    @property
    def is_local(self) -> bool:
        peer = self._scope.get("client") or ("",)
        return (
            is_loopback(peer[0])
            and is_loopback(self.host_name)
            and not self.from_other_page
            and not any(name.startswith(_PROXY_HEADERS) for name in self.headers)
        )

    def _is_ours(self, url: str) -> bool:
        return _split(url).netloc.lower() == self._host != ""


def _split(url: str) -> SplitResult:
    try:
        return urlsplit(url)
    except ValueError:
        return urlsplit("")


# JOINED: Browsers that have shown the key. Kept in memory, so a restart signs them out.
# JOINED: A browser sends its cookies to every port of a host. So the cookie is a random token that says
# JOINED: nothing about the key, and its name has the port, so that two nodes don't overwrite each other's.

LIFETIME_S = 7 * 24 * 3600
MAX_SIGN_INS = 256


class Sessions:
    def __init__(self) -> None:
        # By the token's digest, so that a look-up's time tells nothing about any token.
        self._ends_at: dict[bytes, float] = {}

    def has(self, request: RequestSource) -> bool:
        return time.monotonic() < self._ends_at.get(_presented(request), float("-inf"))

    def begin(self, request: RequestSource) -> Response:
        token = secrets.token_urlsafe(32)
        self._ends_at[digest(token.encode())] = time.monotonic() + LIFETIME_S
        if len(self._ends_at) > MAX_SIGN_INS:
            del self._ends_at[next(iter(self._ends_at))]
        return _setting(request, token, LIFETIME_S)

    def end(self, request: RequestSource) -> Response:
        self._ends_at.pop(_presented(request), None)
        return _setting(request, "", 0)


def status(signed_in: bool) -> Response:
    return JSONResponse({"signed_in": signed_in}, headers={"Cache-Control": "no-store"})


def digest(secret: bytes) -> bytes:
    return hashlib.sha256(secret).digest()


def _name(request: RequestSource) -> str:
    return f"potluck-{request.host_port}"


def _presented(request: RequestSource) -> bytes:
    return digest(cookie_parser(request.headers.get("cookie", "")).get(_name(request), "").encode())


def _setting(request: RequestSource, token: str, lifetime_s: int) -> Response:
    response = status(bool(token))
    secure = (request.origin or "").startswith("https:")  # Behind the owner's TLS proxy.
    response.set_cookie(
        _name(request), token, lifetime_s, secure=secure, httponly=True, samesite="strict"
    )
    return response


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
class AccessPolicy:
    api_key: str | None = field(default=None, repr=False)
    owner_token: str | None = field(default=None, repr=False)
    origins: tuple[str, ...] = ()  # In lower case, as are the hosts.
    hosts: tuple[str, ...] = ()
    draining: Callable[[], bool] = lambda: False
    owner_proof: str | None = field(default=None, repr=False)  # As good as the token, here alone.


def guarded(app: ASGIApp, policy: AccessPolicy) -> ASGIApp:
    guard = _Guard(BodyMemoryLimit(app), policy)
    if not policy.origins:
        return guard
    return CORSMiddleware(
        guard, policy.origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"]
    )


class _Guard:
    def __init__(self, app: ASGIApp, policy: AccessPolicy) -> None:
        self._app = app
        self._policy = policy
        self._sign_ins = Sessions()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = RequestSource(scope)
        shown = request.headers.get("potluck-owner", "")
        owner = any(
            _matches(shown, s) for s in (self._policy.owner_token, self._policy.owner_proof)
        )
        CALLER.set(Caller(request.is_local, owner, scope["path"].startswith("/v1/cluster/")))
        answer = self._answer(scope["method"], scope["path"], request) or self._app
        await answer(scope, receive, partial(_send_protected, send))

    def _answer(self, method: str, path: str, request: RequestSource) -> Response | None:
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

    def _judge_with_key(self, method: str, request: RequestSource) -> Failure | None:
        if self._has_key(request):
            return None
        if not self._sign_ins.has(request):
            return _NO_KEY
        # A page's own GET may come with no header that says so. It changes nothing, though, and
        # no other page can read the answer.
        harmless = method in _READING and not request.from_other_page
        return None if harmless or request.from_own_page or request.opens_dashboard else _OTHER_PAGE

    def _judge_without_key(self, request: RequestSource) -> Failure | None:
        if not (is_loopback(request.host_name) or request.host_name in self._policy.hosts):
            return _OTHER_HOST
        welcome = request.opens_dashboard or request.origin in self._policy.origins
        return _OTHER_PAGE if request.from_other_page and not welcome else None

    def _has_key(self, request: RequestSource) -> bool:
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        given = (bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
        return any(_matches(text, self._policy.api_key) for text in given)

    def _session(self, method: str, request: RequestSource) -> Response:
        if method == "DELETE":
            return self._sign_ins.end(request)
        if method == "POST" and self._has_key(request):  # A cookie alone can't renew itself.
            return self._sign_ins.begin(request)
        return status(self._sign_ins.has(request))


def _matches(header: str, secret: str | None) -> bool:
    """By digests, so that the time taken tells neither the secret's bytes nor its length."""
    if not secret:
        return False
    given = digest(header.strip(" \t").encode("latin-1"))
    return hmac.compare_digest(given, digest(secret.encode()))


async def _send_protected(send: Send, message: Message) -> None:
    if message["type"] == "http.response.start":
        headers = MutableHeaders(scope=message)
        for name, value in _PROTECTIONS.items():
            headers.setdefault(name, value)
    await send(message)
