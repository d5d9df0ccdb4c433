"""The latest responses, in memory, for later requests to build on."""

from collections import OrderedDict
from dataclasses import dataclass

import msgspec

from potluck.api.bodies import BadBodyError
from potluck.api.streams import Json
from potluck.core.errors import Failure
from potluck.core.requests import Message
from potluck.core.units import MIB

MAX_RESPONSES = 1000
MAX_BYTES = 64 * MIB


@dataclass(frozen=True)
class _Kept:
    response: bytes
    history: tuple[Message, ...]  # The whole conversation, ending with the response's items.
    items: dict[str, Message]
    size: int


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It says where the item is kept."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


class Store:
    """The one that was used longest ago goes first."""

    def __init__(self) -> None:
        self._kept: OrderedDict[str, _Kept] = OrderedDict()
        self._size = 0

    def keep(self, response: Json, asked: tuple[Message, ...], items: dict[str, Message]) -> None:
        data, history = msgspec.json.encode(response), (*asked, *items.values())
        kept = _Kept(data, history, items, len(data) + len(msgspec.json.encode(history)))
        if kept.size > MAX_BYTES:
            return
        self._kept[response["id"]] = kept
        self._size += kept.size
        while len(self._kept) > MAX_RESPONSES or self._size > MAX_BYTES:
            self.forget(next(iter(self._kept)))

    def forget(self, id: str) -> None:
        self._size -= self._find(id).size
        del self._kept[id]

    def response(self, id: str) -> msgspec.Raw:
        return msgspec.Raw(self._find(id).response)

    def history(self, id: str) -> tuple[Message, ...]:
        return self._find(id).history

    def item(self, id: str) -> Message:
        owner = self._kept.get("resp_" + id.partition("_")[2].partition("_")[0])
        if owner is None or id not in owner.items:
            raise _missing(id)
        return owner.items[id]

    def _find(self, id: str) -> _Kept:
        if id not in self._kept:
            raise _missing(id)
        self._kept.move_to_end(id)
        return self._kept[id]


def _missing(id: str) -> BadBodyError:
    message = (
        f"{id[:100]!r} is not here. A node keeps only its own latest responses, until it stops. "
        "Send the whole conversation as `input`."
    )
    return BadBodyError(Failure("not_found", message))
