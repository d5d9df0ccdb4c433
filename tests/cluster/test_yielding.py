"""The policy of `--yield`, on made-up signals."""

import random
from itertools import pairwise

import pytest

from potluck.cluster import yielding
from potluck.cluster.yielding import Cause, PoolUse, Signals, YieldPolicy
from potluck.core.units import GIB

QUIET_S = 20


def play(causes):
    """Gives the cause of the pause in each second."""
    policy = YieldPolicy(QUIET_S)
    return [policy.update(Signals(each), now) or policy.cause for now, each in enumerate(causes)]


@pytest.mark.parametrize("seed", range(20))
def test_it_yields_to_what_lasts_and_returns_only_after_a_quiet_spell(seed):
    rng, causes = random.Random(seed), []
    while len(causes) < 3000:
        some = rng.sample([Cause.BATTERY, Cause.GPU, Cause.HEAT], rng.choice([0, 0, 0, 1, 2]))
        causes += [set(some)] * rng.choice([1, 3, 6, 25, 60, 700])
    causes += [set()] * int(yielding.LONGEST_QUIET_S + 1)
    seconds, lasted_at, was, paused = dict.fromkeys(Cause, -1), None, None, play(causes)
    for now, (present, cause) in enumerate(zip(causes, paused, strict=True)):
        seconds = {each: seconds[each] + 1 if each in present else -1 for each in Cause}
        lasting = {each for each, s in seconds.items() if s >= (30 if each is Cause.HEAT else 4)}
        if lasting:
            lasted_at = now
            assert cause in lasting
        elif cause != was:
            assert cause is None and not present and now - lasted_at >= QUIET_S
        was = cause
    assert any(paused) and paused[-1] is None


@pytest.mark.parametrize("gap_s", [10, 30, 100, 500])
def test_a_cause_that_keeps_coming_back_soon_stops_moving_models(gap_s):
    paused = play(([{Cause.GPU}] * 10 + [set()] * gap_s) * 20)
    assert sum(bool(one) and not other for one, other in pairwise(paused)) <= 5


class Machine:
    """16 GiB of RAM, of which the node takes 12 while it isn't paused, if they are free."""

    def __init__(self):
        self.policy, self.now, self.own = YieldPolicy(QUIET_S), 0, 0

    def run(self, seconds, others_gib, causes=()):
        seen = set()
        for _ in range(seconds):
            self.now += 1
            room, before = (16 - others_gib) * GIB, self.own
            self.own = 0 if self.policy.cause else self.own or min(12 * GIB, room - GIB // 2)
            pools = {"ram": PoolUse(max(0, room - self.own), min(self.own, room), GIB)}
            self.policy.update(Signals(causes, pools, self.own != before), self.now)
            seen.add(self.policy.cause)
        return seen


def test_only_other_programs_growing_into_short_memory_count():
    machine = Machine()
    assert machine.run(60, 3.5) == {None}, "The model has filled the memory itself."
    assert machine.run(60, 1) | machine.run(60, 2.9) | machine.run(60, 3.3) == {None}
    assert machine.run(3, 8) | machine.run(60, 3) == {None}
    assert Cause.MEMORY in machine.run(6, 8)
    assert machine.run(3000, 8) == {Cause.MEMORY}, "What it has freed is no reason to return."
    machine.run(QUIET_S + 1, 3)
    assert machine.run(600, 3) == {None}


def test_resuming_overrides_the_present_causes_until_they_are_over():
    machine = Machine()
    machine.run(5, 2)
    assert Cause.BATTERY in machine.run(10, 8, [Cause.BATTERY])
    machine.policy.override()
    assert machine.run(600, 8, [Cause.BATTERY]) == {None}
    assert Cause.GPU in machine.run(10, 8, [Cause.BATTERY, Cause.GPU])
    machine.run(600, 8)
    assert Cause.BATTERY in machine.run(10, 8, [Cause.BATTERY])
