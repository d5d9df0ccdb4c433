"""A request as the scheduler holds it, and what the scheduler reports of it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct

from potluck.core.errors import Failure
from potluck.core.requests import FinishReason, Generation
from potluck.scheduler.cache import Slot
from potluck.scheduler.grammar import Grammar
from potluck.scheduler.lookup import Lookup
from potluck.scheduler.sampling import Odds

FIRST_LUCK = 0.8


class Guess(NamedTuple):
    token: int
    chance: float  # That it is right, if the guesses before it are.
    draft_class: int | None = None  # How sure the draft model was; None if it wasn't asked.


@dataclass(eq=False)
class Request:
    id: str
    tokens: list[int]  # The prompt, then every token drawn. Never a guess.
    prompt_length: int
    limit: int  # The length at which it ends.
    generation: Generation
    grammar: Grammar | None = None  # It has read every token after the prompt.
    slot: Slot | None = None
    cached: int | None = None  # Tokens found in the cache when it was first admitted.
    guesses: list[Guess] = field(default_factory=list)  # They follow `tokens`; sent or not.
    lookup: Lookup = field(default_factory=Lookup)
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
    odds: Odds | None = None
    failure: Failure | None = None  # Why the answer had to stop short.
