"""Hangs a stage's engine inside a batch, while the process's other threads run on. Linux only."""

import ctypes
import os
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

_SEIZE, _INTERRUPT, _DETACH = 0x4206, 0x4207, 17
_ANY_CHILD = 0x40000000  # __WALL


def can_hang():
    return sys.platform == "linux" and os.geteuid() == 0


@contextmanager
def hung_engine(pid, timeout_s=20):
    """Stops the main thread as a debugger would, at a moment when it runs ggml's kernels.

    Gives whether it did: the process may have no more batches.
    """
    tried, over, stopped = threading.Event(), threading.Event(), []

    def trace():
        try:
            with suppress(OSError):
                if _stop_in_kernels(pid, time.monotonic() + timeout_s):
                    stopped.append(pid)
                    tried.set()
                    # Its parent learns of its death only once the tracer has.
                    while not over.wait(0.01) and not os.waitpid(pid, os.WNOHANG | _ANY_CHILD)[0]:
                        pass
        finally:
            tried.set()  # The end of this thread lets the process go.

    tracer = threading.Thread(target=trace)
    tracer.start()
    tried.wait()
    try:
        yield bool(stopped)
    finally:
        over.set()
        tracer.join()


def _stop_in_kernels(pid, deadline):
    maps = (line.split() for line in Path(f"/proc/{pid}/maps").read_text().splitlines())
    spans = [words[0].split("-") for words in maps if "libggml-cpu" in words[-1]]
    while time.monotonic() < deadline:
        _ptrace(_SEIZE, pid)
        _ptrace(_INTERRUPT, pid)
        os.waitpid(pid, _ANY_CHILD)
        counter = int(Path(f"/proc/{pid}/syscall").read_text().split()[-1], 16)
        if any(int(start, 16) <= counter < int(end, 16) for start, end in spans):
            return True
        _ptrace(_DETACH, pid)
        time.sleep(0.002)
    return False


def _ptrace(request, pid):
    if ctypes.CDLL(None, use_errno=True).ptrace(request, pid, None, None) < 0:
        raise OSError(ctypes.get_errno(), "ptrace")
