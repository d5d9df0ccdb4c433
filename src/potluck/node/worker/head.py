"""The last stage, which also runs the scheduler, so that logits never leave its process."""

import time
from collections import Counter, deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

import msgspec

from potluck.core.errors import ContextExceededError, PotluckError
from potluck.core.timing import Lap, RingCost, Trace
from potluck.engine.embeddings import Embeddings
from potluck.node import wire
from potluck.node.worker.activations import pack
from potluck.node.worker.draft import DraftModel
from potluck.node.worker.layers import Layers
from potluck.node.worker.parent import Parent
from potluck.node.worker.tokeniser import Tokenised, Tokeniser
from potluck.scheduler.batch import Batch
from potluck.scheduler.cache import Cache
from potluck.scheduler.costs import Costs
from potluck.scheduler.request import Drawn
from potluck.scheduler.scheduler import Scheduler
from potluck.scheduler.speculation import Speculator

_MAX_TRACED_LAPS = 20_000

_Incoming = wire.Rebind | wire.Frame | wire.Start | wire.Stop | Tokenised | wire.Refused


@dataclass
class _Asker:
    start: wire.Start
    totals: tuple[int, int, float]  # The speculation counters when it arrived.
    pieces: int = 0
    laps: list[Lap] = field(default_factory=list)


class Head:
    def __init__(self, setup: wire.Setup, head: wire.HeadSetup, parent: Parent) -> None:
        self._setup = setup
        self._parent = parent
        self._layers = Layers(setup, parent)
        self._vocabulary = self._layers.stage.vocabulary
        self._embeddings = None
        if table := head.table:
            self._embeddings = Embeddings(
                Path(table.path), table.offset, table.type, setup.width, table.count, table.scale
            )
        self._draft = DraftModel(head.draft, self._vocabulary.size) if head.draft else None
        self._head = head
        self._askers: dict[str, _Asker] = {}
        self._sent_s: deque[float] = deque()
        self._tokeniser = Tokeniser(self._vocabulary, setup.options.context, parent)
        self._decode = msgspec.msgpack.Decoder(_Incoming)

    def _begin(self, placement: str, position: int, cost: RingCost) -> None:
        """Starts afresh as the head of that placement. The weights stay."""
        head, options = self._head, self._setup.options
        self._setup = msgspec.structs.replace(self._setup, placement=placement, position=position)
        self._costs = Costs(cost)
        self._speculator = Speculator(self._costs, self._draft) if head.speculate else None
        cache = Cache(options.context, options.slots, can_trim=head.can_trim)
        self._scheduler = Scheduler(cache, self._costs, self._speculator, self._vocabulary.is_end)
        for request in list(self._askers):
            self._forget(request)
        self._sent_s.clear()
        self._layers.reset()
        self._parent.send(wire.Ready(placement))

    def run(self) -> NoReturn:
        self._begin(self._setup.placement, self._setup.position, self._head.cost)
        while True:
            for arrived_s, body in self._parent.take(wait=not self._layers.queue):
                self._receive(arrived_s, self._decode.decode(body))
            drawn = self._finish_batch() if self._layers.queue else []
            self._withdraw()
            # The ring gets its next batch first; the clients hear before any more are drafted.
            sent = self._send_batch()
            for token in drawn:
                self._report(token)
            while sent:
                sent = self._send_batch()

    def _receive(self, arrived_s: float, message: _Incoming) -> None:
        if isinstance(message, wire.Frame):
            self._layers.queue.append((arrived_s, message))
        elif isinstance(message, wire.Rebind):
            self._begin(message.placement, message.position, message.cost)
        elif isinstance(message, wire.Start):
            self._askers[message.request] = _Asker(message, self._totals())
            self._report_load()
            self._tokeniser.submit(message)
        elif message.request not in self._askers:
            pass  # It ended while this message was on its way.
        elif isinstance(message, wire.Stop):
            self._scheduler.cancel(message.request)
            self._forget(message.request)
        elif isinstance(message, wire.Refused):
            self._tell(message)
            self._forget(message.request)
        else:
            self._submit(message.request, message.tokens)

    def _submit(self, request: str, tokens: list[int]) -> None:
        try:
            self._scheduler.submit(request, tokens, self._askers[request].start.generation)
        except PotluckError as error:
            length = len(tokens) if isinstance(error, ContextExceededError) else None
            self._tell(wire.Refused(request, error.failure(), length))
            self._forget(request)
        else:
            self._tell(wire.Accepted(request, len(tokens)))

    def _finish_batch(self) -> list[Drawn]:
        batch, logits, visits = self._layers.run_next()
        lap = Lap(self._sent_s.popleft(), time.perf_counter(), len(batch.tokens), visits)
        self._costs.observe(lap)
        for asker in self._askers.values():
            if asker.start.generation.trace and lap.rows and len(asker.laps) < _MAX_TRACED_LAPS:
                asker.laps.append(lap)
        return self._scheduler.complete(batch.number, logits)

    def _withdraw(self) -> None:
        if numbers := self._scheduler.withdraw():
            self._layers.withdraw(numbers)
            body = wire.encode(wire.Withdraw(numbers))
            for position in range(self._setup.position):
                self._parent.send(wire.ForStage(position, body))

    def _send_batch(self) -> bool:
        batch = self._scheduler.next_batch()
        if batch is None:
            return False
        self._sent_s.append(time.perf_counter())
        frame = wire.Frame(batch, self._embed(batch), ())
        if self._embeddings is None:
            self._layers.queue.append((self._sent_s[-1], frame))
        else:
            self._parent.send(wire.ForStage(0, wire.encode(frame)))
        return True

    def _embed(self, batch: Batch) -> bytes:
        if self._embeddings is None or not batch.tokens:
            return b""
        return pack(self._embeddings.rows(batch.tokens), self._setup.activations)

    def _report(self, drawn: Drawn) -> None:
        asker = self._askers[drawn.request]
        if not asker.pieces:
            self._tell(wire.Cached(drawn.request, drawn.cached))
        piece = None
        if drawn.token is not None:
            text = self._vocabulary.piece(drawn.token)
            piece = wire.Piece(drawn.request, asker.pieces, drawn.token, text, False, None)
            asker.pieces += 1
        if drawn.finish:
            trace = self._trace(asker)
            self._tell(wire.Finished(drawn.request, asker.pieces, piece, drawn.finish, trace))
            self._forget(drawn.request)
        elif piece:
            self._tell(piece)

    def _trace(self, asker: _Asker) -> Trace | None:
        if not asker.start.generation.trace:
            return None
        now, then = self._totals(), asker.totals
        laps = tuple(asker.laps)
        return Trace(
            self._setup.placement, laps, now[0] - then[0], now[1] - then[1], now[2] - then[2]
        )

    def _totals(self) -> tuple[int, int, float]:
        if self._speculator is None:
            return 0, 0, 0.0
        drafting_s = self._draft.total_s if self._draft else 0.0
        return self._speculator.sent, self._speculator.accepted, drafting_s

    def _tell(self, answer: wire.Answer) -> None:
        client = self._askers[answer.request].start.client
        self._parent.send(wire.ForClient(client, answer.request, wire.encode(answer)))

    def _forget(self, request: str) -> None:
        del self._askers[request]
        self._tokeniser.forget(request)
        self._report_load()

    def _report_load(self) -> None:
        self._parent.send(wire.Busy(Counter(a.start.client for a in self._askers.values())))
