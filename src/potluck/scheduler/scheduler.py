"""One placement's state machine: batching, the prefix cache and speculation.

A request's rows are of two kinds. *Prefill* rows only fill the cache. A *decode* row holds its last
token, or a draft token after that, and returns logits. The prompt's last token is a decode row like
any other, so a first run and a cached one compute it alike.

Invariants:
- Batches return in the order sent, each exactly once, computed or cancelled.
- A decode row is live while its request has the epoch that it was sent in. A rejected draft token
  starts a new epoch, so a live row that returns is at its request's last position.
- A batch is cancelled only when nothing in it matters, and a trim of its rows follows it.
- Recurrent state has a snapshot from the start of each batch with draft tokens. After a rejection
  it goes back to one, and the rows that were right since are *replayed* with the next decode row.
- A runner-up's row goes after the batch with the row before it, and no later than its request's
  next rows. So when it is found right, no row that precedes it in its batch can be cancelled.
- A batch with rows of a picture has no others. The cache is reused only up to the edge of a tile.
- A long request may start with a Load, and no batch follows that until it has returned. Stages that
  then hold less than others *catch up*, in batches that have no other request's rows.
- A sample depends only on the request and its tokens, so any head can resume a request.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from potluck.core.errors import (
    BusyError,
    ContextExceededError,
    Failure,
    InvalidRequestError,
    UnavailableError,
)
from potluck.core.memory import OUTPUT_ROWS
from potluck.core.requests import FinishReason, Generation
from potluck.scheduler import catch_up
from potluck.scheduler.costs import SMALL_BATCHES, TILE_ROWS, CostModel
from potluck.scheduler.kv_cache import KVCacheManager, Slot, common_length
from potluck.scheduler.pictures import end_of_run, outside_tiles
from potluck.scheduler.protocol import Batch, Held
from potluck.scheduler.sampling import Grammar, Logits, Logprobs, logprobs_of, prepare, sample
from potluck.scheduler.speculation import INITIAL_ACCEPTANCE, DraftToken, NgramProposer, Speculator

MAX_WAITING = 64  # Beyond those that have a slot, or could have.
MAX_WAITING_RESUMED = 256  # The requests of several lost replicas may all come to one head.
_HEADROOM = 16  # Cells kept for each running request, so that admitting one preempts no other.
_CHECKPOINT_BEFORE_END = 8  # A template often rewrites the last few tokens in the next turn.
_MIN_SHARED_TOKENS = 8  # Saving fewer isn't worth the cache edits.
_MIN_FORK_TOKENS = 128  # A checkpoint that would save fewer isn't worth a slot.
_LONG_PROMPT = 4 * TILE_ROWS  # From this length on, attention is a large part of a prefill.


@dataclass(eq=False)
class ScheduledRequest:
    """A request as the scheduler holds it, whether it runs or waits."""

    id: str
    tokens: list[int]  # The prompt, then every token sampled. It never holds a draft token.
    prompt_length: int
    limit: int  # The length at which it ends.
    generation: Generation
    grammar: Grammar | None = None  # It has consumed every token after the prompt.
    has_pictures: bool = False  # Then some tokens are negative, and no drafter can read them.
    slot: Slot | None = None  # None while it waits.
    cached: int | None = None  # Tokens found in the cache when it was first admitted.
    drafts: list[DraftToken] = field(default_factory=list)  # They follow `tokens`, sent or not.
    ngrams: NgramProposer = field(default_factory=NgramProposer)
    drafter_acceptance: float = INITIAL_ACCEPTANCE  # The draft model's recent rate on this text.
    drafter_length: int = 0  # The length, drafts included, that the draft model last continued.
    epoch: int = 0  # It is raised so that the results of in-flight decode rows are ignored.
    rejected_epoch: int = -1  # The last one that a rejected draft token ended.
    replays: bool = False  # Its unsent tokens go with its next decode row, and are no prefill.
    last_batch: int = -1  # The number of the last batch that held a decode row of it.
    runner_ups: dict[int, "_Decode"] = field(default_factory=dict)  # In flight, by position.
    # Where to keep copies of its slot for later requests, in a cache that can't go back far.
    checkpoints: list[int] = field(default_factory=list)
    may_load: bool = False  # It has just been admitted.
    starts: tuple[int, ...] = ()  # While stages catch up: the row from which each one computes.

    @property
    def sent(self) -> int:
        """Positions that are in the cache or on their way there."""
        return len(self.slot.tokens) if self.slot else 0

    @property
    def prefill_left(self) -> int:
        """Rows to send before the decode row that gives the next token. While stages catch up,
        that row counts if it is the only one."""
        return 0 if self.replays else max(bool(self.starts), len(self.tokens) - 1 - self.sent)

    @property
    def cells(self) -> int:
        return len(self.slot.cells) if self.slot else 0

    @property
    def output_length(self) -> int:
        """How many output tokens it has, whichever head sampled them."""
        return len(self.tokens) - self.prompt_length

    @property
    def finish(self) -> FinishReason | None:
        """Why no token may follow these, if none may."""
        if self.grammar and self.grammar.complete:
            return "stop"
        return "length" if len(self.tokens) >= self.limit else None


class Sampled(Struct, frozen=True):
    """A request's next token, or its end, or both."""

    request: str
    index: int  # How many output tokens come before this one.
    token: int | None  # None where the output ends without another.
    cached: int  # How many of the prompt's tokens were found in the cache.
    finish: FinishReason | None
    logprobs: Logprobs | None = None
    failure: Failure | None = None  # Why the request had to stop short.


