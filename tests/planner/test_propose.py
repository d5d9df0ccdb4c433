import pytest
from msgspec.structs import replace

from potluck.core.errors import DoesNotFitError, InvalidRequestError
from potluck.core.memory import for_batches
from potluck.core.plan import Constraints, Presence, StagePlan
from potluck.core.shape import LargeBatches
from potluck.core.units import MIB
from potluck.planner import plan, predict, replan
from potluck.planner.problem import PlanInputs
from potluck.planner.propose import resized
from tests.planner.clusters import LAYER, check, device, mesh, model, pc, seconds, stage_memory


def propose(machines, shape=None, links=None, **constraints):
    shape, links = shape or model(), mesh(machines) if links is None else links
    proposal = plan(shape, machines, links, Constraints(**constraints))
    check(shape, machines, links, proposal.replicas)
    return proposal


def layers(proposal):
    return [(stage.node[3:], stage.end - stage.first) for stage in proposal.replicas[0].stages]


def test_prediction_matches_arithmetic():
    machines = [pc("a", 20), pc("b", 20)]
    stages = [StagePlan("id-a", "cpu", 0, 16, {}), StagePlan("id-b", "cpu", 16, 32, {})]
    first_s, per_s = predict(model(), machines, mesh(machines, 20, 1e8), stages, 512)
    layer_s = (500 * MIB + 8192 * 640) / 40e9 + 2e-5
    hop_s = 0.0203 + 4 * 4096 / 1e8
    assert 1 / per_s == pytest.approx(32.5 * layer_s + 133 * MIB / 40e9 + 2 * hop_s)
    alone_s, _ = predict(model(), machines, {}, [StagePlan("id-a", "cpu", 0, 32, {})], 512)
    assert alone_s == pytest.approx(32 * 512 * (490e6 / 200e9 + 8192 * 256 / 100e9), rel=0.01)
    assert first_s == pytest.approx(alone_s * 9 / 16, rel=0.01)


def test_a_window_bounds_attention():
    stages = [StagePlan("id-a", "cpu", 0, 32, {})]
    windowed = model([replace(LAYER, window=128)] * 32)
    speeds = [predict(windowed, [pc("a", 20)], {}, stages, depth)[1] for depth in (512, 30000)]
    assert speeds[0] == speeds[1] > predict(model(), [pc("a", 20)], {}, stages, 30000)[1]


def test_unused_devices_have_reasons():
    machines = [pc("fast", 20), pc("slow", 20, 2), pc("tiny", 0.3), pc("cut", 20, 39)]
    links = mesh(machines)
    proposal = propose(machines, links={k: v for k, v in links.items() if k[0] != "id-cut"})
    assert layers(proposal) == [("fast", 32)]
    assert proposal.single == proposal.replicas[0]
    reasons = {unused.node[3:]: unused.reason for unused in proposal.unused}
    assert "too little memory for one layer" in reasons["tiny"]
    assert "no working link to" in reasons["cut"]
    forced = min(
        seconds(propose(machines, split=order, context=4096).replicas[0])
        for order in (("slow", "fast"), ("fast", "slow"))
    )
    assert f"about {100 * (forced / seconds(proposal.single) - 1):.0f}% slower" in reasons["slow"]


def test_a_near_tie_takes_fewer_machines_and_a_long_prompt_more():
    machines = [pc("a", 20, 40), pc("b", 9, 40.4)]
    assert layers(propose(machines, prompt_tokens=16)) == [("a", 32)]
    assert len(layers(propose(machines, prompt_tokens=4000))) == 2


@pytest.mark.parametrize("count", [6, 12])
def test_more_nodes_than_layers(count):
    proposal = propose([pc(f"n{n}", 0.95) for n in range(count)], model(3))
    assert len(layers(proposal)) == 3
    assert all("more devices than cuts" in unused.reason for unused in proposal.unused)
    assert proposal.single is None


