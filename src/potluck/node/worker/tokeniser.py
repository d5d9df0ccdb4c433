"""Tokenising prompts on a thread of its own, so that a long one doesn't pause running answers."""

import queue
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from potluck.core.errors import BusyError, InvalidRequestError, PotluckError
from potluck.core.units import MIB
from potluck.engine.vocabulary import Vocabulary
from potluck.node import wire
from potluck.node.worker.parent import Parent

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


class Tokenised(wire.Wire, frozen=True):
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

    def submit(self, start: wire.Start) -> None:
        if len(self._prompts) >= _MAX_PENDING:
            busy = BusyError("Too many prompts at once. Try again shortly.")
            self._post(wire.Refused(start.request, busy.failure(), None))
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
            result: Tokenised | wire.Refused
            try:
                result = Tokenised(request, self._tokens(prompt))
            except PotluckError as error:
                result = wire.Refused(request, error.failure(), None)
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

    def _post(self, message: Tokenised | wire.Refused) -> None:
        self._parent.inbox.post(wire.encode(message))
