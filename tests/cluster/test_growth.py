"""Many members, and members that start together with the same model to load."""

from msgspec.structs import replace

from potluck.cluster import placement as placing
from potluck.cluster.state import ModelRef
from tests.cluster.members import cluster_of, load, load_request
from tests.cluster.simulator import World


def names(world):
    return sorted(placement.names for placement in world.deployment().placements)


def declare(node):
    node.handle(node.control.apply, placing.declaring(node.cluster, node.world.wanted))


def emptied(memories, wanted):
    """A world whose nodes have all just started, and remember nothing."""
    world = World(0, dict.fromkeys("abcd", 1000), wanted)
    for name in "abcd":
        world.kill(name)
    world.nodes.clear()
    for name, mib in memories.items():
        world.start(name, mib)
    return world


def test_members_that_declare_before_they_meet_keep_what_runs():
    world = emptied(dict.fromkeys("abcd", 1000), load_request("m", 300, pinned=True, replicas=2))
    world.cut("ab", "cd", 20)
    world.run(2)
    for node in world.live():
        declare(node)
    world.run(17)
    apart = {p.id for name in "ac" for p in world.deployment(name).placements}
    clients = [world.ask(node, tokens=40) for node in world.live()]
    world.run(40)
    assert len(apart) == 4 and {p.id for p in world.deployment().placements} < apart
    assert [each.state.attempts for each in clients] == [1] * 4
    world.audit()


def test_replicas_wait_for_machines_of_their_own():
    world = emptied({"a": 1000}, load_request("m", 200, pinned=True, replicas=3))
    declare(world.nodes["a"])
    world.run(20)
    assert names(world) == [("a",)]
    for name in "bc":
        world.start(name, 1000)
        declare(world.nodes[name])
    world.run(40)
    assert names(world) == [("a",), ("b",), ("c",)]
    world.audit()


def test_the_slowest_replica_moves_to_a_quicker_machine_that_comes_late():
    world = emptied({"a": 1000}, load_request("m", 300, pinned=True, replicas=2))
    world.start("b", 1000, speed=4)
    declare(world.nodes["a"])
    world.run(20)
    assert names(world) == [("a",), ("b",)]
    world.start("c", 1000, speed=4)
    world.run(60)
    assert names(world) == [("b",), ("c",)]
    world.audit()


def test_declaring_changes_only_what_differs():
    wanted = load_request("m", 300, pinned=True, context=256)
    cluster = load(cluster_of(), wanted)
    assert placing.declaring(cluster, wanted) == []

    longer = load_request("m", 300, pinned=True, context=512)
    assert (
        cluster.with_deployments(placing.declaring(cluster, longer)).deployments["m"].options
        == longer.options
    )

    revised = replace(wanted, target=replace(wanted.target, model=ModelRef("new", "m")))
    deployments = cluster.with_deployments(placing.declaring(cluster, revised)).deployments
    assert {key: deployment.wanted for key, deployment in deployments.items()} == {
        "m": False,
        "new": True,
    }


def test_a_cluster_that_paces_its_reports_recovers():
    memories = {f"n{number}": 500 for number in range(20)}
    world = World(
        0, memories, load_request("m", 700, pinned=True, replicas=3, layers=6), noisy=True
    )
    assert world.live()[0].cluster.pace_s > 0
    world.run(5)
    for node in world.live():
        world.ask(node, tokens=20)
    world.run(1)
    world.kill(names(world)[0][0])
    world.run(90)
    world.audit()
