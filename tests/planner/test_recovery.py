import random

import pytest
from msgspec.structs import replace

from potluck.core.errors import DoesNotFitError
from potluck.core.plan import Constraints, Presence, StagePlan
from potluck.core.units import MIB
from potluck.planner import load_time_s, plan, replan
from tests.planner.clusters import check, mesh, model, pc, random_cluster, random_model, seconds

SHAPE = model(30)
EVERYTHING = frozenset(range(31))


def thirds(machines):
    constraints = Constraints(4096, split=("a=10", "b=10", "c"))
    return plan(SHAPE, machines, mesh(machines), constraints).replicas[0]


def replanned(machines, old, hot, stored=None, links=None):
    links = mesh(machines) if links is None else links
    stored = {m.id: EVERYTHING for m in machines} if stored is None else stored
    presence = Presence(tuple(hot), stored)
    new = replan(SHAPE, machines, links, old, presence)
    check(SHAPE, machines, links, [new], stages_on_a_device=2)
    assert (new.context, new.kv_type) == (old.context, old.kv_type)
    return new, load_time_s(SHAPE, links, new, presence)


def spans(new):
    return [(stage.node[3:], stage.first, stage.end) for stage in new.stages]


def test_load_time_matches_arithmetic():
    machines = [pc(name, 7) for name in "abc"]
    old, links = thirds(machines), mesh(machines, bytes_per_s=1e8)
    a, b, c = old.stages
    layers = 5000 * MIB
    assert load_time_s(SHAPE, links, old, Presence(old.stages)) == 0
    for stored, fetch_s in (({"id-b": EVERYTHING}, 0), ({"id-a": EVERYTHING}, layers / 1e8)):
        found_s = load_time_s(SHAPE, links, old, Presence((a, c), stored))
        assert found_s == pytest.approx(0.7 + layers / 400e6 + fetch_s)
    headless = Presence((a, b, replace(c, device="CUDA0")), {"id-c": frozenset(range(30))})
    assert load_time_s(SHAPE, links, old, headless) == pytest.approx(
        0.7 + (layers + 266 * MIB) / 400e6 + 266 * MIB / 12e6
    )


@pytest.mark.parametrize("dead", range(3))
def test_a_dead_process_starts_again_where_it_was(dead):
    machines = [pc(name, 20) for name in "abcd"]
    old = thirds(machines)
    new, _ = replanned(machines, old, [s for n, s in enumerate(old.stages) if n != dead])
    assert new == old


@pytest.mark.parametrize("lost", ["b", "only its process"])
def test_a_standby_stage_takes_over_at_once(lost):
    machines = [pc(name, 7) for name in "abcd"]
    old = thirds(machines)
    hot = [old.stages[0], old.stages[2], StagePlan("id-d", "cpu", 10, 20, {})]
    new, wait_s = replanned([m for m in machines if m.name != lost], old, hot)
    assert (spans(new), wait_s) == ([("a", 0, 10), ("d", 10, 20), ("c", 20, 30)], 0)


def test_missing_layers_go_where_they_are_stored():
    machines = [pc(name, 6.5) for name in "abcdef"]
    old = thirds(machines)
    stored = {"id-e": frozenset(range(10, 13)), "id-f": frozenset(range(13, 20))}
    new, _ = replanned([m for m in machines if m.name != "b"], old, old.stages, stored)
    assert spans(new) == [("a", 0, 10), ("e", 10, 13), ("f", 13, 20), ("c", 20, 30)]


def test_survivors_take_second_stages_beside_their_first():
    machines = [pc(name, 9) for name in "abc"]
    old = thirds(machines)
    new, _ = replanned(machines[:2], old, old.stages[:2])
    assert new.stages[:2] == old.stages[:2]
    assert sorted(stage.node for stage in new.stages[2:]) == ["id-a", "id-b"]


