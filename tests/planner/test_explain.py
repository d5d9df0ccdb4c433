import random
import re
from collections import Counter
from contextlib import suppress

import pytest
from msgspec.structs import replace

from potluck.core.errors import DoesNotFitError
from potluck.core.hardware import Disk
from potluck.core.memory import HELPER_BYTES, NODE_BYTES
from potluck.core.plan import Constraints
from potluck.core.units import MIB, parse_size
from potluck.planner import plan
from tests.planner.clusters import mesh, model, pc, random_cluster, random_model


def refusal(shape, machines, links, constraints):
    with pytest.raises(DoesNotFitError) as caught:
        plan(shape, machines, links, constraints)
    return str(caught.value)


def with_more(machines, name, size):
    return [
        replace(m, memory={"ram": m.memory["ram"] + size}) if m.name == name else m
        for m in machines
    ]


@pytest.mark.parametrize("split", [None, ("b", "a")])
def test_every_suggestion_is_true(split):
    machines = [pc("a", 10.5), pc("b", 8.5)]
    links, constraints = mesh(machines), Constraints(32768, split=split)
    text = refusal(model(), machines, links, constraints)

    context = int(re.search(r"--context (\d+)", text)[1])
    assert plan(model(), machines, links, replace(constraints, context=context))
    refusal(model(), machines, links, replace(constraints, context=context + 256))

    kv_type = re.search(r"--kv-cache (\w+)", text)[1]
    assert plan(model(), machines, links, replace(constraints, kv_type=kv_type))

    size, name = re.search(r"([\d.]+ \w+) more memory on (\w+)'s RAM", text).groups()
    assert f"short by {size}" in text
    assert plan(model(), with_more(machines, name, parse_size(size) + 1), links, constraints)
    refusal(model(), with_more(machines, name, parse_size(size) - 110 * MIB), links, constraints)


def test_what_would_not_help_is_not_suggested():
    text = refusal(model(), [pc("a", 2)], {}, Constraints())
    assert not re.search("--context|--kv-cache|quantisation", text)
    assert "GiB more memory on a's RAM" in text


def test_a_model_that_cannot_be_split():
    machines = [pc("a", 12), pc("b", 14)]
    text = refusal(model(cuts=()), machines, mesh(machines), Constraints())
    size = re.search(r"can't be split.* the largest device lacks ([\d.]+ GiB)", text)[1]
    assert plan(model(cuts=()), with_more(machines, "b", parse_size(size) + 1), {}, Constraints())


def test_the_missing_link_is_named():
    machines = [pc("a", 10), pc("b", 10), pc("c", 0.1)]
    links = {pair: link for pair, link in mesh(machines[:2]).items() if pair[0] == "id-a"}
    assert "no working link from b to a." in refusal(model(), machines, links, Constraints())
    assert plan(model(), machines, mesh(machines[:2]), Constraints())


def test_a_draft_model_needs_room_on_the_head():
    assert plan(model(), [pc("a", 18)], {}, Constraints())
    with pytest.raises(DoesNotFitError):
        plan(model(), [pc("a", 18)], {}, Constraints(), head_extra_bytes=2048 * MIB)


def test_no_devices():
    assert "No node offers a device" in refusal(model(), [], {}, Constraints())


def followed(text, machines, links, constraints):
    """The planner's inputs after each piece of advice, read as a user would read it."""
    for flag, field, kind in (
        ("context", "context", int),
        ("kv-cache", "kv_type", str),
        ("replicas", "replicas", int),
    ):
        if match := re.search(rf"\(--{flag} (\w+)\)", text):
            yield flag, machines, links, replace(constraints, **{field: kind(match[1])})
    constraints = replace(constraints, replicas=1)
    if match := re.search(r"([\d.]+ \w+) more memory on (.*?) \(close", text):
        named = re.findall(r"(\S+)'s (\w+)", match[2].replace("RAM", "ram"))
        more = parse_size(match[1]) + 1

        def grown(m):
            pools = [pool for pool in m.memory if not named or (m.name, pool) in named]
            return replace(m, memory=m.memory | {pool: m.memory[pool] + more for pool in pools})

        yield "memory", list(map(grown, machines)), links, constraints
    if match := re.search(r"another machine that gives ([\d.]+ \w+) of RAM", text):
        room = parse_size(match[1]) + 1 - NODE_BYTES - HELPER_BYTES
        everyone = [*machines, replace(pc("new", 0), memory={"ram": room})]
        own = {pair: link for pair, link in mesh(everyone).items() if "id-new" in pair}
        yield "machine", everyone, links | own, constraints
    if "ring over such links" in text:
        yield "links", machines, mesh(machines), constraints
    if "raise --disk" in text:
        yield "disk", [replace(m, disk=None) for m in machines], links, constraints


def test_whichever_advice_is_followed_the_model_then_fits():
    kinds = Counter()
    for seed in range(120):
        rng = random.Random(seed)
        shape = random_model(rng, rng.randint(4, 10), rng.choice((0, 3, 9)))
        machines, links = random_cluster(rng, rng.randint(1, 4), shape)
        share = rng.uniform(0.3, 1)
        machines = [
            replace(
                m,
                memory={pool: int(size * share) - 300 * MIB for pool, size in m.memory.items()},
                disk=Disk(rng.randrange(shape.weight_bytes)) if rng.random() < 0.15 else None,
            )
            for m in machines
        ]
        constraints = Constraints(rng.choice((None, 8192, 32768)), replicas=rng.choice((1, 1, 2)))
        try:
            plan(shape, machines, links, constraints)
        except DoesNotFitError as error:
            for kind, *inputs in followed(str(error), machines, links, constraints):
                assert plan(shape, *inputs), (seed, kind)
                kinds[kind] += 1
    assert len(kinds) == 7 and kinds["memory"] > 30 and kinds["machine"] > 30, kinds


@pytest.mark.parametrize("devices", [2, 4, 12])
def test_no_plan_passes_a_disk_and_none_is_lost_to_layers_that_are_there(devices):
    planned = 0
    for seed in range(25):
        rng = random.Random(seed)
        shape = random_model(rng, 14, 13)
        machines, links = random_cluster(rng, devices, shape)
        sizes = [*(layer.weight_bytes for layer in shape.layers), shape.head_bytes]
        rooms = (rng.randrange(3 * shape.weight_bytes // len(machines)) for _ in machines)
        disks = {m.id: Disk(next(rooms), tuple(rng.sample(range(15), 4))) for m in machines}
        with suppress(DoesNotFitError):
            limited = [replace(m, disk=disks[m.id]) for m in machines]
            stages = plan(shape, limited, links, Constraints(4096)).replicas[0].stages
            planned += 1
            for id, disk in disks.items():
                own = [s for s in stages if s.node == id]
                layers = {n for s in own for n in range(s.first, s.end + (s.end == 14))}
                assert sum(sizes[n] for n in layers - set(disk.layers)) <= disk.free_bytes
            assert all("disk" not in stage.memory for stage in stages)
    assert planned > 5
    full = replace(pc("a", 40), disk=Disk(0, tuple(range(33))))
    assert plan(model(), [full], {}, Constraints())
    with pytest.raises(DoesNotFitError, match="Room for models: a 0") as refused:
        plan(model(), [replace(full, disk=Disk(0, tuple(range(32))))], {}, Constraints())
    assert refused.value.code == "disk_error"
