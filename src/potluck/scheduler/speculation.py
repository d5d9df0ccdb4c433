"""Whether to guess a request's next token, and what to guess.

A guess never changes an answer: it only lets a row start before the token is known. It can travel
in two ways. It *rides* in the batch of the row before it, which costs that row some time whether
or not it is right. Or it *follows* in a batch of its own, filling stages and links that would
otherwise be idle. Each is done when the time that it is expected to save exceeds the time that it
is expected to waste, by the measured costs and by how often such guesses have been right.
"""

import bisect
import math
from collections.abc import Sequence
from typing import Protocol

from potluck.scheduler.costs import Costs
from potluck.scheduler.lookup import LONGEST_MATCH
from potluck.scheduler.request import Guess, Request
from potluck.scheduler.sampling import Logits, draw

MAX_GUESSES = 24
_MARGINS = (0.25, 0.5, 1.0, 1.5, 2.0, 3.0, 4.5, 6.0)  # Bounds of the draft model's classes.
_DRAFT_KINDS = LONGEST_MATCH + 1  # Kinds below this are lookups, by the length that matched.
_SURE_LOOKUP = 0.85  # Past this the draft model isn't asked.
_LEAST_GAIN = 0.05  # Of a lap. Smaller gains are within the error of the costs.


class Draft(Protocol):
    """A small model with the target's vocabulary."""

    @property
    def step_s(self) -> float: ...

    def logits(self, tokens: Sequence[int]) -> Logits | None:
        """For the token after `tokens`. None while it is still catching up, or if it can't."""


class Speculator:
    def __init__(self, costs: Costs, draft: Draft | None) -> None:
        self._costs = costs
        self._draft = draft
        lookups = [matched / (matched + 3) for matched in range(_DRAFT_KINDS)]
        drafts = [0.35, 0.42, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98]
        self._odds = lookups + drafts
        self.sent = 0
        self.accepted = 0

    def next_guess(self, request: Request, *, riding: bool, may_draft: bool) -> int | None:
        """The token to send at position `request.sent`, if one is worth sending."""
        index = request.sent - len(request.tokens)
        if index >= MAX_GUESSES or request.sent >= request.limit - 1:
            return None
        chain = math.prod(guess.chance for guess in request.guesses[:index])
        if index == len(request.guesses):
            guess = self._make(request, chain, riding=riding, may_draft=may_draft)
            if guess is None:
                return None
            request.guesses.append(guess)
        guess = request.guesses[index]
        if not self._pays(chain * guess.chance, 0.0, riding=riding):
            return None
        self.sent += 1
        return guess.token

    def settle(self, request: Request, token: int) -> bool:
        """Learn from the token just drawn, before it is added. True if it was the guess."""
        if not request.guesses:
            return False
        guess = request.guesses.pop(0)
        right = guess.token == token
        self._odds[guess.kind] += 0.03 * (right - self._odds[guess.kind])
        if guess.kind >= _DRAFT_KINDS:
            request.draft_luck += 0.1 * (right - request.draft_luck)
        else:
            request.draft_luck += 0.01 * (0.8 - request.draft_luck)  # So that it is tried again.
        if not right:
            request.guesses.clear()
        self.accepted += right and request.sent > len(request.tokens)
        return right

    def _make(
        self, request: Request, chain: float, *, riding: bool, may_draft: bool
    ) -> Guess | None:
        guessed = [guess.token for guess in request.guesses]
        found = request.lookup.guess(request.tokens, guessed)
        looked_up = Guess(*found, self._odds[found[1]]) if found else None
        if self._draft is None or not may_draft or (looked_up and looked_up.chance > _SURE_LOOKUP):
            return looked_up
        # A rider holds its batch up while it is drafted; a follower is drafted in idle time.
        hope = request.draft_luck if riding else max(self._odds[_DRAFT_KINDS:])
        if not self._pays(chain * hope, self._draft.step_s, riding=riding):
            # Settling for the lookup now would cost the better guess that may follow.
            could_follow = self._pays(max(self._odds), self._draft.step_s, riding=False)
            return None if could_follow else looked_up
        tokens = request.tokens + guessed
        logits = self._draft.logits(tokens)
        if logits is None:
            return looked_up
        token, margin = draw(logits, request.generation.sampling, tokens, request.prompt_length)
        kind = _DRAFT_KINDS + bisect.bisect(_MARGINS, margin)
        drafted = Guess(token, kind, self._odds[kind])
        return looked_up if looked_up and looked_up.chance > drafted.chance else drafted

    def _pays(self, chance: float, drafting_s: float, *, riding: bool) -> bool:
        costs = self._costs
        # A wrong follower is withdrawn, but not before it has had some of a stage's time, and
        # where stages share cores it takes that time from the batch ahead.
        follower_waste_s = costs.gap_s * (0.5 if costs.contended else 0.1) + drafting_s / 4
        saved_s = costs.lap_s - costs.gap_s - drafting_s
        following = chance * saved_s - (1 - chance) * follower_waste_s
        if not riding:
            return following > _LEAST_GAIN * costs.lap_s
        rider = chance * costs.lap_s - costs.extra_row_s - drafting_s
        return rider > max(following, _LEAST_GAIN * costs.lap_s)
