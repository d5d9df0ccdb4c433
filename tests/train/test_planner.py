import random
from collections import Counter
from itertools import pairwise

import pytest
from msgspec.structs import replace

from potluck.core.errors import DoesNotFitError
from potluck.core.hardware import CPU, RAM, Link, Machine
from potluck.core.training import Lora, Workload
from potluck.core.units import GIB, MIB, parse_size
from potluck.train.planner import Budget, plan_more, plan_training
from potluck.train.planner.memory import (
    Footprint,
    LayerSizes,
    ModelSizes,
    RankLoad,
    TrainingCluster,
)
from potluck.train.planner.replicas import divide_rows
from tests.planner.clusters import device, mesh, pc

TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
FULL = Workload(length=128, batch_rows=8)
LORA = replace(FULL, lora=Lora(rank=16, alpha=32, targets=TARGETS))
ENDLESS, SHORT = Budget(), Budget(36, by_epochs=True)


def llama(width, inner, layers, heads, kv_heads, vocabulary, tied):
    """What tracing it would find, without the wait for torch."""
    keys = width // heads * kv_heads
    outputs = dict(zip(TARGETS, (width, keys, keys, width, inner, inner, inner), strict=True))
    layer = LayerSizes(
        matrices=width * sum(outputs.values()),
        others=2 * width,
        largest=width * inner,
        converted=2 * width * inner,
        projections={name: width + size for name, size in outputs.items()},
        multiply_adds=width * sum(outputs.values()),
        activations=11 * width + 4 * inner,
    )
    return ModelSizes(
        layers=(layer,) * layers,
        width=width,
        heads=heads,
        query_width=width,
        vocabulary=vocabulary,
        before=0,
        after=(1 if tied else 2) * vocabulary * width + width,
        stored_bytes=4,
    )


TINY = llama(64, 128, 4, 4, 2, 512, True)
SMOL = llama(576, 1536, 30, 9, 3, 49152, True)  # SmolLM2-135M.
LARGE = llama(4096, 14336, 32, 32, 8, 128256, False)  # Llama 3 8B.


def pcs(*gib, speed=8):
    return [pc(f"m{n}", size, speed) for n, size in enumerate(gib)]


def plan(config, mode, machines, workload=FULL, links=None, how=plan_training, budget=ENDLESS):
    links = mesh(machines) if links is None else links
    cluster = TrainingCluster(machines, {one.id: 4 for one in machines}, links)
    return how(config, workload, mode, cluster, budget)


def sizes(replica):
    return [end - first for first, end in (rank.layers for rank in replica.ranks)]


def members(result):
    return [sorted(rank.machine[3:] for rank in replica.ranks) for replica in result.replicas]


def test_parameters_are_counted_as_published():
    assert Footprint(SMOL, FULL).trained_params(30, last=True) == pytest.approx(134.5e6, rel=0.002)
    assert Footprint(LARGE, FULL).trained_params(32, last=True) == pytest.approx(8.03e9, rel=0.002)
    assert Footprint(LARGE, LORA).trained_params(32, last=True) == 41_943_040


def test_layers_that_differ_are_counted_by_their_largest_run():
    small, large = TINY.layers[0], SMOL.layers[0]
    model = Footprint(replace(TINY, layers=(small, large, small, small, large)), FULL)
    one, other = (layer.matrices + layer.others for layer in (small, large))
    counted = [model.trained_params(layers, last=False) for layers in (1, 3, 4)]
    assert counted == [other, other + 2 * one, 2 * other + 2 * one]


def test_a_model_that_cannot_be_cut_stays_whole_and_takes_the_same_memory():
    (whole,) = plan(replace(SMOL, divisible=False), "pipeline", pcs(16, 16)).replicas[0].ranks
    assert whole.memory == plan(SMOL, "pipeline", pcs(16)).replicas[0].ranks[0].memory


def test_a_pipeline_uses_both_machines_and_counts_the_head():
    (replica,) = plan(SMOL, "pipeline", pcs(16, 16)).replicas
    assert sizes(replica) == [18, 12]
    assert FULL.batch_rows // replica.micro_rows >= 4  # Or each would often wait for the other.
    assert not any(rank.recompute for rank in replica.ranks)


def test_a_faster_machine_takes_more_layers():
    (replica,) = plan(SMOL, "pipeline", [pc("slow", 16, 8), pc("fast", 16, 24)]).replicas
    layers = dict(zip((rank.machine for rank in replica.ranks), sizes(replica), strict=True))
    assert layers["id-fast"] >= 20


@pytest.mark.parametrize("mode, replicas", [("pipeline", 1), ("average", 3), ("auto", 3)])
def test_a_tiny_model_uses_every_node_of_one_computer(mode, replicas):
    machines = [replace(one, cores="shared") for one in pcs(1, 1, 1)]
    result = plan(TINY, mode, machines, links=mesh(machines, latency_ms=10))
    assert len(result.replicas) == replicas
    assert sum(len(replica.ranks) for replica in result.replicas) == 3


