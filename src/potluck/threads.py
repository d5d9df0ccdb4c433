"""The one thread pool, and the ways between threads and the event loop."""

import contextlib
import logging
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from potluck.core.errors import BusyError

if TYPE_CHECKING:
    import asyncio

_IDLE_S = 5.0  # A thread without work for this long ends.

T = TypeVar("T")
log = logging.getLogger(__name__)


class ThreadPool:
    """Runs blocking work on a bounded number of threads, with a bounded queue.

    With one thread, work runs in the order in which it was submitted.

    Its threads exist only while there is work, and never keep the process alive. The standard
    executor joins its threads at exit, so one stalled download would hang a node's shutdown.
    """

    def __init__(self, name: str, threads: int, backlog: int) -> None:
        self._name = name
        self._max_threads = threads
        self._backlog = backlog
        self._queue: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._lock = threading.Lock()
        self._has_work = threading.Condition(self._lock)
        self._finished = threading.Condition(self._lock)
        self._threads = 0
        self._unfinished = 0
        self._closed = False

    def submit(self, work: Callable[[], T]) -> Future[T]:
        """Never blocks. Raises BusyError if the queue is full or the pool is closed."""
        future: Future[T] = Future()
        with self._lock:
            if self._closed or len(self._queue) >= self._backlog:
                raise BusyError("The node is too busy. Try again shortly.")
            self._queue.append((work, future))
            self._unfinished += 1
            if self._threads < min(self._unfinished, self._max_threads):
                threading.Thread(target=self._run, name=self._name, daemon=True).start()
                self._threads += 1
            self._has_work.notify()
        return future

    def post(self, work: Callable[[], object]) -> bool:
        """Submits work that nobody waits for, so its exception is logged. False if refused."""
        try:
            self.submit(work).add_done_callback(self._log_failure)
        except BusyError:
            return False
        return True

    def drain(self, timeout_s: float) -> None:
        """Blocks until all submitted work has finished, or the time is up."""
        with self._lock:
            self._finished.wait_for(lambda: not self._unfinished, timeout_s)

    def close(self) -> None:
        """Cancels the work that hasn't begun, and doesn't wait for the rest."""
        with self._lock:
            self._closed = True
            dropped, self._queue = self._queue, deque()
            self._unfinished -= len(dropped)
            self._has_work.notify_all()
        for _, future in dropped:
            future.cancel()

    def _run(self) -> None:
        while True:
            with self._lock:
                self._has_work.wait_for(lambda: self._queue or self._closed, _IDLE_S)
                if not self._queue:
                    self._threads -= 1
                    return
                work, future = self._queue.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except BaseException as error:
                    future.set_exception(error)
            del work, future  # An idle thread would otherwise hold on to their megabytes.
            with self._lock:
                self._unfinished -= 1
                self._finished.notify_all()

    def _log_failure(self, future: Future[Any]) -> None:
        if not future.cancelled() and (error := future.exception()):
            log.error("Work on the thread %s failed", self._name, exc_info=error)


# Much of this work waits for a hub or a disk, so there are far more threads than cores.
BACKGROUND = ThreadPool("background", threads=128, backlog=4096)


async def in_thread(work: Callable[[], T], pool: ThreadPool = BACKGROUND) -> T:
    """Runs blocking work beside the event loop. Once begun, it runs on if its caller leaves."""
    import asyncio  # A stage has no event loop, and saves 6 MiB without it.

    return await asyncio.wrap_future(pool.submit(work))


class SingleFlight(Generic[T]):
    """Callers that ask with one key at once share one run, which is cancelled if they all leave."""

    def __init__(self) -> None:
        self._running: dict[Hashable, tuple[asyncio.Future[T], set[object]]] = {}

    async def run(self, key: Hashable, work: Callable[[], Awaitable[T]]) -> T:
        import asyncio

        if key not in self._running or self._running[key][0].done():
            self._running[key] = asyncio.ensure_future(work()), set()
        future, callers = entry = self._running[key]
        callers.add(caller := object())
        try:
            return await asyncio.shield(future)
        finally:
            callers.remove(caller)
            if not callers:
                future.cancel()
                if self._running.get(key) is entry:
                    del self._running[key]


def on_loop(loop: "asyncio.AbstractEventLoop", call: Callable[[], object]) -> None:
    """Schedules a call from another thread, unless the node has shut down and closed the loop."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(call)
