"""Who scores which candidate of a generation, and when one is given up. Time is passed in.

- An evaluator is dealt more as it reports, and holds enough to work through a round trip.
- One with nothing left is dealt what another would finish later, and the first score counts.
- A candidate that fails is tried in another place, so that a bad node can't change the result.
"""

import math
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from potluck.evolve.protocol import Lot
from potluck.evolve.search import WORST

_LOT_S = 0.025  # Quick candidates travel in lots of about this much work.
_UNKNOWN_PACE_S = 1.0
_JITTER_S = 0.01
_MOST_COPIES = 3


@dataclass(eq=False)
class Hand:
    """An evaluator, as the dealer sees it."""

    place: str  # Its node and device.
    trip_s: float = 0.0  # There and back.
    pace_s: float | None = None  # For one candidate.
    lots: deque[Lot] = field(default_factory=deque)
    since: float = 0.0  # When the first lot began, as it will seem from here.
    behind: bool = False  # It may still be at a candidate of an earlier generation.

    @property
    def pace(self) -> float:
        return self.pace_s or _UNKNOWN_PACE_S

    def time(self, seconds: float, candidates: int) -> None:
        latest = max(seconds / candidates, 1e-6)
        self.pace_s = latest if self.pace_s is None else 0.7 * self.pace_s + 0.3 * latest


class Dealer:
    def __init__(self) -> None:
        self.hands: list[Hand] = []
        self.begin(())

    def begin(self, indices: Iterable[int]) -> None:
        self.scores: dict[int, float] = {}
        self.failures: dict[int, list[str]] = {}  # The places where each has failed.
        self._waiting = deque(indices)
        self._again: list[int] = []  # Those that came back without a score.
        self._suspects: set[int] = set()  # They go alone, so that a crash tells which it was.
        self._count = len(self._waiting)
        for hand in self.hands:
            hand.behind = hand.behind or bool(hand.lots)
            hand.lots.clear()

    @property
    def open(self) -> int:
        return self._count - len(self.scores)

    def deal(self, now: float, working: Collection[str]) -> dict[Hand, list[Lot]]:
        """`working` names the places that can be expected to score."""
        rate = sum(1 / hand.pace for hand in self.hands)
        dealt: dict[Hand, list[Lot]] = {}
        # A lot each in turn, and newcomers first, or the first few could take everything.
        turns = deque(sorted(self.hands, key=lambda hand: hand.pace_s or 0))
        while turns:
            hand = turns.popleft()
            if lot := self._next_lot(hand, now, rate, working):
                if not hand.lots:
                    hand.since = now + hand.trip_s
                hand.lots.append(lot)
                dealt.setdefault(hand, []).append(lot)
                turns.append(hand)
        return dealt

    def reported(self, hand: Hand, now: float) -> None:
        """Its first lot is over. Each of the candidates is then `scored` or `failed`."""
        hand.lots.popleft()
        hand.since, hand.behind = now, False

    def scored(self, index: int, score: float) -> bool:
        """False if another was quicker."""
        if index in self.scores:
            return False
        self.scores[index] = score
        return True

    def failed(self, index: int, place: str) -> None:
        self.failures.setdefault(index, []).append(place)
        self._take_back([index])

    def remove(self, hand: Hand, *, crashed: bool = False) -> None:
        self.hands.remove(hand)
        if crashed and hand.lots:
            self._suspects.update(first := hand.lots[0])
            if len(first) == 1 and not hand.behind:
                self.failed(first[0], hand.place)
        self._take_back(index for lot in hand.lots for index in lot)
        hand.lots.clear()

    def give_up(self, working: Collection[str], proven: Collection[str]) -> int:
        """Ranks last those that failed twice: in two places that score others, or in every one."""
        before = self.open
        for index in self._again:
            places = set(failures := self.failures.get(index, []))
            everywhere = len(failures) > 1 and places.issuperset(working) and bool(working)
            if everywhere or len(places.intersection(proven)) > 1:
                self.scored(index, WORST)
        self._again = [index for index in self._again if index not in self.scores]
        return before - self.open

    def _take_back(self, indices: Iterable[int]) -> None:
        self._again += [i for i in indices if i not in self.scores and i not in self._again]

    def _next_lot(self, hand: Hand, now: float, rate: float, working: Collection[str]) -> Lot:
        held = sum(map(len, hand.lots))
        size = max(1, int(_LOT_S / hand.pace))
        enough = size + math.ceil((1.5 * hand.trip_s + _JITTER_S) / hand.pace) if hand.pace_s else 1
        share = self.open / hand.pace / rate  # Of what is left, by its speed.
        if held >= min(enough, share):
            return ()
        size = min(size, max(1, int(share) - held))
        if lot := self._lot_of(self._again, hand, size, working):
            self._again = [index for index in self._again if index not in lot]
            return lot
        if self._waiting:
            return tuple(self._waiting.popleft() for _ in range(min(size, len(self._waiting))))
        return () if held else self._lot_of(self._lagging(hand, now), hand, size, working)

    def _lot_of(
        self, indices: Iterable[int], hand: Hand, size: int, working: Collection[str]
    ) -> Lot:
        lot: list[int] = []
        for index in indices:
            failures = self.failures.get(index, ())
            better_elsewhere = hand.place in failures and not set(failures).issuperset(working)
            if index in self.scores or better_elsewhere or any(index in own for own in hand.lots):
                continue
            if index in self._suspects:
                return tuple(lot or [index])
            lot.append(index)
            if len(lot) == size:
                break
        return tuple(lot)

    def _lagging(self, idle: Hand, now: float) -> Iterator[int]:
        """Candidates in other hands that this one would score sooner, the latest first."""
        due: dict[int, list[float]] = {}
        for hand in self.hands:
            end, pace = hand.since, hand.pace_s or idle.pace
            if hand.lots and now > end + 2 * len(hand.lots[0]) * pace + 5 * _JITTER_S:
                end = math.inf
            for lot in hand.lots:
                end += len(lot) * pace
                for index in lot:
                    due.setdefault(index, []).append(end)
        late = [i for i, ends in due.items() if len(ends) < _MOST_COPIES and i not in self.scores]
        late.sort(key=lambda index: -min(due[index]))
        for count, index in enumerate(late, 1):
            if now + idle.trip_s + count * idle.pace + _JITTER_S >= min(due[index]):
                return
            yield index
