"""Unloads and removals that members miss while they are away, in the seeded simulator."""

import random

import pytest
from msgspec.structs import replace

from potluck.cluster.control_loop import UnloadRequest
from potluck.cluster.placement import declaring
from potluck.cluster.roster import MAX_ABSENT, Roster
from tests.cluster.members import cluster_of, load_request, member
from tests.cluster.simulator import World, inject_fault


def command(world, what):
    node = world.nodes[world.live()[0].cluster.coordinator]
    node.handle(node.control.submit, what)
    world.run(0.6)


def started(names, seed=0):
    world = World(seed, dict.fromkeys(names, 1000), load_request("m", 300, pinned=True))
    world.run(5)
    return world


def records(world):
    return [
        len(node.stored.deployments) + len(node.cluster.members[node.name].deployments)
        for node in world.live()
    ]


def test_unloaded_models_leave_no_record_once_every_member_knows():
    world = started("abcd")
    command(world, UnloadRequest("m"))
    world.run(10)
    world.kill("d")  # It never hears of the models below, so none waits for it.
    world.run(1)
    for name in map(str, range(40)):
        command(world, load_request(name, 10, pinned=True))
        command(world, UnloadRequest(name))
    world.run(40)
    assert records(world) == [0, 0, 0]
    command(world, world.wanted)
    world.run(60)
    world.audit()


def test_an_unload_is_kept_through_restarts_for_a_member_that_missed_it():
    world = started("ab")
    world.kill("b")
    world.run(5)
    command(world, UnloadRequest("m"))
    world.run(100)
    world.kill("a")
    world.start("a")
    world.run(100)
    assert records(world) == [2]
    world.start("b")
    world.run(60)
    assert records(world) == [0, 0] and not world.nodes["b"].reconciler.processes


@pytest.mark.parametrize("seed", range(40))
def test_whatever_the_faults_an_unload_holds_and_so_does_the_next_load(seed):
    world, rng = started("abcd", seed), random.Random(seed)
    world.fill_queue = lambda _: None
    world.cut("d", "abc", rng.uniform(5, 60))
    world.run(rng.uniform(5, 6))
    command(world, UnloadRequest("m"))
    for _ in range(3):
        world.run(rng.uniform(0, 20))
        inject_fault(world)
    world.run(80 + rng.uniform(-20, 20) * (seed % 2))
    assert not any(node.cluster.wanted("m") for node in world.live())
    command(world, world.wanted)
    world.run(60)
    world.audit()


def test_a_load_holds_at_whichever_moment_of_the_expiry_it_comes():
    for tenths in range(120, 260, 7):
        world = started("abc", tenths)
        command(world, UnloadRequest("m"))
        world.run(tenths / 10)
        command(world, world.wanted)
        world.run(20)
        world.audit()


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("again", [False, True], ids=["stays unloaded", "is loaded again"])
def test_a_newcomer_keeps_an_unload_for_a_member_that_it_never_met(seed, again):
    world = started("ax", seed)
    world.kill("x")
    world.run(5)
    world.start("b", 1000)
    world.run(5)
    command(world, UnloadRequest("m"))
    world.run(60)
    world.kill("a")
    world.run(60)
    if again:
        command(world, world.wanted)
    for name in "xa":
        world.start(name)
        world.run(30)
        assert {bool(node.cluster.wanted("m")) for node in world.live()} == {again}


@pytest.mark.parametrize("seed", range(6))
def test_a_load_outranks_an_unload_that_only_an_absent_member_still_has(seed):
    world = started("ab", seed)
    command(world, UnloadRequest("m"))
    while all(node.cluster.deployments for node in world.live()):
        world.run(0.01)
    keeper, other = sorted(world.live(), key=lambda node: not node.cluster.deployments)
    for node in (keeper, other):
        world.kill(node.name)
    world.start(other.name)
    node = world.nodes[other.name]
    if seed % 2:
        node.handle(node.control.apply, declaring(node.cluster, world.wanted))
    else:
        command(world, world.wanted)
    world.start(keeper.name)
    world.run(60)
    world.audit()


def test_a_removal_is_repeated_until_that_copy_has_gone_and_spares_a_later_one():
    world = started("ab")
    command(world, UnloadRequest("m"))
    a, b = world.live()
    a.control.roster.mark("b", ["m"], removed=True)
    world.run(10)
    assert b.cluster.members["a"].removals == (("m", 0.0),)
    b.holdings = (replace(b.holdings[0], added_at=7.0),)
    world.run(10)
    assert not b.cluster.members["a"].removals
    a.control.roster.mark("b", ["m"], removed=True)
    command(world, world.wanted)
    world.run(5)
    assert not a.control.roster.removals(), "Loading it again takes the removal back."


def test_absent_members_are_forgotten_past_a_number_and_an_age():
    roster, here = Roster({}), cluster_of(member("a"))
    roster.note(member("a"), here, 0)
    for number in range(MAX_ABSENT + 5):
        roster.note(replace(member("b"), id=str(number)), here, 86_400 * (number >= 5))
    roster.expire(here, 86_400)
    assert sorted(map(int, roster.absent(here))) == list(range(5, MAX_ABSENT + 5))
    roster.expire(here, 86_400 * 100)
    assert list(roster.members) == ["a"]
