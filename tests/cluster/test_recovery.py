"""Recovery's decisions, in the seeded simulator."""

import pytest

from potluck.cluster import health
from potluck.core.errors import BusyError, DiskError
from potluck.core.units import MIB
from tests.cluster.fakes import CRASH
from tests.cluster.members import load_request
from tests.cluster.simulator import World, play, story_of

SEEDS = 200


def world_of(memories, mib, timeout_s=1e9, **constraints):
    world = World(
        0, memories, load_request("m", mib, pinned=True, **constraints), timeout_s=timeout_s
    )
    world.run(5)
    return world


def where(world, name=None):
    return [placement.names for placement in world.deployment(name).placements]


@pytest.mark.parametrize("first", range(0, SEEDS, 20))
def test_every_answer_comes_out_whole_through_any_faults(first):
    for seed in range(first, first + 20):
        play(seed)


def test_a_seed_replays_and_the_seeds_do_interrupt_answers():
    worlds = [play(seed) for seed in range(8)]
    assert [story_of(play(seed)) for seed in range(3)] == [story_of(world) for world in worlds[:3]]
    assert sum(client.state.attempts > 1 for world in worlds for client in world.clients) >= 3


def test_the_stages_that_can_stay_are_kept():
    world = world_of(dict.fromkeys("abcd", 400), 900, split=("a", "b", "c"))
    client = world.ask(world.nodes["a"], tokens=40)
    world.run(1)
    assert 0 < len(client.tokens) < 40
    world.kill("b")
    world.run(30)
    assert where(world) == [("a", "d", "c")]
    assert sorted(process.node.name for process in world.started) == [*"abcd"]
    world.audit()


def test_a_standby_node_holds_the_stage_of_the_one_that_left_before():
    world = world_of(dict.fromkeys("abcd", 400), 900, split=("a", "b", "c"))
    world.kill("b")
    world.run(5)
    world.start("b")
    world.run(60)
    assert where(world) == [("a", "b", "c")], "A split by hand comes back with its nodes."
    (standby,) = world.nodes["d"].reconciler.standbys
    assert standby.spec.stage.first == world.deployment().placements[0].plan.stages[1].first
    started = len(world.started)
    world.kill("b")
    world.run(0.5)
    assert len(world.started) == started and standby in world.nodes["d"].reconciler.bound.values()


def test_requests_wait_a_bounded_time_for_a_missing_node_and_service_returns_with_it():
    world = world_of({"a": 400, "b": 400}, 600, timeout_s=30)
    world.kill("b")
    early = world.ask(world.nodes["a"])
    world.run(25)
    late = world.ask(world.nodes["a"])
    assert early.error is None
    world.run(10)
    assert "b, which held layers" in str(early.error) and "MiB" in str(early.error)
    assert late.error, "The time counts from when the model got stuck, not from each request."
    world.clients.clear()
    world.start("b")
    world.run(15)
    world.kill("b")
    world.run(20)
    waiting = world.ask(world.nodes["a"], tokens=5)
    world.run(5)
    world.start("b")
    world.run(15)
    assert waiting.state.done
    world.audit()


def test_a_node_that_returns_while_a_plan_is_failing_is_used_without_a_backoff():
    for seed in range(10):  # In some, its links are reported during the first attempt.
        world = World(seed, {"a": 400, "b": 400}, load_request("m", 600, pinned=True))
        for _ in range(3):
            world.nodes["a"].started_at = -1e6  # It stays the coordinator.
            world.run(5)
            world.kill("b")
            world.run(2)
            world.start("b")
            world.run(2)
            assert health.alive(world.nodes["a"].cluster, world.deployment())


def test_a_file_that_crashes_the_engine_is_retried_with_back_off_and_then_reported():
    world = world_of({"a": 1000}, 600)
    world.poisoned["a"] = CRASH
    world.crash_stage("a")
    client = world.ask(world.nodes["a"])
    world.run(120)
    times = [when for when, _, _ in world.moves]
    assert len(times) == health.MAX_CRASHES - 1 and times[2] - times[1] > 3
    assert "4 times running" in str(client.error) and not world.nodes["a"].reconciler.processes


def test_a_stage_that_crashes_after_a_long_load_is_reported_too():
    world = world_of({"a": 400, "b": 400}, 600)
    world.poisoned["b"], world.slow_s["b"] = CRASH, 40
    world.crash_stage("b")
    client = world.ask(world.nodes["a"])
    world.run(200)
    assert "4 times running" in str(client.error)


