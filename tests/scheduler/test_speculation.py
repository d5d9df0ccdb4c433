"""Speculation pays where it can and costs little where it can't, on a simulated clock."""

from statistics import geometric_mean

import pytest

from potluck.scheduler.speculation import Speculator
from tests.scheduler.timed import Setting, TimedRing, invented_text

COSTLY_ROWS = {1: 1, 2: 1.7, 3: 2.4, 4: 2.6, 8: 4.5, 16: 8}
CHEAP_ROWS = {1: 1, 4: 1.15, 16: 1.9}
STEPS_S = (0.02, 0.02, 0.02)


def gain(setting, acceptance):
    texts = [invented_text(seed, acceptance) for seed in range(3)]
    drafting, plain = (TimedRing(setting, speculate=speculate) for speculate in (True, False))
    return geometric_mean(drafting.tokens_per_s(text) / plain.tokens_per_s(text) for text in texts)


@pytest.mark.parametrize("misjudged", [0.2, 1, 6])
@pytest.mark.parametrize("noise", [0, 0.1])
def test_poor_drafts_cost_little_however_wrong_the_prediction_was(misjudged, noise):
    setting = Setting(STEPS_S, (0, 0, 0), 0.001, COSTLY_ROWS, 0.012, noise, misjudged)
    assert gain(setting, acceptance=0.55) > 0.95


@pytest.mark.parametrize("misjudged", [0.2, 1, 6])
def test_drafts_hide_slow_links(misjudged):
    setting = Setting(STEPS_S, (0, 1, 2), 0.02, COSTLY_ROWS, 0.01, 0.1, misjudged)
    assert gain(setting, acceptance=0.8) > 1.9


def test_the_draft_model_is_unused_where_it_could_barely_pay():
    ring = TimedRing(Setting(STEPS_S, (0, 0, 0), 0.001, COSTLY_ROWS, 0.012, 0.1), speculate=True)
    ring.tokens_per_s(invented_text(0, 0.55))  # It learns what batches cost.
    ring.drafting_s, began_s = 0.0, ring.now
    for seed in range(1, 4):
        ring.tokens_per_s(invented_text(seed, 0.55))
    assert ring.drafting_s < 0.01 * (ring.now - began_s)


def test_batches_that_were_slow_for_a_while_are_tried_again():
    ring = TimedRing(Setting(STEPS_S, (0, 0, 0), 0.001, CHEAP_ROWS, 0.004), speculate=True)
    ring.setting.factors = {1: 1, 2: 5, 16: 40}
    before = ring.tokens_per_s(invented_text(0, 0.8))
    ring.setting.factors = CHEAP_ROWS
    speeds = [ring.tokens_per_s(invented_text(seed, 0.8)) for seed in range(1, 16)]
    assert speeds[-1] > 1.8 * before


def test_drafts_share_a_batch_where_rows_are_nearly_free():
    assert gain(Setting(STEPS_S, (0, 0, 0), 0.001, CHEAP_ROWS, 0.004), acceptance=0.8) > 2


@pytest.mark.parametrize(
    ("steps_s", "resources", "factors", "least"),
    [((0.005,) * 3, (0, 1, 2), CHEAP_ROWS, 1.08), (STEPS_S, (0, 0, 0), COSTLY_ROWS, 0.99)],
)
def test_runner_ups_pay_where_stages_are_idle(monkeypatch, steps_s, resources, factors, least):
    def speed():
        ring = TimedRing(Setting(steps_s, resources, 0.05, factors, 0.002), speculate=True)
        texts = [invented_text(seed, 0.6, second=0.45) for seed in range(4)]
        return geometric_mean(map(ring.tokens_per_s, texts))

    tree = speed()
    monkeypatch.setattr(Speculator, "runner_up", lambda *_: None)
    assert tree / speed() > least
