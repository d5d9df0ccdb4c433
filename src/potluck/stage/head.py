"""The last stage, which also runs the scheduler, so that logits never leave its process."""

import time
from collections import Counter, deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

import msgspec

from potluck.core.errors import ContextExceededError, PotluckError
from potluck.core.requests import Logprob
from potluck.core.timing import RingCost, RoundTrip, Trace
from potluck.engine.stage import EmbeddingRows
from potluck.process.child import Parent
from potluck.scheduler.costs import CostModel, ThroughputMeter
from potluck.scheduler.kv_cache import KVCacheManager
from potluck.scheduler.protocol import Batch
from potluck.scheduler.scheduler import Sampled, Scheduler
from potluck.scheduler.speculation import Speculator
from potluck.stage import protocol
from potluck.stage.draft_model import DraftModel
from potluck.stage.preprocessing import Prepared, Preprocessor, Progress
from potluck.stage.runner import ModelRunner, narrow

_MAX_TRACED_LAPS = 20_000
_REPORT_EVERY_S = 0.5

_Incoming = (
    protocol.Rebind | protocol.Forward | protocol.StartRequest | protocol.StopRequest | Progress
)


@dataclass
class _Asker:
    start: protocol.StartRequest
    totals: tuple[int, int, float]  # The speculation counters when it arrived.
    laps: list[RoundTrip] = field(default_factory=list)


