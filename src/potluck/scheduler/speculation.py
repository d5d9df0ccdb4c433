"""How many of a request's next tokens to guess, and what to guess.

A guess never changes an answer: it only lets a row start before the token is known. It can travel
in two ways. It *rides* in the batch of the row before it, which costs that row some time whether
or not it is right. Or it *follows* in a batch of its own, filling stages and links that would
otherwise be idle. A right guess saves a lap. Each batch takes the number of guesses that is
expected to save the most, by the measured costs and by how often such guesses have been right.

A grammar rules some guesses out, and makes others certain.
"""

import bisect
import contextlib
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from potluck.core.errors import InvalidRequestError
from potluck.scheduler.costs import SMALL_BATCHES, CostModel
from potluck.scheduler.sampling import Grammar, Logits, sample

# JOINED: Guessing the next token from what followed the same words earlier in a request's own text.

if TYPE_CHECKING:
    from potluck.scheduler.scheduler import ScheduledRequest

FIRST_LUCK = 0.8


class DraftToken(NamedTuple):
    token: int
    chance: float  # That it is right, if the guesses before it are.
    draft_class: int | None = None  # How sure the draft model was; None if it wasn't asked.


LONGEST_MATCH = 12
_KEY_LENGTHS = (6, 3, 1)


class NgramProposer:
    def __init__(self) -> None:
        self._follower: dict[tuple[int, ...], int] = {}
        self._indexed = 1

    def guess(self, tokens: Sequence[int], guessed: Sequence[int]) -> tuple[int, int] | None:
        """A token to follow `tokens` and `guessed`, and how many tokens matched before it.

        `tokens` may only grow between calls.
        """
        for position in range(self._indexed, len(tokens)):
            for length in _KEY_LENGTHS:
                if length <= position:
                    self._follower[tuple(tokens[position - length : position])] = position
        self._indexed = len(tokens)
        tail = [*tokens[-LONGEST_MATCH:], *guessed][-LONGEST_MATCH:]
        for length in _KEY_LENGTHS:
            found = self._follower.get(tuple(tail[-length:]))
            if found is not None:
                matched, limit = 0, min(found, len(tail))
                while matched < limit and tokens[found - 1 - matched] == tail[-1 - matched]:
                    matched += 1
                return tokens[found], matched
        return None


MAX_GUESSES = 24  # Unverified at once.
_MARGINS = (0.25, 0.5, 1.0, 1.5, 2.0, 3.0, 4.5, 6.0)  # Bounds of the draft model's classes.
_SURE_LOOKUP = 0.85  # Past this the draft model isn't asked.
_HOPELESS = 0.1
_AHEAD = 2  # Guesses made before any batch needs them,
_WORTH_AHEAD = 0.3  # if those before them are at least this likely to be right.
_LEAST_GAIN = 0.03  # Of a lap. Smaller gains are within the error of the costs.
_IN_STEP_TOKENS = 8  # A draft model that has missed more than these has fallen behind.


class Drafter(Protocol):
    """A small model with the target's vocabulary."""

    @property
    def decode_s(self) -> float: ...

    def logits(self, tokens: Sequence[int]) -> Logits | None:
        """For the token after `tokens`. None while it is still catching up, or if it can't."""


class _Choice(NamedTuple):
    gain_s: float
    guesses: int


