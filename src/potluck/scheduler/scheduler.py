"""One placement's state machine: batching, the prefix cache and speculation.

A request's rows are of two kinds. *Prompt* rows only fill the cache. A *step* is the row of its
last token, or of a guess after it, and returns logits. The prompt's last token is a step like any
other, so a first run and a cached one compute it alike.

Invariants:
- Batches return in the order sent, each exactly once, computed or withdrawn.
- A live step that returns is at its request's last position: a wrong guess disowns all after it.
- A batch is withdrawn only when nothing in it matters, and a trim of its rows follows it.
- A draw depends on nothing but the request and its tokens, so any head can carry an answer on.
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
from potluck.core.memory import BATCH_ROWS, OUTPUT_ROWS
from potluck.core.requests import FinishReason, Generation
from potluck.scheduler.costs import SMALL_BATCHES, TILE_ROWS, CostModel
from potluck.scheduler.kv_cache import KVCacheManager, Slot, common_length
from potluck.scheduler.protocol import Batch
from potluck.scheduler.sampling import Grammar, Logits, Logprobs, logprobs_of, sample
from potluck.scheduler.speculation import FIRST_LUCK, DraftToken, NgramProposer, Speculator

# JOINED: A request as the scheduler holds it, and what the scheduler reports of it.


@dataclass(eq=False)
class ScheduledRequest:
    id: str
    tokens: list[int]  # The prompt, then every token drawn. Never a guess.
    prompt_length: int
    limit: int  # The length at which it ends.
    generation: Generation
    grammar: Grammar | None = None  # It has read every token after the prompt.
    slot: Slot | None = None
    cached: int | None = None  # Tokens found in the cache when it was first admitted.
    guesses: list[DraftToken] = field(default_factory=list)  # They follow `tokens`; sent or not.
    lookup: NgramProposer = field(default_factory=NgramProposer)
    draft_luck: float = FIRST_LUCK  # How often the draft model has lately been right here.
    drafted: int = 0  # The text's length, guesses included, when the draft model last answered.
    era: int = 0  # Raised to disown the steps in flight.
    served: int = -1  # The last batch that held a step of it.
    checkpoint: int | None = None  # Where to save recurrent state for a later request.

    @property
    def sent(self) -> int:
        """Positions that are in the cache or on their way there."""
        return len(self.slot.tokens) if self.slot else 0

    @property
    def unread(self) -> int:
        """Rows to send before the step that draws the next token."""
        return max(0, len(self.tokens) - 1 - self.sent)

    @property
    def output_tokens(self) -> int:
        """The answer's tokens so far, whichever head drew them."""
        return len(self.tokens) - self.prompt_length

    @property
    def finish(self) -> FinishReason | None:
        """Why no token may follow these, if none may."""
        if self.grammar and self.grammar.complete:
            return "stop"
        return "length" if len(self.tokens) >= self.limit else None


class Sampled(Struct, frozen=True):
    request: str
    index: int  # The answer's tokens before this one.
    token: int | None  # None where the answer ends without another.
    cached: int  # Of the prompt's tokens.
    finish: FinishReason | None
    logprobs: Logprobs | None = None
    failure: Failure | None = None  # Why the answer had to stop short.


# JOINED: Which requests hold a slot of the cache, and which wait for one.
# JOINED: The running requests' known tokens fit in the cache; the youngest is set aside when they don't.

MAX_WAITING = 64  # Beyond those that have a slot, or could have.
MAX_WAITING_RESUMED = 256  # Several replicas' answers may fall to one.
_HEADROOM = 16  # Cells kept for each running request, so that admitting one doesn't evict another.
_CHECKPOINT_BEFORE_END = 8  # A template often rewrites the last few tokens in the next turn.
_WORTH_SHARING = 8


