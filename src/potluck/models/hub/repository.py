"""A hub repository's files: listing them, reading them by range, and the local cache of them."""

import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import wait
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote, urlencode

import httpx
import msgspec
from msgspec import Struct

from potluck.core.errors import BadModelError, PotluckError, UnavailableError
from potluck.core.units import MIB
from potluck.models.files import read_range, regular_files
from potluck.models.hub.client import (
    HubClient,
    HubSettings,
    RetryBudget,
    TransientError,
    client_for,
)
from potluck.models.manifest import REVISION, Manifest
from potluck.models.names import is_relative_file, is_repository
from potluck.threads import ThreadPool

LISTING_RETRIES = 3
DOWNLOAD_RETRIES = 7
MAX_PAGES = 100
_CANCEL_POLL_S = 0.1
MAX_PAGE_BYTES = 16 * MIB
MAX_RANGE_BYTES = 16 << 30  # The hub refuses ranges near 400 GB, which one file can reach.

T = TypeVar("T")


class _Revision(Struct):
    """The hub's response about a branch."""

    sha: str


class _TreeItem(Struct):
    """One item of the hub's listing of a commit."""

    type: str
    path: str
    size: int = 0


class _Listed(Struct):
    """One item of the hub's response to a search."""

    id: str


def newest_commit(client: HubClient, branch: str = "main") -> str:
    url = f"{_api(client)}/revision/{quote(branch, safe='')}"
    commit = get_json(client, url, _Revision)[0].sha
    if not REVISION.fullmatch(commit):
        raise _not_a_hub(client)
    return commit


def list_files(client: HubClient, commit: str) -> dict[str, int]:
    sizes: dict[str, int] = {}
    url: str | None = f"{_api(client)}/tree/{commit}?recursive=true"
    for _ in range(MAX_PAGES):
        assert url is not None
        items, url = get_json(client, url, list[_TreeItem])
        sizes |= {i.path: i.size for i in items if i.type == "file" and is_relative_file(i.path)}
        if url is None:
            return sizes
    raise BadModelError(f"{client.repo} has too many files to be a model. Choose another.")


def gguf_advice(client: HubClient) -> str:
    """Names the most downloaded GGUF repository of this model, or else says where to look."""
    endpoint, tag = client.settings.endpoint, f"base_model:quantized:{client.repo}"
    query = urlencode({"filter": [tag, "gguf"], "sort": "downloads", "limit": 1}, doseq=True)
    with suppress(PotluckError):  # The search only adds to an error, and a mirror may lack it.
        found, _ = get_json(client, f"{endpoint}/api/models?{query}", list[_Listed], retries=0)
        if found and is_repository(found[0].id):
            return f"The hub lists {found[0].id} as a GGUF repository of this model."
    return f"To find a GGUF repository of it, see {endpoint}/models?library=gguf&other={tag}"


def _api(client: HubClient) -> str:
    return f"{client.settings.endpoint}/api/models/{client.repo}"


def get_json(
    client: HubClient,
    url: str,
    kind: type[T],
    retries: int = LISTING_RETRIES,
    headers: dict[str, str] | None = None,
) -> tuple[T, str | None]:
    """The page, and the address of the next one."""
    budget = RetryBudget(client, retries, lambda: None)
    while True:
        try:
            with closing(client.get(url, headers or {})) as response:
                body = bytearray()
                for chunk in response.iter_bytes():
                    body += chunk
                    if len(body) > MAX_PAGE_BYTES:
                        raise _not_a_hub(client)
            return msgspec.json.decode(body, type=kind), response.links.get("next", {}).get("url")
        except (TransientError, httpx.RequestError) as error:
            budget.wait_after(error)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise _not_a_hub(client) from error


def _not_a_hub(client: HubClient) -> UnavailableError:
    return UnavailableError(
        f"{client.settings.endpoint} does not answer as a model hub does. "
        f"Check {client.VARIABLE}, and whether this network wants you to log in."
    )


class _Cursor:
    """A place in an open response, which holds the bytes of `file` up to `end`."""

    def __init__(self, file: str, response: httpx.Response, position: int, end: int) -> None:
        self.file = file
        self.response = response
        self.position = position
        self.end = end
        self._chunks = response.iter_bytes()
        self._rest = b""

    def take(self, most: int) -> bytes:
        chunk = self._rest or next(self._chunks, b"")
        if not chunk:
            raise TransientError(f"{self.file} ended early")
        chunk, self._rest = chunk[:most], chunk[most:]
        self.position += len(chunk)
        if self.position == self.end:
            next(self._chunks, None)  # Seeing the end frees the connection for the next request.
        return chunk


