"""Starting a child process, exchanging messages with it, and noticing when it ends or hangs."""

import contextlib
import os
import queue
import select
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import IO, Literal

import psutil
from msgspec import msgpack

from potluck.core.errors import PotluckError
from potluck.ggml.location import PATH_VARIABLE, library_folder
from potluck.process.child import Buffer, Reply, framed, read_message, write_some

_ENVIRONMENT = {
    # OpenMP's threads would spin for long when idle, taking the cores from the stage whose turn it
    # is. But sleeping at every barrier costs 10 ms a token or more, so they spin briefly first.
    "OMP_WAIT_POLICY": "passive",
    "GOMP_SPINCOUNT": "3000",
    "OPENBLAS_NUM_THREADS": "1",
    "GGML_NO_BACKTRACE": "1",
}
_SECRETS = ("POTLUCK_SECRET", "POTLUCK_API_KEY", "POTLUCK_JOIN", "HF_TOKEN")
_STDERR_TAIL_LINES = 4
_STDERR_WAIT_S = 5  # A process that the child started may hold its standard error open.
_START_S = 120  # Allowed before the first message, since imports from a cold disk are slow.
_OVERSLEPT_S = 1.0  # A check that is this late shows that the machine slept, and the child too.
_MEASURE_EVERY_S = 6.0  # Finding a process's descendants means listing every process.

_children: "weakref.WeakSet[ChildProcess]" = weakref.WeakSet()
_children_lock = threading.Lock()

Cause = Literal["ended", "frozen", "memory limit"]


@dataclass(frozen=True)
class Liveness:
    """When the supervisor gives a child up and kills it."""

    silence_s: float  # The longest that it may send nothing.
    heartbeats: bool = True  # Without them, silence counts only while a message awaits its reply.
    # The longest silence while it still uses the CPU or the disk. Native code can hold Python's
    # lock, and so delay the heartbeat, as it works.
    working_silence_s: float = 0.0
    memory_bytes: int | None = None  # The most that it and its descendants may hold.
    check_s: float = 1.0


@dataclass(frozen=True)
class Exit:
    """How a child ended: by itself or by `kill` ("ended"), or at one of its `Liveness` limits."""

    cause: Cause
    status: int | None = None  # Of one that ended. A signal's number is negative.
    stderr_tail: tuple[str, ...] = ()

    def __str__(self) -> str:
        if self.status is None:
            return "it stopped answering" if self.cause == "frozen" else "it took too much memory"
        how = f"signal {-self.status}" if self.status < 0 else f"status {self.status}"
        return "; ".join([how, *self.stderr_tail])