class RequestQueue:
    def __init__(self, cache: KVCacheManager) -> None:
        self.running: list[ScheduledRequest] = []  # Oldest first.
        self.waiting: deque[ScheduledRequest] = deque()
        self._cache = cache
        self._may_admit = False  # Whether anything has changed since the queue was last stuck.
        self._just_read: list[ScheduledRequest] = []

    def find(self, request_id: str) -> ScheduledRequest | None:
        return next((r for r in [*self.running, *self.waiting] if r.id == request_id), None)

    def add(self, request: ScheduledRequest) -> None:
        """An answer that has begun goes before new ones, and before longer ones like it."""
        most = MAX_WAITING_RESUMED if request.output_tokens else MAX_WAITING
        if len(self.running) + len(self.waiting) >= len(self._cache.slots) + most:
            raise BusyError(f"{most} requests are already waiting. Try again shortly.")
        later = (
            place
            for place, other in enumerate(self.waiting)
            if request.output_tokens
            and (not other.output_tokens or len(other.tokens) > len(request.tokens))
        )
        self.waiting.insert(next(later, len(self.waiting)), request)
        self._may_admit = True

    def remove(self, request: ScheduledRequest) -> None:
        self._may_admit = True
        if request.slot is None:
            self.waiting.remove(request)
            return
        keep = request.slot.firm if self._cache.can_trim else request.sent
        self._cache.release(request.slot, keep if request.generation.cache_prompt else 0)
        self.running.remove(request)
        request.slot = None
        request.guesses.clear()
        request.era += 1

    def note_read(self, request: ScheduledRequest) -> None:
        """The last of its prompt rows are in the batch being made."""
        if self._cache.can_trim and request.generation.cache_prompt:
            self._just_read.append(request)

    def free_cells(self) -> int:
        owed = sum(max(0, len(request.tokens) - request.sent) for request in self.running)
        return self._cache.capacity - self._cache.pinned - owed

    def update(self) -> None:
        """Before a batch gets any rows, since a stage applies its edits first."""
        while self._just_read:
            self._share(self._just_read.pop())
        while self.free_cells() < 0:
            youngest = self.running[-1]
            self.remove(youngest)
            self.waiting.appendleft(youngest)
        if self._may_admit:
            self._admit()
        if not self._cache.can_trim:
            self._save_checkpoints()

    def _share(self, read: ScheduledRequest) -> None:
        """Requests that come together, as after a recovery, found none of each other's prompts."""
        if (source := read.slot) is None:
            return
        for request in self.running:
            if request.slot and request.unread and request.generation.cache_prompt:
                most = min(source.firm, len(request.tokens) - 1)
                length = common_length(source.tokens, request.tokens, most)
                if (saved := length - request.sent) >= _WORTH_SHARING:
                    self._cache.adopt(request.slot, source, length)
                    request.cached = min(length, (request.cached or 0) + saved)
                    self._may_admit = True

    def _admit(self) -> None:
        while self.waiting and len(self.running) < len(self._cache.slots):
            request = self.waiting[0]
            reusable = request.tokens[:-1] if request.generation.cache_prompt else []
            source, length = self._cache.match(reusable)
            needed = len(request.tokens) - (length if source and source.busy else 0)
            if self.running and needed + _HEADROOM * len(self.running) > self.free_cells():
                break
            request.slot = self._cache.acquire(source, length)
            if request.cached is None:
                request.cached = length
            checkpoint = request.prompt_length - _CHECKPOINT_BEFORE_END
            if reusable and not self._cache.can_trim and checkpoint >= max(length, 1):
                request.checkpoint = checkpoint
            self.running.append(self.waiting.popleft())
        self._may_admit = False

    def _save_checkpoints(self) -> None:
        for request in self.running:
            if request.slot and request.checkpoint == request.sent:
                self._cache.checkpoint(request.slot)
                request.checkpoint = None


_LONG_PROMPT = 4 * TILE_ROWS  # From here on, attention is a large part of reading it.


@dataclass
class _Flight:
    batch: Batch
    steps: list[tuple[ScheduledRequest, int]] = field(default_factory=list)  # With the era of each.
    reads_prompt: bool = False
    cancelled: bool = False

    @property
    def has_live_step(self) -> bool:
        return any(request.era == era for request, era in self.steps)


