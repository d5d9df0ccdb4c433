import random
from itertools import pairwise

import pytest
from msgspec.structs import replace

from potluck.core.errors import DoesNotFitError
from potluck.core.plan import Constraints
from potluck.core.units import MIB
from potluck.planner import plan
from potluck.planner.problem import PlanInputs, Problem
from potluck.planner.propose import place
from tests.planner.clusters import brute_force, check, random_cluster, random_model, seconds


def best_s(shape, machines, links, constraints, extra=0):
    try:
        plans = place(Problem(PlanInputs(shape, machines, links, constraints, extra)))
    except DoesNotFitError:
        return None
    final = plan(shape, machines, links, constraints, head_extra_bytes=extra).replicas
    for each in (plans, final):
        check(shape, machines, links, each, extra)
    assert seconds(final[0]) <= seconds(plans[0]) * (1 + 1e-8)
    return seconds(plans[0])


@pytest.mark.parametrize("seed", range(36))
def test_equals_brute_force(seed):
    rng = random.Random(seed)
    devices = (1, 2, 2, 3, 3, 3, 4, 4, 4, 5, 5, 6)[seed % 12]
    shape = random_model(rng, rng.randint(6, 24), {1: 3, 2: 23, 3: 10, 4: 6, 5: 5, 6: 5}[devices])
    machines, links = random_cluster(rng, devices, shape)
    prompt, extra = rng.choice((8, 512, 4000)), rng.choice((0, 200 * MIB))
    expected = brute_force(shape, machines, links, 4096, prompt, extra)
    found = best_s(shape, machines, links, Constraints(4096, prompt_tokens=prompt), extra)
    assert found == (None if expected is None else pytest.approx(expected, rel=1e-8))


@pytest.mark.parametrize("seed", range(6))
def test_adding_a_device_never_worsens_the_prediction(seed):
    rng = random.Random(seed)
    shape = random_model(rng, 32, 15)
    machines, links = random_cluster(rng, 7, shape)
    order = [(machine.id, device.name) for machine in machines for device in machine.devices]
    rng.shuffle(order)
    times = []
    for count in range(3, 8):
        some = [
            replace(m, devices=tuple(d for d in m.devices if (m.id, d.name) in order[:count]))
            for m in machines
        ]
        times.append(best_s(shape, some, links, Constraints(4096)) or float("inf"))
    assert times[-1] < float("inf")
    assert all(after <= before * (1 + 1e-9) for before, after in pairwise(times))


@pytest.mark.parametrize("devices", [5, 9, 20, 40])
def test_input_order_does_not_matter_and_caps_hold(devices):
    rng = random.Random(devices)
    shape = random_model(rng, 80, 79)
    machines, links = random_cluster(rng, devices, shape)
    proposal = plan(shape, machines, links, Constraints())
    check(shape, machines, links, proposal.replicas)
    shuffled = [replace(m, devices=m.devices[::-1]) for m in rng.sample(machines, len(machines))]
    assert plan(shape, shuffled, dict(reversed(links.items())), Constraints()) == proposal
