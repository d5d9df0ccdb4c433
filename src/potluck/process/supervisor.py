"""A supervised child process that exchanges messages with its node."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping

import psutil

from potluck.process.pipes import PipeWriter, read_message


def kill_descendants(pid: int) -> None:
    """While it lives. This finds those in other groups too, and is all that Windows has."""
    with contextlib.suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()


def kill_group(pid: int) -> None:
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)


_ENVIRONMENT = {
    # OpenMP's threads would spin for long when idle, taking the cores from the stage whose turn it
    # is. But sleeping at every barrier costs 10 ms a token or more, so they spin briefly first.
    "OMP_WAIT_POLICY": "passive",
    "GOMP_SPINCOUNT": "3000",
    "OPENBLAS_NUM_THREADS": "1",
    "GGML_NO_BACKTRACE": "1",
}
_SECRETS = ("POTLUCK_SECRET", "POTLUCK_API_KEY", "POTLUCK_JOIN", "HF_TOKEN")
_LAST_LINES = 4
_LAST_WORDS_S = 5
_START_S = 120  # Imports from a cold disk come before its first word.


class ChildProcess:
    """Calls `on_message` and then, once, `on_exit` with how it ended, from a thread of its own."""

    def __init__(
        self,
        module: str,
        on_message: Callable[[bytes], None],
        on_exit: Callable[[str], None],
        *,
        on_print: Callable[[str], None] = lambda _: None,
        secrets: Collection[str] = (),
        tuning: Mapping[str, str] = {},
    ) -> None:
        """`secrets` names those of the node's secret variables that it needs.

        `tuning` adds variables, where the user hasn't set them.
        """
        hidden = set(_SECRETS) - set(secrets)
        inherited = {k: v for k, v in os.environ.items() if k not in hidden}
        self._on_print = on_print
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**_ENVIRONMENT, **tuning, **inherited},
            # Ctrl-C is for the node, which then ends its children in order.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self.heard_at = time.monotonic() + _START_S
        assert self._process.stdin is not None
        self._outbox = PipeWriter(self._process.stdin)
        self._last_lines: deque[str] = deque(maxlen=_LAST_LINES)
        self._errors = threading.Thread(target=self._read_errors, daemon=True)
        self._errors.start()
        threading.Thread(target=self._read, args=(on_message, on_exit), daemon=True).start()

    def send(self, body: bytes) -> None:
        """Never blocks, so that a frozen child can't stall the mesh."""
        self._outbox.send(body)

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> None:
        self._process.kill()

    def wait(self) -> None:
        self._process.wait()

    def _read(self, on_message: Callable[[bytes], None], on_exit: Callable[[str], None]) -> None:
        assert self._process.stdout is not None
        try:
            with self._process.stdout as pipe:
                while (body := read_message(pipe)) is not None:
                    self.heard_at = time.monotonic()
                    on_message(body)
        finally:
            self._outbox.close()  # Its input closes, so it leaves.
            status = self._process.wait()
            self._errors.join(_LAST_WORDS_S)  # A process that it started may hold the pipe.
            how = f"signal {-status}" if status < 0 else f"status {status}"
            on_exit("; ".join([how, *self._last_lines]))

    def _read_errors(self) -> None:
        assert self._process.stderr is not None
        with self._process.stderr as pipe:
            while line := pipe.readline(500):
                if text := line.decode(errors="replace").rstrip():
                    self._last_lines.append(text.lstrip())
                    self._on_print(text)
