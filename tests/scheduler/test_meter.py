import pytest

from potluck.core.timing import Activity, RoundTrip, StageTiming
from potluck.scheduler.costs import ThroughputMeter


def run(meter, start_s, lap_s, laps):
    visits = (StageTiming(0.0, 0.2 * lap_s), StageTiming(0.1 * lap_s, 0.4 * lap_s))
    for number in range(laps):
        meter.record(
            RoundTrip(start_s + number * lap_s, start_s + (number + 1) * lap_s, 2, visits), 2
        )
    return read(meter, start_s + laps * lap_s)


def read(meter, now_s):
    return meter.read(now_s, prompt_tokens=0, held_tokens=0, waiting=0)


@pytest.mark.parametrize("lap_s", [0.01, 5.0])
def test_the_meter_follows_the_latest_speed_and_leaves_idle_time_out(lap_s):
    meter = ThroughputMeter()
    assert run(meter, 100, 0.1, 1).tokens_per_s == pytest.approx(20)
    activity = run(meter, 100.1, lap_s, 300)
    assert activity.tokens_per_s == pytest.approx(2 / lap_s)
    parts = [*activity.stages_s, activity.links_s, activity.queued_s]
    assert parts == pytest.approx([0.2 * lap_s, 0.4 * lap_s, 0.3 * lap_s, 0.1 * lap_s])
    meter.reset()
    assert read(meter, 9000) == Activity(tokens=602)
    assert run(meter, 9000, 0.1, 3).tokens_per_s == pytest.approx(20)