class Speculator:
    def __init__(self, costs: CostModel, draft: Drafter | None) -> None:
        self._costs = costs
        self._draft = draft
        self._lookup_odds = [matched / (matched + 3) for matched in range(LONGEST_MATCH + 1)]
        self._draft_odds = [0.35, 0.4, 0.5, 0.62, 0.7, 0.85, 0.95, 0.98, 0.99]
        self.sent = 0
        self.accepted = 0

    def guesses(
        self, request: "ScheduledRequest", rows: int, room: int, *, may_draft: bool
    ) -> list[int]:
        """At most `room` tokens to send from `request.sent` on, in a batch that has `rows`."""
        try:
            return self._guesses(request, rows, room, self._draft if may_draft else None)
        except InvalidRequestError:  # The grammar failed on a path that the answer may not take.
            return []

    def _guesses(
        self, request: "ScheduledRequest", rows: int, room: int, draft: Drafter | None
    ) -> list[int]:
        start = request.sent - len(request.tokens)
        room = min(room, MAX_GUESSES - start, request.limit - 1 - request.sent)
        if self._costs.sizes.needs_single:
            room = 0 if self._costs.shares_cores else min(room, 1 - rows)
        chain = math.prod(guess.chance for guess in request.guesses[:start])
        while True:
            made = request.guesses[start:]
            free = [*made, *self._free_guesses(request, room - len(made))]
            choice = self._best([guess.chance for guess in free[:room]], chain, rows, room)
            if draft is None or len(made) >= room:
                break
            hopes = [guess.chance for guess in made] + [request.draft_luck] * (room - len(made))
            # Catching up costs more than the mere hope of a cheaper batch is worth.
            in_step = len(request.tokens) - request.drafted <= _IN_STEP_TOKENS
            drafting = self._best(hopes, chain, rows, len(made), hopeful=in_step)
            if drafting.guesses <= len(made) or drafting.gain_s <= choice.gain_s:
                break
            guess = self._better_guess(request, draft, free[len(made) : len(made) + 1])
            if guess is None:
                break
            request.guesses.append(guess)
        request.guesses += free[len(made) : choice.guesses]
        self.sent += choice.guesses
        return [guess.token for guess in free[: choice.guesses]]

    def draft_ahead(self, request: "ScheduledRequest") -> bool:
        """Makes one guess for a later batch, while the head is idle. False if it won't."""
        known = len(request.tokens) + len(request.guesses)
        if (
            self._draft is None
            or self._costs.slack_s < self._draft.decode_s
            or not 0 <= known - request.sent < _AHEAD
            or known >= request.limit - 1
            or math.prod(guess.chance for guess in request.guesses) <= _WORTH_AHEAD
        ):
            return False
        with contextlib.suppress(InvalidRequestError):
            if guess := self._better_guess(request, self._draft, self._free_guesses(request, 1)):
                request.guesses.append(guess)
                return True
        return False

    def settle(self, request: "ScheduledRequest", token: int) -> bool:
        """Learn from the token just drawn, before it is added. True if it was the guess."""
        if found := request.lookup.guess(request.tokens, []):  # It can be judged unsent.
            _learn(self._lookup_odds, found[1], right=found[0] == token)
        guess = request.guesses.pop(0) if request.guesses else None
        right = guess is not None and guess.token == token
        if guess and guess.draft_class is not None:
            _learn(self._draft_odds, guess.draft_class, right=right)
            request.draft_luck += 0.08 * (right - request.draft_luck)
        else:
            request.draft_luck += 0.02 * (FIRST_LUCK - request.draft_luck)  # To be tried again.
        if not right:
            request.guesses.clear()
        self.accepted += right and request.sent > len(request.tokens)
        return right

    def _free_guesses(self, request: "ScheduledRequest", most: int) -> list[DraftToken]:
        guessed = [guess.token for guess in request.guesses]
        grammar = _after(request.grammar, guessed) if request.grammar and most > 0 else None
        found: list[DraftToken] = []
        forced: list[int] = []
        chain = 1.0
        while len(found) < most and chain > _HOPELESS:
            if grammar and (forced := forced[1:] or grammar.forced()):
                guess = DraftToken(forced[0], 1.0)
            elif match := request.lookup.guess(request.tokens, guessed):
                guess = DraftToken(match[0], self._lookup_odds[match[1]])
            else:
                break
            if grammar and not _goes_on(grammar, guess.token):
                break
            found.append(guess)
            guessed.append(guess.token)
            chain *= guess.chance
        return found

    def _better_guess(
        self, request: "ScheduledRequest", draft: Drafter, free: list[DraftToken]
    ) -> DraftToken | None:
        if free and free[0].chance > _SURE_LOOKUP:
            return free[0]
        guessed = [guess.token for guess in request.guesses]
        tokens = request.tokens + guessed
        logits = draft.logits(tokens)
        if logits is None:
            return None
        request.drafted = len(tokens)
        grammar = _after(request.grammar, guessed) if request.grammar else None
        allowed = grammar.allowed()[: len(logits)] if grammar else None
        if allowed is not None and not allowed.any():
            return None
        sampling = request.generation.sampling
        token, margin = sample(logits, sampling, tokens, request.prompt_length, allowed)
        if grammar and not _goes_on(grammar, token):
            return None
        draft_class = bisect.bisect(_MARGINS, margin)
        # However unsure the draft model is, a lookup that it disagrees with is nearly always wrong.
        return DraftToken(token, self._draft_odds[draft_class], draft_class)

    def _best(
        self, chances: Sequence[float], chain: float, rows: int, made: int, *, hopeful: bool = True
    ) -> _Choice:
        """How many of these to send. Those past the first `made` would have to be drafted."""
        costs = self._costs
        best = _Choice(_LEAST_GAIN * costs.lap_s, 0)
        # On slow links guessing yields more than a token a lap, so time is worth more tokens.
        dearness = 1.1 + 0.6 * costs.links_share
        gain_s, paid = 0.0, 1.0
        for index, chance in enumerate(chances):
            chain *= chance
            gain_s += chain * costs.lap_s
            drafting_s = self._draft.decode_s if self._draft and index >= made else 0.0
            # A follower is withdrawn if it is wrong, and so costs only part of its time.
            paid_following = chain + (1 - chain) * costs.wasted_share
            following_s = paid_following * (costs.gap_s + drafting_s)
            if rows + index == 0:
                gain_s, paid = gain_s - following_s, paid_following
            else:
                # Riding gives up what the guess would have gained by following.
                gain_s -= drafting_s + max(0.0, chain * costs.lap_s - following_s)
            if (size := rows + index + 1) in SMALL_BATCHES:
                cost_s = paid * dearness * costs.extra_s(size, hopeful=hopeful)
                best = max(best, _Choice(gain_s - cost_s, index + 1))
        return best


def _after(grammar: Grammar, guessed: Sequence[int]) -> Grammar:
    fork = grammar.fork()
    for token in guessed:
        fork.advance(token)
    return fork


def _goes_on(grammar: Grammar, token: int) -> bool:
    """Advances it if it can. A token that completes it needs no row, and so no guess."""
    if not grammar.accepts(token):
        return False
    grammar.advance(token)
    return not grammar.complete


def _learn(odds: list[float], index: int, *, right: bool) -> None:
    odds[index] += 0.03 * (right - odds[index])
