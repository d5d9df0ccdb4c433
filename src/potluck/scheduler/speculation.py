"""Which draft tokens to send for a request, and how many.

A draft token never changes the output: it only lets a row start before its token is known, and an
accepted one saves a round trip. A *same-batch* draft joins the batch of the row before it, which
slows that batch whether or not it is accepted. A *pipelined* draft starts a batch of its own, and
fills stages and links that would otherwise be idle. Where those are idle even so, the draft model's
second choice, its *runner-up*, is sent too. That makes the draft tokens a tree.

Draft tokens come from the request's grammar, which forces some tokens and rules others out, from
n-grams of its own text, and from a draft model.
"""

import bisect
import contextlib
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from potluck.core.errors import InvalidRequestError
from potluck.scheduler.costs import SMALL_BATCHES, CostModel
from potluck.scheduler.sampling import Grammar, Logits, sample

if TYPE_CHECKING:
    from potluck.scheduler.scheduler import ScheduledRequest

INITIAL_ACCEPTANCE = 0.8  # Of the draft model on a new request. It is high, so that it is tried.
_MAX_UNVERIFIED = 24  # Draft tokens of one request.
_LONGEST_MATCH = 12
_NGRAM_LENGTHS = (6, 3, 1)
# The draft model's tokens fall into classes by their margin over its second choice, in logits.
# Each class starts with the acceptance probability below, and then learns its own.
_MARGINS = (0.25, 0.5, 1.0, 1.5, 2.0, 3.0, 4.5, 6.0)
_ACCEPTANCE_BY_MARGIN = (0.35, 0.4, 0.5, 0.62, 0.7, 0.85, 0.95, 0.98, 0.99)
_RUNNER_UP_SHARE = 0.45  # Of rejections, those where the runner-up is right. It is learnt too.
_BRANCH_S = 4e-7  # For each token before it: a stage's time to make a branch and to drop it.
_SURE_PROBABILITY = 0.85  # The draft model isn't asked where a free draft is likelier than this.
_MIN_PROBABILITY = 0.1  # A run of free drafts ends once it is less likely than this.
_MAX_AHEAD = 2  # Draft tokens that an idle head makes before any batch needs them.
_MIN_AHEAD_PROBABILITY = 0.3  # It does so only if the drafts before them are this likely.
_MIN_GAIN = 0.03  # Of a round trip. Smaller gains are within the error of the costs.
_MAX_LAG_TOKENS = 8  # A draft model that has missed more tokens than this has fallen behind.


class DraftToken(NamedTuple):
    """A token proposed for a position that hasn't been sampled yet."""

    token: int
    probability: float  # That it is accepted, if the draft tokens before it are.
    margin_class: int | None = None  # None unless the draft model proposed it.
    runner_up: int | None = None


class NgramProposer:
    """Proposes the token that last followed the same n-gram in a request's own text."""

    def __init__(self) -> None:
        self._next_position: dict[tuple[int, ...], int] = {}
        self._indexed = 1

    def propose(self, tokens: Sequence[int], drafted: Sequence[int]) -> tuple[int, int] | None:
        """A token to follow `tokens` and `drafted`, and how many tokens matched before it.

        `tokens` may only grow between calls.
        """
        for position in range(self._indexed, len(tokens)):
            for length in _NGRAM_LENGTHS:
                if length <= position:
                    self._next_position[tuple(tokens[position - length : position])] = position
        self._indexed = len(tokens)
        tail = [*tokens[-_LONGEST_MATCH:], *drafted][-_LONGEST_MATCH:]
        for length in _NGRAM_LENGTHS:
            found = self._next_position.get(tuple(tail[-length:]))
            if found is not None:
                matched, limit = 0, min(found, len(tail))
                while matched < limit and tokens[found - 1 - matched] == tail[-1 - matched]:
                    matched += 1
                return tokens[found], matched
        return None


