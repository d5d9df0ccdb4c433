"""A seeded world of nodes, links and faults, around the real cluster and scheduler code.

`python -m tests.cluster.simulator FIRST [END]` runs those seeds, and names each that fails. One
seed alone prints its story.

Links keep the mesh's promise and no more: messages are in order while two nodes list each other,
and when one is lost, each of them sooner or later sees the other go. On top of that, reports and
the messages of requests are repeated at random, and token outputs vanish without notice.
"""

import gc
import heapq
import itertools
import random
import sys
import traceback

from msgspec import msgpack
from msgspec.structs import replace

from potluck import planner
from potluck.cluster import health
from potluck.cluster.control_loop import VACATE_S, Persist
from potluck.cluster.roster import StoredRoster
from potluck.core.errors import BusyError, Failure, PotluckError, UnavailableError
from potluck.core.hardware import CPU
from potluck.core.pauses import Pause
from potluck.core.requests import Generation, Sampling
from potluck.core.units import MIB
from potluck.scheduler.scheduler import MAX_WAITING
from potluck.serving.request_table import InferenceRequest
from potluck.stage import protocol
from tests.cluster.fakes import CONTEXT, FakeNode, Peer
from tests.cluster.members import load_request
from tests.scheduler.simulator import VOCABULARY, plain_answer

LEASE_S = 4.5


