"""Guessing the next token from what followed the same words earlier in a request's own text."""

from collections.abc import Sequence

LONGEST_MATCH = 12
_KEY_LENGTHS = (6, 3, 1)


class Lookup:
    def __init__(self) -> None:
        self._follower: dict[tuple[int, ...], int] = {}
        self._indexed = 1

    def guess(self, tokens: Sequence[int], guessed: Sequence[int]) -> tuple[int, int] | None:
        """A token to follow `tokens` and `guessed`, and how many tokens matched before it.

        `tokens` may only grow between calls.
        """
        for position in range(self._indexed, len(tokens)):
            for length in _KEY_LENGTHS:
                if length <= position:
                    self._follower[tuple(tokens[position - length : position])] = position
        self._indexed = len(tokens)
        tail = [*tokens[-LONGEST_MATCH:], *guessed][-LONGEST_MATCH:]
        for length in _KEY_LENGTHS:
            found = self._follower.get(tuple(tail[-length:]))
            if found is not None:
                matched, limit = 0, min(found, len(tail))
                while matched < limit and tokens[found - 1 - matched] == tail[-1 - matched]:
                    matched += 1
                return tokens[found], matched
        return None
