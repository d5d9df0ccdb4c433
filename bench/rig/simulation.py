"""Hundreds of nodes in the simulator: the real decisions, with fake links and stages."""

import time

from msgspec import msgpack

from potluck.cluster import health
from tests.cluster.members import load_request
from tests.cluster.simulator import World

TIMEOUT_S = 300
REQUESTS = 64  # As many as one head lets wait, since all of them may choose one replica.


def simulate(count, replicas):
    """Times are the simulator's, but for `cpu_s`."""
    start_s = time.process_time()
    memories = {f"{number:016x}": 500 for number in range(count)}  # As long as real ids.
    world = World(0, memories, load_request("m", 1200, pinned=True, replicas=replicas))

    def until(holds):
        while not holds():
            assert world.now < TIMEOUT_S, "The simulated cluster never settled."
            world.run(0.25)
        return world.now

    def serving():
        return all(
            [health.state_of(node.cluster, p) for _, p in node.cluster.placements()]
            == ["ready"] * replicas
            for node in world.live()
        )

    figures = {"nodes": count, "agreed_s": world.agreed_at, "serving_s": until(serving)}
    victim = world.deployment().placements[0].names[0]
    others = [node for node in world.live() if node.name != victim]
    clients = [world.ask(others[number % len(others)], tokens=4) for number in range(REQUESTS)]
    world.run(1)
    world.kill(victim)
    killed_at = world.now
    until(lambda: serving() and all(victim not in p.names for p in world.deployment().placements))
    figures["recovered_after_s"] = world.now - killed_at
    until(lambda: all(each.state.done or each.error for each in clients))
    figures["answered"] = sum(each.error is None for each in clients) / REQUESTS
    world.run(2)
    world.audit()
    node = others[0]
    figures["report_bytes"] = len(msgpack.encode(node.cluster.members[node.name]))
    return figures | {"cpu_s": time.process_time() - start_s}
