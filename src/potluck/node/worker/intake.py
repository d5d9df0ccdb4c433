"""A request from its arrival at the head until the scheduler can take it.

Its prompt is tokenised and its grammar compiled on other threads. They know it only by a ticket,
which is never used again, so a result can't be taken for that of a later request with the same id.
"""

import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from potluck.core.errors import InvalidRequestError, PotluckError
from potluck.engine.vocabulary import Vocabulary
from potluck.node import wire
from potluck.node.worker.compiler import Compiled, Compiler
from potluck.node.worker.parent import Parent
from potluck.node.worker.tokeniser import Tokenised, Tokeniser
from potluck.scheduler.grammar import Grammar

MAX_RIVALS = 100
MAX_BIAS = 1e6

Progress = Tokenised | Compiled | wire.Refused  # Each has a ticket for its `request`.


class Prepared(NamedTuple):
    start: wire.Start
    tokens: list[int]
    grammar: Grammar | None


@dataclass
class _Pending:
    start: wire.Start
    tokens: list[int] = field(default_factory=list)


class Intake:
    def __init__(self, vocabulary: Vocabulary, context: int, parent: Parent) -> None:
        self._vocabulary = vocabulary
        self._tokeniser = Tokeniser(vocabulary, context, parent)
        self._compiler = Compiler(vocabulary, parent)
        self._pending: dict[str, _Pending] = {}
        self._tickets = map(str, itertools.count())

    def submit(self, start: wire.Start) -> None:
        """Progress then arrives in the process's inbox."""
        ticket = next(self._tickets)
        self._pending[ticket] = _Pending(start)
        self._tokeniser.submit(replace(start, request=ticket))

    def forget(self, request: str) -> None:
        for ticket in [t for t, held in self._pending.items() if held.start.request == request]:
            del self._pending[ticket]
            self._tokeniser.forget(ticket)
            self._compiler.forget(ticket)

    def advance(self, progress: Progress) -> Prepared | wire.Refused | None:
        ticket = progress.request
        if (pending := self._pending.get(ticket)) is None:
            return None
        start, grammar = pending.start, None
        try:
            if isinstance(progress, wire.Refused):
                raise progress.failure.error()
            if isinstance(progress, Compiled):
                grammar = self._compiler.take(ticket)
            else:
                self._check(start)
                pending.tokens = progress.tokens
                if start.task == "answer" and start.generation.grammar is not None:
                    self._compiler.submit(ticket, start.generation.grammar, start.said)
                    return None
        except PotluckError as error:
            return wire.Refused(start.request, error.failure(), None)
        del self._pending[ticket]
        return Prepared(start, pending.tokens, grammar)

    def _check(self, start: wire.Start) -> None:
        if start.task not in ("answer", "count"):
            raise InvalidRequestError(
                "This model writes text, and gives no embeddings. Choose an embedding model."
            )
        self._vocabulary.check(start.said, "The answer so far")
        bias = start.generation.sampling.logit_bias
        self._vocabulary.check([token for token, _ in bias], "logit_bias")
        if not all(abs(amount) <= MAX_BIAS for _, amount in bias):
            raise InvalidRequestError("A logit_bias is far too large. Use -100 to 100.")
        if not 0 <= (start.generation.logprobs or 0) <= MAX_RIVALS:
            raise InvalidRequestError(f"Ask for 0 to {MAX_RIVALS} top logprobs.")
