"""Running the ring's batches on one stage's layers."""

import time
from collections import deque
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from potluck.core.errors import UnavailableError
from potluck.core.timing import Visit
from potluck.engine.stage import Stage
from potluck.node import wire
from potluck.node.worker.activations import unpack
from potluck.node.worker.parent import Parent
from potluck.scheduler.batch import Batch, Trim


class Result(NamedTuple):
    batch: Batch
    output: NDArray[np.float32] | None  # Hidden rows or logits; None if nothing was computed.
    visits: tuple[Visit, ...]


class Layers:
    def __init__(self, setup: wire.Setup, parent: Parent) -> None:
        self.stage = Stage(
            Path(setup.path), setup.options, lambda fraction: parent.send(wire.Loading(fraction))
        )
        self.queue: deque[tuple[float, wire.Frame]] = deque()
        self._setup = setup
        self._withdrawn: set[int] = set()
        self._expected = 0

    def reset(self) -> None:
        """For a new placement, whose batches count from 0."""
        self.stage.clear()
        self.queue.clear()
        self._withdrawn.clear()
        self._expected = 0

    def withdraw(self, numbers: list[int]) -> None:
        self._withdrawn.update(number for number in numbers if number >= self._expected)

    def run_next(self) -> Result:
        arrived_s, frame = self.queue.popleft()
        batch = frame.batch
        if batch.number != self._expected:
            raise UnavailableError(
                f"Batch {self._expected} was lost on its way round the ring. Ask again."
            )
        self._expected += 1
        started_s = time.perf_counter()
        for edit in batch.edits:
            if isinstance(edit, Trim):
                self.stage.trim(edit.slot, edit.keep)
            else:
                self.stage.copy(edit.source, edit.target, edit.length)
        withdrawn = batch.number in self._withdrawn
        self._withdrawn.discard(batch.number)
        whole = self._setup.options.whole
        if withdrawn or not (batch.tokens if whole else frame.hidden):
            return Result(batch, None, frame.visits)
        inputs = (
            np.array(batch.tokens, np.int32)
            if whole
            else unpack(frame.hidden, self._setup.activations).reshape(-1, self._setup.width)
        )
        output = self.stage.forward(batch.slots, batch.positions, inputs, batch.outputs)
        visit = Visit(started_s - arrived_s, time.perf_counter() - started_s)
        return Result(batch, output, (*frame.visits, visit))