class ChildProcess:
    """Runs `python -m module`, which uses `potluck.process.child` to talk back.

    `on_message` is called for each message, and `on_exit` exactly once, on the supervisor's own
    threads. The child's input is a pipe from this process, so it ends when this process does.
    """

    def __init__(
        self,
        module: str,
        liveness: Liveness,
        on_message: Callable[[bytes], None],
        on_exit: Callable[[Exit], None],
        *,
        on_stderr: Callable[[str], None] = lambda _: None,
        secrets: Collection[str] = (),
        tuning: Mapping[str, str] = {},
        owns_descendants: bool = False,
    ) -> None:
        """`secrets` names those of the node's secret variables that the child needs, and `tuning`
        adds variables where the user hasn't set them. With `owns_descendants`, the processes that
        it starts are measured with it and end with it.
        """
        self.resident_bytes = 0  # Measured only with a memory limit or `owns_descendants`.
        self._liveness = liveness
        self._on_exit = on_exit
        self._owns_descendants = owns_descendants
        hidden = set(_SECRETS) - set(secrets)
        inherited = {k: v for k, v in os.environ.items() if k not in hidden}
        command, launching = python_command(module)
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**_ENVIRONMENT, **_own_engine(), **tuning, **inherited, **launching},
            # Ctrl-C is for the node, which then ends its children in order.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self.pid = self._process.pid
        with _children_lock:
            _children.add(self)
        assert self._process.stdin and self._process.stdout and self._process.stderr
        self._writer = PipeWriter(self._process.stdin)
        self._stderr_tail: deque[str] = deque(maxlen=_STDERR_TAIL_LINES)
        self._received_at = time.monotonic() + _START_S
        self._expecting = threading.Event()  # Set while silence counts against the child.
        if liveness.heartbeats:
            self._expecting.set()
        self._over = threading.Event()
        self._reporting = threading.Lock()  # Taken for good by whoever reports the exit.
        self._stderr_reader = _start(self._read_stderr, self._process.stderr, on_stderr)
        _start(self._read_messages, self._process.stdout, on_message)
        _start(self._watch)
        if owns_descendants:
            _start(self._kill_orphans)

    def send(self, body: bytes) -> None:
        """Never blocks, so that a frozen child can't stall its caller."""
        if not self._liveness.heartbeats:
            self._received_at = max(self._received_at, time.monotonic())
            self._expecting.set()
        self._writer.send(body)

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> None:
        if self._owns_descendants and self.running:
            kill_descendants(self.pid)
        self._process.kill()

    def wait(self) -> None:
        """Blocks until the process has gone, and so its memory is free."""
        self._process.wait()

    def _read_messages(self, pipe: IO[bytes], on_message: Callable[[bytes], None]) -> None:
        try:
            with pipe:
                while (body := read_message(pipe)) is not None:
                    self._received_at = time.monotonic()
                    if not self._liveness.heartbeats:
                        self._expecting.clear()
                    if body:  # An empty message is a heartbeat.
                        on_message(body)
                    del body  # It may be large, and the next may be long in coming.
        finally:
            self._writer.close()  # A child ends when its input closes.
            status = self._process.wait()
            self._stderr_reader.join(_STDERR_WAIT_S)
            self._report(Exit("ended", status, tuple(self._stderr_tail)))

    def _read_stderr(self, pipe: IO[bytes], on_stderr: Callable[[str], None]) -> None:
        with pipe:
            while line := pipe.readline(500):
                if text := line.decode(errors="replace").rstrip():
                    self._stderr_tail.append(text.lstrip())
                    on_stderr(text)

    def _watch(self) -> None:
        """Enforces the liveness policy."""
        limits, cpu_s = self._liveness, 0.0
        awake_at = worked_at = measured_at = float("-inf")
        while not self._over.is_set() and self._expecting.wait():
            before = time.monotonic()
            if self._over.wait(limits.check_s) or not self._expecting.is_set():
                continue
            now = time.monotonic()
            if now - before > limits.check_s + _OVERSLEPT_S:
                awake_at = now
            with contextlib.suppress(psutil.Error):
                if limits.working_silence_s:
                    process = psutil.Process(self.pid)
                    last_s, cpu_s = cpu_s, sum(process.cpu_times()[:2])
                    if cpu_s != last_s or process.status() == psutil.STATUS_DISK_SLEEP:
                        worked_at = now
                is_due = self._owns_descendants and now - measured_at > _MEASURE_EVERY_S
                if limits.memory_bytes or is_due:
                    measured_at, self.resident_bytes = now, _resident_bytes(self.pid)
            silent_s = now - max(self._received_at, awake_at)
            is_working = now - worked_at <= limits.silence_s
            if silent_s > (limits.working_silence_s if is_working else limits.silence_s):
                self._report(Exit("frozen"))
            elif limits.memory_bytes and self.resident_bytes > limits.memory_bytes:
                self._report(Exit("memory limit"))

    def _report(self, exit: Exit) -> None:
        """A child that is given up is reported at once: a hung disk can delay even its death."""
        if self._reporting.acquire(blocking=False):
            self.kill()
            self._over.set()
            self._expecting.set()
            self._on_exit(exit)

    def _kill_orphans(self) -> None:
        """Processes that the child started would hold its pipes open, and so hide its exit."""
        self._process.wait()
        kill_group(self.pid)


