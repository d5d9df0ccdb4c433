import random

import pytest
from msgspec.structs import replace

from potluck.core.memory import for_drafter
from potluck.core.plan import Constraints, Drafting, StagePlan
from potluck.core.units import MIB
from potluck.planner import plan, predict
from potluck.planner.prediction import ring_cost
from tests.planner.clusters import LAYER, check, mesh, model, pc, seconds

DRAFT = Drafting(model(4))
HALVES = [StagePlan("id-a", "cpu", 0, 16, {}), StagePlan("id-b", "cpu", 16, 32, {})]


def counts(chosen):
    return [stage.end - stage.first for stage in chosen.stages]


def test_speculation_helps_more_with_a_draft_model_and_never_hurts():
    machines = [pc("a", 20), pc("b", 20)]

    def speed(drafting, shape=None):
        return predict(shape or model(), machines, mesh(machines, 20), HALVES, 512, drafting)[1]

    assert speed(None) < speed(Drafting(None)) < speed(DRAFT) < speed(Drafting(model(1)))
    assert speed(Drafting(model(1))) < speed(None) / (1 - 0.75)
    assert speed(Drafting(model(64))) == speed(None)
    recurrent = model([replace(LAYER, state_bytes=MIB)] * 32)
    assert speed(DRAFT, recurrent) > speed(None, recurrent)
    assert speed(DRAFT, replace(model(), speculates=False)) == speed(None)
    assert speed(None) < speed(replace(DRAFT, through_text=True)) < speed(DRAFT)


def test_stages_that_share_cores_do_not_overlap():
    apart = [pc("a", 20), pc("b", 20)]
    sharing = [replace(machine, cores="one") for machine in apart]
    links = mesh(apart)
    whole_s, _ = predict(model(), apart, {}, [StagePlan("id-a", "cpu", 0, 32, {})], 512)
    assert predict(model(), sharing, links, HALVES, 512)[0] == pytest.approx(whole_s, rel=0.02)
    for machines, resources in ((apart, [0, 1]), (sharing, [0, 0])):
        assert [s.resource for s in ring_cost(model(), machines, links, HALVES).stages] == resources
        chosen = plan(model(), machines, links, Constraints(4096)).replicas[0]
        assert len(chosen.stages) == len(set(resources))


@pytest.mark.parametrize("split", [None, ("a", "b", "c")])
def test_the_head_hands_over_layers_within_limits(split):
    machines, shape = [pc(name, 16) for name in "abc"], model(60)

    def chosen(drafting, prompt_tokens=256):
        constraints = Constraints(4096, split=split, prompt_tokens=prompt_tokens)
        return plan(shape, machines, mesh(machines), constraints, drafting=drafting).replicas[0]

    even, drafted = chosen(None), chosen(Drafting(model(8)))
    assert counts(even) == [20, 20, 20]
    assert counts(drafted)[-1] < 20 < max(counts(drafted)) <= 23
    kept = predict(shape, machines, mesh(machines), even.stages, 256, Drafting(model(8)))
    assert drafted.tokens_per_s > kept[1] > even.tokens_per_s
    assert counts(chosen(Drafting(model(8)), prompt_tokens=4000)) == [20, 20, 20]


def test_counts_given_by_hand_stay():
    machines = [pc("a", 20), pc("b", 20)]
    constraints = Constraints(4096, split=("a=10", "b"), prompt_tokens=8)
    proposal = plan(model(), machines, mesh(machines), constraints, drafting=DRAFT)
    assert counts(proposal.replicas[0]) == [10, 22]


@pytest.mark.parametrize("seed", range(6))
def test_moved_cuts_still_fit(seed):
    rng = random.Random(seed)
    shape, replicas = model(32, cuts=sorted(rng.sample(range(1, 32), 24))), 1 + seed % 2
    machines = [pc(f"n{n}", rng.uniform(7, 9) * replicas, rng.uniform(38, 42)) for n in range(4)]
    links, constraints = mesh(machines), Constraints(replicas=replicas, prompt_tokens=128)
    plans = plan(shape, machines, links, constraints, head_extra_bytes=MIB, drafting=DRAFT).replicas
    check(for_drafter(shape, DRAFT.shape), machines, links, plans, MIB)
    plain = plan(shape, machines, links, constraints, head_extra_bytes=MIB).replicas
    assert all(seconds(a) < seconds(b) for a, b in zip(plans, plain, strict=True))
