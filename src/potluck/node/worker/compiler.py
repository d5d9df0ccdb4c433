"""Compiling grammars on other threads, so that a large one doesn't pause running answers."""

import queue
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from potluck.core.errors import BusyError, InvalidRequestError, PotluckError
from potluck.core.units import MIB, format_size
from potluck.engine.vocabulary import Vocabulary
from potluck.node import wire
from potluck.node.worker.parent import Parent
from potluck.node.worker.tokeniser import deep_stacks
from potluck.scheduler.grammar import Grammar

if TYPE_CHECKING:
    from potluck.node.worker.matcher import Alphabet

MAX_GRAMMAR_CHARS = MIB
MAX_COMPILE_S = 10.0
_MAX_PENDING = 256


class Compiled(wire.Wire, frozen=True):
    request: str


@dataclass
class _Job:
    source: str
    said: Sequence[int]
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
                self._parent.inbox.post(wire.encode(Compiled(request)))

    def _compile(self, job: _Job) -> Grammar | PotluckError:
        try:
            with deep_stacks():  # llguidance recurses along a schema's references.
                future = self._threads.submit(self._alphabet.matcher, job.source, job.said)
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
    def _alphabet(self) -> "Alphabet":
        from potluck.node.worker.matcher import Alphabet  # Most heads never need llguidance.

        return Alphabet(self._vocabulary)


def _busy() -> BusyError:
    return BusyError("Too many schemas are being compiled. Try again shortly.")
