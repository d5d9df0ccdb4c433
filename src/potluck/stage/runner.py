"""The loops of a text generator's stages.

Every stage has a ModelRunner. `run_stage` takes a batch, computes it and passes it on. The last
stage, the Head, also runs the scheduler and the sampler, so that logits never leave its process.
"""

import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from typing import NamedTuple, NoReturn

import numpy as np
from msgspec.structs import replace

from potluck.core.errors import (
    ContextExceededError,
    DamagedTensorError,
    InvalidRequestError,
    PotluckError,
    UnavailableError,
)
from potluck.core.hardware import CPU
from potluck.core.memory import BATCH_ROWS
from potluck.core.requests import Logprob
from potluck.core.timing import RingCost, RoundTrip, StageTiming, Trace
from potluck.engine.stage import Stage
from potluck.engine.vocabulary import EmbeddingRows
from potluck.process.child import Inbox
from potluck.scheduler.costs import CostModel, ThroughputMeter
from potluck.scheduler.kv_cache import MIN_SAVED_TOKENS, KVCacheManager
from potluck.scheduler.pictures import key_and_row
from potluck.scheduler.protocol import Batch, Held
from potluck.scheduler.scheduler import Sampled, Scheduler
from potluck.scheduler.speculation import Speculator
from potluck.stage import protocol
from potluck.stage.clocks import ClockKeeper
from potluck.stage.drafters.base import TimedDrafter
from potluck.stage.drafters.model import DraftModel
from potluck.stage.drafters.states import BlockDrafter, ChainDrafter, StateDrafter
from potluck.stage.drafters.text import TextDrafter
from potluck.stage.links import Arrival, Links
from potluck.stage.pictures import Pictures
from potluck.stage.requests import TOKENS_ONLY, HeadRequest, HeadRequestTable, Preprocessor
from potluck.stage.sequences import Sequences
from potluck.stage.watchdog import Watchdog

_MAX_TRACED_ROUND_TRIPS = 20_000
_REPORT_EVERY_S = 0.5
_SPILL_AFTER_S = 5.0  # An idle ring saves its caches, so that they outlive a crash too.


class RunnerOutput(NamedTuple):
    """A batch that has been through this stage."""

    batch: Batch
    output: list[protocol.Tensor]  # Activations, or the logits. Empty if nothing was computed.
    timings: tuple[StageTiming, ...]
    states: Mapping[int, protocol.Tensor] = {}  # For a drafter, from this stage and earlier ones.
    held: tuple[Held, ...] = ()  # Their answers to a Load.