@pytest.mark.parametrize("failure", [CRASH, DiskError("Full.").failure()], ids=["crash", "disk"])
def test_a_move_to_a_newcomer_that_cannot_load_is_undone_and_not_repeated(failure):
    world = world_of({"a": 1000}, 600)
    world.poisoned["b"] = failure
    world.start("b", 2000, speed=4)
    world.run(200)
    assert where(world) == [("a",)] and sum(kind == "Review" for _, _, kind in world.moves) == 1
    world.audit()
    world.poisoned.clear()
    world.kill("b")
    world.start("b", speed=4)
    world.run(60)
    assert where(world) == [("b",)]


def test_a_draining_node_answers_a_request_that_was_waiting_for_the_model():
    world = World(0, {"a": 1000}, load_request("m", 600))
    client = world.ask(world.nodes["a"], tokens=5)
    assert client.state in world.nodes["a"].table.waiting.values()
    world.drain("a")
    world.run(10)
    assert client.state.done


def test_the_wait_is_bounded_on_a_node_that_cannot_see_the_coordinator():
    world = world_of({"a": 100, "b": 100, "c": 100, "d": 1000}, 600, timeout_s=5, split=("d",))
    for started_at, node in enumerate(world.nodes.values()):
        node.started_at = started_at
        node.publish()
    world.cut("a", "c", 1000)
    world.run(10)
    world.kill("d")
    client = world.ask(world.nodes["c"])
    world.run(40)
    assert "no new plan" in str(client.error) and "d, which held layers" in str(client.error)


def test_a_newcomer_is_used_only_between_requests_and_only_if_it_is_clearly_better():
    world = world_of(dict.fromkeys("abcd", 300), 900)
    world.start("e", 300)
    world.run(60)
    assert not world.moves
    world.start("f", 2000, speed=4)
    for _ in range(8):
        client = world.ask(world.nodes["a"], tokens=20)
        while not client.state.done:
            world.run(0.5)
    assert world.now > 85 and not world.moves
    world.run(200)
    assert where(world) == [("f",)] and len(world.moves) == 1
    assert all(client.state.attempts == 1 for client in world.clients)


def test_a_node_that_keeps_leaving_is_not_moved_to_each_time():
    world = world_of({"a": 1000}, 600)
    for _ in range(12):
        world.start("b", 2000, speed=4)
        world.run(45)
        world.kill("b")
        world.run(5)
    assert 0 < sum(kind == "Review" for _, _, kind in world.moves) <= 4


def test_both_halves_of_a_partition_serve_and_merge_without_disturbing_an_answer():
    world = world_of(dict.fromkeys("abcd", 400), 600, split=("a", "c"))
    world.cut("ab", "cd", 30)
    world.run(28)
    assert [set(*where(world, name)) for name in "ac"] == [{"a", "b"}, {"c", "d"}]
    clients = [world.ask(world.nodes[name], tokens=95) for name in "ac"]
    world.run(3.5)
    assert len(where(world)) == 2 and not any(client.state.done for client in clients)
    world.run(90)
    assert [client.state.attempts for client in clients] == [1, 1]
    world.audit()


def test_two_members_that_cannot_see_each_other_do_not_fight_and_the_cause_is_named():
    world = world_of(dict.fromkeys("abc", 400), 600, timeout_s=5, split=("a", "b"))
    world.cut("a", "c", 1000)
    world.run(10)
    near, far = (world.ask(world.nodes[name]) for name in "bc")
    world.run(100)
    assert not world.moves and near.state.done
    assert "which other members reach and this one can't" in str(far.error)


def test_what_was_loaded_comes_back_after_the_whole_cluster_restarts():
    world = world_of(dict.fromkeys("abc", 1000), 600, split=("c", "a"))
    for name in "abc":
        world.kill(name)
    for name in "abc":
        world.start(name)
        world.run(0.5)
    world.run(10)
    assert where(world) == [("c", "a")] and len(world.moves) == 1


def test_a_standby_gives_its_memory_up_when_other_programs_want_it():
    world = world_of(dict.fromkeys("abcd", 400), 900, split=("a", "b", "c"))
    world.run(20)
    standby = world.nodes["d"]
    assert standby.reconciler.standbys
    standby.memory = {"ram": 100 * MIB}
    standby.publish()
    assert not standby.reconciler.standbys


