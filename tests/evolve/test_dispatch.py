"""The dispatcher, under a simulated clock, with evaluators of any speed and distance."""

import heapq
import itertools
import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from potluck.evolve.dispatch import Dispatcher, WorkerQueue
from potluck.evolve.search import WORST


def simulate(evaluators, population, generations=1, fails=lambda device, index: False, lose=None):
    """Each evaluator is its seconds a candidate and its round trip. Returns the last generation's
    scores and seconds, and how many candidates were scored in it."""
    dispatcher, events, order, now = Dispatcher(), [], itertools.count(), 0.0
    queues = {
        WorkerQueue(str(i), round_trip_s): candidate_s
        for i, (candidate_s, round_trip_s) in enumerate(evaluators)
    }
    dispatcher.queues += queues
    busy = {queue: [0.0] for queue in queues}  # When each of its candidates ends.
    for generation in range(generations):
        dispatcher.begin(range(population))
        began, scored = now, 0
        for queue, ends in busy.items():  # It drops all but the candidate that it is scoring.
            busy[queue] = [next((end for end in ends if end >= now + queue.round_trip_s / 2), now)]
        while dispatcher.unscored:
            assert now - began < 1e4
            devices = {queue.device_key for queue in dispatcher.queues}
            dispatcher.give_up(devices, devices if len(devices) < 3 else {"0"})
            for queue, batches in dispatcher.dispatch(now, devices).items():
                for batch in batches:
                    for _ in batch:
                        begins = max(busy[queue][-1], now + queue.round_trip_s / 2)
                        busy[queue].append(begins + queues[queue])
                    arrives_at = busy[queue][-1] + queue.round_trip_s / 2
                    heapq.heappush(events, (arrives_at, next(order), generation, queue, batch))
            if lose and len(dispatcher.queues) > 1 and lose.random() < 0.05:
                dispatcher.remove(lose.choice(dispatcher.queues))
            now = (
                min(events[0][0] if events else math.inf, now + 0.1) if dispatcher.unscored else now
            )
            while events and events[0][0] <= now:
                _, _, sent_in, queue, batch = heapq.heappop(events)
                queue.record_time(queues[queue] * len(batch), len(batch))
                if sent_in == generation and queue in dispatcher.queues:
                    assert queue.batches[0] == batch
                    dispatcher.reported(queue, now)
                    scored += len(batch)
                    for index in batch:
                        if fails(queue.device_key, index):
                            dispatcher.failed(index, queue.device_key)
                        else:
                            dispatcher.scored(index, index)
    return dispatcher.scores, now - began, scored


@given(
    st.lists(
        st.tuples(st.sampled_from([1e-4, 0.01, 0.3]), st.sampled_from([0, 0.04])),
        min_size=1,
        max_size=6,
    ),
    st.integers(1, 80),
    st.integers(),
)
def test_the_scores_are_the_same_whoever_is_slow_or_lost(evaluators, population, seed):
    scores, _, _ = simulate(
        evaluators, population, 2, lambda _, index: index % 7 == 3, random.Random(seed)
    )
    assert scores == {i: WORST if i % 7 == 3 else i for i in range(population)}


def test_what_fails_on_most_nodes_is_still_scored_on_the_one_that_works():
    scores, _, _ = simulate([(0.05, 0)] + [(0.001, 0)] * 3, 40, 2, lambda device, _: device != "0")
    assert scores == {index: index for index in range(40)}


@pytest.mark.parametrize(
    "evaluators",
    [
        [(0.05, 0), (0.05, 0.04)],
        [(0.005, 0.04), (0.005, 0.04)],
        [(0.05, 0), (0.01, 0.04), (0.2, 0.04), (3, 0)],
    ],
)
def test_a_generation_takes_little_more_than_its_work_and_one_round_trip(evaluators):
    _, seconds, scored = simulate(evaluators, 128, 6)
    ideal_s = 128 / sum(1 / candidate_s for candidate_s, _ in evaluators)
    assert seconds < 1.08 * ideal_s + 0.04 and scored < 128 + 8


def test_everyone_gets_one_before_anyone_gets_more_than_its_share():
    for paces in ([0.05] * 60, [1e-4, 1e-4, 0.5, None]):
        dispatcher = Dispatcher()
        dispatcher.queues += [WorkerQueue(str(i), measured_s=pace) for i, pace in enumerate(paces)]
        dispatcher.begin(range(64))
        dispatched = dispatcher.dispatch(0, ())
        assert len(dispatched) == len(paces)
        assert sorted(
            i for batches in dispatched.values() for batch in batches for i in batch
        ) == list(range(64))


def test_nobody_waits_for_an_evaluator_that_hangs():
    _, seconds, _ = simulate([(0.05, 0), (1e6, 0)], 20)
    assert seconds < 1.2


def test_a_crash_is_held_only_against_a_candidate_that_was_alone():
    dispatcher, queue = Dispatcher(), WorkerQueue("a", measured_s=0.005)
    dispatcher.begin(range(5))
    for _ in range(20):
        dispatcher.queues.append(queue)
        while dispatcher.unscored:
            dispatcher.dispatch(0, {"a"})
            if 2 in queue.batches[0]:
                break
            for index in queue.batches[0]:
                dispatcher.scored(index, index)
            dispatcher.reported(queue, 0)
        dispatcher.remove(queue, crashed=True)
        dispatcher.give_up({"a"}, {"a"})
    assert dispatcher.scores == {0: 0, 1: 1, 2: WORST, 3: 3, 4: 4}
    assert dispatcher.failures == {2: ["a", "a"]}
