import pytest

from potluck.core.timing import Activity, RingCost, RoundTrip, StageCost, StageTiming
from potluck.scheduler.costs import CostModel, ThroughputMeter


def run(meter, start_s, trip_s, trips):
    timings = (StageTiming(0.0, 0.2 * trip_s), StageTiming(0.1 * trip_s, 0.4 * trip_s))
    for number in range(trips):
        meter.record(
            RoundTrip(start_s + number * trip_s, start_s + (number + 1) * trip_s, 2, timings), 2
        )
    return read(meter, start_s + trips * trip_s)


def read(meter, now_s):
    return meter.read(now_s, prompt_tokens=0, held_tokens=0, waiting=0)


@pytest.mark.parametrize("trip_s", [0.01, 5.0])
def test_the_meter_follows_the_latest_speed_and_leaves_idle_time_out(trip_s):
    meter = ThroughputMeter()
    assert run(meter, 100, 0.1, 1).tokens_per_s == pytest.approx(20)
    activity = run(meter, 100.1, trip_s, 300)
    assert activity.tokens_per_s == pytest.approx(2 / trip_s)
    parts = [*activity.stages_s, activity.links_s, activity.queued_s]
    assert parts == pytest.approx([0.2 * trip_s, 0.4 * trip_s, 0.3 * trip_s, 0.1 * trip_s])
    meter.reset()
    assert read(meter, 9000) == Activity(tokens=602)
    assert run(meter, 9000, 0.1, 3).tokens_per_s == pytest.approx(20)


def test_chunks_are_large_where_each_one_copies_weights_to_a_gpu():
    def rows(copy_s, prompt):
        stages = tuple(StageCost(0.02, 0.0003, index, copy_s) for index in range(2))
        return CostModel(RingCost(stages, batch_rows=2048)).chunk_rows(prompt, shared=False)

    assert rows(0.0, 2000) < 400 and rows(2.0, 2000) == rows(2.0, 30_000) == 2048
