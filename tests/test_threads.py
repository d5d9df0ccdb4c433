import threading

import pytest

from potluck.core.errors import BusyError
from potluck.threads import ThreadPool


def test_a_pool_bounds_its_threads_and_its_queue():
    pool = ThreadPool("bounded", threads=2, backlog=3)
    begun, release = threading.Semaphore(0), threading.Event()
    running = [pool.submit(lambda: begun.release() or release.wait()) for _ in range(2)]
    assert begun.acquire(timeout=30) and begun.acquire(timeout=30)
    queued = [pool.submit(lambda: 1 / 0), pool.submit(lambda: 7), pool.submit(begun.release)]
    with pytest.raises(BusyError):
        pool.submit(int)
    assert not pool.post(int)
    assert sum(thread.name == "bounded" for thread in threading.enumerate()) == 2

    assert queued[2].cancel()
    release.set()
    pool.drain(30)
    assert [future.result() for future in running] == [True, True]
    assert isinstance(queued[0].exception(), ZeroDivisionError) and queued[1].result() == 7
    assert not begun.acquire(blocking=False)


def test_closing_cancels_what_has_not_begun():
    pool = ThreadPool("closing", threads=1, backlog=3)
    begun, release = threading.Event(), threading.Event()
    running = pool.submit(lambda: begun.set() or release.wait())
    assert begun.wait(30)
    queued = pool.submit(int)
    pool.close()
    release.set()
    assert running.result(30) and queued.cancelled() and not pool.post(int)
