"""A stage that isn't the head: take a batch, compute it, pass it on."""

import time
from collections import deque
from pathlib import Path
from typing import NamedTuple, NoReturn

import msgspec
import numpy as np
from numpy.typing import NDArray

from potluck.core.errors import UnavailableError
from potluck.core.plan import Activations
from potluck.core.timing import StageTiming
from potluck.engine.stage import Stage
from potluck.process.child import Parent
from potluck.scheduler.protocol import Batch, Trim
from potluck.stage import protocol


def narrow(rows: NDArray[np.float32], precision: Activations) -> bytes:
    if precision == "f32":
        return rows.tobytes()
    bits = rows.view(np.uint32)
    to_nearest_even = bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)
    return (to_nearest_even >> 16).astype(np.uint16).tobytes()


def widen(data: bytes, precision: Activations) -> NDArray[np.float32]:
    if precision == "f32":
        return np.frombuffer(data, np.float32)
    return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32)


class Result(NamedTuple):
    batch: Batch
    output: NDArray[np.float32] | None  # Hidden rows or logits; None if nothing was computed.
    visits: tuple[StageTiming, ...]


class ModelRunner:
    def __init__(self, setup: protocol.Setup, parent: Parent) -> None:
        self.stage = Stage(
            Path(setup.path),
            setup.options,
            lambda fraction: parent.send(protocol.Loading(fraction)),
        )
        self.queue: deque[tuple[float, protocol.Forward]] = deque()
        self._setup = setup
        self._withdrawn: set[int] = set()
        self._expected = 0

    def reset(self) -> None:
        """For a new placement, whose batches count from 0."""
        self.stage.clear()
        self.queue.clear()
        self._withdrawn.clear()
        self._expected = 0

    def cancel_batches(self, numbers: list[int]) -> None:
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
            else widen(frame.hidden, self._setup.activations).reshape(-1, self._setup.width)
        )
        output = self.stage.forward(batch.slots, batch.positions, inputs, batch.outputs)
        visit = StageTiming(started_s - arrived_s, time.perf_counter() - started_s)
        return Result(batch, output, (*frame.visits, visit))


def relay(setup: protocol.Setup, parent: Parent) -> NoReturn:
    layers = ModelRunner(setup, parent)
    decode = msgspec.msgpack.Decoder(
        protocol.Forward | protocol.CancelBatches | protocol.Rebind
    ).decode
    position = setup.position
    parent.send(protocol.Ready(setup.placement))
    while True:
        for arrived_s, body in parent.inbox.take(wait=not layers.queue):
            message = decode(body)
            if isinstance(message, protocol.CancelBatches):
                layers.cancel_batches(message.numbers)
            elif isinstance(message, protocol.Rebind):
                position = message.position
                layers.reset()
                parent.send(protocol.Ready(message.placement))
            else:
                layers.queue.append((arrived_s, message))
        if layers.queue:
            batch, output, visits = layers.run_next()
            hidden = b"" if output is None else narrow(output, setup.activations)
            frame = protocol.Forward(batch, hidden, visits)
            parent.send(protocol.ForStage(position + 1, protocol.encode(frame)))