class World:
    """The clock, the links and the faults. It starts with the nodes joined and a model deployed."""

    def __init__(self, seed, memories, wanted, *, timeout_s=1e9, noisy=False):
        self.random, self.serials = random.Random(seed), itertools.count(1)
        self.wanted, self.timeout_s, self.noisy = wanted, timeout_s, False
        self.poisoned, self.slow_s = {}, {}  # By node: how its loads fail, and their extra time.
        self.needs = {}  # By node: a function from a spec to the bytes that its stage really takes.
        self.pauses = {}  # By node and device. They outlast a restart.
        self.paused_at = {}  # By node. None once it has been resumed.
        self.crashes = 0
        self.flooded = False  # Whether a queue has been filled, so that newcomers may be refused.
        self.now, self._events = 0.0, []
        self.story, self.moves, self.started, self.clients = [], [], [], []
        self.nodes, self.cuts, self._arrivals, self._sessions = {}, set(), {}, {}
        for name, mib in memories.items():
            self.start(name, mib)
        self.run(1.5)
        while any(len(node.cluster.members) < len(memories) for node in self.live()):
            self.run(0.25)
        self.run(2 * self.live()[0].cluster.pace_s)  # For the reports of the last links.
        self.agreed_at = self.now
        first = self.nodes[next(iter(self.nodes.values())).cluster.coordinator]
        first.handle(first.control.submit, wanted)
        self.noisy = noisy
        while not first.outcomes:
            self.run(0.01)
        assert not isinstance(first.outcomes[0], Failure), first.outcomes[0]

    def at(self, when, node, call, *args):
        heapq.heappush(self._events, (when, next(self.serials), node, call, args))

    def run(self, seconds):
        end = self.now + seconds
        while self._events and self._events[0][0] <= end:
            self.now, _, node, call, args = heapq.heappop(self._events)
            if node and node.frozen_until > self.now:
                node.backlog.append((call, args))
            elif node is None or node.alive:
                call(*args)
        self.now = end

    def send(self, sender, receiver, method, message):
        if receiver != sender.name and receiver not in sender.peers:
            raise UnavailableError("Out of reach.")
        target, pair = self.nodes[receiver], frozenset([sender.name, receiver])
        if target is not sender and (
            pair in self.cuts or sender.peers[receiver].incarnation != target.incarnation
        ):
            return
        inner = message[1] if method == "receive_for_stage" else message
        copies = 1
        if self.noisy and not isinstance(inner, tuple) and self.random.random() < 0.02:
            copies = (
                0 if isinstance(inner, protocol.TokenOutput) and self.random.random() < 0.5 else 2
            )
        for _ in range(copies):
            delay_s = self.random.uniform(0.01, 0.08) + 2 * (
                self.noisy and self.random.random() < 0.002
            )
            arrival = max(self.now + delay_s, self._arrivals.get((sender, target), 0))
            self._arrivals[sender, target] = arrival
            session = self._sessions.get(pair)
            self.at(arrival, target, self._deliver, pair, session, getattr(target, method), message)

    def _deliver(self, pair, session, handler, message):
        if self._sessions.get(pair) == session:
            handler(message)

    def note(self, text):
        self.story.append(f"{self.now:7.2f} {text}")

    def live(self):
        return [node for node in self.nodes.values() if node.alive]

    def start(self, name, mib=None, speed=1):
        self.note(f"start {name}")
        old = self.nodes.get(name)
        memory = mib * MIB if mib else old.memory["ram"]
        stored = old.stored if old else Persist((), StoredRoster())
        node = self.nodes[name] = FakeNode(self, name, memory, speed, stored)
        if old:
            node.disk_bytes, node.layers = old.disk_bytes, old.layers
        for other in self.live():
            if other is not node:
                self._join(node, other)

    def kill(self, name):
        self.note(f"kill {name}")
        node = self.nodes[name]
        node.alive = False
        for other in self.live():
            self._part(node, other, 0.05)

    def drain(self, name):
        self.note(f"drain {name}")
        node = self.nodes[name]
        node.after(0, node.handle, node.control.leave)

    def pause(self, name):
        self.note(f"pause {name}")
        self.paused_at[name] = self.now
        self._set_pauses(name, {CPU: Pause("somewhere")})
        self.at(self.now + VACATE_S + 1.5, None, self._check_vacated, name, self.now)

    def resume(self, name):
        self.note(f"resume {name}")
        self.paused_at[name] = None
        self._set_pauses(name, {})

    def _set_pauses(self, name, pauses):
        self.pauses[name] = pauses
        self.nodes[name].after(0, self.nodes[name].publish)

    def _check_vacated(self, name, paused_at):
        node = self.nodes[name]
        undisturbed = node.alive and max(node.frozen_until, node.up_at) <= paused_at
        if undisturbed and self.paused_at[name] == paused_at:
            assert not node.reconciler.processes, "A paused node still has a stage."

    def crash_stage(self, name):
        self.note(f"crash a stage on {name}")
        if processes := self.nodes[name].reconciler.processes:
            self.random.choice(processes).crash()

    def hang_stage(self, name, spins=False):
        self.note(f"hang a stage on {name}" + ", spinning" * spins)
        if processes := [p for p in self.nodes[name].reconciler.bound.values() if not p.failure]:
            self.random.choice(processes).hang(spins)

    def fill_disk(self, name, seconds):
        self.note(f"fill the disk of {name} for {seconds:.1f} s")
        self.nodes[name].disk_bytes = 0
        self.at(self.now + seconds, None, self._clear_disk, name)

    def _clear_disk(self, name):
        self.nodes[name].disk_bytes = sys.maxsize

    def fill_queue(self, name):
        self.note(f"fill the queue from {name}")
        for _ in range(MAX_WAITING + 8):
            self.ask(self.nodes[name], tokens=2, longest=2)
        self.flooded = True

    def freeze(self, name, seconds):
        self.note(f"freeze {name} for {seconds:.1f} s")
        node = self.nodes[name]
        node.frozen_until = self.now + seconds
        self.at(node.frozen_until, None, self._thaw, node)
        if seconds > LEASE_S:
            self.cut([name], self.nodes.keys() - {name}, seconds)

    def _thaw(self, node):
        backlog, node.backlog = node.backlog, []
        for call, args in backlog if node.alive else ():
            call(*args)

    def cut(self, some, others, seconds):
        self.note(f"cut {sorted(some)} from {sorted(others)} for {seconds:.1f} s")
        for one, other in itertools.product(sorted(some), sorted(others)):
            if (pair := frozenset([one, other])) not in self.cuts:
                self.cuts.add(pair)
                self._part(self.nodes[one], self.nodes[other], min(seconds, LEASE_S))
                self.at(self.now + seconds, None, self._heal, one, other)

    def _heal(self, one, other):
        self.cuts.discard(frozenset([one, other]))
        self._join(self.nodes[one], self.nodes[other])

    def _part(self, one, other, within_s):
        pair = frozenset([one.name, other.name])
        session = self._sessions[pair] = next(self.serials)
        for node, peer in ((one, other), (other, one)):
            delay_s = self.random.uniform(0.7, 1) * within_s
            node.after(delay_s, self._list, pair, session, node, peer.name, None)

    def _join(self, one, other):
        pair = frozenset([one.name, other.name])
        if pair not in self.cuts and one.alive and other.alive:
            self._sessions[pair] = None  # Nothing that was sent before they meet arrives.
            self.at(self.now + self.random.uniform(0.05, 1), None, self._meet, pair, one, other)

    def _meet(self, pair, one, other):
        if pair not in self.cuts and one.alive and other.alive:
            session = self._sessions[pair] = next(self.serials)
            for node, peer in ((one, other), (other, one)):
                node.after(
                    0, self._list, pair, session, node, peer.name, Peer(peer.incarnation, session)
                )

    def _list(self, pair, session, node, name, peer):
        if self._sessions[pair] in (session, None):
            node.list_peer(name, peer)

    def ask(self, node, tokens=None, longest=30):
        rng = self.random
        prompt = tuple(rng.randrange(1, VOCABULARY) for _ in range(rng.randint(1, longest)))
        sampling = Sampling(rng.choice([0, 0.9]), seed=rng.randrange(99), presence_penalty=0.3)
        generation = Generation(
            sampling, tokens or rng.randint(1, 40), rng.random() < 0.7 or bool(tokens)
        )
        self.clients.append(node.ask(InferenceRequest(prompt, generation)))
        return self.clients[-1]

    def deployment(self, name=None):
        node = self.nodes[name] if name else self.live()[0]
        return node.cluster.deployments[self.wanted.target.model.key]

    def audit(self):
        """For when all faults are over, and the cluster has had time."""
        for client in self.clients:
            request = client.request
            right = plain_answer(request.prompt, request.generation, CONTEXT)
            assert client.tokens == right[: len(client.tokens)], "A token was lost or repeated."
            refused = isinstance(client.error, BusyError) and not client.state.accepted
            excused = client.cancelled or (refused and self.flooded) or client.was_told_of_pause
            if client.node.alive and not excused:
                assert client.error is None, client.error
                assert client.state.done and client.tokens == right, "An answer never ended."
        deployment = self.deployment()
        assert len(deployment.placements) == deployment.options.constraints.replicas
        for node in self.live():
            assert self.deployment(node.name).placements == deployment.placements, (
                "The members disagree."
            )
            assert all(health.state_of(node.cluster, p) == "ready" for p in deployment.placements)
            for process in node.reconciler.bound.values():
                assert not process.clients, "A head still works for a client that has left."
                if process.scheduler:
                    process.cache.audit()
        running = {p for p in self.started if p.node.alive and not p.failure}
        assert running == {p for node in self.live() for p in node.reconciler.processes}


