"""HTTP to one node, and which node and key a client has by default."""

import contextlib
import os
import ssl
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import httpx
import msgspec
from msgspec import Struct

from potluck.core.errors import Failure, ForbiddenError, InvalidRequestError, UnavailableError
from potluck.core.units import is_loopback
from potluck.node.configuration import Configuration
from potluck.node.home import Home

_CONNECT_S = 5.0
_HEALTH_S = 60.0
_HEALTH = (b'{"status":"ok"}', b'{"status":"draining"}')

T = TypeVar("T")
Body = Mapping[str, object]


class _ErrorResponse(Struct):
    """The body of a response with an error status."""

    error: Failure


class Transport:
    """Requests to one node. Whatever goes wrong on the way is raised as a `PotluckError`.

    A request carries proof that this user owns the node only if it goes to the exact address that
    a home records for that node.
    """

    def __init__(self, url: str, api_key: str | None, timeout_s: float) -> None:
        self.url = _base_url(url)
        self._timeout_s = timeout_s
        headers = {b"Content-Type": b"application/json"}
        if api_key:
            if not api_key.isprintable():
                raise InvalidRequestError("The API key holds a control character. Copy it again.")
            headers[b"Authorization"] = f"Bearer {api_key}".strip().encode()
        self._http = httpx.Client(
            base_url=self.url,
            headers=headers,
            timeout=httpx.Timeout(timeout_s, connect=min(timeout_s, _CONNECT_S)),
            limits=httpx.Limits(max_connections=None),  # The node has the limit, and names it.
            # Loading certificates is slow, and plain HTTP needs none.
            verify=self.url.startswith("https:") or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            trust_env=False,  # A proxy would not reach a node on this machine or its network.
        )

    def close(self) -> None:
        self._http.close()

    def is_up(self) -> bool:
        try:
            response = self._http.get("/health", timeout=min(self._timeout_s, _HEALTH_S))
        except httpx.HTTPError:
            return False
        return response.content in _HEALTH

    def request(
        self, method: str, path: str, body: Body | None, kind: type[T], *, as_owner: bool = False
    ) -> T:
        with self._open(method, path, body, self._named_home() if as_owner else None) as response:
            return msgspec.json.decode(response.read(), type=kind)

    def _named_home(self) -> Home | None:
        """This user's node may have another home than POTLUCK_HOME names, so it is asked which."""
        if is_loopback(httpx.URL(self.url).host):
            with contextlib.suppress(ForbiddenError, KeyError):
                home = self.request("GET", "/v1/cluster/home", None, dict[str, str])["home"]
                # Reading from a network share would send this user's credentials to its host.
                if Path(home).is_absolute() and not Path(home).drive.startswith("\\\\"):
                    return Home.at(Path(home))
        return None

    def _with_proof(self, named: Home | None) -> tuple[str, dict[str, str]]:
        """`localhost` has two addresses. A proof goes only to the one that its node listens on."""
        url, exact = httpx.URL(self.url), [self.url]
        if url.host == "localhost":
            exact = [str(url.copy_with(host=host)) for host in ("127.0.0.1", "::1")]
        for each in exact:  # The token is new each time the node starts.
            if proof := (named and named.proof_headers(each)) or Home.default().owner_headers(each):
                return each, proof
        return self.url, {}

    def stream(
        self, path: str, body: Body, decoder: "msgspec.json.Decoder[T]", prefix: bytes = b""
    ) -> Generator[T, None, None]:
        """The objects that follow `prefix` on a stream's lines. Closing it hangs up."""
        with self._open("POST", path, body) as response:
            for line in _lines(response):
                if line.startswith(prefix + b"{"):
                    yield decoder.decode(line.removeprefix(prefix))

    @contextlib.contextmanager
    def _open(
        self, method: str, path: str, body: Body | None, named: Home | None = None
    ) -> Iterator[httpx.Response]:
        try:
            content = None if body is None else msgspec.json.encode(body)
        except UnicodeEncodeError:
            raise InvalidRequestError("The request holds text that isn't valid Unicode.") from None
        base, proof = self._with_proof(named)
        url = f"{base.rstrip('/')}/{path.lstrip('/')}"
        try:
            with self._http.stream(method, url, content=content, headers=proof) as response:
                if response.is_error:
                    raise msgspec.json.decode(response.read(), type=_ErrorResponse).error.error()
                yield response
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise UnavailableError(
                f"No node answers at {self.url}. Start one with `potluck up`, or set POTLUCK_URL "
                "to another's."
            ) from error
        except httpx.HTTPError as error:
            raise UnavailableError(
                f"The node at {self.url} stopped answering ({error}). Start it with `potluck up`, "
                "or set POTLUCK_URL to another."
            ) from error
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise UnavailableError(
                f"What answers at {self.url} isn't a node of this version. Check POTLUCK_URL."
            ) from error


def _base_url(given: str) -> str:
    """People also write `attic:8373`, and paste the URL that their OpenAI client has."""
    text = given.strip()
    text = (text if "://" in text else f"http://{text}").rstrip("/").removesuffix("/v1")
    with contextlib.suppress(httpx.InvalidURL, UnicodeError):
        url = httpx.URL(text)
        url.raw_host.decode().encode("idna")  # As the resolver will.
        if url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) <= 65535:
            return str(url)
    raise InvalidRequestError(
        f"{given!r} isn't a node's URL. Write it, or POTLUCK_URL, like http://127.0.0.1:8373."
    )


def _lines(response: httpx.Response) -> Iterator[bytes]:
    """Split at newlines alone. `iter_lines` also splits at separators that an answer may hold."""
    partial = bytearray()
    for data in response.iter_bytes():
        *ends, rest = data.split(b"\n")
        for end in ends:
            yield bytes(partial) + end
            partial.clear()
        partial += rest


def named_url() -> str | None:
    return os.environ.get("POTLUCK_URL", "").strip() or None


def local_urls() -> list[str]:
    """Where this home's node last said that it listens, and where one would by its settings."""
    home = Home.default()
    configured = f"http://127.0.0.1:{Configuration(home).load().port}"
    return list(dict.fromkeys([home.url.read() or configured, configured]))


def default_api_key() -> str | None:
    return Configuration(Home.default()).load().api_key