class Drafter(Protocol):
    """A small model with the target's vocabulary."""

    @property
    def decode_s(self) -> float: ...

    def logits(self, tokens: Sequence[int]) -> Logits | None:
        """For the token after `tokens`. None while it is still catching up, or if it can't."""


class _Choice(NamedTuple):
    """A number of draft tokens to send, and the time that they are expected to save."""

    gain_s: float
    drafts: int


class Speculator:
    """Gives each batch the number of draft tokens that is expected to save the most time.

    It weighs the ring's measured costs against acceptance probabilities, which it learns from each
    verified token. Drafts from a grammar or an n-gram are free to make, so the draft model is run,
    one token at a time, only while it promises more than they do.
    """

    def __init__(self, costs: CostModel, drafter: Drafter | None, *, replays: bool = False) -> None:
        """`replays` says that a rejection makes the earlier rows of its batch run again."""
        self._costs = costs
        self._replays = replays
        self._drafter = drafter
        self._acceptance_by_match = [length / (length + 3) for length in range(_LONGEST_MATCH + 1)]
        self._acceptance_by_margin = list(_ACCEPTANCE_BY_MARGIN)
        self._runner_up_by_margin = [_RUNNER_UP_SHARE] * len(_ACCEPTANCE_BY_MARGIN)
        self.sent = 0
        self.accepted = self.runner_ups_accepted = 0

    def propose(
        self, request: "ScheduledRequest", rows: int, room: int, *, use_drafter: bool
    ) -> list[int]:
        """At most `room` tokens to send from `request.sent` on, in a batch that has `rows`."""
        try:
            return self._propose(request, rows, room, self._drafter if use_drafter else None)
        except InvalidRequestError:  # The grammar failed on a path that the output may not take.
            return []

    def _propose(
        self, request: "ScheduledRequest", rows: int, room: int, drafter: Drafter | None
    ) -> list[int]:
        in_flight = request.sent - len(request.tokens)
        room = min(room, _MAX_UNVERIFIED - in_flight, request.limit - 1 - request.sent)
        if self._costs.sizes.needs_single:
            room = 0 if self._costs.shares_cores else min(room, 1 - rows)
        prefix = math.prod(draft.probability for draft in request.drafts[:in_flight])
        while True:
            made = request.drafts[in_flight:]
            free = [*made, *self._free_drafts(request, room - len(made))]
            choice = self._best([draft.probability for draft in free[:room]], prefix, rows, room)
            if drafter is None or len(made) >= room:
                break
            expected = [draft.probability for draft in made]
            expected += [request.drafter_acceptance] * (room - len(made))
            # Catching up costs more than trying a batch size that may be cheaper is worth.
            caught_up = len(request.tokens) - request.drafter_length <= _MAX_LAG_TOKENS
            with_drafter = self._best(expected, prefix, rows, len(made), optimistic=caught_up)
            if with_drafter.drafts <= len(made) or with_drafter.gain_s <= choice.gain_s:
                break
            draft = self._model_draft(request, drafter, free[len(made) : len(made) + 1])
            if draft is None:
                break
            request.drafts.append(draft)
        request.drafts += free[len(made) : choice.drafts]
        self.sent += choice.drafts
        return [draft.token for draft in free[: choice.drafts]]

    def runner_up(self, request: "ScheduledRequest", position: int, rows: int) -> int | None:
        """The second choice for a draft token in flight, if it should join a batch of `rows`.

        If it is right, the token after it is known about a round trip sooner. That helps only if
        the draft model would have got that token wrong, since it is otherwise on its way as soon.
        """
        costs, (*earlier, draft) = self._costs, request.drafts[: position + 1 - len(request.tokens)]
        if draft.margin_class is None or draft.runner_up is None or rows + 1 not in SMALL_BATCHES:
            return None
        prefix = math.prod(each.probability for each in earlier)
        right = prefix * (1 - draft.probability) * self._runner_up_by_margin[draft.margin_class]
        saved_s = (1 - request.drafter_acceptance) * (costs.round_trip_s - costs.bottleneck_s)
        if rows:
            before_s, after_s = (costs.extra_s(n, optimistic=False) for n in (rows, rows + 1))
            cost_s = max(0.0, after_s - before_s)
        else:
            cost_s = (1 - right) * costs.wasted_share * costs.bottleneck_s
        return draft.runner_up if right * saved_s > cost_s + _BRANCH_S * position else None

    def note_runner_up_sent(self) -> None:
        self.sent += 1

    def note_runner_up_accepted(self) -> None:
        self.accepted += 1
        self.runner_ups_accepted += 1

    def draft_ahead(self, request: "ScheduledRequest") -> bool:
        """Makes one draft token for a later batch, while the head is idle. False if it won't."""
        known = len(request.tokens) + len(request.drafts)
        if (
            self._drafter is None
            or self._costs.slack_s < self._drafter.decode_s
            or not 0 <= known - request.sent < _MAX_AHEAD
            or known >= request.limit - 1
            or math.prod(draft.probability for draft in request.drafts) <= _MIN_AHEAD_PROBABILITY
        ):
            return False
        with contextlib.suppress(InvalidRequestError):
            if draft := self._model_draft(request, self._drafter, self._free_drafts(request, 1)):
                request.drafts.append(draft)
                return True
        return False

    def verify(self, request: "ScheduledRequest", token: int) -> bool:
        """Whether the token just sampled is the first draft token. Call it before adding it."""
        # An n-gram's proposal can be judged even if it was never sent.
        if match := request.ngrams.propose(request.tokens, []):
            _learn(self._acceptance_by_match, match[1], accepted=match[0] == token)
        draft = request.drafts.pop(0) if request.drafts else None
        accepted = draft is not None and draft.token == token
        if draft and draft.margin_class is not None:
            _learn(self._acceptance_by_margin, draft.margin_class, accepted=accepted)
            request.drafter_acceptance += 0.08 * (accepted - request.drafter_acceptance)
            if not accepted:
                is_second = draft.runner_up == token
                _learn(self._runner_up_by_margin, draft.margin_class, accepted=is_second)
        else:  # The estimate drifts back, so that an unused draft model is tried again.
            request.drafter_acceptance += 0.02 * (INITIAL_ACCEPTANCE - request.drafter_acceptance)
        if not accepted:
            request.drafts.clear()
        self.accepted += accepted and request.sent > len(request.tokens)
        return accepted

    def _free_drafts(self, request: "ScheduledRequest", most: int) -> list[DraftToken]:
        """What the grammar forces or an n-gram proposes, to follow the request's drafts."""
        drafted = [draft.token for draft in request.drafts]
        grammar = _after(request.grammar, drafted) if request.grammar and most > 0 else None
        found: list[DraftToken] = []
        forced: list[int] = []
        all_accepted = 1.0
        while len(found) < most and all_accepted > _MIN_PROBABILITY:
            if grammar and (forced := forced[1:] or grammar.forced()):
                draft = DraftToken(forced[0], 1.0)
            elif match := request.ngrams.propose(request.tokens, drafted):
                draft = DraftToken(match[0], self._acceptance_by_match[match[1]])
            else:
                break
            if grammar and not _goes_on(grammar, draft.token):
                break
            found.append(draft)
            drafted.append(draft.token)
            all_accepted *= draft.probability
        return found

    def _model_draft(
        self, request: "ScheduledRequest", drafter: Drafter, free: list[DraftToken]
    ) -> DraftToken | None:
        """The draft model's next token, unless the free draft for that position is nearly sure."""
        # However unsure the draft model is, a weaker n-gram that it contradicts is rarely right.
        if free and free[0].probability > _SURE_PROBABILITY:
            return free[0]
        drafted = [draft.token for draft in request.drafts]
        tokens = request.tokens + drafted
        logits = drafter.logits(tokens)
        if logits is None:
            return None
        request.drafter_length = len(tokens)
        grammar = _after(request.grammar, drafted) if request.grammar else None
        allowed = grammar.allowed()[: len(logits)] if grammar else None
        if allowed is not None and not allowed.any():
            return None
        sampling = request.generation.sampling
        token, margin, second = sample(logits, sampling, tokens, request.prompt_length, allowed)
        if grammar and not _goes_on(grammar, token):
            return None
        margin_class = bisect.bisect(_MARGINS, margin)
        probability = self._acceptance_by_margin[margin_class]
        return DraftToken(token, probability, margin_class, None if second == token else second)

    def _best(
        self,
        probabilities: Sequence[float],
        prefix: float,
        rows: int,
        made: int,
        *,
        optimistic: bool = True,
    ) -> _Choice:
        """How many draft tokens with these acceptance probabilities to add to a batch of `rows`.

        `prefix` is the probability that all in-flight drafts are accepted. With T the round trip,
        B the bottleneck time and w the share of it that a cancelled batch wastes, for draft i:

            P(i) = prefix * p(1) * ... * p(i)    it is accepted, and then saves T
            d(i) = the draft model's time, or 0 for the first `made` drafts
            c(i) = P(i) + (1 - P(i)) * w         the share of its time that a pipelined batch costs
            F(i) = c(i) * (B + d(i))             what it costs as a pipelined draft

            g(i) = P(i) * T - F(i)               if it is the batch's first row, and so pipelined
            g(i) = min(P(i) * T, F(i)) - d(i)    otherwise

        A same-batch draft gains at most F(i), since it could be pipelined at that cost instead. The
        result is the k with the largest

            gain(k) = g(1) + ... + g(k) - paid * price * (extra_s(rows + k) - extra_s(rows))

        where rows + k is in SMALL_BATCHES, and `paid` is c(1) for a pipelined batch and otherwise
        1. It is 0 unless that gain reaches _MIN_GAIN * T. Where a rejection of draft i replays the
        rows before it, g(i) is less by the probability of that, times what they add to a batch.
        """
        costs = self._costs
        best = _Choice(_MIN_GAIN * costs.round_trip_s, 0)
        # On slow links a round trip yields several tokens, so a delay costs more than its length.
        price = 1.1 + 0.6 * costs.links_share
        gain_s, paid, accepted = 0.0, 1.0, prefix
        given_s = costs.extra_s(rows, optimistic=False) if rows > 1 else 0.0
        for index, probability in enumerate(probabilities):
            if self._replays:
                replay_s = costs.extra_s(rows + index + 1, optimistic=False)
                gain_s -= accepted * (1 - probability) * price * replay_s
            accepted *= probability
            saved_s = accepted * costs.round_trip_s
            drafting_s = self._drafter.decode_s if self._drafter and index >= made else 0.0
            share = accepted + (1 - accepted) * costs.wasted_share
            pipelined_s = share * (costs.bottleneck_s + drafting_s)
            if rows + index == 0:
                gain_s, paid = saved_s - pipelined_s, share
            else:
                gain_s += min(saved_s, pipelined_s) - drafting_s
            if (size := rows + index + 1) in SMALL_BATCHES:
                cost_s = (
                    paid * price * max(0.0, costs.extra_s(size, optimistic=optimistic) - given_s)
                )
                best = max(best, _Choice(gain_s - cost_s, index + 1))
        return best


def _after(grammar: Grammar, drafted: Sequence[int]) -> Grammar:
    fork = grammar.fork()
    for token in drafted:
        fork.advance(token)
    return fork


def _goes_on(grammar: Grammar, token: int) -> bool:
    """Advances the grammar if it can. A token that completes it needs no row, so is no draft."""
    if not grammar.accepts(token):
        return False
    grammar.advance(token)
    return not grammar.complete


def _learn(probabilities: list[float], index: int, *, accepted: bool) -> None:
    """A moving average over about the last 30 verified tokens."""
    probabilities[index] += 0.03 * (accepted - probabilities[index])
