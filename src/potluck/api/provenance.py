"""Where a request comes from, by the headers that a web page can neither set nor remove."""

from urllib.parse import SplitResult, urlsplit

from starlette.datastructures import Headers
from starlette.types import Scope

from potluck.core.units import is_loopback

_PROXY_HEADERS = ("forwarded", "x-forwarded-", "x-real-ip", "via")


class Provenance:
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
