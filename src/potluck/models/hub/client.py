"""HTTP to the hub and to Ollama's registry: settings, the token, redirects, and retries.

The token goes only to the endpoint's own scheme, host and port, whatever a redirect says.
"""

import os
import re
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from urllib.parse import quote
from urllib.request import getproxies, proxy_bypass

import httpx
from msgspec import Struct
from msgspec.structs import replace

from potluck.core.errors import (
    InvalidRequestError,
    ModelNotFoundError,
    PotluckError,
    UnavailableError,
)
from potluck.models.names import OLLAMA_HOST, ModelName

MAX_REDIRECTS = 8
MAX_WAIT_S = 330.0  # The hub's rate limits run in windows of five minutes.
FIRST_DELAY_S = 0.2
TIMEOUT = httpx.Timeout(60, connect=10)

_RETRIES_WHEN_ASKED_TO_WAIT = 8
_CERTIFICATE_TIME_ERRORS = (9, 10)  # OpenSSL's codes for "not yet valid" and "has expired".


class HubSettings(Struct, frozen=True):
    """Where the hub, its cache and its token are. The repr leaves the token out."""

    endpoint: str
    offline: bool
    cache: Path
    token_file: Path
    token: str
    registry: str  # Ollama's.

    def __repr__(self) -> str:
        return f"HubSettings({self.endpoint!r})"


def settings_from_environment() -> HubSettings:
    """Reads huggingface_hub's variables anew, since that library reads them only on import."""
    caches = _path(_variable("XDG_CACHE_HOME") or "~/.cache")
    home = _path(_variable("HF_HOME") or caches / "huggingface")
    offline = _variable("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")
    return HubSettings(
        endpoint=(_variable("HF_ENDPOINT") or "https://huggingface.co").rstrip("/"),
        offline=offline.upper() in ("1", "ON", "YES", "TRUE"),
        cache=_path(_variable("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE") or home / "hub"),
        token_file=_path(_variable("HF_TOKEN_PATH") or home / "token"),
        token=_variable("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"),
        registry=(_variable(RegistryClient.VARIABLE) or f"https://{OLLAMA_HOST}").rstrip("/"),
    )


def _variable(*names: str) -> str:
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), "")


def _path(text: str | Path) -> Path:
    return Path(os.path.expandvars(text)).expanduser()


class TransientError(Exception):
    """A failure that may pass. `wait_s` is set where the server said how long."""

    def __init__(self, reason: str, wait_s: float | None = None) -> None:
        super().__init__(reason)
        self.wait_s = wait_s


class RetryBudget:
    """Bounds the retries of one step that makes no progress, and backs off between them.

    `on_wait` is called while it waits, and may raise to cancel.
    """

    def __init__(self, client: "HubClient", retries: int, on_wait: Callable[[], None]) -> None:
        self._client = client
        self._retries = retries
        self._on_wait = on_wait
        self._failures = 0

    def wait_after(self, error: TransientError | httpx.RequestError) -> None:
        asked_s = error.wait_s if isinstance(error, TransientError) else None
        wait_s = max(asked_s or 0, FIRST_DELAY_S * 2**self._failures if self._failures else 0)
        self._failures += 1
        limit = self._retries
        if limit and asked_s is not None:
            limit = max(limit, _RETRIES_WHEN_ASKED_TO_WAIT)
        if self._failures > limit or wait_s > MAX_WAIT_S:
            suspects = f"the network, {self._client.VARIABLE} and any proxy"
            if _is_certificate_time_error(error):
                suspects = f"this machine's clock, which says {time.strftime('%Y-%m-%d %H:%M')}"
            raise UnavailableError(
                f"Can't download from {self._client.settings.endpoint}: "
                f"{str(error) or type(error).__name__}. "
                f"Check {suspects}, then try again: what has arrived is kept."
            ) from error
        deadline = time.monotonic() + wait_s
        while (left_s := deadline - time.monotonic()) > 0:
            self._on_wait()
            time.sleep(min(left_s, 0.2))