def test_experts_stay_in_ram_beside_a_small_gpu():
    layer = replace(LAYER, expert_bytes=450 * MIB, active_expert_bytes=28 * MIB, active_params=8e7)
    stages = propose([pc("a", 32, gpus=[(4, 300)])], model([layer] * 32)).replicas[0].stages
    assert any(stage.experts_in_ram for stage in stages)


def expert_model():
    layer = replace(LAYER, expert_bytes=450 * MIB, active_expert_bytes=28 * MIB, active_params=8e7)
    large = LargeBatches(2048, 100_000, 8192)
    return replace(model([layer] * 32), trained_context=1 << 18, large_batches=large)


def test_spare_gpu_memory_holds_experts_before_a_very_long_context():
    shape, speeds = replace(expert_model(), cuts=()), []
    for gib in (11, 13, 15):
        machines = [pc("a", 32, gpus=[(gib, 300)])]
        (found,) = plan(shape, machines, {}, Constraints()).replicas
        (stage,) = found.stages
        assert stage.experts_in_ram and found.context == 65536
        assert 0 <= machines[0].memory["CUDA0"] - stage.memory["CUDA0"] < 450 * MIB
        assert stage.memory == stage_memory(for_batches(shape, 2048), machines[0], stage, 65536)
        inputs = PlanInputs(shape, machines, {}, Constraints(), 0)
        (shrunk,) = resized(inputs, found, 4096, None).stages
        assert shrunk.kept_experts == stage.kept_experts
        assert all(size < stage.memory[pool] for pool, size in shrunk.memory.items())
        speeds.append(found.tokens_per_s)
    assert speeds[0] < speeds[1] < speeds[2]


def test_batches_are_large_only_where_weights_are_copied_for_each_and_there_is_room():
    def planned(gib, shape):
        machines = [pc("a", 32, gpus=[(gib, 300)])]
        return plan(shape, machines, {}, Constraints(8192, prompt_tokens=8000)).replicas[0]

    shape = expert_model()
    large, small = planned(6, shape), planned(6, replace(shape, large_batches=None))
    assert (large.batch_rows, small.batch_rows) == (2048, 256)
    assert large.first_token_s < small.first_token_s / 3
    assert planned(40, shape).batch_rows == 256
    assert planned(6, replace(shape, large_batches=LargeBatches(2048, 4 * MIB, 0))) == small


def test_a_recovery_keeps_a_stage_with_its_batches_and_its_experts():
    shape, machines = (
        replace(expert_model(), cuts=(16,)),
        [pc(name, 9, gpus=[(4, 300)]) for name in "abc"],
    )
    old = plan(shape, machines[:2], mesh(machines), Constraints(4096)).replicas[0]
    kept = tuple(stage for stage in old.stages if stage.node == machines[0].id)
    assert old.batch_rows == 2048 and any(stage.kept_experts for stage in kept)
    left = [pc("a", 9, gpus=[(6, 300)]), machines[2]]
    new = replan(shape, left, mesh(machines), old, Presence(kept))
    assert new.batch_rows == 2048 and all(stage in new.stages for stage in kept)


def test_a_cpu_borrows_the_gpu_for_long_prompts():
    stages = propose([pc("a", 32, gpus=[(1, 300)])], prompt_tokens=4000).replicas[0].stages
    assert [stage.prompt_gpu for stage in stages] == ["CUDA0"]


@pytest.mark.parametrize("sizes", [(18,), (10, 8), (7, 6, 5.5, 2)])
def test_context_is_the_most_that_costs_two_percent(sizes):
    machines = [pc(f"n{n}", size, 100 / (n + 1)) for n, size in enumerate(sizes)]
    chosen = propose(machines).replicas[0]
    limit_s = 1.02 * seconds(propose(machines, context=4096).replicas[0])
    assert chosen.context % 256 == 0 and 4096 <= chosen.context < 32768
    assert seconds(chosen) <= limit_s
    try:
        assert seconds(propose(machines, context=chosen.context + 256).replicas[0]) > limit_s
    except DoesNotFitError as error:
        assert f"--context {chosen.context})" in str(error)