def test_stages_that_hold_a_long_conversation_are_not_given_up_for_a_faster_ring():
    machines = [pc("a", 20, gb_per_s=8), pc("b", 20), pc("c", 20)]
    old, rest = thirds(machines), machines[::2]
    presence = Presence(old.stages[::2], {machine.id: EVERYTHING for machine in rest})
    kept = [
        set(spans(replan(SHAPE, rest, mesh(rest), old, presence, cached_tokens=tokens)))
        >= {("a", 0, 10), ("c", 20, 30)}
        for tokens in (0, 8192)
    ]
    assert kept == [False, True]


def test_stages_are_redone_when_second_ones_have_no_room():
    machines = [pc(name, 9) for name in "abc"]
    old = thirds(machines)
    halves = plan(SHAPE, machines, mesh(machines), Constraints(4096, split=("a=15", "c"))).replicas[
        0
    ]
    tight = [replace(m, memory=s.memory) for m, s in zip(machines[::2], halves.stages, strict=True)]
    new, _ = replanned(tight, old, old.stages[::2])
    assert spans(new) == spans(halves)
    with pytest.raises(DoesNotFitError, match="short by"):
        replanned(tight[:1], old, old.stages[:1])
    with pytest.raises(DoesNotFitError, match="No node"):
        replanned([], old, [])


def test_a_lost_link_between_hot_stages_is_avoided():
    machines = [pc(name, 6.5) for name in "abcd"]
    old, links = thirds(machines), mesh(machines)
    del links["id-a", "id-b"]
    new, _ = replanned(machines, old, old.stages, links=links)
    assert len({*spans(new)} & {*spans(old)}) == 2


@pytest.mark.parametrize("seed", range(24))
def test_replans_whatever_can_be_planned_in_any_order(seed):
    rng = random.Random(seed)
    shape = random_model(rng, rng.randint(8, 32), rng.choice((5, 31)))
    machines, links = random_cluster(rng, rng.randint(4, 6), shape)
    machines.append(pc("extra", shape.weight_bytes / 2**30 * rng.uniform(0.2, 0.6)))
    links = {pair: link for pair, link in mesh(machines).items() if "id-extra" in pair} | links
    extra = rng.choice((0, 200 * MIB))

    def afresh(machines):
        try:
            return plan(shape, machines, links, Constraints(2048), head_extra_bytes=extra).replicas[
                0
            ]
        except DoesNotFitError:
            return None

    while (old := afresh(machines)) is None:
        machines = [replace(m, memory={p: 2 * n for p, n in m.memory.items()}) for m in machines]
    lost = rng.choice(old.stages).node
    left = [machine for machine in machines if machine.id != lost]
    stored = {m.id: frozenset(range(rng.randrange(34), rng.randrange(34))) for m in machines}
    presence = Presence(old.stages, stored)
    try:
        new = replan(shape, left, links, old, presence, head_extra_bytes=extra)
    except DoesNotFitError:
        assert afresh(left) is None
        return
    check(shape, left, links, [new], extra, stages_on_a_device=2)
    left = [replace(machine, devices=machine.devices[::-1]) for machine in reversed(left)]
    presence = Presence(old.stages[::-1], dict(reversed(stored.items())))
    assert replan(shape, left, links, old, presence, head_extra_bytes=extra) == new


def test_a_hundred_failures_leave_a_ring_about_as_good_as_new():
    rng, machines = random.Random(0), [pc(name, 6.5) for name in "abcd"]
    current = first = thirds(machines)
    for _ in range(100):
        lost = rng.choice(current.stages).node
        left = [machine for machine in machines if machine.id != lost]
        current, _ = replanned(left, current, current.stages)
        assert seconds(current) < 1.15 * seconds(first)


def test_stored_layers_break_a_near_tie_but_no_more():
    def chosen(speed):
        machines = [pc("a", 20, speed), pc("b", 20, 40)]
        presence, constraints = (
            Presence(stored={"id-b": EVERYTHING}),
            Constraints(4096, prompt_tokens=8),
        )
        return spans(
            plan(SHAPE, machines, mesh(machines), constraints, presence=presence).replicas[0]
        )

    assert chosen(41.5) == [("b", 0, 30)]
    assert chosen(46) == [("a", 0, 30)]