class HubFiles:
    """One commit of a repository as `Files`, read by range.

    One response stays open between reads. Reads in file order therefore share a request, and a
    server that ignores ranges sends each file once, not once for each tensor. `cached` files are
    read from disk. `on_wait` is called while nothing useful arrives, and may raise to cancel.
    """

    def __init__(
        self,
        client: HubClient,
        commit: str,
        sizes: Mapping[str, int],
        cached: Mapping[str, Path],
        on_wait: Callable[[], None] = lambda: None,
    ) -> None:
        self._client = client
        self._commit = commit
        self._sizes = sizes
        self._cached = cached
        self._on_wait = on_wait
        self._cursor: _Cursor | None = None

    @property
    def label(self) -> str:
        return self._client.repo

    def sizes(self) -> Mapping[str, int]:
        return self._sizes

    def close(self) -> None:
        if self._cursor is not None:
            self._cursor.response.close()
            self._cursor = None

    def stream(self, name: str, start: int, length: int, ahead_to: int = 0) -> Iterator[bytes]:
        """`ahead_to` promises further reads up to that offset, so one request can cover them."""
        end = start + length
        if end > self._sizes.get(name, 0):
            raise BadModelError(f"{name} in {self.label} is truncated. Choose another upload.")
        if name in self._cached:
            yield from read_range(self._cached[name], start, length)
            return
        retries = None
        while start < end:
            try:
                chunk = self._seek(name, start, max(end, ahead_to)).take(end - start)
            except (TransientError, httpx.RequestError) as error:
                self.close()
                retries = retries or RetryBudget(self._client, DOWNLOAD_RETRIES, self._on_wait)
                retries.wait_after(error)
            else:
                retries = None
                start += len(chunk)
                yield chunk

    def _seek(self, name: str, start: int, end: int) -> _Cursor:
        cursor = self._cursor
        if cursor is None or cursor.file != name or not cursor.position <= start < cursor.end:
            self.close()
            cursor = self._cursor = self._open(name, start, min(end, start + MAX_RANGE_BYTES))
        while cursor.position < start:
            cursor.take(start - cursor.position)
            self._on_wait()
        return cursor

    def _open(self, name: str, start: int, end: int) -> _Cursor:
        client, size = self._client, self._sizes[name]
        response = client.get(
            client.file_url(self._commit, name),
            {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"},
        )
        headers = response.headers
        if response.status_code == 206:
            match = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+|\*)", headers.get("Content-Range", ""))
            if match and int(match[1]) <= start <= int(match[2]) and match[3] in (str(size), "*"):
                return _Cursor(name, response, int(match[1]), int(match[2]) + 1)
        elif "text/html" not in headers.get("Content-Type", "") and (
            "Content-Encoding" in headers or headers.get("Content-Length") in (None, str(size))
        ):
            return _Cursor(name, response, 0, size)
        response.close()
        raise TransientError(f"it sent something other than the bytes of {name} that we asked for")


class HubReader:
    """Reads those of a manifest's files that the hub has, or none without `settings`.

    An adapter's files may be in two repositories. The connections belong to a thread of its own,
    so that `on_wait` can cancel a read that has stalled.
    """

    def __init__(
        self, manifest: Manifest, settings: HubSettings | None, on_wait: Callable[[], None]
    ) -> None:
        self._stack = ExitStack()
        self._on_wait = on_wait
        self._thread = ThreadPool("hub", threads=1, backlog=2)
        self._locations: dict[str, tuple[HubFiles, str]] = {}
        for prefix, source in manifest.sources().items():
            if settings and not (source.origin.is_path or manifest.local):
                client = client_for(settings, source.origin)
                self._stack.callback(client.close)
                files = HubFiles(client, source.revision, source.files, {}, on_wait)
                self._stack.callback(files.close)
                self._locations |= {prefix + file: (files, file) for file in source.files}

    def has(self, name: str) -> bool:
        return name in self._locations

    def stream(self, name: str, start: int, length: int, ahead_to: int = 0) -> Iterator[bytes]:
        files, file = self._locations[name]
        chunks = files.stream(file, start, length, ahead_to)
        while True:
            chunk = self._thread.submit(partial(next, chunks, b""))
            while wait([chunk], _CANCEL_POLL_S).not_done:
                self._on_wait()
            if not chunk.result():
                return
            yield chunk.result()

    def close(self) -> None:
        if self._locations:
            self._thread.post(self._stack.close)


class HubCache(Struct, frozen=True):
    """The cache that Hugging Face's own tools fill."""

    root: Path

    def main_commit(self, repo: str) -> str | None:
        try:
            commit = (self._folder(repo) / "refs" / "main").read_text("ascii").strip()
        except (OSError, ValueError):
            return None
        return commit if REVISION.fullmatch(commit) else None

    def sizes(self, repo: str, commit: str) -> dict[str, int]:
        snapshot = self._folder(repo) / "snapshots" / commit
        return regular_files(snapshot, snapshot.rglob("*"))

    def paths(self, repo: str, commit: str, sizes: Mapping[str, int]) -> dict[str, Path]:
        """The paths of those files that the cache has in full."""
        snapshot = self._folder(repo) / "snapshots" / commit
        found = regular_files(snapshot, (snapshot / file for file in sizes))
        return {file: snapshot / file for file, size in sizes.items() if found.get(file) == size}

    def _folder(self, repo: str) -> Path:
        folder = self.root / f"models--{repo.replace('/', '--')}"
        with suppress(OSError):
            if not folder.is_dir():  # The cache keeps the letter case that its user typed.
                wanted = folder.name.lower()
                return next((p for p in self.root.iterdir() if p.name.lower() == wanted), folder)
        return folder