def test_a_lost_replica_waits_for_a_machine_that_the_other_does_not_use():
    world = world_of({"a": 1000, "b": 1000}, 300, replicas=2)
    world.kill("b")
    world.run(30)
    assert not world.moves
    world.start("b")
    world.run(10)
    assert sorted(where(world)) == [("a",), ("b",)]


def test_queued_requests_outlive_their_head_and_newcomers_get_the_refusal():
    world = world_of({"a": 100, "b": 1000, "c": 1000, "d": 100}, 600, split=("b",))
    world.slow_s["c"] = 5
    accepted = [world.ask(world.nodes["d"], tokens=30) for _ in range(60)]
    world.run(0.3)
    assert all(client.state.accepted for client in accepted)
    world.kill("b")
    newcomers = [world.ask(world.nodes["a"], tokens=30) for _ in range(70)]
    world.run(600)
    assert all(client.state.done and not client.error for client in accepted)
    assert any(isinstance(client.error, BusyError) for client in newcomers)


@pytest.mark.parametrize("served", [False, True])
def test_a_split_comes_back_after_a_standby_took_its_stage_over(served):
    world = world_of({"a": 1000, "b": 1000}, 600, split=("a", "b"))
    world.run(15)
    assert world.nodes["a"].reconciler.standbys
    if served:
        world.ask(world.nodes["a"], tokens=3)
        world.run(3)
    world.crash_stage("b")
    world.run(2)
    assert where(world) == [("a", "a")]
    world.run(30)
    assert where(world) == [("a", "b")]


def test_recovery_passes_over_disks_that_have_filled_and_waits_if_all_have():
    world = world_of(dict.fromkeys("abcdefg", 1000), 600, split=("a",))
    for name in "bcdef":
        world.fill_disk(name, 1000)
    world.fill_disk("g", 100)
    world.kill("a")
    client = world.ask(world.nodes["b"])
    world.run(60)
    reason = health.stuck(world.nodes["b"].cluster, world.deployment()).message
    assert "not its disks" in reason and "--disk" in reason and not client.error
    world.run(60)
    assert where(world) == [("g",)] and len(world.moves) <= 2
    world.audit()


def test_a_full_disk_still_serves_the_layers_that_it_has():
    world = world_of({"a": 400, "b": 400}, 600)
    world.fill_disk("b", 1000)
    world.kill("b")
    world.start("b")
    world.run(30)
    world.audit()


@pytest.mark.parametrize(("spins", "within_s"), [(False, 15), (True, 90)])
def test_a_hung_stage_is_replaced_and_its_answer_goes_on(spins, within_s):
    world = world_of({"a": 400, "b": 400}, 600)
    client = world.ask(world.nodes["a"], tokens=20)
    world.run(0.5)
    world.hang_stage("b", spins)
    world.run(7)
    assert not client.state.done
    world.run(within_s - 7)
    assert client.state.done and client.state.attempts == 2
    world.audit()


def test_what_is_missing_after_a_loss_is_given_at_the_models_own_context():
    world = world_of({"a": 400, "b": 400}, 600, context=256)
    world.kill("b")
    world.run(5)
    assert "context of 256" in health.stuck(world.nodes["a"].cluster, world.deployment()).message


def test_a_node_that_only_restarts_raises_no_alarm():
    world = world_of({"a": 400, "b": 400}, 600)
    for away_s, alarms in ((4, 0), (30, 1)):
        world.kill("b")
        world.run(away_s)
        world.start("b")
        world.run(20)
        events = world.nodes["a"].control.event_log.events
        assert sum(event.kind == "stuck" for event in events) == alarms


def test_a_full_disk_after_three_crashes_is_not_the_fourth():
    play(65679, pause_share=0)


def test_a_disk_that_reports_exbibytes_free_has_room():
    play(19506, pause_share=0)


def test_a_disk_that_fails_whatever_its_figure_is_left_out_or_reported():
    world = world_of({"a": 1000, "b": 1000}, 600)
    (name,) = where(world)[0]
    world.poisoned[name] = DiskError("Read-only.").failure()
    world.crash_stage(name)
    world.run(8)
    assert where(world) != [(name,)]
    world.poisoned = dict.fromkeys("ab", world.poisoned[name])
    for name in "ab":
        world.crash_stage(name)
    client = world.ask(world.nodes["a"])
    world.run(120)
    assert "Read-only" in str(client.error)
