"""Access control: who may call the node, and what is known about the caller.

With an API key, a request needs the key or the cookie of a browser that has signed in with it.
Without one, only programs on this machine are served. A web page can reach loopback too, directly
or by DNS rebinding, so any request that lacks the key is also checked by its Host and Origin.
"""

import asyncio
import hashlib
import hmac
import math
import secrets
import time
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import SplitResult, urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import cookie_parser
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from potluck.api.bodies import BodyMemoryLimit
from potluck.api.dashboard import sign_in_page
from potluck.api.errors import ErrorResponse
from potluck.core.errors import Failure
from potluck.core.units import is_loopback

_SESSION_S = 7 * 24 * 3600
_MAX_SESSIONS = 256
_FREE_WRONG_KEYS = 10  # After these, an address has one key checked each second.
_MAX_KEY_WAIT_S = 5.0
_MAX_ADDRESSES = 4096
_REMEMBERED_WRONG_KEYS = 64
_PROXY_HEADERS = ("forwarded", "x-forwarded-", "x-real-ip", "via")
_NO_KEY = Failure(
    "invalid_api_key",
    "This node needs its API key. Send `Authorization: Bearer KEY` or `x-api-key: KEY`, or set "
    "POTLUCK_API_KEY for the potluck command.",
)
_TOO_MANY_KEYS = Failure(
    "too_many_requests", "Too many wrong API keys have come from this address. Try again shortly."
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
    """The node's settings for access. Origins and hosts are in lower case."""

    api_key: str | None = field(default=None, repr=False)
    owner_token: str | None = field(default=None, repr=False)
    origins: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()
    draining: Callable[[], bool] = lambda: False
    # This stands in for the owner's token, and is valid only at this node's port.
    owner_proof: str | None = field(default=None, repr=False)
    allow_picture_urls: bool = False


class Caller(NamedTuple):
    """What is known about the current request's sender, for the backend's own checks."""

    local: bool = False  # It is on this machine, and is neither a proxy nor another site's page.
    owner: bool = False  # It has shown that it can read the node's home.
    managing: bool = False  # It called a route under /v1/cluster/, and not a dialect's.


_UNTRUSTED = Caller()
CALLER: ContextVar[Caller] = ContextVar("caller", default=_UNTRUSTED)


def guarded(app: ASGIApp, policy: AccessPolicy) -> ASGIApp:
    """Puts `app` behind CORS, access control and the limit on bodies in memory, in that order."""
    guard = _AuthMiddleware(BodyMemoryLimit(app), policy)
    if not policy.origins:
        return guard
    return CORSMiddleware(
        guard, policy.origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"]
    )


class _RequestSource:
    """Where a request comes from, by the headers that a web page can neither set nor remove."""

    def __init__(self, scope: Scope) -> None:
        self.headers = Headers(scope=scope)
        self.origin = self.headers.get("origin")
        self.address: str = (scope.get("client") or ("",))[0]
        scheme, _, bearer = self.headers.get("authorization", "").partition(" ")
        self.keys = bearer if scheme.lower() == "bearer" else "", self.headers.get("x-api-key", "")
        self._scope = scope
        self._host = self.headers.get("host", "localhost").lower()
        self._site = self.headers.get("sec-fetch-site")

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
        """A page on another port of localhost counts as another page."""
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
        """Whether a browser is navigating to the dashboard, which a link on any site may do."""
        return (
            (self._scope["method"], self._scope["path"]) == ("GET", "/")
            and self.headers.get("sec-fetch-dest", "document") == "document"
            and self.origin is None
        )

    @property
    def is_local(self) -> bool:
        return (
            is_loopback(self.address)
            and is_loopback(self.host_name)
            and not self.from_other_page
            and not any(name.startswith(_PROXY_HEADERS) for name in self.headers)
        )

    def _is_ours(self, url: str) -> bool:
        return _split(url).netloc.lower() == self._host != ""


class _AuthMiddleware:
    """Refuses what the policy forbids, sets `CALLER`, and serves /session for the dashboard."""

    def __init__(self, app: ASGIApp, policy: AccessPolicy) -> None:
        self._app = app
        self._policy = policy
        self._sessions = _Sessions()
        self._next_check_at: dict[str, float] = {}  # By address, the longest quiet first.
        self._wrong = deque[int](maxlen=_REMEMBERED_WRONG_KEYS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        source = _RequestSource(scope)
        shown = source.headers.get("potluck-owner", "")
        owner = any(
            _matches(shown, s) for s in (self._policy.owner_token, self._policy.owner_proof)
        )
        CALLER.set(Caller(source.is_local, owner, scope["path"].startswith("/v1/cluster/")))
        if owner or scope["path"] == "/health" or await self._takes_turn(source):
            app = self._intercept(scope["method"], scope["path"], source) or self._app
        else:
            app = ErrorResponse(_TOO_MANY_KEYS)
        await app(scope, receive, send)

    async def _takes_turn(self, source: _RequestSource) -> bool:
        """A right key waits as long as a wrong one, or the wait itself would tell them apart.

        A client that repeats one stale key learns nothing, so it slows only itself.
        """
        if not self._policy.api_key or not any(source.keys):
            return True
        if (attempt := hash((source.address, source.keys))) in self._wrong:
            await asyncio.sleep(1)
            return True
        now, turns = time.monotonic(), self._next_check_at
        at = max(turns.get(source.address, -math.inf), now - _FREE_WRONG_KEYS)
        if at > now + _MAX_KEY_WAIT_S:
            return False
        if not self._has_key(source):
            self._wrong.append(attempt)
            turns.pop(source.address, None)
            turns[source.address] = at + 1
            if len(turns) > _MAX_ADDRESSES:
                del turns[next(iter(turns))]
        if at > now:
            await asyncio.sleep(at - now)
        return True

    def _intercept(self, method: str, path: str, source: _RequestSource) -> Response | None:
        """The response to send in place of the application's, if any."""
        if path == "/health":
            return JSONResponse({"status": "draining"}, 503) if self._policy.draining() else None
        if self._policy.api_key:
            refusal = self._check_with_key(method, source)
        else:
            refusal = self._check_without_key(source)
        wants_page = source.opens_dashboard and "text/html" in source.headers.get("accept", "")
        if refusal is _NO_KEY and wants_page:
            return sign_in_page()
        if refusal:
            response = ErrorResponse(refusal)
            if refusal is _NO_KEY:
                response.headers["www-authenticate"] = "Bearer"
            return response
        return self._session(method, source) if path == "/session" else None

    def _check_with_key(self, method: str, source: _RequestSource) -> Failure | None:
        if self._has_key(source):
            return None
        if not self._sessions.has(source):
            return _NO_KEY
        # A page's own GET may come with no header that says so. It changes nothing, though, and
        # no other page can read the response.
        harmless = method in ("GET", "HEAD") and not source.from_other_page
        return None if harmless or source.from_own_page or source.opens_dashboard else _OTHER_PAGE

    def _check_without_key(self, source: _RequestSource) -> Failure | None:
        if not (is_loopback(source.host_name) or source.host_name in self._policy.hosts):
            return _OTHER_HOST
        allowed = source.opens_dashboard or source.origin in self._policy.origins
        return _OTHER_PAGE if source.from_other_page and not allowed else None

    def _has_key(self, source: _RequestSource) -> bool:
        return any(_matches(text, self._policy.api_key) for text in source.keys)

    def _session(self, method: str, source: _RequestSource) -> Response:
        if method == "DELETE":
            return self._sessions.end(source)
        if method == "POST" and self._has_key(source):  # A cookie alone can't renew itself.
            return self._sessions.begin(source)
        return _session_response(self._sessions.has(source))


class _Sessions:
    """The browsers that have signed in with the key. A restart of the node signs them out.

    A browser sends its cookies to every port of a host. So the cookie is a random token that says
    nothing about the key, and its name has the port, so that two nodes don't share one cookie.
    """

    def __init__(self) -> None:
        # The keys are digests, so that the time of a look-up reveals nothing about any token.
        self._expires_at: dict[bytes, float] = {}

    def has(self, source: _RequestSource) -> bool:
        return time.monotonic() < self._expires_at.get(self._key(source), float("-inf"))

    def begin(self, source: _RequestSource) -> Response:
        token = secrets.token_urlsafe(32)
        self._expires_at[_digest(token.encode())] = time.monotonic() + _SESSION_S
        if len(self._expires_at) > _MAX_SESSIONS:
            del self._expires_at[next(iter(self._expires_at))]
        return self._set_cookie(source, token, _SESSION_S)

    def end(self, source: _RequestSource) -> Response:
        self._expires_at.pop(self._key(source), None)
        return self._set_cookie(source, "", 0)

    def _key(self, source: _RequestSource) -> bytes:
        cookies = cookie_parser(source.headers.get("cookie", ""))
        return _digest(cookies.get(_cookie_name(source), "").encode())

    def _set_cookie(self, source: _RequestSource, token: str, lifetime_s: int) -> Response:
        response = _session_response(bool(token))
        secure = (source.origin or "").startswith("https:")  # The node is behind a TLS proxy.
        response.set_cookie(
            _cookie_name(source), token, lifetime_s, secure=secure, httponly=True, samesite="strict"
        )
        return response


def _cookie_name(source: _RequestSource) -> str:
    return f"potluck-{source.host_port}"


def _session_response(signed_in: bool) -> Response:
    return JSONResponse({"signed_in": signed_in}, headers={"Cache-Control": "no-store"})


def _matches(header: str, secret: str | None) -> bool:
    """Compares digests, so that the time taken reveals neither the secret nor its length."""
    if not secret:
        return False
    given = _digest(header.strip(" \t").encode("latin-1"))
    return hmac.compare_digest(given, _digest(secret.encode()))


def _digest(secret: bytes) -> bytes:
    return hashlib.sha256(secret).digest()


def _split(url: str) -> SplitResult:
    try:
        return urlsplit(url)
    except ValueError:
        return urlsplit("")