class HubClient:
    """Sends requests about one repository, from one thread."""

    VARIABLE = "HF_ENDPOINT"

    def __init__(self, settings: HubSettings, repo: str) -> None:
        self.settings = settings
        self.repo = repo
        self._clients: dict[str | None, httpx.Client] = {}  # By proxy.
        self._redirects: dict[str, httpx.URL] = {}

    def close(self) -> None:
        for client in self._clients.values():
            client.close()

    def file_url(self, commit: str, file: str) -> str:
        return f"{self.settings.endpoint}/{self.repo}/resolve/{commit}/{quote(file)}"

    def get(self, url: str, headers: dict[str, str]) -> httpx.Response:
        """An open, successful response, which the caller closes."""
        if self.settings.offline:
            raise UnavailableError(
                f"{self.repo} is not all on this cluster, and HF_HUB_OFFLINE forbids downloading "
                "it. Unset that variable, or start a member that has the model."
            )
        # Going straight to where the hub sent us last time saves on its rate limit.
        target = self._redirects.pop(url, None) or url
        for _ in range(MAX_REDIRECTS):
            response = self._send(target, headers)
            if response.is_success:
                if response.url != url:
                    self._redirects[url] = response.url
                return response
            response.close()
            if response.next_request is None:
                raise self._failure(response)
            target = response.next_request.url
        raise TransientError("too many redirects")

    def _send(self, url: httpx.URL | str, headers: dict[str, str]) -> httpx.Response:
        try:
            if (proxy := _proxy_for(httpx.URL(url))) not in self._clients:
                transport = httpx.HTTPTransport(proxy=proxy)
                self._clients[proxy] = httpx.Client(timeout=TIMEOUT, transport=transport)
            request = self._clients[proxy].build_request("GET", url, headers=headers)
            request.headers["User-Agent"] = "potluck"
            if self._is_hub(request.url) and (token := self._token()):
                request.headers["Authorization"] = f"Bearer {token}"
            return self._clients[proxy].send(request, stream=True)
        except (httpx.InvalidURL, httpx.UnsupportedProtocol, ImportError, ValueError) as error:
            raise InvalidRequestError(
                f"Can't use {self.settings.endpoint}: {error} Check {self.VARIABLE} and any proxy."
            ) from error

    def _is_hub(self, url: httpx.URL) -> bool:
        hub = httpx.URL(self.settings.endpoint)
        return (url.scheme, url.host, url.port) == (hub.scheme, hub.host, hub.port)

    def _token(self) -> str:
        token = self.settings.token
        with suppress(OSError, ValueError):
            token = token or self.settings.token_file.read_text("utf-8-sig").strip()
        if not re.fullmatch(r"[!-~]*", token):
            raise InvalidRequestError("HF_TOKEN has characters that no token has. Copy it again.")
        return token

    def _failure(self, response: httpx.Response) -> TransientError | PotluckError:
        status = response.status_code
        if status == 429:
            reason = "it limits our rate (429); setting HF_TOKEN raises the limit"
            return TransientError(reason, _asked_wait_s(response.headers) or 0.0)
        if status >= 500 or status == 408:
            return TransientError(f"it answered {status}", _asked_wait_s(response.headers))
        if not self._is_hub(response.url) or b"Expires=" in response.url.query:
            return TransientError(f"{response.url.host} refused its download link ({status})")
        if response.headers.get("X-Error-Code") == "GatedRepo":
            return ModelNotFoundError(
                f"{self.repo} is gated. Accept its terms at {self.settings.endpoint}/{self.repo}, "
                "then start the node with HF_TOKEN set to a token of that account."
            )
        if status in (401, 403, 404):
            return ModelNotFoundError(
                f"{self.repo} was not found on {self.settings.endpoint} ({status}). Check the "
                "spelling. A private or gated model needs a valid HF_TOKEN, and a local one its "
                "absolute path."
            )
        return UnavailableError(
            f"{self.settings.endpoint} answered {status} for {self.repo}. Check {self.VARIABLE}."
        )


class RegistryClient(HubClient):
    """Sends requests about one model in Ollama's registry, and never sends the hub's token."""

    VARIABLE = "POTLUCK_OLLAMA_REGISTRY"

    def __init__(self, settings: HubSettings, name: ModelName) -> None:
        super().__init__(replace(settings, endpoint=settings.registry), str(name))
        self._path = name.registry_path

    def file_url(self, commit: str, file: str) -> str:
        return f"{self.settings.endpoint}/v2/{self._path}/blobs/{quote(file).replace('-', ':', 1)}"

    def _token(self) -> str:
        return ""

    def _failure(self, response: httpx.Response) -> TransientError | PotluckError:
        if response.status_code == 429:
            return TransientError("it limits our rate (429)", _asked_wait_s(response.headers) or 0)
        if isinstance(failure := super()._failure(response), ModelNotFoundError):
            return ModelNotFoundError(
                f"{self.repo} is not on this cluster, nor public on {self.settings.endpoint} "
                f"({response.status_code}). Check the name and its tag. A model on huggingface.co "
                "is named org/repo, and a local one by its absolute path."
            )
        return failure


def client_for(settings: HubSettings, name: ModelName) -> HubClient:
    return RegistryClient(settings, name) if name.is_ollama else HubClient(settings, name.source)


def _proxy_for(url: httpx.URL) -> str | None:
    """httpx's own reading of the variables fails on proxies and exceptions that it won't use."""
    proxies = getproxies()
    if not (proxy := proxies.get(url.scheme) or proxies.get("all")):
        return None
    exceptions = {
        each.strip(" /").rpartition("://")[2] for each in proxies.get("no", "").split(",")
    }
    if exceptions & {"*", url.host, url.netloc.decode()} or proxy_bypass(url.netloc.decode()):
        return None
    return proxy.replace("socks://", "socks5://") if "://" in proxy else f"http://{proxy}"


def _asked_wait_s(headers: httpx.Headers) -> float | None:
    text = headers.get("Retry-After", "")
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
        return float(text)
    with suppress(ValueError, OverflowError):
        return max(0.0, float(parsedate_to_datetime(text).timestamp()) - time.time())
    reset = re.search(r"\bt=([0-9]+)", headers.get("RateLimit", ""))
    return float(reset[1]) if reset else None


def _is_certificate_time_error(error: BaseException | None) -> bool:
    while error and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return getattr(error, "verify_code", None) in _CERTIFICATE_TIME_ERRORS