def test_a_pipeline_leaves_out_a_harmful_machine_and_says_so():
    machines = [*pcs(16, 16), pc("crawler", 16, 0.05), pc("remote", 16, 8)]
    links = {
        pair: Link(80, 5e4) if "id-remote" in pair else link
        for pair, link in mesh(machines).items()
    }
    result = plan(SMOL, "pipeline", machines, links=links)
    assert members(result) == [["m0", "m1"]]
    assert sum("is left out: it or its link is so slow" in line for line in result.reasons) == 2


def test_averaging_leaves_out_a_small_machine_and_a_cpu_beside_a_gpu():
    result = plan(SMOL, "average", [*pcs(8, 1), pc("rig", 16, 8, [(8, 300), (8, 300)])])
    assert sorted(replica.ranks[0].device for replica in result.replicas) == ["CUDA0", "CUDA1", CPU]
    assert any(line.startswith("m1 is left out: it has 1.0 GiB free") for line in result.reasons)
    assert any(line.startswith("rig's cpu is left out: it is much") for line in result.reasons)


def test_a_mac_trains_on_its_gpu_and_vulkan_is_left_out():
    mac = Machine("id-mac", "mac", (device(CPU, 8), device("MTL0", 8, RAM)), {RAM: 16 * GIB})
    devices = (device(CPU, 8), device("Vulkan0", 99))
    other = Machine("id-pc", "pc", devices, {RAM: 16 * GIB, "Vulkan0": 16 * GIB})
    result = plan(SMOL, "average", [mac, other])
    assert [replica.ranks[0].device for replica in result.replicas] == ["MTL0", CPU]
    assert "pc's Vulkan0 is left out: torch can't use it." in result.reasons


def test_auto_makes_pipelines_that_average():
    result = plan(SMOL, "auto", pcs(*[2.5] * 4), replace(FULL, batch_rows=3))
    assert [len(replica.ranks) for replica in result.replicas] == [2, 2]
    assert result.averaging
    assert result.reasons[0].startswith("Chose averaging between 2 replicas")


def test_auto_makes_one_pipeline_where_only_one_copy_fits():
    result = plan(SMOL, "auto", pcs(1.6, 1.6))
    assert (members(result), result.averaging) == ([["m0", "m1"]], False)
    assert "no device has the" in result.reasons[0]


def test_a_short_job_divides_its_batches_or_stays_on_one_machine():
    machines = pcs(16, 16)
    near = plan(SMOL, "auto", machines, LORA, budget=SHORT)
    assert near.sync and members(near) == [["m0"], ["m1"]]
    slow = dict.fromkeys(mesh(machines), Link(50, 1e5))
    far = plan(SMOL, "auto", machines, LORA, slow, budget=SHORT)
    assert members(far) == [["m0"]] and not far.averaging
    assert "averaging with it would end at a higher loss" in far.reasons[-1]


def test_the_longer_a_job_is_the_more_replicas_average():
    machines = pcs(*[16] * 4)
    links = dict.fromkeys(mesh(machines), Link(400, 5e6))
    budgets = (Budget(steps, by_epochs=True) for steps in (100, 2000, 100_000))
    plans = [plan(TINY, "auto", machines, links=links, budget=each) for each in budgets]
    assert [len(each.replicas) for each in plans] == [1, 2, 4]


@pytest.mark.parametrize(
    ("mode", "budget", "warned"),
    [
        ("average", SHORT, True),
        ("auto", Budget(36, by_epochs=True, asks_for_rounds=True), True),
        ("average", Budget(36), False),
        ("average", Budget(10_000, by_epochs=True), False),
    ],
)
def test_averaging_that_was_asked_for_warns_if_it_will_cost_loss(mode, budget, warned):
    result = plan(SMOL, mode, pcs(16, 16), LORA, budget=budget)
    assert result.averaging and len(result.replicas) == 2
    assert any("Expect a higher loss" in line for line in result.reasons) == warned


def test_synchronous_replicas_get_rows_by_their_speeds_and_at_least_one():
    machines = [pc("fast", 16, 24), pc("slow", 16, 8), pc("crawler", 16, 0.1)]
    chosen = plan(SMOL, "auto", machines, LORA, budget=SHORT)
    assert members(chosen) == [["fast"], ["slow"]] and divide_rows(8, chosen.replicas) == [6, 2]
    assert sorted(divide_rows(9, plan(SMOL, "sync", machines, LORA).replicas)) == [1, 2, 6]
    few = plan(SMOL, "sync", machines, replace(LORA, batch_rows=2))
    assert len(few.replicas) == 2 and "Raise `--batch-size`" in few.reasons[-1]


def test_activations_are_recomputed_only_where_they_do_not_fit():
    long = replace(LORA, length=2048)
    roomy, tight = (plan(SMOL, "auto", pcs(gib), long).replicas[0].ranks[0] for gib in (16, 2))
    assert (roomy.recompute, tight.recompute) == (False, True)


