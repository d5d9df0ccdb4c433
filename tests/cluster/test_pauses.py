"""Pauses, in the seeded simulator and on made-up clusters."""

import pytest
from msgspec.structs import replace

from potluck.cluster import capacity, health, placement
from potluck.cluster.control_loop import VACATE_S
from potluck.cluster.recovery_policy import HANDOVER_S
from potluck.core.errors import InvalidRequestError, UnavailableError
from potluck.core.hardware import CPU, RAM, Speed
from potluck.core.pauses import Pause
from potluck.core.units import MIB
from tests.cluster.members import DEVICE, cluster_of, load, load_request, member
from tests.cluster.test_recovery import where, world_of


def longest_gap_s(world, client):
    gap_s, last_at, count = 0.0, world.now, len(client.tokens)
    while not client.state.done:
        assert not client.error
        world.run(0.02)
        gap_s = max(gap_s, world.now - last_at)
        if len(client.tokens) > count:
            last_at, count = world.now, len(client.tokens)
    return gap_s


def three_stages_and_a_spare():
    world = world_of(dict.fromkeys("abcd", 400), 900, split=("a", "b", "c"))
    world.slow_s["d"] = 2
    return world


def test_the_old_placement_serves_until_its_successor_is_loaded():
    world = three_stages_and_a_spare()
    client = world.ask(world.nodes["a"], tokens=60, longest=2)
    world.run(1)
    world.pause("b")
    assert longest_gap_s(world, client) < 1.5 and client.state.attempts == 2
    assert where(world) == [("a", "d", "c")] and not world.nodes["b"].reconciler.processes
    assert sorted(process.node.name for process in world.started) == [*"abcd"]
    assert "lost" not in {event.kind for event in world.nodes["a"].control.event_log.events}
    world.run(60)
    assert not world.nodes["b"].reconciler.processes, "It gets no standby either."
    world.audit()


def test_a_slow_successor_is_not_waited_for():
    world = three_stages_and_a_spare()
    world.slow_s["d"] = 30
    client = world.ask(world.nodes["a"], tokens=60)
    world.pause("b")
    world.run(HANDOVER_S + 1.5)
    assert not world.nodes["b"].reconciler.processes
    world.run(60)
    assert client.state.done and sum(p.node.name == "d" for p in world.started) == 1
    world.audit()


def test_a_node_frees_its_memory_even_if_the_coordinator_does_nothing():
    world = three_stages_and_a_spare()
    for started_at, node in enumerate(world.nodes.values()):
        node.started_at = started_at
        node.publish()
    world.run(1)
    world.nodes["a"].frozen_until = world.now + 100
    world.pause("b")
    world.run(VACATE_S + 1.1)
    assert not world.nodes["b"].reconciler.processes


@pytest.mark.parametrize("busy", [False, True])
def test_the_layers_return_though_the_other_plan_is_as_good(busy):
    world = world_of(dict.fromkeys("abc", 1000), 600)
    ((first,),) = where(world)
    world.pause(first)
    world.run(10)
    second = where(world)[0][0]
    world.pause(second)
    world.run(10)
    client = world.ask(world.nodes["a"], tokens=90, longest=2) if busy else None
    world.resume(first)
    world.run(3.5)
    assert where(world) == [(first,)] and not (busy and client.state.attempts == 1)
    world.resume(second)
    world.run(100)
    assert len(world.moves) == 3
    world.audit()


def test_clients_are_told_at_once_if_the_rest_is_too_small():
    world = world_of({"a": 400, "b": 400}, 600)
    under_way = world.ask(world.nodes["a"], tokens=60)
    world.run(0.5)
    world.pause("b")
    world.run(1)
    assert not world.nodes["b"].reconciler.processes
    later = world.ask(world.nodes["b"])
    assert under_way.was_told_of_pause and later.was_told_of_pause
    assert str(later.error).startswith("b was paused") and "MiB" in str(later.error)
    world.run(60)
    world.resume("b")
    world.run(0.01)
    again = world.ask(world.nodes["b"], tokens=3)
    world.run(4)
    assert again.state.done and sum(p.node.name == "a" for p in world.started) == 1
    world.audit()


def test_a_model_that_is_restored_during_a_pause_says_so():
    world = world_of({"a": 1000}, 600)
    world.pause("a")
    world.kill("a")
    world.start("a")
    world.run(5)
    assert world.ask(world.nodes["a"]).was_told_of_pause
    world.resume("a")
    world.run(6)
    world.audit()


def test_a_paused_replica_leaves_its_requests_to_the_other():
    world = world_of({"a": 1000, "b": 1000}, 300, replicas=2)
    clients = [world.ask(world.nodes["a"], tokens=40) for _ in range(2)]
    world.run(0.5)
    world.pause("b")
    world.run(15)
    assert all(client.state.done for client in clients)
    world.resume("b")
    world.run(5)
    world.audit()


def test_one_device_can_be_paused():
    fast = {"q8": Speed(1e11, 1e12, 1e11, 1e12)}
    gpu = replace(DEVICE, name="CUDA0", kind="gpu", pool="CUDA0", speeds=fast)
    memory = {RAM: 1000 * MIB, "CUDA0": 2000 * MIB}
    whole = member("a", devices=(DEVICE, gpu), memory=memory, links={})
    paused = replace(whole, pauses={"CUDA0": Pause("laptop")})
    cluster = load(cluster_of(whole), load_request("m", 600))
    ((_, running),) = cluster.placements()
    assert health.is_paused(cluster.with_member(paused), running)
    assert not health.is_paused(cluster.with_member(replace(whole, pauses={CPU: Pause()})), running)
    assert [machine.devices for machine in capacity.machines(cluster_of(paused))] == [(DEVICE,)]
    ((_, moved),) = load(cluster_of(paused), load_request("m", 600)).placements()
    assert [(stage.device, stage.prompt_gpu) for stage in moved.plan.stages] == [(CPU, None)]
    with pytest.raises(UnavailableError, match="a's CUDA0 was paused from laptop until someone"):
        placement.load(cluster_of(paused), load_request("large", 1500), "a")


@pytest.mark.parametrize(
    ("asked", "error", "text"),
    [
        ({"split": ("a", "b")}, UnavailableError, "^b was paused from laptop .* needs it[^.]*.$"),
        ({"split": ("a", "b:cpu")}, UnavailableError, "^b was paused from laptop"),
        ({"replicas": 2}, UnavailableError, "^b was paused from laptop"),
        ({"split": ("b", "c")}, InvalidRequestError, "names 'c'.* are: a, b"),
    ],
)
def test_a_load_that_asks_for_a_paused_node_says_who_paused_it(asked, error, text):
    cluster = cluster_of(member("a"), member("b", pauses={CPU: Pause("laptop")}))
    with pytest.raises(error, match=text):
        placement.load(cluster, load_request("m", 300, **asked), "a")


@pytest.mark.parametrize(("speed", "after"), [(2, "b"), (4, "c")])
def test_the_layers_return_after_another_move_unless_that_plan_is_clearly_faster(speed, after):
    world = world_of({"a": 1000}, 600)
    world.start("b", 1000, speed=2)
    world.run(60)
    world.pause("b")
    world.run(10)
    assert where(world) == [("a",)]
    world.start("c", 1000, speed=speed)
    world.run(60)
    assert where(world) == [("c",)]
    world.resume("b")
    world.run(5)
    assert where(world) == [(after,)]