def inject_fault(world):
    rng, names = world.random, sorted(world.nodes)
    awake = [node.name for node in world.live() if node.frozen_until <= world.now]
    if not awake:
        return
    name, seconds = rng.choice(awake), rng.choice([0.1, 2, 6, 12]) * rng.uniform(0.8, 1.2)
    fault = rng.choice(["kill", "drain", "stage", "freeze", "partition", "link", "blackout"])
    fault = rng.choices([fault, "hang", "disk", "queue"], [70, 13, 14, 3])[0]
    world.crashes += fault in ("hang", "stage")
    if fault in ("hang", "stage") and world.crashes >= health.MAX_CRASHES:
        return  # So many in a row are meant to end the retries.
    if fault == "hang":
        world.hang_stage(name, spins=rng.random() < 0.1)
    elif fault in ("disk", "queue"):  # Neither is noticed until something else goes wrong.
        world.fill_queue(name) if fault == "queue" else world.fill_disk(name, 4 * seconds)
        world.run(rng.random() / 2)
        inject_fault(world)
    elif fault in ("kill", "drain", "blackout"):
        grace_s = rng.uniform(0, 3) * (fault == "drain")
        for victim in awake if fault == "blackout" and rng.random() < 0.3 else [name]:
            if not (node := world.nodes[victim]).doomed:
                node.doomed = True
                if grace_s:
                    world.drain(victim)
                world.at(world.now + grace_s, None, world.kill, victim)
                world.at(world.now + grace_s + seconds + rng.random(), None, world.start, victim)
    elif fault == "stage":
        world.crash_stage(name)
    elif fault == "freeze":
        world.freeze(name, seconds)
    else:
        some = rng.sample(names, rng.randint(1, len(names) - 1))
        others = [other for other in names if other not in some]
        world.cut(*((some[:1], others[:1]) if fault == "link" else (some, others)), seconds)


