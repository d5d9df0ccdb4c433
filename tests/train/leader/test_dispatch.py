"""Dispatching batches to replicas of any speeds, on a simulated clock."""

import math
import random

import pytest

from potluck.train.leader.dispatch import InnerLoop, Pace

DELAY_S = 0.01


def simulate(loop, step_s, *, known=None, rng=None):
    """Returns each replica's steps and idle share, and the time taken."""
    paces = [Pace(step_s=each) for each in known or step_s]
    ends = [[] for _ in paces]  # Of pending steps: when each is over, and how long it takes.
    busy_s, now = [0.0] * len(paces), 0.0
    while True:
        while due := loop.due(paces, now):
            for pace in due:
                replica = paces.index(pace)
                took_s = step_s[replica] * (rng.uniform(0.9, 1.1) if rng else 1)
                start = max([now + DELAY_S, *(end for end, _ in ends[replica])])
                ends[replica].append((start + took_s, took_s))
                busy_s[replica] += took_s
                pace.dispatch(now)
        if not any(ends):
            return [pace.dispatched for pace in paces], [1 - each / now for each in busy_s], now
        now = min(now + 0.1, *(each[0][0] + DELAY_S for each in ends if each))
        assert now < 10_000
        for pace, pending in zip(paces, ends, strict=True):
            while pending and pending[0][0] + DELAY_S <= now:
                pace.finish(now, pending.pop(0)[1])


@pytest.mark.parametrize("seed", range(40))
def test_the_fastest_replica_hardly_waits_and_every_replica_works(seed):
    rng = random.Random(seed)
    fastest = 10 ** rng.uniform(-1.5, 0.5)
    step_s = [fastest, *(fastest * 10 ** rng.uniform(0, 2) for _ in range(rng.randrange(1, 5)))]
    steps, idle, _ = simulate(InnerLoop(quota=40, limit=10_000), step_s, rng=rng)
    assert idle[0] < 0.1 and min(steps) >= 1
    assert 39 <= max(steps) <= 1.35 * (40 + max(step_s) / fastest)


def test_a_replica_that_slows_down_unannounced_holds_nobody_up():
    steps, idle, _ = simulate(InnerLoop(quota=20, limit=10_000), [1, 30], known=[1, 1])
    assert idle[0] < 0.1 and steps[0] > 10 * steps[1]


def test_a_round_by_the_clock_ends_on_time():
    steps, _, took_s = simulate(InnerLoop(1 << 60, 1 << 60, deadline=30), [0.5, 2, 3])
    assert math.isclose(took_s, 30, abs_tol=1.5) and steps[1:] == [15, 10]


def test_the_jobs_end_waits_for_no_step_that_would_outlast_it():
    assert simulate(InnerLoop(quota=5, limit=5), [1, 100])[0] == [5, 0]


def test_in_lockstep_all_make_the_same_steps():
    assert simulate(InnerLoop(quota=7, limit=100, lockstep=True), [0.1, 3, 1])[0] == [7, 7, 7]
