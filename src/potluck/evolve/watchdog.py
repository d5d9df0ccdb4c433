"""A thread that tells the leader where an evaluator hangs, and follows its memory."""

import itertools
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import psutil

from potluck.evolve.protocol import Answer, Pulse, Slow, Stuck

PULSE_S = 5.0
_TICK_S = 0.2
_SLOW_S, _SLOW_SETUP_S = 20.0, 60.0
_MOST_FRAMES = 12


@dataclass
class _Call:
    what: str
    limit_s: float
    candidate: tuple[int, int] | None
    started_at: float
    is_slow: bool = False


class Watchdog:
    """Watches the thread that makes it, until the end of its `with` block."""

    def __init__(self, tell: Callable[[Answer], None], task_path: str) -> None:
        self._tell = tell
        self._task_path = task_path
        self._watched = threading.get_ident()
        self._process = psutil.Process()
        self._call: _Call | None = None
        self._slow_s = _SLOW_S
        self._ended = threading.Event()
        self.overhead = self._peak = self._ram()

    def __enter__(self) -> "Watchdog":
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()

    @contextmanager
    def timing(
        self, what: str, limit_s: float, candidate: tuple[int, int] | None = None
    ) -> Iterator[None]:
        self._call = call = _Call(what, limit_s, candidate, time.monotonic())
        try:
            yield
        finally:
            self._call = None
            if candidate:
                self._slow_s = max(self._slow_s, 10 * (time.monotonic() - call.started_at))

    def task_ram(self, *, look: bool) -> int:
        """The most that has been seen, beyond Python's and torch's own."""
        if look:
            self._peak = max(self._peak, self._ram())
        return self._peak - self.overhead

    def _ram(self) -> int:
        """Without mapped files, which a node's evaluators share."""
        info = self._process.memory_info()
        return int(info.rss - getattr(info, "shared", 0))

    def _watch(self) -> None:
        for tick in itertools.count(1):
            if self._ended.wait(_TICK_S):
                return
            self.task_ram(look=True)
            if tick % round(PULSE_S / _TICK_S) == 0:
                self._tell(Pulse())
            if (call := self._call) is None:
                continue
            spent_s = time.monotonic() - call.started_at
            if spent_s > call.limit_s:
                first = f"{call.what} timed out after {call.limit_s:g} s."
                advice = "If it is slow and not hung, raise --timeout."
                self._tell(Stuck(f"{first} {advice}\n{self._stack()}", call.candidate))
                return
            if not call.is_slow and spent_s > (self._slow_s if call.candidate else _SLOW_SETUP_S):
                call.is_slow = True
                first = f"{call.what} is slow or hung. It is given {call.limit_s:g} s."
                self._tell(Slow(f"{first}\n{self._stack()}"))

    def _stack(self) -> str:
        frames = traceback.extract_stack(sys._current_frames().get(self._watched))
        own = list(itertools.dropwhile(lambda frame: frame.filename != self._task_path, frames))
        shown = own or frames
        if len(shown) > _MOST_FRAMES:
            shown = [*shown[: _MOST_FRAMES // 2], *shown[-_MOST_FRAMES // 2 :]]
        lines = ["Traceback (most recent call last):\n", *traceback.format_list(shown)]
        return "".join(lines).rstrip()
