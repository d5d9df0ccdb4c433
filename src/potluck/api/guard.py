"""Who may ask: the key where one is set, and otherwise only programs on this machine."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from potluck.api.errors import error_response
from potluck.core.errors import Failure


class Guard:
    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app = app
        self._api_key = api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["path"] == "/health" else self._refusal(Headers(scope=scope))
        await (error_response(refusal) if refusal else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers) -> Failure | None:
        if self._api_key:
            given = headers.get("authorization", "").partition(" ")[2].strip()
            if hmac.compare_digest(given.encode("latin-1"), self._api_key.encode()):
                return None
            return Failure(
                "invalid_api_key",
                "This node needs its API key. Send `Authorization: Bearer KEY`, or set "
                "POTLUCK_API_KEY for the potluck command.",
            )
        # A web page can reach loopback too, directly or through a name that it points there.
        host = "//" + headers.get("host", "localhost")
        if _is_local(host) and _is_local(headers.get("origin", host)):
            return None
        return Failure(
            "forbidden",
            "Without a key, this node answers only requests for localhost, and no web page from "
            "elsewhere. Start it with --api-key to allow others.",
        )


def _is_local(url: str) -> bool:
    try:
        host = urlsplit(url).hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
