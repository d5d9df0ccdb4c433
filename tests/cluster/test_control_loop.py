"""The control loop's own promises: the order of its step, its sessions and its turns."""

from potluck.cluster.control_loop import Publish, RunPlanner, UnloadRequest
from potluck.core.errors import ModelNotFoundError
from tests.cluster.members import load_request
from tests.cluster.simulator import World


def world_of(memories, mib, **constraints):
    world = World(0, memories, load_request("m", mib, pinned=True, **constraints))
    world.run(5)
    return world, world.nodes[world.live()[0].cluster.coordinator]


def test_a_failed_stage_is_in_the_first_report_and_is_replaced_without_waiting_for_one():
    world, node = world_of({"a": 1000}, 600)
    node.reconciler.processes[0].crash()
    node.control.local_change(world.now)
    actions = list(iter(node.control.next_action, None))
    (published,) = (action for action in actions if isinstance(action, Publish))
    assert [stage.state for stage in published.report.stages] == ["failed"]
    assert isinstance(actions[-1], RunPlanner)


def test_a_peer_in_a_new_session_counts_as_gone_until_its_next_report():
    world, _ = world_of({"a": 1000, "b": 1000}, 600, split=("a",))
    a, b = world.live()
    a.peers["b"] = a.peers["b"]._replace(session_id=-1)
    a.publish()
    assert list(a.cluster.members) == ["a"]
    a.receive_report(b.cluster.members["b"])
    assert sorted(a.cluster.members) == ["a", "b"]


def test_commands_are_answered_in_order_and_never_promise_memory_twice():
    world, node = world_of({"a": 1000}, 100)
    first, second = (load_request(name, 600, pinned=True) for name in ("first", "second"))
    for command in (first, second, UnloadRequest("first"), second, UnloadRequest("unknown")):
        node.handle(node.control.submit, command)
    world.run(5)
    _, loaded, refused, unloaded, loaded_later, unknown = node.outcomes
    assert loaded[0].placements and "potluck unload" in refused.message
    assert not unloaded[0].wanted and loaded_later[0].placements
    assert isinstance(unknown.error(), ModelNotFoundError)
    assert {d.model.name for d in node.stored.deployments if d.wanted} == {"m", "second"}


def test_a_queue_of_commands_does_not_hold_recovery_up():
    world, node = world_of({"a": 1000}, 600)
    for _ in range(20):
        node.handle(node.control.submit, load_request("huge", 5000))
    world.crash_stage("a")
    world.run(1)
    assert len(world.moves) == 1 and len(node.outcomes) < 10
    world.run(10)
    assert len(node.outcomes) == 21
    world.audit()
