import pytest

from potluck.core.timing import StageCost
from potluck.stage.watchdog import Watchdog

COST = StageCost(decode_s=0.05, prefill_row_s=0.005, resource=0)


def limit_s(watchdog, rows, uses_cpu=False):
    watchdog.start(rows)
    ticks = next(n for n in range(1, 10**6) if watchdog.tick(0.5, lambda: uses_cpu))
    return ticks / 2


def warm(context=4096, seconds=0):
    watchdog = Watchdog()
    watchdog.expect(COST, context)
    for _ in range(2):
        watchdog.start(1 if seconds else context)
        for _ in range(2 * seconds):
            assert not watchdog.tick(0.5, lambda: True)
        watchdog.stop()
    return watchdog


def test_the_limit_follows_the_batch_the_context_and_what_earlier_batches_took():
    assert limit_s(warm(), 1) == 8.5
    assert limit_s(warm(), 256) == pytest.approx(10 * 2 * 1.33, abs=0.5)
    assert limit_s(warm(context=131_072), 256) == pytest.approx(10 * 33 * 1.33, abs=0.5)
    assert limit_s(warm(seconds=6), 1) == pytest.approx(50, abs=0.5)


def test_an_engine_that_may_be_at_work_gets_ten_times_as_long():
    assert limit_s(warm(), 1, uses_cpu=True) == pytest.approx(80, abs=0.5)
    cold = Watchdog()
    cold.expect(COST, 4096)
    assert limit_s(cold, 1) == pytest.approx(80, abs=0.5)


def test_an_idle_stage_never_counts_as_hung():
    watchdog = warm()
    assert not any(watchdog.tick(0.5, lambda: False) for _ in range(10_000))
