"""A request from its arrival at the head until the scheduler can take it.

Its prompt is tokenised and its grammar compiled on other threads. They know it only by a ticket,
which is never used again, so a result can't be taken for that of a later request with the same id.
"""

import itertools
import queue
import re
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from potluck.core.errors import BusyError, InvalidRequestError, PotluckError
from potluck.core.protocol import WireMessage
from potluck.core.units import MIB, format_size
from potluck.engine.stage import Vocabulary
from potluck.process.child import Parent
from potluck.scheduler.sampling import Grammar
from potluck.stage import protocol

# Some of libllama's tokenizers recurse for each character of a word, at some hundred bytes of
# stack each. So the thread gets a deep stack, and a word that could still overflow it is refused.
MAX_RUN_CHARS = 100_000
_STACK_BYTES = 192 * MIB
_TOO_LONG_A_RUN = re.compile(rf"(?<!\S)\S{{{MAX_RUN_CHARS}}}|(?<!\s)\s{{{MAX_RUN_CHARS}}}")
_MAX_TOKEN_CHARS = 256  # No vocabulary has a longer token.
_MAX_PENDING = 256


@contextmanager
def deep_stacks() -> Iterator[None]:
    """For the threads that start meanwhile. Only the part that they use takes memory."""
    usual = threading.stack_size(_STACK_BYTES)
    try:
        yield
    finally:
        threading.stack_size(usual)


class Tokenised(WireMessage, frozen=True):
    request: str
    tokens: list[int]


class Tokeniser:
    """Each result, Tokenised or Refused, arrives in the process's inbox like any other message."""

    def __init__(self, vocabulary: Vocabulary, context: int, parent: Parent) -> None:
        self._vocabulary = vocabulary
        self._context = context
        self._parent = parent
        self._prompts: dict[str, str | tuple[int, ...]] = {}
        self._turns: queue.SimpleQueue[str] = queue.SimpleQueue()
        with deep_stacks():
            threading.Thread(target=self._run, daemon=True).start()

    def submit(self, start: protocol.StartRequest) -> None:
        if len(self._prompts) >= _MAX_PENDING:
            busy = BusyError("Too many prompts at once. Try again shortly.")
            self._post(protocol.Refused(start.request, busy.failure(), None))
            return
        # Past this length it can't fit, and the rest would only take time to count.
        most = None if start.task == "count" else self._context * _MAX_TOKEN_CHARS
        self._prompts[start.request] = start.prompt[:most]
        self._turns.put(start.request)

    def forget(self, request: str) -> None:
        self._prompts.pop(request, None)

    def _run(self) -> None:
        while True:
            request = self._turns.get()
            if (prompt := self._prompts.get(request)) is None:
                continue
            result: Tokenised | protocol.Refused
            try:
                result = Tokenised(request, self._tokens(prompt))
            except PotluckError as error:
                result = protocol.Refused(request, error.failure(), None)
            if self._prompts.pop(request, None) is not None:
                self._post(result)

    def _tokens(self, prompt: str | tuple[int, ...]) -> list[int]:
        if isinstance(prompt, tuple):
            self._vocabulary.check(prompt, "The prompt")
            return list(prompt)
        if _TOO_LONG_A_RUN.search(prompt):
            raise InvalidRequestError(
                f"The prompt has a run of {MAX_RUN_CHARS:,} characters that is all spaces, or has "
                "none. Break it up, or leave it out."
            )
        return self._vocabulary.tokenize(prompt, add_special=True)

    def _post(self, message: Tokenised | protocol.Refused) -> None:
        self._parent.inbox.post(protocol.encode(message))


if TYPE_CHECKING:
    from potluck.stage.grammar import GrammarCompiler

MAX_GRAMMAR_CHARS = MIB
MAX_COMPILE_S = 10.0


class Compiled(WireMessage, frozen=True):
    request: str


@dataclass
class _Job:
    source: str
    output_tokens: Sequence[int]
    outcome: Grammar | PotluckError | None = None