class Head:
    def __init__(self, setup: protocol.Setup, head: protocol.HeadSetup, parent: Parent) -> None:
        self._setup = setup
        self._parent = parent
        self._layers = ModelRunner(setup, parent)
        self._vocabulary = self._layers.stage.vocabulary
        self._embeddings = None
        if table := head.table:
            self._embeddings = EmbeddingRows(
                Path(table.path), table.offset, table.type, setup.width, table.count, table.scale
            )
        self._draft = DraftModel(head.draft, self._vocabulary.size) if head.draft else None
        self._head = head
        self._askers: dict[str, _Asker] = {}
        self._sent_s: deque[float] = deque()
        self._report_due_s = 0.0
        self._intake = Preprocessor(self._vocabulary, setup.options.context, parent)
        self._decode = msgspec.msgpack.Decoder(_Incoming)

    def _begin(self, placement: str, position: int, cost: RingCost) -> None:
        """Starts afresh as the head of that placement. The weights stay."""
        head, options = self._head, self._setup.options
        self._setup = msgspec.structs.replace(self._setup, placement=placement, position=position)
        self._costs = CostModel(cost)
        self._speculator = Speculator(self._costs, self._draft) if head.speculate else None
        self._cache = KVCacheManager(options.context, options.slots, can_trim=head.can_trim)
        self._scheduler = Scheduler(
            self._cache, self._costs, self._speculator, self._vocabulary.is_end
        )
        self._meter = ThroughputMeter()
        self._report_due_s = 0.0
        for request in list(self._askers):
            self._forget(request)
        self._sent_s.clear()
        self._layers.reset()
        self._parent.send(protocol.Ready(placement))

    def run(self) -> NoReturn:
        self._begin(self._setup.placement, self._setup.position, self._head.cost)
        while True:
            for arrived_s, body in self._parent.inbox.take(wait=not self._layers.queue):
                self._receive(arrived_s, self._decode.decode(body))
            drawn = self._finish_batch() if self._layers.queue else []
            self._withdraw()
            # The ring gets its next batch first; the clients hear before any more are drafted.
            sent = self._send_batch()
            for token in drawn:
                self._report(token)
            while sent:
                sent = self._send_batch()
            if time.perf_counter() >= self._report_due_s:
                self._report_load()
            while self._is_idle() and self._scheduler.use_pause():
                pass

    def _is_idle(self) -> bool:
        return not self._layers.queue and self._parent.inbox.empty()

    def _receive(self, arrived_s: float, message: _Incoming) -> None:
        if isinstance(message, protocol.Forward):
            self._layers.queue.append((arrived_s, message))
        elif isinstance(message, protocol.Rebind):
            self._begin(message.placement, message.position, message.cost)
        elif isinstance(message, protocol.StartRequest):
            if message.request not in self._askers:
                self._askers[message.request] = _Asker(message, self._totals())
                self._report_load()
                self._intake.submit(message)
        elif isinstance(message, protocol.StopRequest):
            if message.request in self._askers:
                self._scheduler.cancel(message.request)
                self._forget(message.request)
        elif isinstance(outcome := self._intake.advance(message), Prepared):
            self._submit(outcome)
        elif outcome:
            self._end(outcome)

    def _submit(self, prepared: Prepared) -> None:
        start, tokens, grammar = prepared
        accepted = protocol.Accepted(start.request, len(tokens))
        if start.task == "count":
            self._end(accepted)
            return
        try:
            ending = self._scheduler.submit(
                start.request, tokens, start.generation, start.output_tokens, grammar=grammar
            )
        except PotluckError as error:
            length = len(tokens) if isinstance(error, ContextExceededError) else None
            self._end(protocol.Refused(start.request, error.failure(), length))
            return
        self._tell(accepted)
        self._report_due_s = 0.0
        if ending:
            self._report(ending)

    def _finish_batch(self) -> list[Sampled]:
        batch, logits, visits = self._layers.run_next()
        lap = RoundTrip(self._sent_s.popleft(), time.perf_counter(), len(batch.tokens), visits)
        self._costs.observe(lap, followed=bool(self._sent_s))
        for asker in self._askers.values():
            if asker.start.generation.trace and lap.rows and len(asker.laps) < _MAX_TRACED_LAPS:
                asker.laps.append(lap)
        drawn = self._scheduler.complete(batch.number, logits)
        if drawn:
            self._meter.note(lap, len(drawn))
        return drawn

    def _withdraw(self) -> None:
        if numbers := self._scheduler.cancel_batches():
            self._layers.cancel_batches(numbers)
            body = protocol.encode(protocol.CancelBatches(numbers))
            for position in range(self._setup.position):
                self._parent.send(protocol.ForStage(position, body))

    def _send_batch(self) -> bool:
        batch = self._scheduler.next_batch()
        if batch is None:
            return False
        self._sent_s.append(time.perf_counter())
        frame = protocol.Forward(batch, self._embed(batch), ())
        if self._embeddings is None:
            self._layers.queue.append((self._sent_s[-1], frame))
        else:
            self._parent.send(protocol.ForStage(0, protocol.encode(frame)))
        return True

    def _embed(self, batch: Batch) -> bytes:
        if self._embeddings is None or not batch.tokens:
            return b""
        return narrow(self._embeddings.rows(batch.tokens), self._setup.activations)

    def _report(self, drawn: Sampled) -> None:
        asker = self._askers[drawn.request]
        if drawn.index == len(asker.start.output_tokens):
            self._tell(protocol.Cached(drawn.request, drawn.cached))
            self._report_due_s = 0.0
        piece = None if drawn.token is None else self._piece(drawn, drawn.token)
        if drawn.failure:
            self._end(protocol.Refused(drawn.request, drawn.failure, None))
        elif drawn.finish:
            length = drawn.index + (piece is not None)
            self._end(
                protocol.Finished(drawn.request, length, piece, drawn.finish, self._trace(asker))
            )
        elif piece:
            self._tell(piece)

    def _piece(self, drawn: Sampled, token: int) -> protocol.TokenOutput:
        name = self._vocabulary.name
        shown = self._vocabulary.piece(token)
        text = shown or name(token)
        logprob = None
        if drawn.odds:
            rivals = tuple(Logprob(name(rival), value) for rival, value in drawn.odds.top_logprobs)
            logprob = Logprob(text, drawn.odds.own, rivals)
        return protocol.TokenOutput(drawn.request, drawn.index, token, text, not shown, logprob)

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

    def _tell(self, answer: protocol.Response) -> None:
        client = self._askers[answer.request].start.client
        self._parent.send(protocol.ForClient(client, answer.request, protocol.encode(answer)))

    def _end(self, last: protocol.Response) -> None:
        self._tell(last)
        self._forget(last.request)

    def _forget(self, request: str) -> None:
        del self._askers[request]
        self._intake.forget(request)
        self._report_due_s = 0.0
        if not self._askers:
            self._meter.rest()

    def _report_load(self) -> None:
        now_s = time.perf_counter()
        self._report_due_s = now_s + _REPORT_EVERY_S
        activity = self._meter.read(
            now_s,
            prompt_tokens=self._scheduler.prompt_rows,
            held_tokens=self._cache.used,
            waiting=len(self._scheduler.waiting),
        )
        requests = Counter(asker.start.client for asker in self._askers.values())
        self._parent.send(protocol.HeadStatus(requests, activity))