def python_command(module: str) -> tuple[list[str], dict[str, str]]:
    """The command that runs a module, and the variables that it needs.

    In a Windows environment python.exe is a launcher, whose time and memory say nothing of the real
    process. So that one is started directly, as multiprocessing does.
    """
    real = getattr(sys, "_base_executable", sys.executable)
    if sys.platform == "win32" and real != sys.executable:
        return [real, "-P", "-m", module], {"__PYVENV_LAUNCHER__": sys.executable}
    return [sys.executable, "-P", "-m", module], {}


def _own_engine() -> dict[str, str]:
    with contextlib.suppress(PotluckError):  # There is none while the first is being tested.
        return {PATH_VARIABLE: str(library_folder())}
    return {}


def ask_once(
    module: str, request: object, liveness: Liveness, tuning: Mapping[str, str] = {}
) -> object:
    """Starts a child that calls `answer_once`, and blocks until it has replied and is gone.

    Gives its result as plain data, or its `Exit` if it had none. Its PotluckError is raised here.
    """
    received: queue.SimpleQueue[bytes | Exit] = queue.SimpleQueue()
    child = ChildProcess(module, liveness, received.put, received.put, tuning=tuning)
    try:
        child.send(msgpack.encode(request))
        body = received.get()
    finally:
        child.kill()
        child.wait()
    if isinstance(body, Exit):
        return body
    reply = msgpack.decode(body, type=Reply)
    if reply.failure:
        raise reply.failure.error()
    return reply.value


class PipeWriter:
    """Writes messages in order, and never blocks the caller, whatever the reader does.

    Waking a thread for each would add to every hop, so a message goes straight into a pipe that
    has room. Windows can't tell whether one has, and there the thread writes them all.
    """

    def __init__(self, pipe: IO[bytes]) -> None:
        self._pipe = pipe
        self._backlog: deque[list[Buffer]] = deque()  # What is left to write of each message.
        self._closed = False
        self._changed = threading.Condition()
        if sys.platform != "win32":
            os.set_blocking(pipe.fileno(), False)
        _start(self._write_backlog)

    def send(self, body: bytes) -> None:
        rest = framed([body])
        with self._changed:
            if self._closed:
                return
            if not self._backlog and sys.platform != "win32":
                with contextlib.suppress(OSError):  # Full, or broken as the thread will find.
                    write_some(self._pipe, rest)
            if rest:
                self._backlog.append(rest)
                self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _write_backlog(self) -> None:
        with contextlib.suppress(OSError):
            while rest := self._next():
                while rest:
                    self._write_when_ready(rest)
                with self._changed:
                    self._backlog.popleft()
        self.close()
        with contextlib.suppress(OSError):
            self._pipe.close()

    def _next(self) -> list[Buffer] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._backlog or self._closed)
            return None if self._closed else self._backlog[0]

    def _write_when_ready(self, buffers: list[Buffer]) -> None:
        if sys.platform != "win32":
            poll = select.poll()
            poll.register(self._pipe, select.POLLOUT)
            poll.poll()
        with contextlib.suppress(BlockingIOError):
            write_some(self._pipe, buffers)


def kill_descendants(pid: int) -> None:
    """For a process that still runs. It finds those in other groups too, and works on Windows."""
    with contextlib.suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()


def kill_group(pid: int) -> None:
    """Every child leads a process group, which outlasts it."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)


def family_resident_bytes() -> int:
    """The RAM that this process and its children hold, as a task manager would add it up."""
    with _children_lock:
        children = [child for child in _children if child.running]
    total = int(psutil.Process().memory_info().rss)
    for child in children:
        with contextlib.suppress(psutil.Error):
            total += max(psutil.Process(child.pid).memory_info().rss, child.resident_bytes)
    return total


def _resident_bytes(pid: int) -> int:
    process = psutil.Process(pid)
    return sum(each.memory_info().rss for each in (process, *process.children(recursive=True)))


def _start(work: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=args, daemon=True)
    thread.start()
    return thread