class ModelRunner:
    """Runs batches through one stage's layers, in the order of their numbers.

    It applies every batch's cache edits, even those of a cancelled one, so that all stages' caches
    follow the head's KVCacheManager. A missing number is an error, for they no longer would.
    """

    def __init__(
        self, setup: protocol.Setup, inbox: Inbox, outbox: protocol.Outbox, watchdog: Watchdog
    ) -> None:
        self.stage = Stage(setup.file, setup.options, outbox.report_loading)
        self.sequences = Sequences(self.stage, setup, watchdog.note_progress)
        self.position = setup.position
        waits_on_gpu = setup.options.cut and setup.options.device != CPU
        self._clocks = ClockKeeper(setup.options.device, inbox) if waits_on_gpu else None
        self._inbox, self._outbox = inbox, outbox
        self.links = Links(setup.position, None, inbox, outbox)
        self.queue: deque[Arrival] = deque()
        self._whole = setup.options.cut is None
        self._cancelled: set[int] = set()
        self._next_number = 0

    def bind(self, rebind: protocol.Rebind) -> None:
        """For a new placement, whose batches count from 0."""
        self.links.close()
        self.sequences.unbind()
        self.position = rebind.position
        self.queue.clear()
        self._cancelled.clear()
        self._next_number = 0
        self._outbox.bind(rebind.placement)
        self.links = Links(rebind.position, rebind.route, self._inbox, self._outbox)

    @property
    def next_rows(self) -> int:
        return len(self.queue[0][1].batch.tokens) if self.queue else 0

    def receive(self) -> Iterator[protocol.StageInput | None]:
        """Takes all that has arrived, after waiting for something unless a batch is queued.

        It gives what is not about batches, and None where another thread has only woken this one.
        """
        if self._clocks and not self.queue and self._inbox.empty():
            self._clocks.tick()
        for arrived_s, envelope in self._inbox.take(wait=not self.queue):
            message = protocol.read_message(envelope, protocol.STAGE_INPUTS) if envelope else None
            match message:
                case protocol.Forward():
                    self.queue += self.links.in_order((arrived_s, message, envelope))
                case protocol.CancelBatches():
                    self.cancel_batches(message.numbers)
                case protocol.Offer():
                    self.links.dial(message)
                case protocol.FallBack():
                    self.links.fall_back()
                case protocol.SetCap():
                    self.sequences.set_cap(message.cap_bytes)
                case protocol.Save():
                    self.sequences.save_leftovers()
                    self._outbox.to_node(protocol.Saved())
                case _:
                    yield message
        if not self.queue:
            self.queue += self.links.overdue()

    def cancel_batches(self, numbers: list[int]) -> None:
        self._cancelled.update(number for number in numbers if number >= self._next_number)

    def run_next(self) -> RunnerOutput:
        arrived_s, forward, envelope = self.queue.popleft()
        batch = forward.batch
        if batch.number != self._next_number:
            raise UnavailableError(
                f"Batch {self._next_number} was lost on its way round the ring. Ask again."
            )
        self._next_number += 1
        started_s = time.perf_counter()
        answers = [self.sequences.apply(edit, self.position) for edit in batch.edits]
        cancelled = batch.number in self._cancelled
        self._cancelled.discard(batch.number)
        skips = batch.skips[self.position :]
        if skips and skips[0]:
            output = [] if all(skips[1:2]) else self.sequences.replay(batch)
            return RunnerOutput(batch, output, forward.timings)
        if cancelled or not (batch.picture or (batch.tokens if self._whole else forward.tensors)):
            held = *forward.held, *(answer for answer in answers if answer)
            return RunnerOutput(batch, [], forward.timings, held=held)
        tensors = protocol.read_tensors(envelope, forward.tensors) if envelope else []
        count = len(tensors) - len(forward.states)
        states = dict(zip(forward.states, tensors[count:], strict=True))
        received = [*map(protocol.widen, tensors[:count])]
        output = self.sequences.forward(batch, received)
        timing = StageTiming(started_s - arrived_s, time.perf_counter() - started_s)
        if self._clocks:
            self._clocks.note_batch()
        return RunnerOutput(batch, output, (*forward.timings, timing), states | self.stage.states)


def run_stage(
    setup: protocol.Setup, inbox: Inbox, outbox: protocol.Outbox, watchdog: Watchdog
) -> NoReturn:
    """The loop of any stage but the last. It reads the whole inbox before each batch, so that a
    cancellation overtakes the batches that are queued."""
    runner = ModelRunner(setup, inbox, outbox, watchdog)
    outbox.bind(setup.placement)
    while True:
        for message in runner.receive():
            if isinstance(message, protocol.Rebind):
                watchdog.expect(message.cost.stages[message.position], setup.options.context)
                runner.bind(message)
        if runner.queue:
            oldest = runner.queue[0][1].oldest
            watchdog.start(runner.next_rows)
            batch, output, timings, states, held = runner.run_next()
            watchdog.stop()
            tensors = [protocol.narrow(tensor, setup.activations) for tensor in output]
            states = {name: protocol.narrow(each, "bf16") for name, each in states.items()}
            runner.links.forward(runner.position + 1, batch, timings, tensors, oldest, states, held)