class RequestQueue:
    """Decides which requests hold a slot of the cache, and which wait for one.

    After `update`, the known tokens of all running requests fit in the cache. When they outgrow it,
    the youngest request is preempted: it goes to the front of the queue, to be prefilled again.
    """

    def __init__(self, cache: KVCacheManager) -> None:
        self.running: list[ScheduledRequest] = []  # Oldest first.
        self.waiting: deque[ScheduledRequest] = deque()
        self._cache = cache
        self._may_admit = False  # Whether anything has changed since admission was last tried.
        self._just_prefilled: list[ScheduledRequest] = []

    def find(self, request_id: str) -> ScheduledRequest | None:
        return next((r for r in [*self.running, *self.waiting] if r.id == request_id), None)

    def add(self, request: ScheduledRequest, resumed: bool) -> None:
        """One that has output goes before those that have none, and before longer ones."""
        most = MAX_WAITING_RESUMED if resumed else MAX_WAITING
        if len(self.running) + len(self.waiting) >= len(self._cache.slots) + most:
            raise BusyError(f"{most} requests are already waiting. Try again shortly.")
        later = (
            place
            for place, other in enumerate(self.waiting)
            if request.output_length
            and (not other.output_length or len(other.tokens) > len(request.tokens))
        )
        self.waiting.insert(next(later, len(self.waiting)), request)
        self._may_admit = True

    def remove(self, request: ScheduledRequest) -> None:
        self._may_admit = True
        if request.slot is None:
            self.waiting.remove(request)
            return
        keep = request.slot.committed if self._cache.can_trim else len(request.tokens)
        self._cache.release(request.slot, keep if request.generation.cache_prompt else 0)
        self.running.remove(request)
        request.slot, request.replays, request.starts = None, False, ()
        request.drafts.clear()
        request.runner_ups.clear()
        request.checkpoints.clear()
        request.epoch += 1

    def note_prefilled(self, request: ScheduledRequest) -> None:
        """Call it when the request's last prefill rows are in the batch being made."""
        if self._cache.can_trim and request.generation.cache_prompt:
            self._just_prefilled.append(request)

    def free_cells(self) -> int:
        """What is left once every running request has sent the tokens that it has now."""
        owed = sum(max(0, len(request.tokens) - request.cells) for request in self.running)
        return self._cache.capacity - self._cache.pinned - owed

    def update(self) -> None:
        """Preempts and admits. Call it before a batch gets rows, since its edits apply first."""
        while self._just_prefilled:
            self._share(self._just_prefilled.pop())
        while self.free_cells() < 0:
            youngest = self.running[-1]
            self.remove(youngest)
            self.waiting.appendleft(youngest)
        if self._may_admit:
            self._admit()
        if self._cache.rollback is not None:
            self._save_checkpoints()

    def _share(self, prefilled: ScheduledRequest) -> None:
        """Shares a prompt with requests that were admitted before it was in the cache."""
        if (source := prefilled.slot) is None:
            return
        for request in self.running:
            if request.slot and request.prefill_left and request.generation.cache_prompt:
                most = min(source.committed, len(request.tokens) - 1)
                length = common_length(source.tokens, request.tokens, most)
                length = outside_tiles(request.tokens, length)
                saved = length - request.cells
                if saved >= _MIN_SHARED_TOKENS and length >= source.floor:
                    self._cache.adopt(request.slot, source, length)
                    request.checkpoints = [at for at in request.checkpoints if at >= length]
                    request.cached = min(length, (request.cached or 0) + saved)
                    request.starts = ()
                    self._may_admit = True

    def _admit(self) -> None:
        while self.waiting and self._cache.has_idle_slot:
            request = self.waiting[0]
            reusable = request.tokens[:-1] if request.generation.cache_prompt else []
            source, length = self._cache.match(reusable)
            while (whole := outside_tiles(request.tokens, length)) < length:
                source, length = self._cache.match(reusable[:whole])
            needed = len(request.tokens) - (length if source and source.busy else 0)
            if self.running and needed + _HEADROOM * len(self.running) > self.free_cells():
                break
            if reusable and self._cache.rollback is not None:
                request.checkpoints = self._checkpoints(request, length)
            request.slot = self._cache.acquire(source, length)
            request.may_load = request.generation.cache_prompt or request.output_length > 0
            if request.cached is None:
                request.cached = length
            self.running.append(self.waiting.popleft())
        self._may_admit = bool(self.waiting and self._cache.spares)  # Those soon free slots.

    def _checkpoints(self, request: ScheduledRequest, cached: int) -> list[int]:
        """Near the prompt's end, for its next turn. And where it parts from a cached prompt that
        couldn't be used, as after a system prompt, since a third is then likely to part there."""
        last = outside_tiles(request.tokens, request.prompt_length - _CHECKPOINT_BEFORE_END)
        fork = outside_tiles(request.tokens, self._cache.longest_shared(request.tokens))
        forks = [fork] if cached + _MIN_FORK_TOKENS <= fork < last else []
        return [*forks, last] if last >= max(cached, 1) else []

    def _save_checkpoints(self) -> None:
        for request in self.running:
            if request.slot and request.checkpoints[:1] == [request.sent]:
                self._cache.checkpoint(request.slot, is_fork=len(request.checkpoints) > 1)
                del request.checkpoints[0]


