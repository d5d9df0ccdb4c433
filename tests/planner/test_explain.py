import re

import pytest
from msgspec.structs import replace

from potluck.core.errors import DoesNotFitError
from potluck.core.plan import Constraints
from potluck.core.units import MIB, parse_size
from potluck.planner import plan
from tests.planner.clusters import LAYER, mesh, model, pc


def refusal(shape, machines, links, constraints):
    with pytest.raises(DoesNotFitError) as caught:
        plan(shape, machines, links, constraints)
    return str(caught.value)


def with_more(machines, name, size):
    return [
        replace(m, memory={"ram": m.memory["ram"] + size}) if m.name == name else m
        for m in machines
    ]


@pytest.mark.parametrize("split", [None, ("b", "a")])
def test_every_suggestion_is_true(split):
    machines = [pc("a", 10.5), pc("b", 8.5)]
    links, constraints = mesh(machines), Constraints(32768, split=split)
    text = refusal(model(), machines, links, constraints)

    context = int(re.search(r"--context (\d+)", text)[1])
    assert plan(model(), machines, links, replace(constraints, context=context))
    refusal(model(), machines, links, replace(constraints, context=context + 256))

    kv_type = re.search(r"--kv-cache (\w+)", text)[1]
    assert plan(model(), machines, links, replace(constraints, kv_type=kv_type))

    size, name = re.search(r"([\d.]+ \w+) more memory on (\w+)'s RAM", text).groups()
    assert f"short by {size}" in text
    assert plan(model(), with_more(machines, name, parse_size(size) + 1), links, constraints)
    refusal(model(), with_more(machines, name, parse_size(size) - 110 * MIB), links, constraints)

    assert "Q6_K" in text
    smaller = replace(LAYER, weight_bytes=int(LAYER.active_params * 6.5625 / 8))
    assert plan(model([smaller] * 32), machines, links, constraints)


def test_what_would_not_help_is_not_suggested():
    text = refusal(model(), [pc("a", 2)], {}, Constraints())
    assert not re.search("--context|--kv-cache|quantisation", text)
    assert "GiB more memory on a's RAM" in text


def test_a_model_that_cannot_be_split():
    machines = [pc("a", 12), pc("b", 14)]
    text = refusal(model(cuts=()), machines, mesh(machines), Constraints())
    size = re.search(r"can't be split.* the largest device lacks ([\d.]+ GiB)", text)[1]
    assert plan(model(cuts=()), with_more(machines, "b", parse_size(size) + 1), {}, Constraints())


def test_the_missing_link_is_named():
    machines = [pc("a", 10), pc("b", 10), pc("c", 0.1)]
    links = {pair: link for pair, link in mesh(machines[:2]).items() if pair[0] == "id-a"}
    assert "no working link from b to a." in refusal(model(), machines, links, Constraints())
    assert plan(model(), machines, mesh(machines[:2]), Constraints())


def test_a_draft_model_needs_room_on_the_head():
    assert plan(model(), [pc("a", 18)], {}, Constraints())
    with pytest.raises(DoesNotFitError):
        plan(model(), [pc("a", 18)], {}, Constraints(), head_extra_bytes=2048 * MIB)


def test_no_devices():
    assert "No node offers a device" in refusal(model(), [], {}, Constraints())
