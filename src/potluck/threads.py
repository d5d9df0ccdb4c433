"""Blocking work beside the event loop."""

import asyncio
import concurrent.futures
import logging
import threading
from collections import deque
from collections.abc import Callable
from typing import TypeVar

_IDLE_S = 5.0
_log = logging.getLogger(__name__)


class ThreadPool:
    def __init__(self, name: str, threads: int, backlog: int) -> None:
        self._name = f"mesh-{name}"
        self._max_threads = threads
        self._backlog = backlog
        self._jobs: deque[Callable[[], object]] = deque()
        self._lock = threading.Lock()
        self._work = threading.Condition(self._lock)
        self._done = threading.Condition(self._lock)
        self._threads = 0
        self._unfinished = 0
        self._closed = False

    def submit(self, job: Callable[[], object]) -> bool:
        """Never blocks. False if the backlog is full or the pool closed."""
        with self._lock:
            if self._closed or len(self._jobs) >= self._backlog:
                return False
            self._jobs.append(job)
            self._unfinished += 1
            if self._threads < min(self._unfinished, self._max_threads):
                threading.Thread(target=self._run, name=self._name, daemon=True).start()
                self._threads += 1
            self._work.notify()
            return True

    def drain(self, timeout_s: float) -> None:
        with self._lock:
            self._done.wait_for(lambda: not self._unfinished, timeout_s)

    def close(self) -> None:
        """Forgets the jobs that haven't begun, and doesn't wait for the others."""
        with self._lock:
            self._closed = True
            self._unfinished -= len(self._jobs)
            self._jobs.clear()
            self._work.notify_all()

    def _run(self) -> None:
        while True:
            with self._lock:
                self._work.wait_for(lambda: self._jobs or self._closed, _IDLE_S)
                if not self._jobs:
                    self._threads -= 1
                    return
                job = self._jobs.popleft()
            try:
                job()
            except Exception:
                _log.exception("A job on %s failed", self._name)
            del job  # It may hold megabytes.
            with self._lock:
                self._unfinished -= 1
                self._done.notify_all()


T = TypeVar("T")


async def in_thread(work: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but a download in progress doesn't keep the process alive."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)


def on_loop(loop: asyncio.AbstractEventLoop, call: Callable[[], object]) -> None:
    """Schedule a call from another thread, unless the node has shut down."""
    try:
        loop.call_soon_threadsafe(call)
    except RuntimeError:
        if not loop.is_closed():
            raise
