"""What `potluck bench` makes of a trace. Real times would make these flaky."""

import pytest

from potluck.cli.bench import Comparison
from potluck.core import views
from potluck.core.timing import RingCost, RoundTrip, StageCost, StageTiming, Trace


def compared(
    decode_ms=(20, 20, 20), prefill_ms=(64, 64, 64), links_ms=(1.5,), ping_ms=0.2, row_s=0
):
    """Three stages that were predicted to take 20 ms a token and 1 ms a row of the prompt."""
    stages = tuple(
        views.StageView(node, "cpu", (n, n + 1), 0, False, None) for n, node in enumerate("abc")
    )
    costs = tuple(StageCost(0.02, 0.001, number) for number in range(3))
    cost = RingCost(costs, 0.0015, row_s, hops_s=(0.0005,) * 3)
    rest = "id", "m", "ready", None, False, None, 0
    placement = views.PlacementView(stages, 512, "f16", views.Prediction(1, 1), *rest, cost=cost)
    links = (("c", "a", 0.2, 1e8), ("a", "b", ping_ms, 1e6), ("b", "c", 0.2, 1e8))
    cluster = views.ClusterView("a", (), (), tuple(views.LinkView(*x) for x in links), (), ())

    def trip(rows, times_ms, link_ms):
        visits = tuple(StageTiming(0, ms / 1e3) for ms in times_ms)
        return RoundTrip(0, (sum(times_ms) + link_ms) / 1e3, rows, visits)

    trips = *[trip(64, prefill_ms, 5)] * 3, *(trip(1, decode_ms, ms) for ms in links_ms)
    return Comparison(Trace("id", trips, 0, 0, 0), placement, cluster)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({}, None),
        ({"decode_ms": (25, 12, 27), "links_ms": (4,)}, None),
        ({"decode_ms": (20, 55, 20)}, "b is slow: layers 1-1 on b cpu took 55.0 ms where 20.0"),
        ({"prefill_ms": (64, 64, 200)}, "c is slow: layers 2-2 on c cpu took 200.0 ms where 64.0"),
        ({"links_ms": (31,), "ping_ms": 30}, "The link between a and b is slow: it has 30.0 ms"),
        ({"links_ms": (1.5, 1.5, 1.5, 200)}, "losing packets"),
        ({"row_s": 0.01}, "link from a to b, which carries 8 Mbit/s"),
    ],
)
def test_only_what_is_slow_is_named(change, words):
    comparison = compared(**change)
    found = [*comparison.slow_stages(), *comparison.slow_links()]
    assert [words in line for line in found] == ([True] if words else [])


def test_each_part_stands_beside_its_prediction():
    parts = compared(decode_ms=(20, 55, 20), links_ms=(31,), ping_ms=30).parts()
    assert parts["layers 1-1 on b cpu"] == pytest.approx((55, 20))
    assert parts["link 2: a to b"] == pytest.approx((30.4, 0.5), rel=0.01)
