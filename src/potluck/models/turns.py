"""One writer at a time for a model's tensors. A spare fetch gives way to every other."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from potluck.core.errors import CancelledError

_PULSE_S = 0.2


class Turns:
    def __init__(self) -> None:
        self._writer = threading.Lock()
        self._waiting: set[object] = set()  # Those that aren't spare.
        self.busy = False  # With work that won't give way.

    @contextmanager
    def take(self, pulse: Callable[[], None], *, spare: bool = False) -> Iterator[None]:
        """`pulse` is called while waiting, and may raise to give up."""
        ticket = object()
        if not spare:
            self._waiting.add(ticket)
        try:
            while not self._writer.acquire(timeout=_PULSE_S):
                pulse()
        finally:
            self._waiting.discard(ticket)
        self.busy = not spare
        try:
            yield
        finally:
            self.busy = False
            self._writer.release()

    def give_way(self) -> None:
        """A spare fetch calls this at each step."""
        if self._waiting:
            raise CancelledError("The fetch of spare tensors gave way to other work.")
