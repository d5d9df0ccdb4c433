"""A head's pictures: their tokens for a prompt, and their rows once the scheduler needs those.

A tile is encoded only when prefill reaches it, so one in the prefix cache costs nothing. That is
done on another thread, and other requests go on decoding.
"""

from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from potluck.core import pictures
from potluck.core.errors import BadModelError, PotluckError
from potluck.engine.native import Projector, Tile
from potluck.scheduler.pictures import KEYS, key_and_row, tile_tokens
from potluck.scheduler.protocol import PictureRows
from potluck.threads import ThreadPool

_REMEMBERED_PICTURES = 256
_Parts = list[list[int] | int]


class PictureTokens(NamedTuple):
    """What stands for a picture in a prompt."""

    tokens: list[int]
    tiles: dict[int, int]  # By key, each tile's place among the picture's parts.


class Pictures:
    """The preprocessor's thread calls `tokens`, and the head's own the rest."""

    def __init__(self, projector: Projector, batch_rows: int, wake: Callable[[], object]) -> None:
        self._projector = projector
        self._batch_rows = batch_rows
        self._wake = wake
        self._known = OrderedDict[str, PictureTokens]()
        self._encoder = ThreadPool("pictures", threads=1, backlog=1024)
        self._tiles: dict[str, tuple[int, Future[Tile]]] = {}  # Each request's next, with its key.
        # The encoder's thread keeps its last picture divided, for that picture's other tiles.
        self._divided: tuple[bytes, _Parts] = b"", []
        self._closing = ExitStack()

    def tokens(self, file: bytes) -> PictureTokens:
        digest = pictures.digest(file)
        if not (found := self._known.pop(digest, None)):
            found = PictureTokens([], {})
            with self._divide(file) as parts:
                for place, part in enumerate(parts):
                    if isinstance(part, int):
                        key = xxh3_64_intdigest(digest.encode(), place) % KEYS
                        found.tiles[key] = place
                        part = tile_tokens(key, self._projector.rows(part))
                    found.tokens.extend(part)
        self._known[digest] = found
        if len(self._known) > _REMEMBERED_PICTURES:
            self._known.popitem(last=False)
        return found

    def is_encoded(self, request: str, key: int, file: bytes, place: int) -> bool:
        """If it isn't, the head is woken when it is, or when `failures` has the request."""
        wanted, encoding = self._tiles.get(request, (None, None))
        if wanted != key or not encoding:
            encoding = self._encoder.submit(partial(self._encode, file, place))
            encoding.add_done_callback(lambda _: self._wake())
            self._tiles[request] = key, encoding
        return _is_ready(encoding)

    def failures(self) -> list[tuple[str, PotluckError]]:
        errors = ((id, each.done() and each.exception()) for id, (_, each) in self._tiles.items())
        return [
            (id, error if isinstance(error, PotluckError) else PotluckError(repr(error)))
            for id, error in errors
            if error
        ]

    def rows(self, first_token: int, count: int) -> PictureRows:
        """Of a tile that `is_encoded`."""
        key, first = key_and_row(first_token)
        tile = next(e.result() for own, e in self._tiles.values() if own == key and _is_ready(e))
        own = slice(first, first + count)
        positions = b"" if tile.positions is None else tile.positions[:, own].tobytes()
        embeddings, rows = tile.embeddings[own].tobytes(), len(tile.embeddings)
        return PictureRows(embeddings, positions, first, rows, tile.span, tile.causal)

    def forget(self, request: str) -> None:
        if found := self._tiles.pop(request, None):
            found[1].cancel()
            self._encoder.post(self._release)

    def _divide(self, file: bytes) -> AbstractContextManager[_Parts]:
        image = pictures.decode(file)
        return self._projector.divided(*image.size, image.tobytes())

    def _encode(self, file: bytes, place: int) -> Tile:
        if self._divided[0] != file:
            self._release()
            self._divided = file, self._closing.enter_context(self._divide(file))
        part = self._divided[1][place]
        assert isinstance(part, int)
        tile = self._projector.encode(part)
        if not tile.causal and len(tile.embeddings) > self._batch_rows:
            raise BadModelError(
                f"This model reads {len(tile.embeddings)} tokens of a picture at once, and a batch "
                f"holds {self._batch_rows}. Send a smaller picture, or choose another model."
            )
        return tile

    def _release(self) -> None:
        self._divided = b"", []
        self._closing.close()


def _is_ready(encoding: Future[Tile]) -> bool:
    return encoding.done() and not encoding.exception()