@pytest.mark.parametrize(("trained", "context"), [(2048, 2048), (100, 100), (10000, 9984)])
def test_context_stops_at_the_trained_length(trained, context):
    assert propose([pc("a", 64)], model(trained=trained)).replicas[0].context == context


@pytest.mark.parametrize("prompt", [8, 512])
def test_a_split_keeps_its_order_and_balances_near_equals(prompt):
    machines = [pc("a", 64, 40), pc("b", 64, 43), pc("c", 64, 41), pc("d", 64, 5)]
    shares = layers(propose(machines, split=("c", "A", "b:cpu"), prompt_tokens=prompt))
    assert [name for name, _ in shares] == ["c", "a", "b"]
    assert sorted(count for _, count in shares) == [10, 11, 11]
    shares = dict(layers(propose(machines, split=("a", "d", "b"), prompt_tokens=prompt)))
    assert shares["d"] == 1 and abs(shares["a"] - shares["b"]) == 1


def test_a_named_node_uses_several_devices_when_it_must():
    proposal = propose([pc("a", 2, gpus=[(9, 300), (9, 300)]), pc("b", 64)], split=("a",))
    assert {stage.device for stage in proposal.replicas[0].stages} == {"CUDA0", "CUDA1"}


@pytest.mark.parametrize(
    ("shape", "constraints", "message"),
    [
        (model(), {"split": ("alpa", "b")}, "Did you mean 'alpha'"),
        (model(), {"split": ("b:CUDA0",)}, "b has no device 'CUDA0'. It offers: cpu"),
        (model(), {"split": ("b", "b:cpu")}, "twice"),
        (model(), {"split": ("b", "c")}, "link from c to b"),
        (model(cuts=(16,)), {"split": ("alpha", "b", "c")}, "at most 2"),
        (model(cuts=()), {"split": ("alpha", "b")}, "can't be split"),
        (model(), {"split": ("b",), "replicas": 2}, "one copy"),
        (model(), {"context": 32769}, "--context 32768"),
        (replace(model(), kv_types=("f16",)), {"kv_type": "q8_0"}, "one of: f16"),
        (model(), {"replicas": 0}, "at least 1"),
    ],
)
def test_impossible_constraints(shape, constraints, message):
    machines = [pc("alpha", 64), pc("b", 64), pc("c", 64)]
    links = mesh(machines)
    del links["id-c", "id-b"]
    with pytest.raises(InvalidRequestError, match=message):
        propose(machines, shape, links, **constraints)


@pytest.mark.parametrize("pairs", [2, 5])
def test_the_first_replica_does_not_starve_the_rest(pairs):
    machines = [pc(f"big{n}", 13, 100) for n in range(pairs)]
    machines += [pc(f"small{n}", 6, 20) for n in range(pairs)]
    plans = propose(machines, replicas=pairs).replicas
    assert len(plans) == pairs
    assert len({each.context for each in plans}) == 1
    with pytest.raises(DoesNotFitError, match=f"--replicas {pairs}"):
        propose(machines, replicas=pairs + 1)


def test_replicas_on_one_machine_share_its_ram():
    plans = propose([pc("a", 19, gpus=[(19, 300), (19, 300)])], replicas=3).replicas
    assert [len(each.stages) for each in plans] == [1, 1, 1]


def test_a_projector_is_planned_for_and_draws_the_head_to_the_device_that_encodes_fastest():
    machines = [pc("reads", 1, gpus=[(10, 300)]), pc("computes", 1, gpus=[(10, 250)])]
    cpu, _ = machines[0].devices
    machines[0] = replace(machines[0], devices=(cpu, device("CUDA0", 300, compute=4)))
    seeing = replace(model(), projector_bytes=900 * MIB, picture_params=4096 * 400_000_000)
    plain, vision = (propose(machines, shape).replicas[0] for shape in (model(), seeing))
    assert (plain.stages[-1].node, vision.stages[-1].node) == ("id-reads", "id-computes")
    head = vision.stages[-1]
    without = stage_memory(model(), machines[1], head, vision.context)
    assert head.memory["CUDA0"] - without["CUDA0"] == 900 * MIB
