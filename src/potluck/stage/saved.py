"""The prefix cache on disk: a folder for each saved sequence, with a file for each layer.

    caches/MODEL_KEY/VARIANT-LENGTH-DIGEST/{tokens, 0, 1, ..., outputs-END}

Any stage whose layers are all there can load one, however the stages that wrote it were cut. A file
is the length of its header, the header, its data, and a digest of those and of its own name.

Invariants:
- Nothing is used before its digest has been checked. What is damaged or missing is only a miss.
- A file is only ever replaced whole, so a node and its stages need no locks.
- A sequence's folder has the time of its last use, and the longest unused goes first.
"""

import contextlib
import os
import re
import shutil
import struct
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeVar

import msgspec
from xxhash import xxh3_64_hexdigest, xxh3_128, xxh3_128_hexdigest

from potluck.core.units import MIB
from potluck.disk import Versioned, replacing
from potluck.engine.native import Cells
from potluck.engine.positions import TileSpan
from potluck.ggml.location import PIN
from potluck.process.child import Buffer

VERSION = 1
TOKENS = "tokens"
ENTRY_NAME = re.compile(r"([0-9a-f]{16})-([0-9]{1,9})-[0-9a-f]{32}")
FILE_NAME = re.compile(rf"{TOKENS}|(outputs-)?[0-9]{{1,4}}")
_MOST_ENTRIES = 512  # A long prompt is compared with each.
_SPARE_DISK_BYTES = 1024 * MIB
_CHUNK_BYTES = 4 * MIB
_LENGTH = struct.Struct("<I")
_DIGEST_BYTES = 16

H = TypeVar("H", bound=Versioned)


class TokensHeader(Versioned, frozen=True):
    """The data is the sequence's tokens, in int64."""

    tiles: Sequence[TileSpan]


class LayerHeader(Versioned, frozen=True):
    """The data is each of the layer's cache tensors in turn, with its rows in the cells' order."""

    cells: Cells


class OutputsHeader(Versioned, frozen=True):
    """The data is a row of float32 for each token from `first` on, with tensors side by side."""

    first: int
    rows: int
    shapes: tuple[tuple[int, ...], ...]  # Of each tensor, for one token.


class DamagedError(OSError):
    """A file isn't what was written, or is of a later version."""


class Entry(NamedTuple):
    """One saved sequence, as a listing shows it."""

    path: Path
    used_at: float
    files: dict[str, int]  # With their sizes.

    def has(self, layers: range) -> bool:
        return self.files.keys() >= set(files_for(layers))

    def delete(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


def variant_of(*facts: object) -> str:
    """Stands for all that changes a cache's numbers or their layout, besides the model."""
    return xxh3_64_hexdigest(repr((VERSION, PIN, *facts)).encode())


def entry_name(variant: str, tokens: "array[int]") -> str:
    return f"{variant}-{len(tokens)}-{xxh3_128_hexdigest(tokens.tobytes())}"


def files_for(layers: range) -> list[str]:
    return [TOKENS, *map(str, layers)]


def outputs_file(layers: range) -> str:
    return f"outputs-{layers.stop}"


def entries(folder: Path, pattern: str) -> list[Entry]:
    """The most recently used first."""
    found = []
    for path in folder.glob(pattern):
        with contextlib.suppress(OSError), os.scandir(path) as files:
            sizes = {file.name: file.stat().st_size for file in files}
            found.append(Entry(path, path.stat().st_mtime, sizes))
    return sorted(found, key=lambda entry: entry.used_at, reverse=True)


def make_room(root: Path, cap_bytes: int, nbytes: int, used_at: float) -> bool:
    """For a sequence that was last used then. It takes the place only of older ones."""
    known = entries(root, "*/*")
    sizes = [sum(entry.files.values()) for entry in known]
    if nbytes:
        free_bytes = shutil.disk_usage(root.parent).free - _SPARE_DISK_BYTES
        cap_bytes = min(cap_bytes, sum(sizes) + free_bytes)
    newer = (size for entry, size in zip(known, sizes, strict=True) if entry.used_at > used_at)
    if nbytes + sum(newer) > cap_bytes:
        return False
    total = nbytes + sum(sizes)
    while known and (total > cap_bytes or not cap_bytes or len(known) >= _MOST_ENTRIES):
        known.pop().delete()
        total -= sizes.pop()
    return True


@contextlib.contextmanager
def adding(path: Path, used_at: float) -> Iterator[None]:
    """Write a sequence's files inside this. Only the owner can enter its folders."""
    for folder in (path.parent.parent, path.parent, path):
        folder.mkdir(mode=0o700, exist_ok=True)
    yield
    os.utime(path, (used_at, used_at))


def write_bytes(path: Path, parts: Iterable[Buffer]) -> None:
    with replacing(path, mode=0o600, durable=False) as file:
        file.writelines(parts)


def write(path: Path, header: Versioned, data: Iterable[Buffer]) -> None:
    encoded, digest = msgspec.msgpack.encode(header), _digest_for(path)

    def parts() -> Iterator[Buffer]:
        for part in chain((_LENGTH.pack(len(encoded)), encoded), data):
            digest.update(part)
            yield part
        yield digest.digest()

    write_bytes(path, parts())


@contextlib.contextmanager
def verified(path: Path, kind: type[H]) -> Iterator[tuple[H, BinaryIO, int]]:
    """Reads all of a file. Gives its header, the open file at its data, and the size of that."""
    digest = _digest_for(path)
    with path.open("rb") as file:
        end = os.fstat(file.fileno()).st_size - _DIGEST_BYTES
        while (left := end - file.tell()) > 0 and (chunk := file.read(min(left, _CHUNK_BYTES))):
            digest.update(chunk)
        if file.read() != digest.digest():
            raise DamagedError(path)
        file.seek(0)
        encoded = file.read(_LENGTH.unpack(file.read(_LENGTH.size))[0])
        if msgspec.msgpack.decode(encoded, type=Versioned).version != VERSION:
            raise DamagedError(path)
        yield msgspec.msgpack.decode(encoded, type=kind), file, end - file.tell()


def _digest_for(path: Path) -> xxh3_128:
    return xxh3_128(f"{path.parent.name}/{path.name}".encode())