class Scheduler:
    def __init__(
        self,
        cache: KVCacheManager,
        costs: CostModel,
        speculator: Speculator | None,
        is_end: Callable[[int], bool],
    ) -> None:
        assert cache.can_trim or speculator is None
        self._admission = RequestQueue(cache)
        self.running = self._admission.running
        self.waiting = self._admission.waiting
        self.prefill_rows = 0  # Sent so far, each prompt's last included.
        self._cache = cache
        self._costs = costs
        self._speculator = speculator
        self._is_end = is_end
        self._flights: deque[_Flight] = deque()
        self._number = 0

    def submit(
        self,
        request_id: str,
        prompt: Sequence[int],
        generation: Generation,
        said: Sequence[int] = (),
        grammar: Grammar | None = None,
    ) -> Sampled | None:
        """The answer carries on after `said`, which `grammar` has read.

        If that is all of the answer already, its end is returned and nothing runs.
        """
        if self._admission.find(request_id):
            return None
        context, tokens = self._cache.capacity, [*prompt, *said]
        if not prompt:
            raise InvalidRequestError("The prompt is empty. Send a message with some text.")
        if len(prompt) >= context and not said:
            raise ContextExceededError(
                f"The prompt has {len(prompt):,} tokens and the context holds {context:,}."
            )
        wanted = len(prompt) + (generation.max_tokens or len(tokens) + context)
        request = ScheduledRequest(
            request_id, tokens, len(prompt), min(context, wanted), generation, grammar
        )
        if request.finish == "length" and context < len(tokens) < wanted:
            raise UnavailableError(
                f"The model was moved during the answer, and its context now holds {context:,} "
                f"tokens, too few for the {len(tokens):,} so far. Bring the missing machine back "
                "or shorten the chat, and ask again."
            )
        if said and request.finish:
            return Sampled(request_id, len(said), None, 0, request.finish)
        self._admission.add(request)
        self.prefill_rows += 1
        return None

    def cancel(self, request_id: str) -> None:
        if request := self._admission.find(request_id):
            self._admission.remove(request)

    def next_batch(self) -> Batch | None:
        """Call until it gives None, after anything else has been called."""
        self._admission.update()
        flight = _Flight(Batch(self._number, [], [], [], [], []))
        self._add_steps(flight)
        self._add_prompts(flight)
        flight.batch.edits.extend(self._cache.take_edits())
        if not flight.batch.tokens and not flight.batch.edits:
            return None
        self._number += 1
        self._flights.append(flight)
        return flight.batch

    def draft_ahead(self) -> bool:
        """Does a little for later batches. Call while it is True and nothing else is to be done."""
        if self._speculator is None or len(self.running) != 1 or self.running[0].unread:
            return False
        return self._speculator.draft_ahead(self.running[0])

    def cancel_batches(self) -> list[int]:
        """Numbers of batches in flight that stages need no longer compute."""
        stale = [
            flight
            for flight in self._flights
            if self._cache.can_trim
            and flight.steps
            and not (flight.cancelled or flight.reads_prompt or flight.has_live_step)
        ]
        for flight in stale:
            flight.cancelled = True
        return [flight.batch.number for flight in stale]

    def complete(self, number: int, logits: Logits | None) -> list[Sampled]:
        """Take a returned batch's logits, one row an output; None if it was not computed."""
        flight = self._flights.popleft()
        assert flight.batch.number == number
        drawn = []
        for index, (request, era) in enumerate(flight.steps):
            if request.era == era:
                assert logits is not None
                position = flight.batch.positions[flight.batch.outputs[index]]
                assert position == len(request.tokens) - 1
                drawn.append(self._advance(request, logits[index]))
        return drawn

    def _advance(self, request: ScheduledRequest, logits: Logits) -> Sampled:
        assert request.slot is not None
        generation, grammar, index = request.generation, request.grammar, request.output_tokens
        cached = min(request.cached or 0, request.prompt_length)
        try:
            allowed = grammar.allowed() if grammar else None
            token, _ = sample(
                logits, generation.sampling, request.tokens, request.prompt_length, allowed
            )
            if grammar:
                grammar.advance(token)
        except InvalidRequestError as error:
            self._admission.remove(request)
            return Sampled(request.id, index, None, cached, "stop", failure=error.failure())
        guessed = self._speculator is not None and self._speculator.settle(request, token)
        if not guessed:
            self._cache.trim(request.slot, len(request.tokens))
            request.era += 1
        request.slot.firm = len(request.tokens)
        request.tokens.append(token)
        if self._is_end(token) and (grammar or not generation.ignore_eos):
            self._admission.remove(request)
            return Sampled(request.id, index, None, cached, "stop")
        if finish := request.finish:
            self._admission.remove(request)
        chances = (
            None if generation.logprobs is None else logprobs_of(logits, token, generation.logprobs)
        )
        return Sampled(request.id, index, token, cached, finish, chances)

    def _add_steps(self, flight: _Flight) -> None:
        answering = [request for request in self.running if not request.unread]
        depth = self._costs.depth
        in_flight = sum(earlier.has_live_step for earlier in self._flights)
        if in_flight < depth:
            # Spread the requests over as many batches as the ring holds.
            share = min(OUTPUT_ROWS, math.ceil(len(answering) / depth))
            ready = [request for request in answering if request.sent < len(request.tokens)]
            for request in sorted(ready, key=lambda request: request.served)[:share]:
                self._add_step(flight, request, request.tokens[-1])
        has_slack = len(answering) == len(self.running) < max(2, depth) and not self.waiting
        if has_slack and flight.steps:
            self._add_guesses(flight, flight.steps[-1][0])
        elif has_slack and in_flight < self._costs.guess_depth:
            for request in sorted(answering, key=lambda request: request.served):
                if not flight.steps and request.sent >= len(request.tokens):
                    self._add_guesses(flight, request)

    def _add_guesses(self, flight: _Flight, request: ScheduledRequest) -> None:
        if self._speculator is None:
            return
        rows = len(flight.steps)
        room = min(max(SMALL_BATCHES) - rows, self._admission.free_cells())
        may_draft = request is self.running[0]  # The draft model follows one text.
        for token in self._speculator.guesses(request, rows, max(0, room), may_draft=may_draft):
            self._add_step(flight, request, token)

    def _add_step(self, flight: _Flight, request: ScheduledRequest, token: int) -> None:
        flight.batch.outputs.append(len(flight.batch.tokens))
        flight.steps.append((request, request.era))
        request.served = flight.batch.number
        self._add_rows(flight.batch, request, [token])

    def _add_prompts(self, flight: _Flight) -> None:
        reading = [request for request in self.running if request.unread]
        shared = len(reading) < len(self.running)
        depth = self._costs.depth if shared else self._costs.prompt_depth
        if not reading or sum(earlier.reads_prompt for earlier in self._flights) >= depth:
            return
        # Oldest first and shortest first by turns, so that neither kind starves. Answers that
        # have paused come before both, shortest first, which makes the median pause least.
        if self._number % 2:
            reading.sort(key=lambda request: request.unread)
        reading.sort(key=lambda request: request.unread if request.output_tokens else math.inf)
        total = sum(len(request.tokens) - (request.cached or 0) for request in reading)
        room = self._costs.chunk_rows(total, shared=shared)
        if not shared and len(reading[0].tokens) >= _LONG_PROMPT:
            # Whole tiles, with the odd rows first, where there is least to attend to.
            tiles = max(1, round(room / TILE_ROWS))
            room = (tiles - 1) * TILE_ROWS + (reading[0].unread % TILE_ROWS or TILE_ROWS)
        room = min(room, BATCH_ROWS - len(flight.steps))
        for request in reading:
            assert request.slot is not None
            end = min(request.sent + room, request.checkpoint or len(request.tokens) - 1)
            room -= end - request.sent
            self.prefill_rows += end - request.sent
            self._add_rows(flight.batch, request, request.tokens[request.sent : end])
            request.slot.firm = end
            if not request.unread:
                self._admission.note_read(request)
        flight.reads_prompt = True

    def _add_rows(self, batch: Batch, request: ScheduledRequest, tokens: Sequence[int]) -> None:
        assert request.slot is not None
        batch.slots.extend([request.slot.index] * len(tokens))
        batch.positions.extend(range(request.sent, request.sent + len(tokens)))
        batch.tokens.extend(tokens)
        self._cache.append(request.slot, tokens)