def test_machines_that_join_form_further_replicas():
    assert plan(SMOL, "auto", pcs(16)).averaging
    waiting = plan(SMOL, "auto", pcs(2.5), how=plan_more)
    assert not waiting.replicas
    assert waiting.reasons[0].startswith("m0 is left out: it has 2.5 GiB free")
    assert members(plan(SMOL, "auto", pcs(2.5, 2.5), how=plan_more)) == [["m0", "m1"]]
    for mode in ("average", "pipeline"):
        assert not plan(SMOL, mode, pcs(2.5, 2.5), how=plan_more).replicas


def test_a_refusal_names_what_is_missing_and_what_would_fit():
    machines = pcs(12, 8)
    with pytest.raises(DoesNotFitError, match="`--lora 16 --four-bit`") as caught:
        plan(LARGE, "auto", machines)
    plan(LARGE, "auto", machines, replace(LORA, lora=replace(LORA.lora, four_bit=True)))
    missing = parse_size(str(caught.value).split("m0 would need ")[1].split(" more")[0]) / GIB
    plan(LARGE, "auto", pcs(12.1 + missing, 8))
    with pytest.raises(DoesNotFitError):
        plan(LARGE, "auto", pcs(12 + 0.95 * missing, 8))


def test_other_refusals():
    with pytest.raises(DoesNotFitError, match="It fits with `--mode auto`"):
        plan(SMOL, "average", pcs(2, 2))
    with pytest.raises(DoesNotFitError, match=r"embedding and the head.* a larger machine"):
        plan(LARGE, "auto", pcs(*[8] * 40))
    with pytest.raises(DoesNotFitError, match="no working links"):
        plan(SMOL, "pipeline", pcs(1.6, 1.6), links={})
    with pytest.raises(DoesNotFitError, match="No machine can train"):
        plan(SMOL, "auto", [])


def random_machine(rng, name, mib):
    def size():
        return mib * rng.choice((0, 0.1, 0.5, 1, 1, 3)) * rng.uniform(0.5, 1.5) * MIB / GIB

    gpus = [(size(), rng.uniform(10, 300)) for _ in range(rng.choice((0, 0, 0, 1, 2)))]
    return pc(name, size(), rng.uniform(1, 30), gpus)


def check(result, config, workload, machines, links):
    model, by_id = Footprint(config, workload), {one.id: one for one in machines}
    taken = Counter()
    devices = [(rank.machine, rank.device) for replica in result.replicas for rank in replica.ranks]
    assert len(devices) == len(set(devices))
    assert result.averaging or result.sync or len(result.replicas) == 1
    for replica in result.replicas:
        batches, rest = divmod(workload.batch_rows, replica.micro_rows)
        assert not rest and min(sizes(replica)) >= 1
        edges = [0, *(edge for rank in replica.ranks for edge in rank.layers), model.layers]
        assert edges[::2] == edges[1::2]
        for one, other in pairwise((*replica.ranks, replica.ranks[0])):
            pair = (one.machine, other.machine)
            assert one.machine == other.machine or (pair in links and pair[::-1] in links)
        for index, (rank, layers) in enumerate(zip(replica.ranks, sizes(replica), strict=True)):
            (own,) = (one for one in by_id[rank.machine].devices if one.name == rank.device)
            in_flight, last = min(len(replica.ranks) - index, batches), rank is replica.ranks[-1]
            exchanges = result.averaging or result.sync
            load = RankLoad(layers, replica.micro_rows, in_flight, last, rank.recompute, exchanges)
            assert rank.memory == model.memory(own, load)
            taken.update({(rank.machine, pool): size for pool, size in rank.memory.items()})
    assert all(size <= by_id[id].memory[pool] for (id, pool), size in taken.items())
    for machine in machines:
        if machine.id not in dict(devices):
            assert any(line.startswith(machine.name) for line in result.reasons)


def test_plans_for_random_clusters_are_sound():
    outcomes = Counter()
    for seed in range(150):
        rng = random.Random(seed)
        config = llama(576, 1536, rng.choice((1, 3, 30)), 9, 3, 8192, True)
        workload = replace(
            rng.choice((FULL, LORA)), length=rng.choice((64, 1024)), batch_rows=rng.randint(1, 12)
        )
        machines = [random_machine(rng, f"m{n}", 900) for n in range(rng.randint(1, 6))]
        links = {pair: link for pair, link in mesh(machines).items() if rng.random() < 0.9}
        mode = rng.choice(("auto", "pipeline", "average", "sync"))
        try:
            result = plan(config, mode, machines, workload, links)
        except DoesNotFitError:
            outcomes["refused"] += 1
            continue
        check(result, config, workload, machines, links)
        assert result == plan(config, mode, machines[::-1], workload, links)
        outcomes[
            len(result.replicas) > 1, max(len(replica.ranks) for replica in result.replicas) > 1
        ] += 1
    assert len(outcomes) == 5


@pytest.mark.parametrize("mode", ["auto", "pipeline"])
def test_sixty_four_machines(mode):
    rng = random.Random(0)
    machines = [pc(f"m{n}", rng.uniform(4, 16), rng.uniform(10, 20)) for n in range(64)]
    result = plan(LARGE, mode, machines, LORA)
    check(result, LARGE, LORA, machines, mesh(machines))
    assert sum(len(replica.ranks) for replica in result.replicas) >= (48 if mode == "auto" else 16)
