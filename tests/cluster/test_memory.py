"""Plans that stages correct, and automatic contexts that make room, in the simulator."""

import pytest
from msgspec.structs import replace

from potluck.cluster import health
from potluck.cluster import placement as placing
from potluck.cluster.control_loop import UnloadRequest
from potluck.core.errors import BusyError, DoesNotFitError, Failure
from potluck.core.hardware import RAM, Correction
from potluck.core.units import MIB
from tests.cluster.members import cluster_of, load, load_request, member
from tests.cluster.simulator import World

TRAINED = 65536
TOKEN_BYTES = 12 * 512  # Twelve layers that each cache 256 numbers in f16, or 384 MiB in all.


def with_long_context(name, mib, **constraints):
    request = load_request(name, mib, pinned=True, **constraints)
    shape = request.target.shape
    layers = tuple(replace(layer, kv_values=256) for layer in shape.layers)
    shape = replace(shape, layers=layers, trained_context=TRAINED)
    return replace(request, target=replace(request.target, shape=shape))


def plan_of(world):
    (placement,) = world.deployment().placements
    assert health.state_of(world.live()[0].cluster, placement) == "ready"
    return placement.plan


def submit(world, command, then_s=10):
    node = world.nodes[world.live()[0].cluster.coordinator]
    node.handle(node.control.submit, command)
    world.run(then_s)
    return node.outcomes[-1]


def test_layers_move_off_a_node_whose_stage_needs_more_than_was_planned():
    world = World(0, {"a": 500, "b": 500}, load_request("m", 600, pinned=True, split=("a", "b")))

    def needs(spec):
        return (spec.stage.end - spec.stage.first) * 50 * MIB + 270 * MIB

    world.needs["b"] = needs
    client = world.ask(world.nodes["a"], tokens=5)
    world.run(30)
    (process,) = world.nodes["b"].reconciler.processes
    assert needs(process.spec) <= plan_of(world).stages[1].memory[RAM] <= 500 * MIB
    assert world.deployment().placements[0].crash_count == 0 and client.state.done
    world.audit()


def test_an_excess_that_grows_with_the_context_shortens_an_automatic_one():
    world = World(0, {"a": 600}, with_long_context("m", 200))
    assert world.deployment().placements[0].plan.context == TRAINED

    def needs(spec):
        return 200 * MIB + 3 * TOKEN_BYTES * spec.context

    world.needs["a"] = needs
    world.run(30)
    (process,) = world.nodes["a"].reconciler.processes
    assert 0.9 * 600 * MIB < needs(process.spec) <= plan_of(world).stages[0].memory[RAM]


@pytest.mark.parametrize(
    "needs",
    [lambda _: 2000 * MIB, lambda spec: spec.stage.memory[RAM] + MIB],
    ids=["too much", "always more"],
)
def test_an_excess_that_no_plan_meets_ends_in_an_error_and_not_in_a_loop(needs):
    world = World(0, {"a": 1000}, load_request("m", 600, pinned=True), timeout_s=30)
    world.needs["a"] = needs
    client = world.ask(world.nodes["a"])
    world.run(300)
    started = len(world.started)
    world.run(300)
    assert "more" in str(client.error) and len(world.started) == started


def test_a_corrected_load_unloads_an_idle_model_as_the_first_plan_would_have():
    world = World(0, {"a": 1000}, load_request("m", 500, pinned=True))
    submit(world, UnloadRequest("m"))
    submit(world, load_request("idle", 400))
    world.needs["a"] = lambda _: 700 * MIB
    submit(world, world.wanted)
    assert plan_of(world).stages[0].memory[RAM] == 700 * MIB
    assert not world.nodes["a"].cluster.deployments["idle"].wanted


def test_a_restored_model_whose_split_was_given_up_is_still_corrected():
    wanted = load_request("m", 600, pinned=True, split=("a", "b"))
    world = World(0, {"a": 1000, "b": 1000}, wanted)
    world.run(5)
    world.kill("b")
    world.kill("a")
    world.needs["a"] = lambda _: 700 * MIB
    world.start("a")
    world.run(120)
    assert plan_of(world).stages[0].memory[RAM] == 700 * MIB


def test_a_corrected_replica_is_not_planned_in_its_siblings_memory():
    cluster = load(cluster_of(member("a")), load_request("m", 600))
    corrected = replace(load_request("m", 600), corrections={"a": Correction({RAM: 1}, 512, 2)})
    with pytest.raises(DoesNotFitError):
        placing.decide(cluster, corrected)


def test_two_stages_of_one_node_both_count_towards_its_correction():
    cluster = load(cluster_of(), load_request("m", 600, split=("a", "b")))
    (placement,) = cluster.deployments["m"].placements
    stages = tuple(replace(stage, node="a") for stage in placement.plan.stages)
    placement = replace(placement, plan=replace(placement.plan, stages=stages))
    for name, excess in (("a", {"CUDA0": 5, RAM: 3}), ("b", {RAM: 2})):
        (report,) = cluster.members[name].stages
        cluster = cluster.with_report(member(name, stages=(replace(report, excess=excess),)))
    assert health.corrections_of(cluster, placement)["a"].extra_bytes == {"CUDA0": 5, RAM: 3}


def test_an_automatic_context_shrinks_for_another_model_and_grows_when_that_has_gone():
    world = World(0, {"a": 1000}, with_long_context("m", 300))
    world.run(5)
    assert plan_of(world).context == TRAINED
    assert not isinstance(submit(world, load_request("next", 550, pinned=True)), Failure)
    assert plan_of(world).context == 16384, "It keeps the longest power of two that leaves room."
    world.run(120)
    assert plan_of(world).context == 16384
    submit(world, UnloadRequest("next"), then_s=120)
    assert plan_of(world).context == TRAINED
    world.audit()


def test_a_context_that_the_user_chose_never_shrinks():
    world = World(0, {"a": 1000}, with_long_context("m", 300, context=TRAINED))
    refusal = submit(world, load_request("next", 550, pinned=True))
    assert refusal.code == DoesNotFitError.code and "potluck unload" in refusal.message
    assert plan_of(world).context == TRAINED


def test_a_context_does_not_shrink_under_a_request():
    world = World(0, {"a": 1000}, with_long_context("m", 300))
    world.run(5)
    client = world.ask(world.nodes["a"], tokens=95)
    world.run(1.5)
    assert submit(world, load_request("next", 550, pinned=True), 1).code == BusyError.code
    world.run(60)
    assert client.state.done and client.state.attempts == 1
