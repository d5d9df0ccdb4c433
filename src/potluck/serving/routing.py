"""Choosing a replica for a request."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, takewhile

from potluck.core.requests import Message

_REMEMBERED = 4096
_WORTH_SHARING_CHARS = 1000


class ReplicaRouter:
    """Sends a request to the least loaded replica, unless another has read its start before."""

    def __init__(self) -> None:
        self._readers: dict[int, set[str]] = {}  # By a hash of the first so many messages.

    def choose(self, loads: Mapping[str, int], messages: Sequence[Message]) -> str:
        prefixes = [0]
        for message in messages:
            prefixes.append(hash((prefixes[-1], message)))
        known = dict.fromkeys(loads, 0)
        for count, prefix in enumerate(prefixes[1:], start=1):
            known.update(dict.fromkeys(self._readers.get(prefix, set()) & loads.keys(), count))
        # A chat's own history is worth sharing a replica with one more request. A short one, or a
        # system prompt alone, only settles ties.
        opening = sum(1 for _ in takewhile(lambda message: message.role == "system", messages))
        chars = [0, *accumulate(len(message.content) for message in messages)]
        worth = {id: n > opening and chars[n] >= _WORTH_SHARING_CHARS for id, n in known.items()}
        choice = min(loads, key=lambda id: (loads[id] - worth[id], -known[id]))
        for prefix in prefixes[1:]:
            self._readers[prefix] = self._readers.pop(prefix, set()) | {choice}
        while len(self._readers) > _REMEMBERED:
            del self._readers[next(iter(self._readers))]
        return choice