@dataclass
class _Decode:
    """A row that returns logits."""

    request: ScheduledRequest
    epoch: int  # In which it was sent. A runner-up that is found right moves to the next.

    @property
    def is_live(self) -> bool:
        return self.request.epoch == self.epoch


@dataclass
class _InFlightBatch:
    """A batch that has been sent and hasn't returned, with the requests that wait for it."""

    batch: Batch
    decodes: list[_Decode] = field(default_factory=list)  # One for each of its outputs.
    has_prefill: bool = False
    cancelled: bool = False

    @property
    def has_live_decode(self) -> bool:
        return any(decode.is_live for decode in self.decodes)

    def add_output(self, request: ScheduledRequest) -> _Decode:
        """The row that is added next will return logits."""
        self.batch.outputs.append(len(self.batch.tokens))
        self.decodes.append(decode := _Decode(request, request.epoch))
        request.last_batch = self.batch.number
        return decode


class Scheduler:
    """Makes the batches that keep a ring busy, and samples from the logits that come back.

    Its driver sends what `next_batch` gives, passes each returned batch to `complete`, and tells
    the stages what `cancel_batches` gives. A batch takes decode rows first, then draft tokens if
    the ring has time to spare, and then a prefill chunk.
    """

    def __init__(
        self,
        cache: KVCacheManager,
        costs: CostModel,
        speculator: Speculator | None,
        is_end: Callable[[int], bool],
        is_encoded: Callable[[str, int], bool] = lambda _request, _token: True,
        find_saved: Callable[[Sequence[int], int], int] | None = None,
    ) -> None:
        """A request's prefill waits at a picture's token until that `is_encoded`.

        `find_saved` takes tokens and how many of them are cached. It gives the length of a saved
        sequence that has more of them, or 0. Without it nothing is ever loaded.
        """
        self._find_saved = find_saved
        self._has_leftovers = True  # Until the stages say that they have none.
        self._loading: tuple[int, ScheduledRequest, Slot] | None = None  # With its batch's number.
        self._is_encoded = is_encoded
        self._queue = RequestQueue(cache)
        self.running = self._queue.running
        self.waiting = self._queue.waiting
        self.prefill_rows = 0  # All that were sent, counting each prompt's last token too.
        self._cache = cache
        self._costs = costs
        self._speculator = speculator
        self._is_end = is_end
        self._in_flight: deque[_InFlightBatch] = deque()
        self._number = 0

    def submit(
        self,
        request_id: str,
        prompt: Sequence[int],
        generation: Generation,
        output_tokens: Sequence[int] = (),
        grammar: Grammar | None = None,
        resumed: bool = False,
    ) -> Sampled | None:
        """Queues a request, which resumes after `output_tokens`. `grammar` has consumed those.

        If they are the whole output already, its end is returned and nothing runs.
        """
        if self._queue.find(request_id):
            return None
        context, tokens = self._cache.capacity, [*prompt, *output_tokens]
        if not prompt:
            raise InvalidRequestError("The prompt is empty. Send a message with some text.")
        if len(prompt) >= context and not output_tokens:
            raise ContextExceededError(
                f"The prompt has {len(prompt):,} tokens and the context holds {context:,}."
            )
        wanted = len(prompt) + (generation.max_tokens or len(tokens) + context)
        request = ScheduledRequest(
            request_id, tokens, len(prompt), min(context, wanted), generation, grammar
        )
        request.has_pictures = min(prompt) < 0
        if request.finish == "length" and context < len(tokens) < wanted:
            raise UnavailableError(
                f"The model was moved during the answer, and its context now holds {context:,} "
                f"tokens, too few for the {len(tokens):,} so far. Bring the missing machine back "
                "or shorten the chat, and ask again."
            )
        if output_tokens and request.finish:
            return Sampled(request_id, len(output_tokens), None, 0, request.finish)
        self._queue.add(request, resumed or bool(output_tokens))
        self.prefill_rows += 1
        return None

    def cancel(self, request_id: str) -> None:
        if request := self._queue.find(request_id):
            self._queue.remove(request)

    def next_batch(self) -> Batch | None:
        """After any other call, call this until it gives None."""
        if self._loading:
            return None
        self._queue.update()
        entry = _InFlightBatch(Batch(self._number, [], [], [], [], []))
        if not self._start_load():
            self._add_decodes(entry)
            self._add_prefills(entry)
        entry.batch.edits.extend(self._cache.take_edits())
        if not entry.batch.tokens and not entry.batch.edits:
            return None
        self._number += 1
        self._in_flight.append(entry)
        return entry.batch

    def draft_ahead(self) -> bool:
        """Drafts one token for a later batch. An idle head calls it until it gives False."""
        if self._speculator is None or len(self.running) != 1 or self.running[0].prefill_left:
            return False
        return not self.running[0].has_pictures and self._speculator.draft_ahead(self.running[0])

    def prepare_samples(self, vocabulary: int) -> None:
        """Does what of a lone request's next sample needs no logits. An idle head calls it."""
        if len(self.running) == 1:
            request = self.running[0]
            prepare(request.generation.sampling, request.output_length, vocabulary)

    def cancel_batches(self) -> list[int]:
        """The numbers of in-flight batches that stages need no longer compute."""
        stale = [
            entry
            for entry in self._in_flight
            if entry.decodes
            and not (entry.cancelled or entry.has_prefill or entry.has_live_decode)
            # Recurrent state keeps the rows of a request that has ended.
            and (
                self._cache.can_trim
                or all(d.request.rejected_epoch == d.epoch for d in entry.decodes)
            )
        ]
        for entry in stale:
            entry.cancelled = True
        return [entry.batch.number for entry in stale]

    def complete(
        self, number: int, logits: Logits | None, held: Sequence[Held] = ()
    ) -> list[Sampled]:
        """Samples from a returned batch. `logits` has a row an output, or is None if cancelled."""
        entry = self._in_flight.popleft()
        assert entry.batch.number == number
        if self._loading and self._loading[0] == number:
            self._finish_load(*self._loading[1:], held)
        samples = []
        for index, decode in enumerate(entry.decodes):
            if decode.is_live:
                assert logits is not None
                position = entry.batch.positions[entry.batch.outputs[index]]
                assert position == len(decode.request.tokens) - 1
                samples.append(self._sample(decode.request, logits[index]))
        return samples

    def _start_load(self) -> bool:
        for request in self.running:
            may_load, request.may_load = request.may_load, False
            is_long = request.prefill_left >= catch_up.MIN_LOADED_TOKENS
            if not (may_load and is_long and self._find_saved):
                continue
            assert request.slot is not None
            if len(self.running) > 1 and self._queue.free_cells() < request.sent:
                continue  # It would no longer share the cells that it has.
            is_private = not request.generation.cache_prompt
            saved = 0 if is_private else self._find_saved(request.tokens, request.sent)
            if saved or self._has_leftovers:
                self._cache.load(request.slot, request.tokens, saved, is_private=is_private)
                self._loading = self._number, request, request.slot
                return True
        return False

    def _finish_load(self, request: ScheduledRequest, slot: Slot, held: Sequence[Held]) -> None:
        self._loading, self._has_leftovers = None, any(stage.has_leftovers for stage in held)
        if not any(stage.loaded for stage in held):
            return
        if request.slot is None:  # It was cancelled meanwhile.
            self._cache.rewind(slot, (), [0] * len(held), 0)
            return
        starts = catch_up.starts(held, request.tokens)
        floor = max(stage.floor * (start > 0) for stage, start in zip(held, starts, strict=True))
        self._cache.rewind(slot, request.tokens, starts, floor)
        request.starts = starts if max(starts) > request.sent else ()
        request.checkpoints = [at for at in request.checkpoints if at >= max(starts)]
        request.cached = request.sent

    def _sample(self, request: ScheduledRequest, logits: Logits) -> Sampled:
        assert request.slot is not None
        generation, grammar, index = request.generation, request.grammar, request.output_length
        cached = min(request.cached or 0, request.prompt_length)
        try:
            allowed = grammar.allowed() if grammar else None
            token = sample(
                logits, generation.sampling, request.tokens, request.prompt_length, allowed
            ).token
            if grammar:
                grammar.advance(token)
        except InvalidRequestError as error:
            self._queue.remove(request)
            return Sampled(request.id, index, None, cached, "stop", failure=error.failure())
        self._verify(request, token)
        request.replays = request.sent < len(request.tokens)
        request.slot.committed = min(request.sent, len(request.tokens))
        request.tokens.append(token)
        self._cache.settle(request.slot, min(request.sent, len(request.tokens)))
        if self._is_end(token) and (grammar or not generation.ignore_eos):
            self._queue.remove(request)
            return Sampled(request.id, index, None, cached, "stop")
        if finish := request.finish:
            self._queue.remove(request)
        logprobs = (
            None if generation.logprobs is None else logprobs_of(logits, token, generation.logprobs)
        )
        return Sampled(request.id, index, token, cached, finish, logprobs)

    def _verify(self, request: ScheduledRequest, token: int) -> None:
        """Keeps the rows in flight that follow from the token just sampled, and no others."""
        assert request.slot is not None
        slot, position = request.slot, len(request.tokens)
        accepted = self._speculator is not None and self._speculator.verify(request, token)
        if runner_up := request.runner_ups.pop(position, None):
            runner_up.epoch = -1
        if accepted:
            return
        request.rejected_epoch, request.epoch = request.epoch, request.epoch + 1
        request.runner_ups.clear()
        if self._speculator and runner_up and slot.branches[position].tokens == [token]:
            self._speculator.note_runner_up_accepted()
            self._cache.take_branch(slot, position)
            runner_up.epoch = request.epoch
        else:
            self._cache.trim(slot, position)

    def _add_decodes(self, entry: _InFlightBatch) -> None:
        decoding = [request for request in self.running if not request.prefill_left]
        depth = self._costs.depth
        live = sum(earlier.has_live_decode for earlier in self._in_flight)
        if live < depth:
            # Spread the requests over as many batches as the ring holds.
            share = min(OUTPUT_ROWS, math.ceil(len(decoding) / depth))
            ready = [request for request in decoding if request.sent < len(request.tokens)]
            for request in sorted(ready, key=lambda request: request.last_batch)[:share]:
                self._add_rows(entry.batch, request, request.tokens[request.sent : -1])
                self._add_decode(entry, request, request.tokens[-1])
                request.replays = False
        # Draft tokens only fill time that no request's own rows could use.
        has_slack = len(decoding) == len(self.running) < max(2, depth) and not self.waiting
        if has_slack and entry.decodes:
            self._add_drafts(entry, entry.decodes[-1].request)
        elif has_slack and live < self._costs.draft_depth:
            for request in sorted(decoding, key=lambda request: request.last_batch):
                if not entry.decodes and request.sent >= len(request.tokens):
                    self._add_drafts(entry, request)
                    self._add_runner_ups(entry, request)

    def _add_drafts(self, entry: _InFlightBatch, request: ScheduledRequest) -> None:
        if self._speculator is None or request.has_pictures:
            return
        assert request.slot is not None
        cache, rows = self._cache, len(entry.batch.tokens)
        room = max(0, min(max(SMALL_BATCHES) - rows, self._queue.free_cells()))
        if cache.rollback:  # Every row in flight may have to be taken back.
            room = min(room, max(0, request.slot.committed + cache.rollback - request.sent))
        elif not (cache.can_trim or cache.has_spare):
            return
        oldest = request is self.running[0]  # The draft model follows one text.
        tokens = self._speculator.propose(request, rows, room, use_drafter=oldest)
        if tokens and not cache.can_trim:
            cache.snapshot(request.slot, request.sent - entry.batch.slots.count(request.slot.index))
        for token in tokens:
            self._add_decode(entry, request, token)

    def _add_runner_ups(self, entry: _InFlightBatch, request: ScheduledRequest) -> None:
        slot, cache, batch = request.slot, self._cache, entry.batch
        assert slot is not None
        if self._speculator is None or cache.rollback is not None:
            return
        before = next(e.batch for e in reversed(self._in_flight) if slot.index in e.batch.slots)
        first = max(before.positions[before.slots.index(slot.index)] + 1, len(request.tokens))
        end = request.sent - max(0, len(batch.tokens) - 1)
        for position in range(first, end):
            if position in request.runner_ups:
                continue
            token = self._speculator.runner_up(request, position, len(batch.tokens))
            if token is not None and self._queue.free_cells() > 0 and cache.has_spare:
                self._speculator.note_runner_up_sent()
                request.runner_ups[position] = entry.add_output(request)
                batch.slots.append(cache.branch(slot, position, token))
                batch.positions.append(position)
                batch.tokens.append(token)

    def _add_decode(self, entry: _InFlightBatch, request: ScheduledRequest, token: int) -> None:
        entry.add_output(request)
        self._add_rows(entry.batch, request, [token])

    def _add_prefills(self, entry: _InFlightBatch) -> None:
        prefilling = [request for request in self.running if request.prefill_left]
        shared = len(prefilling) < len(self.running)
        depth = self._costs.depth if shared else self._costs.prefill_depth
        if not prefilling or sum(earlier.has_prefill for earlier in self._in_flight) >= depth:
            return
        # Batches take the oldest and the shortest prompt by turns, so that neither starves. Resumed
        # and preempted requests come before both, shortest first, for the least median pause.
        if self._number % 2:
            prefilling.sort(key=lambda request: request.prefill_left)
        prefilling.sort(key=lambda r: r.prefill_left if r.output_length else math.inf)
        total = sum(len(request.tokens) - (request.cached or 0) for request in prefilling)
        room = self._costs.chunk_rows(total, shared=shared)
        if not shared and len(prefilling[0].tokens) >= _LONG_PROMPT:
            # Chunks are whole tiles. The odd rows go first, where there is least to attend to.
            tiles = max(1, round(room / TILE_ROWS))
            room = (tiles - 1) * TILE_ROWS + (prefilling[0].prefill_left % TILE_ROWS or TILE_ROWS)
        room = min(room, self._costs.batch_rows - len(entry.batch.tokens))
        for request in prefilling:
            assert request.slot is not None
            most, first = room, request.tokens[request.sent]
            goes_alone = first < 0 or bool(request.starts)
            if goes_alone and entry.batch.tokens:
                continue
            if first < 0:
                if not self._is_encoded(request.id, first):
                    continue
                most = self._costs.batch_rows
            stops = *request.checkpoints[:1], *(at for at in request.starts if at > request.sent)
            end = min(request.sent + most, len(request.tokens) - 1, *stops)
            entry.batch.skips.extend(request.sent < start for start in request.starts)
            if request.starts and request.sent == len(request.tokens) - 1:
                self._add_decode(entry, request, request.tokens[-1])
            else:
                if request.has_pictures:
                    end = end_of_run(request.tokens, request.sent, end)
                room -= end - request.sent
                self.prefill_rows += end - request.sent
                self._add_rows(entry.batch, request, request.tokens[request.sent : end])
                request.slot.committed = end
            if request.sent >= max(request.starts, default=0):
                request.starts = ()
            if not request.prefill_left:
                self._queue.note_prefilled(request)
            entry.has_prefill = True
            if goes_alone:
                break

    def _add_rows(self, batch: Batch, request: ScheduledRequest, tokens: Sequence[int]) -> None:
        assert request.slot is not None
        batch.slots.extend([request.slot.index] * len(tokens))
        batch.positions.extend(range(request.sent, request.sent + len(tokens)))
        batch.tokens.extend(tokens)
        if tokens and not request.generation.cache_prompt:
            batch.private.append(request.slot.index)
        self._cache.append(request.slot, tokens)
