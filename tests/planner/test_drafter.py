"""A draft model takes an idle device where that pays, and keeps it."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from potluck.core.errors import DoesNotFitError
from potluck.core.hardware import RAM, Correction
from potluck.core.memory import GPU_RUNTIME_BYTES, for_drafter
from potluck.core.plan import Constraints, Drafting, Presence
from potluck.core.shape import StateReader
from potluck.core.units import GIB
from potluck.planner import plan, replan
from potluck.planner.problem import PlanInputs
from potluck.planner.propose import resized
from tests.planner.clusters import mesh, model, pc, random_cluster, random_model, stage_memory

SHAPE, DRAFT = model(16), Drafting(model(2))
WANTED = Constraints(context=4096)
WITH_DRAFT = {"head_extra_bytes": GIB, "drafting": DRAFT}


def test_a_card_too_small_for_layers_drafts_for_the_cpu():
    shape, machines = replace(SHAPE, cuts=()), [pc("a", 32, gpus=[(1.1, 300)])]
    proposal = plan(shape, machines, {}, replace(WANTED, prompt_tokens=8), **WITH_DRAFT)
    ((head,),) = (each.stages for each in proposal.replicas)
    assert (head.device, head.draft_device, proposal.unused) == ("cpu", "CUDA0", ())
    own = stage_memory(for_drafter(shape, DRAFT.shape), machines[0], head, 4096)
    assert head.memory == {RAM: own[RAM] + GPU_RUNTIME_BYTES, "CUDA0": GIB}


def test_the_cpu_drafts_where_the_card_has_room_only_for_the_model():
    def head(gib, drafting=DRAFT):
        machines, wanted = [pc("a", 32, gpus=[(gib, 300)])], replace(WANTED, split=("a:CUDA0",))
        found = plan(SHAPE, machines, {}, wanted, head_extra_bytes=GIB, drafting=drafting)
        return found.replicas[0].stages[-1]

    assert head(12).draft_device is None
    assert head(9).draft_device == "cpu"
    trained = replace(DRAFT.shape, reader=StateReader("mtp", (), 4096))
    with pytest.raises(DoesNotFitError):
        head(9, Drafting(trained))


@pytest.mark.parametrize(("gib", "prompt_gpu"), [(1.1, None), (1.6, "CUDA0")])
def test_it_stays_where_it_is_through_a_recovery_and_a_shorter_context(gib, prompt_gpu):
    a, b, c = pc("a", 7, gpus=[(gib, 300)]), pc("b", 7), pc("c", 7)
    wanted = replace(WANTED, prompt_tokens=512 if prompt_gpu else 8, split=("b", "a:cpu"))
    (old,) = plan(SHAPE, [a, b, c], mesh([a, b, c]), wanted, **WITH_DRAFT).replicas
    assert (old.stages[-1].draft_device, old.stages[-1].prompt_gpu) == ("CUDA0", prompt_gpu)
    new = replan(SHAPE, [a, c], mesh([a, c]), old, Presence(old.stages[-1:]), **WITH_DRAFT)
    assert new.stages[-1] == old.stages[-1]
    inputs = PlanInputs(SHAPE, [a, b], mesh([a, b]), wanted, GIB)
    assert resized(inputs, old, 4096, DRAFT).stages == old.stages
    assert resized(inputs, old, 1024, DRAFT).stages[-1].memory["CUDA0"] >= GIB
    others = [b, pc("d", 7, gpus=[(24, 300)])]
    elsewhere = replan(SHAPE, others, mesh(others), old, Presence(), **WITH_DRAFT)
    assert elsewhere.stages[-1].draft_device is None


def test_what_it_turned_out_to_need_is_added_to_its_pool():
    machine = replace(pc("a", 32, gpus=[(1.1, 300)]), correction=Correction({"CUDA0": 99}, 4096, 2))
    wanted = replace(WANTED, prompt_tokens=8, split=("a:cpu",))
    (found,) = plan(SHAPE, [machine], {}, wanted, **WITH_DRAFT).replicas
    assert found.stages[-1].memory["CUDA0"] == GIB + 99


def test_no_pool_is_ever_overfilled():
    moved = 0
    for seed in range(40):
        rng = random.Random(seed)
        shape = random_model(rng, 8, 4)
        machines, links = random_cluster(rng, rng.randint(2, 4), shape)
        try:
            (found,) = plan(shape, machines, links, WANTED, **WITH_DRAFT).replicas
        except DoesNotFitError:
            continue
        head = found.stages[-1]
        moved += head.draft_device is not None
        assert (head.node, head.draft_device) not in {(s.node, s.device) for s in found.stages}
        for machine in machines:
            here = (Counter(stage.memory) for stage in found.stages if stage.node == machine.id)
            assert sum(here, Counter()) <= Counter(machine.memory)
    assert moved