class Head:
    """The last stage of a text generator, where each batch starts and ends its round trip.

    It sends the embeddings of the scheduler's next batch to the first stage. When the batch comes
    back, it computes its own layers, has the scheduler sample, and sends the tokens to their
    clients. A head that is the whole model puts its batches straight into its own queue.
    """

    def __init__(
        self,
        setup: protocol.Setup,
        head: protocol.HeadSetup,
        inbox: Inbox,
        outbox: protocol.Outbox,
        watchdog: Watchdog,
    ) -> None:
        self._watchdog = watchdog
        self._setup = setup
        self._head = head
        self._inbox = inbox
        self._outbox = outbox
        self._runner = ModelRunner(setup, inbox, outbox, watchdog)
        self._vocabulary = self._runner.stage.vocabulary
        self._embeddings = EmbeddingRows(head.embedding_matrix) if head.embedding_matrix else None
        self._draft, self._draft_failure = None, None
        try:
            self._draft = self._open_drafter(head.draft)
        except PotluckError as error:
            if isinstance(error, DamagedTensorError) or (head.draft and head.draft.named):
                self._runner.stage.close()  # After damage the process loads everything again.
                raise
            self._draft_failure = str(error)
        reader = self._open_projector(head.projector) if head.projector else None
        self._pictures = reader if isinstance(reader, Pictures) else None
        self._preprocessor = Preprocessor(self._vocabulary, head.trained_context, inbox, reader)
        self._requests = HeadRequestTable(self._preprocessor, outbox, self._on_request_end)
        self._idle_timer = threading.Timer(_SPILL_AFTER_S, self._note_idle)
        self._has_been_idle = threading.Event()
        self._bind(protocol.Rebind(setup.placement, setup.position, head.cost))

    def run(self) -> NoReturn:
        while True:
            for message in self._runner.receive():
                self._receive(message)
            self._watchdog.start(self._runner.next_rows)  # The draft model may hang too.
            samples = self._finish_batch() if self._runner.queue else []
            self._cancel_batches()
            # The ring gets its next batch first, and the clients their tokens before any further
            # batch, which may take drafting.
            sent = self._send_batch()
            for sampled in samples:
                self._send_output(sampled)
            while sent:
                sent = self._send_batch()
            if time.perf_counter() >= self._report_due_s:
                self._report_status()
            while not self._runner.queue and self._inbox.empty() and self._scheduler.draft_ahead():
                pass
            if not self._runner.queue and self._inbox.empty():
                self._scheduler.prepare_samples(self._vocabulary.size)
            self._watchdog.stop()

    def _open_drafter(self, setup: protocol.DraftSetup | None) -> TimedDrafter | None:
        options = self._setup.options
        if options.reader and (setup or options.mtp):
            context = self._runner.stage.open_drafter(setup.file if setup else None)
            return (BlockDrafter if options.reader.kind == "dflash" else ChainDrafter)(context)
        if setup and setup.through_text:
            return TextDrafter(DraftModel(setup), self._vocabulary)
        return DraftModel(setup, self._vocabulary.size) if setup else None

    def _open_projector(self, path: str) -> Pictures | PotluckError:
        """Text is served without it."""
        try:
            projector = self._runner.stage.open_projector(path)
        except PotluckError as error:
            return error
        return Pictures(projector, BATCH_ROWS, lambda: self._inbox.post(b""))

    def _bind(self, rebind: protocol.Rebind) -> None:
        """Starts afresh as the head of that placement. The weights stay."""
        head, options, cost = self._head, self._setup.options, rebind.cost
        self._costs = CostModel(cost)
        self._watchdog.expect(cost.stages[-1], options.context)
        speculator = Speculator(self._costs, self._draft, replays=options.recurrent)
        self._speculator = speculator if head.speculate else None
        self._cache = KVCacheManager(options.context, options.slots, rollback=head.rollback)
        self._scheduler = Scheduler(
            self._cache,
            self._costs,
            self._speculator,
            self._vocabulary.is_end,
            self._is_encoded,
            self._runner.sequences.find_saved,
        )
        self._meter = ThroughputMeter()
        self._measured: RingCost | None = None
        self._sent_s: deque[float] = deque()  # When each in-flight batch was sent.
        self._report_due_s = 0.0
        self._requests.clear()
        self._runner.bind(rebind)

    # Requests come in.

    def _receive(self, message: protocol.StageInput | None) -> None:
        if message is None:  # The preprocessor may have finished with a request.
            for request in self._requests.take_preprocessed():
                self._submit(request)
            if self._has_been_idle.is_set() and not self._requests.by_id:
                self._cache.spill_all()
            self._has_been_idle.clear()
            for id, error in self._pictures.failures() if self._pictures else ():
                self._scheduler.cancel(id)
                self._requests.refuse(id, error)
        elif isinstance(message, protocol.StartRequest):
            self._start(message)
        elif isinstance(message, protocol.StopRequest):
            self._scheduler.cancel(message.request)
            self._requests.remove(message.request)
        elif isinstance(message, protocol.Rebind):
            self._bind(message)

    def _start(self, start: protocol.StartRequest) -> None:
        if (request := self._requests.add(start)) is None:
            return
        request.speculation_at_start = self._speculation_totals()
        self._report_status()
        if start.task in ("generate", *TOKENS_ONLY):
            self._preprocessor.submit(request)
        else:
            why = "This model writes text, and gives no embeddings. Choose an embedding model."
            self._requests.refuse(start.request, InvalidRequestError(why))

    def _submit(self, request: HeadRequest) -> None:
        start, tokens = request.start, request.tokens
        try:
            work = start.generation, start.output_tokens, request.grammar
            ending = self._scheduler.submit(start.request, tokens, *work, start.resumed)
        except PotluckError as error:
            length = len(tokens) if isinstance(error, ContextExceededError) else None
            self._requests.refuse(start.request, error, length)
            return
        self._outbox.to_client(start.client, protocol.Accepted(start.request, len(tokens)))
        self._report_due_s = 0.0
        if ending:
            self._send_output(ending)

    # Batches go round.

    def _is_encoded(self, id: str, token: int) -> bool:
        assert self._pictures
        key, _ = key_and_row(token)
        return self._pictures.is_encoded(id, key, *self._requests.by_id[id].tiles[key])

    def _send_batch(self) -> bool:
        batch = self._scheduler.next_batch()
        if batch is None:
            return False
        if self._pictures and batch.tokens and batch.tokens[0] < 0:
            batch = replace(batch, picture=self._pictures.rows(batch.tokens[0], len(batch.tokens)))
        self._sent_s.append(time.perf_counter())
        if self._embeddings is None:
            self._runner.queue.append((self._sent_s[-1], protocol.Forward(batch, (), ()), b""))
            return True
        # It may have only cache edits, or rows that the first stage holds.
        has_text = batch.tokens and not (batch.picture or any(batch.skips[:1]))
        rows = [self._embeddings.rows(batch.tokens)] if has_text else []
        narrowed = [protocol.narrow(each, self._setup.activations) for each in rows]
        self._runner.links.forward(0, batch, (), narrowed, batch.number + 1 - len(self._sent_s))
        if len(self._sent_s) == 1:
            self._runner.links.note_progress(more_in_flight=True)
        return True

    def _finish_batch(self) -> list[Sampled]:
        batch, logits, timings, states, held = self._runner.run_next()
        trip = RoundTrip(self._sent_s.popleft(), time.perf_counter(), len(batch.tokens), timings)
        self._costs.observe(
            trip, more_in_flight=bool(self._sent_s), depth=max(batch.positions, default=0)
        )
        self._runner.links.note_progress(more_in_flight=bool(self._sent_s))
        for request in self._requests.by_id.values():
            is_traced = request.start.generation.trace and trip.rows
            if is_traced and len(request.round_trips) < _MAX_TRACED_ROUND_TRIPS:
                request.round_trips.append(trip)
        if logits and isinstance(self._draft, StateDrafter):
            self._show_states(self._draft, batch, states)
        alone = len(self._scheduler.running) == 1
        samples = self._scheduler.complete(batch.number, logits[0] if logits else None, held)
        if samples and not batch.skips:
            self._meter.record(trip, len(samples), alone=alone)
        return samples

    def _show_states(
        self, drafter: StateDrafter, batch: Batch, states: Mapping[int, protocol.Tensor]
    ) -> None:
        """A drafter follows the oldest request."""
        names, running = self._runner.stage.state_names, self._scheduler.running
        slot = running[0].slot if running and not running[0].has_pictures else None
        if slot and slot.index in batch.slots and states.keys() >= set(names):
            first = batch.slots.index(slot.index)
            rows = slice(first, first + batch.slots.count(slot.index))
            joined = np.hstack([protocol.widen(states[name][rows]) for name in names])
            drafter.observe(running[0].id, batch.positions[first], batch.tokens[rows], list(joined))

    def _cancel_batches(self) -> None:
        if numbers := self._scheduler.cancel_batches():
            self._runner.cancel_batches(numbers)
            for position in range(self._runner.position):
                self._outbox.to_stage(position, protocol.CancelBatches(numbers))

    # Tokens and reports go out.

    def _send_output(self, sampled: Sampled) -> None:
        id, request = sampled.request, self._requests.by_id[sampled.request]
        if sampled.index == len(request.start.output_tokens):
            self._outbox.to_client(request.start.client, protocol.Cached(id, sampled.cached))
            self._report_due_s = 0.0
        output = None if sampled.token is None else self._detokenize(sampled, sampled.token)
        if sampled.failure:
            self._requests.finish(protocol.Refused(id, sampled.failure, None))
        elif sampled.finish:
            length, trace = sampled.index + (output is not None), self._trace(request)
            self._requests.finish(protocol.Finished(id, length, output, sampled.finish, trace))
        elif output:
            self._outbox.to_client(request.start.client, output)

    def _detokenize(self, sampled: Sampled, token: int) -> protocol.TokenOutput:
        name = self._vocabulary.name
        shown = self._vocabulary.piece(token)
        text = shown or name(token)
        logprob = None
        if logprobs := sampled.logprobs:
            top = tuple(Logprob(name(other), value) for other, value in logprobs.top_logprobs)
            logprob = Logprob(text, logprobs.logprob, top)
        return protocol.TokenOutput(sampled.request, sampled.index, token, text, not shown, logprob)

    def _trace(self, request: HeadRequest) -> Trace | None:
        if not request.start.generation.trace:
            return None
        now, then = self._speculation_totals(), request.speculation_at_start
        totals = now[0] - then[0], now[1] - then[1], now[2] - then[2], now[3] - then[3]
        return Trace(self._outbox.placement, tuple(request.round_trips), *totals)

    def _speculation_totals(self) -> tuple[int, int, float, int]:
        """The last four fields of a Trace, since this placement began."""
        if (speculator := self._speculator) is None:
            return 0, 0, 0.0, 0
        drafting_s = self._draft.total_s if self._draft else 0.0
        return speculator.sent, speculator.accepted, drafting_s, speculator.runner_ups_accepted

    def _on_request_end(self, id: str) -> None:
        if self._pictures:
            self._pictures.forget(id)
        self._report_due_s = 0.0
        if not self._requests.by_id:
            self._meter.reset()
            self._measured = self._costs.measured()
            if self._cache.used >= MIN_SAVED_TOKENS:
                self._idle_timer.cancel()
                self._idle_timer = threading.Timer(_SPILL_AFTER_S, self._note_idle)
                self._idle_timer.start()

    def _note_idle(self) -> None:
        self._has_been_idle.set()
        self._inbox.post(b"")

    def _report_status(self) -> None:
        now_s = time.perf_counter()
        self._report_due_s = now_s + _REPORT_EVERY_S
        activity = self._meter.read(
            now_s,
            prompt_tokens=self._scheduler.prefill_rows,
            held_tokens=self._cache.used,
            waiting=len(self._scheduler.waiting),
        )
        self._requests.report(
            activity, self._draft.failure if self._draft else self._draft_failure, self._measured
        )
