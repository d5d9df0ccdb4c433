"""Python's state for the threads that zenoh calls back on."""

import ctypes
import itertools
import threading

_MOST_KEPT = 256  # zenoh seldom ends a thread, but a kept state would outlive it.

_kept = threading.local()
_count = itertools.count()


def keep_thread_state() -> None:
    """Call from a callback. Python would otherwise build and free the thread's state for each.

    That maps and unmaps memory every time. It keeps the state until each `PyGILState_Ensure` has
    been matched by a release, and this one never is.
    """
    if not hasattr(_kept, "state") and next(_count) < _MOST_KEPT:
        _kept.state = ctypes.pythonapi.PyGILState_Ensure()
