"""Browsers that have shown the key. Kept in memory, so a restart signs them out.

A browser sends its cookies to every port of a host. So the cookie is a random token that says
nothing about the key, and its name has the port, so that two nodes don't overwrite each other's.
"""

import hashlib
import secrets
import time

from starlette.requests import cookie_parser
from starlette.responses import JSONResponse, Response

from potluck.api.provenance import Provenance

LIFETIME_S = 7 * 24 * 3600
MAX_SIGN_INS = 256


class SignIns:
    def __init__(self) -> None:
        # By the token's digest, so that a look-up's time tells nothing about any token.
        self._ends_at: dict[bytes, float] = {}

    def has(self, request: Provenance) -> bool:
        return time.monotonic() < self._ends_at.get(_presented(request), float("-inf"))

    def begin(self, request: Provenance) -> Response:
        token = secrets.token_urlsafe(32)
        self._ends_at[digest(token.encode())] = time.monotonic() + LIFETIME_S
        if len(self._ends_at) > MAX_SIGN_INS:
            del self._ends_at[next(iter(self._ends_at))]
        return _setting(request, token, LIFETIME_S)

    def end(self, request: Provenance) -> Response:
        self._ends_at.pop(_presented(request), None)
        return _setting(request, "", 0)


def status(signed_in: bool) -> Response:
    return JSONResponse({"signed_in": signed_in}, headers={"Cache-Control": "no-store"})


def digest(secret: bytes) -> bytes:
    return hashlib.sha256(secret).digest()


def _name(request: Provenance) -> str:
    return f"potluck-{request.host_port}"


def _presented(request: Provenance) -> bytes:
    return digest(cookie_parser(request.headers.get("cookie", "")).get(_name(request), "").encode())


def _setting(request: Provenance, token: str, lifetime_s: int) -> Response:
    response = status(bool(token))
    secure = (request.origin or "").startswith("https:")  # Behind the owner's TLS proxy.
    response.set_cookie(
        _name(request), token, lifetime_s, secure=secure, httponly=True, samesite="strict"
    )
    return response