class Compiler:
    """Compiled arrives in the process's inbox when there is something to `take`."""

    def __init__(self, vocabulary: Vocabulary, parent: Parent) -> None:
        self._vocabulary = vocabulary
        self._parent = parent
        self._jobs: dict[str, _Job] = {}
        self._turns: queue.SimpleQueue[str] = queue.SimpleQueue()
        # A compilation can't be interrupted. One past its time keeps a thread until it is over.
        self._threads = ThreadPoolExecutor(2)
        threading.Thread(target=self._run, daemon=True).start()

    def submit(self, request: str, source: str, said: Sequence[int]) -> None:
        if len(source) > MAX_GRAMMAR_CHARS:
            raise InvalidRequestError(
                f"The schemas and tools come to more than {format_size(MAX_GRAMMAR_CHARS)}. Send "
                "fewer or smaller ones."
            )
        if len(self._jobs) >= _MAX_PENDING:
            raise _busy()
        self._jobs[request] = _Job(source, said)
        self._turns.put(request)

    def take(self, request: str) -> Grammar:
        outcome = self._jobs.pop(request).outcome
        assert outcome is not None
        if isinstance(outcome, PotluckError):
            raise outcome
        return outcome

    def forget(self, request: str) -> None:
        self._jobs.pop(request, None)

    def _run(self) -> None:
        while True:
            request = self._turns.get()
            if job := self._jobs.get(request):
                job.outcome = self._compile(job)
                self._parent.inbox.post(protocol.encode(Compiled(request)))

    def _compile(self, job: _Job) -> Grammar | PotluckError:
        try:
            with deep_stacks():  # llguidance recurses along a schema's references.
                future = self._threads.submit(self._alphabet.matcher, job.source, job.output_tokens)
            return future.result(MAX_COMPILE_S)
        except TimeoutError:
            if future.cancel():
                return _busy()
            return InvalidRequestError(
                f"The schema took more than {MAX_COMPILE_S:.0f} s to compile. Simplify it."
            )
        except PotluckError as error:
            return error
        except BaseException as error:  # Which is what a panic in Rust becomes.
            return PotluckError(f"llguidance failed: {error!r}. Ask without a schema or tools.")

    @cached_property
    def _alphabet(self) -> "GrammarCompiler":
        from potluck.stage.grammar import GrammarCompiler  # Most heads never need llguidance.

        return GrammarCompiler(self._vocabulary)


def _busy() -> BusyError:
    return BusyError("Too many schemas are being compiled. Try again shortly.")


MAX_RIVALS = 100
MAX_BIAS = 1e6

Progress = Tokenised | Compiled | protocol.Refused  # Each has a ticket for its `request`.


class Prepared(NamedTuple):
    start: protocol.StartRequest
    tokens: list[int]
    grammar: Grammar | None


@dataclass
class _Pending:
    start: protocol.StartRequest
    tokens: list[int] = field(default_factory=list)


class Preprocessor:
    def __init__(self, vocabulary: Vocabulary, context: int, parent: Parent) -> None:
        self._vocabulary = vocabulary
        self._tokeniser = Tokeniser(vocabulary, context, parent)
        self._compiler = Compiler(vocabulary, parent)
        self._pending: dict[str, _Pending] = {}
        self._tickets = map(str, itertools.count())

    def submit(self, start: protocol.StartRequest) -> None:
        """Progress then arrives in the process's inbox."""
        ticket = next(self._tickets)
        self._pending[ticket] = _Pending(start)
        self._tokeniser.submit(replace(start, request=ticket))

    def forget(self, request: str) -> None:
        for ticket in [t for t, held in self._pending.items() if held.start.request == request]:
            del self._pending[ticket]
            self._tokeniser.forget(ticket)
            self._compiler.forget(ticket)

    def advance(self, progress: Progress) -> Prepared | protocol.Refused | None:
        ticket = progress.request
        if (pending := self._pending.get(ticket)) is None:
            return None
        start, grammar = pending.start, None
        try:
            if isinstance(progress, protocol.Refused):
                raise progress.failure.error()
            if isinstance(progress, Compiled):
                grammar = self._compiler.take(ticket)
            else:
                self._check(start)
                pending.tokens = progress.tokens
                if start.task == "answer" and start.generation.grammar is not None:
                    self._compiler.submit(ticket, start.generation.grammar, start.output_tokens)
                    return None
        except PotluckError as error:
            return protocol.Refused(start.request, error.failure(), None)
        del self._pending[ticket]
        return Prepared(start, pending.tokens, grammar)

    def _check(self, start: protocol.StartRequest) -> None:
        if start.task not in ("answer", "count"):
            raise InvalidRequestError(
                "This model writes text, and gives no embeddings. Choose an embedding model."
            )
        self._vocabulary.check(start.output_tokens, "The answer so far")
        bias = start.generation.sampling.logit_bias
        self._vocabulary.check([token for token, _ in bias], "logit_bias")
        if not all(abs(amount) <= MAX_BIAS for _, amount in bias):
            raise InvalidRequestError("A logit_bias is far too large. Use -100 to 100.")
        if not 0 <= (start.generation.logprobs or 0) <= MAX_RIVALS:
            raise InvalidRequestError(f"Ask for 0 to {MAX_RIVALS} top logprobs.")
