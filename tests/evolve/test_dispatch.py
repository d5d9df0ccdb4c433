"""The dealer, under a simulated clock, with evaluators of any speed and distance."""

import heapq
import itertools
import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from potluck.evolve.dealing import Dealer, Hand
from potluck.evolve.search import WORST


def simulate(evaluators, population, generations=1, fails=lambda place, index: False, lose=None):
    """Each evaluator is its seconds a candidate and its round trip. Gives the last generation's
    scores and seconds, and how many candidates were scored in it."""
    dealer, events, order, now = Dealer(), [], itertools.count(), 0.0
    hands = {Hand(str(i), trip_s): pace_s for i, (pace_s, trip_s) in enumerate(evaluators)}
    dealer.hands += hands
    busy = {hand: [0.0] for hand in hands}  # When each of its candidates ends.
    for generation in range(generations):
        dealer.begin(range(population))
        began, scored = now, 0
        for hand, ends in busy.items():  # It drops all but the candidate that it is at.
            busy[hand] = [next((end for end in ends if end >= now + hand.trip_s / 2), now)]
        while dealer.open:
            assert now - began < 1e4
            places = {hand.place for hand in dealer.hands}
            dealer.give_up(places, places if len(places) < 3 else {"0"})
            for hand, lots in dealer.deal(now, places).items():
                for lot in lots:
                    for _ in lot:
                        begins = max(busy[hand][-1], now + hand.trip_s / 2)
                        busy[hand].append(begins + hands[hand])
                    heard = busy[hand][-1] + hand.trip_s / 2
                    heapq.heappush(events, (heard, next(order), generation, hand, lot))
            if lose and len(dealer.hands) > 1 and lose.random() < 0.05:
                dealer.remove(lose.choice(dealer.hands))
            now = min(events[0][0] if events else math.inf, now + 0.1) if dealer.open else now
            while events and events[0][0] <= now:
                _, _, dealt_in, hand, lot = heapq.heappop(events)
                hand.time(hands[hand] * len(lot), len(lot))
                if dealt_in == generation and hand in dealer.hands:
                    assert hand.lots[0] == lot
                    dealer.reported(hand, now)
                    scored += len(lot)
                    for index in lot:
                        if fails(hand.place, index):
                            dealer.failed(index, hand.place)
                        else:
                            dealer.scored(index, index)
    return dealer.scores, now - began, scored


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
    scores, _, _ = simulate([(0.05, 0)] + [(0.001, 0)] * 3, 40, 2, lambda place, _: place != "0")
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
    ideal_s = 128 / sum(1 / pace_s for pace_s, _ in evaluators)
    assert seconds < 1.08 * ideal_s + 0.04 and scored < 128 + 8


def test_everyone_is_dealt_one_before_anyone_is_dealt_more_than_its_share():
    for paces in ([0.05] * 60, [1e-4, 1e-4, 0.5, None]):
        dealer = Dealer()
        dealer.hands += [Hand(str(i), pace_s=pace) for i, pace in enumerate(paces)]
        dealer.begin(range(64))
        dealt = dealer.deal(0, ())
        assert len(dealt) == len(paces)
        assert sorted(i for lots in dealt.values() for lot in lots for i in lot) == list(range(64))


def test_nobody_waits_for_an_evaluator_that_hangs():
    _, seconds, _ = simulate([(0.05, 0), (1e6, 0)], 20)
    assert seconds < 1.2


def test_a_crash_is_held_only_against_a_candidate_that_was_alone():
    dealer, hand = Dealer(), Hand("a", pace_s=0.005)
    dealer.begin(range(5))
    for _ in range(20):
        dealer.hands.append(hand)
        while dealer.open:
            dealer.deal(0, {"a"})
            if 2 in hand.lots[0]:
                break
            for index in hand.lots[0]:
                dealer.scored(index, index)
            dealer.reported(hand, 0)
        dealer.remove(hand, crashed=True)
        dealer.give_up({"a"}, {"a"})
    assert dealer.scores == {0: 0, 1: 1, 2: WORST, 3: 3, 4: 4}
    assert dealer.failures == {2: ["a", "a"]}
