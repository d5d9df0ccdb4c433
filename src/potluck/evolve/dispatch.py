"""Which evaluator scores which candidate. There is no clock here: the time is passed in."""

import math
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from potluck.evolve.protocol import WorkBatch
from potluck.evolve.search import WORST

_BATCH_S = 0.025  # Quick candidates travel in batches of about this much work.
_UNMEASURED_CANDIDATE_S = 1.0
_JITTER_S = 0.01  # A margin for delays in the network and the operating system.
_MAX_COPIES = 3  # No more evaluators than this have one candidate at a time.


@dataclass(eq=False)
class WorkerQueue:
    """One evaluator's speed, and the batches that it has been given, oldest first."""

    device_key: str  # Identifies its node and device.
    round_trip_s: float = 0.0
    measured_s: float | None = None  # A moving average of the time for one candidate.
    batches: deque[WorkBatch] = field(default_factory=deque)
    since: float = 0.0  # When the first batch began, plus the time that its report will travel.
    lagging: bool = False  # It may still be scoring a candidate of an earlier generation.

    @property
    def candidate_s(self) -> float:
        return self.measured_s or _UNMEASURED_CANDIDATE_S

    def record_time(self, seconds: float, candidates: int) -> None:
        latest = max(seconds / candidates, 1e-6)
        self.measured_s = 0.7 * self.measured_s + 0.3 * latest if self.measured_s else latest


Queue = TypeVar("Queue", bound=WorkerQueue)


class Dispatcher(Generic[Queue]):
    """Divides one generation's candidates among the evaluators' queues, and collects the scores.

    - A queue is refilled as its evaluator reports, and holds enough work for a round trip.
    - An idle evaluator is given copies of what others would finish later. The first score counts.
    - A failed candidate is retried on another device, so that a bad node can't change the result.
    """

    def __init__(self) -> None:
        self.queues: list[Queue] = []
        self.begin(())

    def begin(self, indices: Iterable[int]) -> None:
        self.scores: dict[int, float] = {}
        self.failures: dict[int, list[str]] = {}  # The devices where each has failed.
        self._waiting = deque(indices)
        self._retries: list[int] = []  # Those that came back without a score.
        self._suspects: set[int] = set()  # These go alone, to show which one causes a crash.
        self._count = len(self._waiting)
        for queue in self.queues:
            queue.lagging = queue.lagging or bool(queue.batches)
            queue.batches.clear()

    @property
    def unscored(self) -> int:
        return self._count - len(self.scores)

    def dispatch(self, now: float, working: Collection[str]) -> dict[Queue, list[WorkBatch]]:
        """`working` names the devices that can be expected to score."""
        rate = sum(1 / queue.candidate_s for queue in self.queues)
        dispatched: dict[Queue, list[WorkBatch]] = {}
        # Queues take turns, unmeasured ones first, or the first few could take everything.
        turns = deque(sorted(self.queues, key=lambda queue: queue.measured_s or 0))
        while turns:
            queue = turns.popleft()
            if batch := self._next_batch(queue, now, rate, working):
                if not queue.batches:
                    queue.since = now + queue.round_trip_s
                queue.batches.append(batch)
                dispatched.setdefault(queue, []).append(batch)
                turns.append(queue)
        return dispatched

    def reported(self, queue: Queue, now: float) -> None:
        """Ends the queue's first batch. Each of the candidates is then `scored` or `failed`."""
        queue.batches.popleft()
        queue.since, queue.lagging = now, False

    def scored(self, index: int, score: float) -> bool:
        """Returns False if the candidate has a score already."""
        if index in self.scores:
            return False
        self.scores[index] = score
        return True

    def failed(self, index: int, device: str) -> None:
        self.failures.setdefault(index, []).append(device)
        self._requeue([index])

    def remove(self, queue: Queue, *, crashed: bool = False) -> None:
        self.queues.remove(queue)
        if crashed and queue.batches:
            self._suspects.update(first := queue.batches[0])
            if len(first) == 1 and not queue.lagging:
                self.failed(first[0], queue.device_key)
        self._requeue(index for batch in queue.batches for index in batch)
        queue.batches.clear()

    def give_up(self, working: Collection[str], proven: Collection[str]) -> int:
        """Ranks last the candidates that have failed twice, and returns how many they are.

        They must have failed on two `proven` devices, which score others, or on all `working` ones.
        """
        before = self.unscored
        for index in self._retries:
            devices = set(failures := self.failures.get(index, []))
            everywhere = len(failures) > 1 and devices.issuperset(working) and bool(working)
            if everywhere or len(devices.intersection(proven)) > 1:
                self.scored(index, WORST)
        self._retries = [index for index in self._retries if index not in self.scores]
        return before - self.unscored

    def _requeue(self, indices: Iterable[int]) -> None:
        self._retries += [i for i in indices if i not in self.scores and i not in self._retries]

    def _next_batch(
        self, queue: Queue, now: float, rate: float, working: Collection[str]
    ) -> WorkBatch:
        queued = sum(map(len, queue.batches))
        size = max(1, int(_BATCH_S / queue.candidate_s))
        ahead = math.ceil((1.5 * queue.round_trip_s + _JITTER_S) / queue.candidate_s)
        enough = size + ahead if queue.measured_s else 1
        share = self.unscored / queue.candidate_s / rate  # Its part of the rest, by its speed.
        if queued >= min(enough, share):
            return ()
        size = min(size, max(1, int(share) - queued))
        if batch := self._batch_of(self._retries, queue, size, working):
            self._retries = [index for index in self._retries if index not in batch]
            return batch
        if self._waiting:
            return tuple(self._waiting.popleft() for _ in range(min(size, len(self._waiting))))
        return () if queued else self._batch_of(self._stragglers(queue, now), queue, size, working)

    def _batch_of(
        self, indices: Iterable[int], queue: Queue, size: int, working: Collection[str]
    ) -> WorkBatch:
        batch: list[int] = []
        for index in indices:
            failed_on = set(self.failures.get(index, ()))
            try_elsewhere = queue.device_key in failed_on and not failed_on.issuperset(working)
            if index in self.scores or try_elsewhere or any(index in own for own in queue.batches):
                continue
            if index in self._suspects:
                return tuple(batch or [index])
            batch.append(index)
            if len(batch) == size:
                break
        return tuple(batch)

    def _stragglers(self, idle: Queue, now: float) -> Iterator[int]:
        """Yields others' candidates that the idle queue would score sooner, the latest first."""
        due: dict[int, list[float]] = {}
        for queue in self.queues:
            end, each_s = queue.since, queue.measured_s or idle.candidate_s
            if queue.batches and now > end + 2 * len(queue.batches[0]) * each_s + 5 * _JITTER_S:
                end = math.inf  # It is so late that it may have hung.
            for batch in queue.batches:
                end += len(batch) * each_s
                for index in batch:
                    due.setdefault(index, []).append(end)
        late = [i for i, ends in due.items() if len(ends) < _MAX_COPIES and i not in self.scores]
        late.sort(key=lambda index: -min(due[index]))
        for count, index in enumerate(late, 1):
            if now + idle.round_trip_s + count * idle.candidate_s + _JITTER_S >= min(due[index]):
                return
            yield index