def play(seed, pause_share=0.3):
    """Raises AssertionError if anything goes wrong."""
    rng, pausing = random.Random(seed), random.Random(f"pauses {seed}")
    memories = {name: rng.choice([400, 500, 700]) for name in "abcd"[: rng.randint(2, 4)]}
    replicas = 2 if len(memories) > 2 and rng.random() < 0.2 else 1
    split = tuple(memories)[:2] if replicas == 1 and rng.random() < 0.3 else None
    mib = (
        rng.choice([250, 550])
        if split or replicas > 1
        else rng.uniform(0.2, 0.62) * sum(memories.values()) // 60 * 60
    )
    wanted = load_request(
        "m",
        250 if replicas > 1 else int(mib),
        pinned=True,
        split=split,
        replicas=replicas,
        layers=6,
    )
    wanted = replace(wanted, options=replace(wanted.options, speculate=rng.random() < 0.5))
    world = World(seed, memories, wanted, noisy=True)
    try:
        world.run(0.2)
        for _ in range(rng.randint(2, 5)):
            awake = [node for node in world.live() if node.frozen_until <= world.now]
            for node in rng.sample(awake, min(len(awake), rng.randint(1, 2))):
                client = world.ask(node)
                if rng.random() < 0.15:
                    node.after(rng.uniform(0, 3), node.close, client)
            world.run(rng.choice([0.1, 1, 1, 3]) * rng.random())
            if pausing.random() < pause_share and not world.pauses.get(
                name := pausing.choice([*memories])
            ):
                world.pause(name)
                world.at(
                    world.now + pausing.choice([0.1, 3, 19]) * pausing.random(),
                    None,
                    world.resume,
                    name,
                )
                world.run(pausing.choice([0, 1, 8]) * pausing.random())
            inject_fault(world)
            world.run(rng.choice([0.1, 4, 12, 20]) * rng.random())
        world.run(20)
        while world.now < 400 and (_is_at_work(world) or _moved_lately(world)):
            world.run(5)
        assert not _moved_lately(world), "The plan keeps changing."
        world.audit()
    except Exception as error:
        error.add_note(f"Seed {seed}: python -m tests.cluster.simulator {seed}\n{story_of(world)}")
        raise
    return world


def _is_at_work(world):
    return any(
        node.busy
        or any(process.hung for process in node.reconciler.processes)
        or len(health.alive(node.cluster, deployment)) != deployment.options.constraints.replicas
        for node in world.live()
        for deployment in node.cluster.deployments.values()
    )


def _moved_lately(world):
    return bool(world.moves) and world.now - world.moves[-1][0] < 12


def story_of(world):
    moves = (f"{when:7.2f} {name}: {kind}" for when, name, kind in world.moves)
    return "\n".join(sorted([*world.story, *moves]))


def _remembered(plan):
    """The planner is pure and ignores its inputs' order, and a sweep repeats most of its calls."""
    known = {}

    def call(shape, machines, links, *more, **named):
        inputs = shape, sorted(machines, key=lambda m: m.id), sorted(links), more, named
        if (key := hash(msgpack.encode(inputs, order="sorted"))) not in known:
            try:
                known[key] = plan(shape, machines, links, *more, **named)
            except PotluckError as error:
                known[key] = type(error), str(error)
        if isinstance(known[key], tuple):
            raise known[key][0](known[key][1])
        return known[key]

    return call


def sweep(seeds):
    planner.plan, planner.replan = _remembered(planner.plan), _remembered(planner.replan)
    failed = 0
    gc.set_threshold(100_000)
    for seed in seeds:
        try:
            play(seed)
        except Exception as error:
            failed += 1
            print(f"Seed {seed}: {traceback.format_exception_only(error)[0]}", end="", flush=True)
        if (seed + 1) % 5000 == 0:
            print(f"Up to seed {seed}, {failed} failed.", flush=True)
    print(f"{len(seeds) - failed:,} of the {len(seeds):,} seeds from {seeds[0]} on passed.")
    return failed > 0


if __name__ == "__main__":
    first, *end = map(int, sys.argv[1:])
    sys.exit(sweep(range(first, end[0])) if end else print(story_of(play(first))))
