"""The pictures in a request's body: decoding or fetching them, within limits."""

import asyncio
import binascii
from collections.abc import Callable, Collection, Iterable
from functools import partial

from pydantic import PrivateAttr

from potluck.api.fields import Body
from potluck.core import pictures
from potluck.core.errors import InvalidRequestError
from potluck.core.units import MIB
from potluck.threads import ThreadPool, in_thread

MAX_REDIRECTS = 3
FETCH_S = 30.0  # This is for all of a request's URLs together.
# Decoding holds the GIL, so the event loop runs only between pieces of this size.
_PIECE_CHARS = MIB
_DECODERS = ThreadPool("pictures", threads=2, backlog=1024)


class Picture(Body):
    """A part of a message that is a picture. Each dialect says where its URL is."""

    _mark: str = PrivateAttr("")

    def url(self) -> str:
        raise NotImplementedError

    @property
    def text(self) -> str:
        """The picture's mark, once the body has loaded its pictures."""
        return self._mark


class PictureBody(Body):
    """A body whose messages may have pictures. They are loaded before its route is called."""

    _files: tuple[bytes, ...] = PrivateAttr(())

    def parts(self) -> Iterable[object]:
        """The parts of the messages, of which some may be pictures."""
        raise NotImplementedError

    def truncates(self) -> bool:
        """Whether the oldest pictures may be left out of a conversation that has too many."""
        return False

    def pictures(self) -> list[Picture]:
        return [part for part in self.parts() if isinstance(part, Picture)]

    async def load_pictures(self, hold: Callable[[int], None], *, allow_urls: bool) -> None:
        """`hold` counts fetched bytes toward the node's limit on the requests in its memory."""
        parts = self.pictures()
        if len(parts) > pictures.MAX_PICTURES and not self.truncates():
            raise _too_many()
        parts = parts[-pictures.MAX_PICTURES :]
        urls = [part.url() for part in parts]
        if not allow_urls and not all(map(_is_data, urls)):
            raise InvalidRequestError(
                "This node fetches no pictures. Send the picture itself in base64, as in "
                "data:image/png;base64,..., or start the node with --allow-picture-urls."
            )
        marks: dict[str, str] = {}
        files: dict[str, bytes] = {}
        deadline = asyncio.get_running_loop().time() + FETCH_S
        for part, url in zip(reversed(parts), reversed(urls), strict=True):
            if url not in marks:
                if _is_data(url):
                    file = await in_thread(partial(_decode, url), _DECODERS)
                else:
                    file = await _fetch(url, deadline, hold)
                marks[url] = await in_thread(partial(_checked_mark, file), _DECODERS)
                files[marks[url]] = file
                if not _fit(files.values()):
                    if not self.truncates():
                        raise _too_many()
                    del files[marks[url]]
                    break
            part._mark = marks[url]
        self._files = tuple(files[mark] for mark in dict.fromkeys(p.text for p in parts) if mark)

    def files_after(self, earlier: Iterable[bytes]) -> tuple[bytes, ...]:
        """The files of a conversation's earlier turns and of this body, each once."""
        files = {file: file for file in earlier}  # An equal file is kept as the same object.
        for file in self._files:
            files[file] = files.pop(file, file)
        while not _fit(files):
            if not self.truncates():
                raise _too_many()
            del files[next(iter(files))]
        return tuple(files.values())


def data_url(encoded: str) -> str:
    """For dialects that send bare base64. A file's format is read from the file itself."""
    return encoded if _is_data(encoded) else f"data:;base64,{encoded}"


def _fit(files: Collection[bytes]) -> bool:
    return len(files) <= pictures.MAX_PICTURES and sum(map(len, files)) <= pictures.MAX_TOTAL_BYTES


def _too_many() -> InvalidRequestError:
    return InvalidRequestError(
        f"A conversation may have {pictures.MAX_PICTURES} pictures, of "
        f"{pictures.MAX_TOTAL_BYTES // MIB} MiB in all. Send fewer, or scale them down."
    )


def _is_data(url: str) -> bool:
    return url[:5].lower() == "data:"


def _checked_mark(file: bytes) -> str:
    pictures.check(file)
    return pictures.mark(file)


def _decode(url: str) -> bytes:
    """Line breaks and missing padding are accepted, since common encoders give them."""
    invalid = InvalidRequestError("A picture isn't valid base64. Encode the file's bytes again.")
    header, comma, _ = url[:256].partition(",")
    if not comma or not header.lower().endswith(";base64"):
        raise invalid
    decoded, rest = [], b""
    try:
        for start in range(len(header) + 1, len(url), _PIECE_CHARS):
            piece = rest + url[start : start + _PIECE_CHARS].encode().translate(None, b" \r\n")
            whole = len(piece) - len(piece) % 4
            decoded.append(binascii.a2b_base64(piece[:whole], strict_mode=True))
            rest = piece[whole:]
        decoded.append(binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True))
    except ValueError:
        raise invalid from None
    return b"".join(decoded)


async def _fetch(url: str, deadline: float, hold: Callable[[int], None]) -> bytes:
    """Stops once the file is too large, which `pictures.check` then refuses."""
    import httpx  # Most nodes never fetch a picture.

    def failed(cause: str) -> InvalidRequestError:
        return InvalidRequestError(
            f"The picture at {url[:200]!r} couldn't be fetched: {cause}. Send it in base64."
        )

    # Nothing is decompressed, and httpx follows no redirect, since it would read any size of body.
    headers = {"accept-encoding": "identity", "user-agent": "potluck"}
    try:
        client = await in_thread(lambda: httpx.AsyncClient(headers=headers, timeout=None))
        async with client, asyncio.timeout_at(deadline):
            request = client.build_request("GET", url)
            for _ in range(MAX_REDIRECTS + 1):
                if request.url.scheme not in ("http", "https") or (request.url.port or 0) >> 16:
                    raise failed("that is not an http or https URL")
                response = await client.send(request, stream=True)
                if response.next_request is None:
                    break
                await response.aclose()
                request = response.next_request
            else:
                raise failed(f"it redirects more than {MAX_REDIRECTS} times")
            if not response.is_success:
                raise failed(f"the server answered {response.status_code}")
            file = bytearray()
            async for chunk in response.aiter_raw():
                hold(len(chunk))
                file += chunk
                if len(file) > pictures.MAX_BYTES:
                    break
            return bytes(file)
    except TimeoutError:
        raise failed(f"a request's pictures have {FETCH_S:g} s to arrive") from None
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise failed(str(error)[:200].rstrip(".") or type(error).__name__) from None
