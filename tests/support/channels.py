"""A job's channels without nodes: real ones in one process, and workers that are threads."""

import itertools
import threading
import traceback
from collections import Counter

from potluck.core.errors import DoesNotFitError, UnavailableError
from potluck.core.hardware import CPU, RAM, Device, Link, Machine, Speed
from potluck.jobs.channel import Channel, LeaderContext, NodeResources
from potluck.jobs.protocol import Ended, Fragment

HOST = "127.0.0.1"


class Killed(BaseException):
    """Ends the thread of a worker that was stopped or killed, when it next uses its channel."""


class _KillableChannel(Channel):
    """Raises Killed once the router has ended it, since a thread can't be killed."""

    killed = False

    def send(self, to, topic, body):
        self._check()
        super().send(to, topic, body)

    def receive(self, topic, sender=None, timeout_s=None):
        try:
            return super().receive(topic, sender, timeout_s)
        finally:
            self._check()

    def _check(self):
        if self.killed:
            raise Killed


class LocalRouter:
    """Delivers packets between channels at once, in place of their nodes."""

    def __init__(self):
        self.channels = {}
        self.sent_bytes = Counter()  # By sender and receiver.
        self._ended = {}
        self._lock = threading.RLock()

    def open(self, address, leader, node, may_run_code=True):
        facts = {"node": node, "host": HOST, "may_run_code": may_run_code}
        channel = _KillableChannel(self.route, address=address, leader=leader, **facts)
        self.channels[address] = channel
        return channel

    def route(self, packet):
        with self._lock:
            if packet.sender in self._ended:
                return
            if ending := self._ended.get(packet.to):
                self.channels[packet.sender].deliver(Ended(packet.to, packet.sender, *ending))
                return
            if isinstance(packet, Fragment):
                self.sent_bytes[packet.sender, packet.to] += len(packet.payload)
            self.channels[packet.to].deliver(packet)

    def end(self, address, reason="It was killed.", *, crashed=False):
        with self._lock:
            ending = self._ended.setdefault(address, (reason, 0, crashed))
            ended = self.channels[address]
            ended.killed = True
            ended.interrupt("")
            for other in list(self.channels.values()):
                other.deliver(Ended(address, other.address, *ending))


def channels(count, router=None):
    """The first is the others' leader. `router.end(address)` kills one."""
    router = router or LocalRouter()
    return [router.open(f"p{i}", "p0", f"node{i}") for i in range(count)]


def node_resources(name, memory=8 << 30, *, is_submitter=False, threads=1, refusal=None):
    """A machine with one CPU, whose id is its name."""
    speeds = {"f16": Speed(1e10, 3e10, 1e10, 1e10)}
    machine = Machine(name, name, (Device(CPU, "cpu", "A CPU", RAM, speeds),), {RAM: memory}, name)
    return NodeResources(machine, threads, f"{name}-1", is_submitter, refusal)


class ThreadLeaderContext(LeaderContext):
    """A leader's context whose workers are threads. Use it in a `with` block.

    A test may change `nodes` and `stopping` at any time, and reads `statuses` and `workers`.
    """

    def __init__(self, work, nodes, *, may_run_code=True):
        self.router = LocalRouter()
        facts = {"node": nodes[0].machine.name, "host": HOST, "may_run_code": True}
        super().__init__(self.router.route, address="leader", leader="leader", **facts)
        self.router.channels[self.address] = self
        self.nodes = list(nodes)
        self.stopping = self.waiting = False
        self.statuses = []
        self.workers = {}  # The machine's id and the memory of each living worker, by its address.
        self._work = work
        self._workers_may_run_code = may_run_code
        self._numbers = itertools.count()
        self._threads = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for worker in list(self.workers):
            self.stop_worker(worker)
        for thread in self._threads:
            thread.join(10)

    def resources(self):
        return list(self.nodes)

    def links(self):
        ids = [each.machine.id for each in self.nodes]
        return {pair: Link(0.1, 1e9) for pair in itertools.permutations(ids, 2)}

    def spawn(self, machine, memory):
        found = next((each for each in self.nodes if each.machine.id == machine), None)
        if found is None or found.refusal:
            raise UnavailableError(found.refusal if found else f"{machine} is out of reach.")
        self._check_room(machine, memory)
        address = f"{machine}/{next(self._numbers)}"
        may_run_code = found.is_submitter or self._workers_may_run_code
        channel = self.router.open(address, self.address, found.machine.name, may_run_code)
        self.workers[address] = machine, memory
        self._threads.append(threading.Thread(target=self._run, args=(channel,), daemon=True))
        self._threads[-1].start()
        return address

    def resize(self, worker, memory):
        if worker not in self.workers:
            raise UnavailableError("That worker has ended.")
        machine, _ = self.workers[worker]
        self._check_room(machine, memory, without=worker)
        self.workers[worker] = machine, memory

    def stop_worker(self, worker, reason="It was stopped.", *, crashed=False):
        self.workers.pop(worker, None)
        self.router.end(worker, reason, crashed=crashed)

    def lose(self, machine):
        """The machine leaves the cluster, with its workers."""
        self.nodes = [each for each in self.nodes if each.machine.id != machine]
        for worker, (where, _) in list(self.workers.items()):
            if where == machine:
                self.stop_worker(worker, f"{machine} is out of reach.")

    def publish(self, status, *, waiting=False):
        self.statuses.append(status)
        self.waiting = waiting

    def _check_room(self, machine, memory, without=None):
        room = next(each.machine.memory for each in self.nodes if each.machine.id == machine)
        others = [entry for worker, entry in list(self.workers.items()) if worker != without]
        wanted = sum((Counter(n) for where, n in others if where == machine), Counter(memory))
        if any(size > room.get(pool, 0) for pool, size in wanted.items()):
            raise DoesNotFitError(f"{machine} lacks the memory for a worker.")

    def _run(self, channel):
        reason = f"The worker on {channel.node} has finished."
        try:
            self._work(channel)
        except Killed:
            pass
        except Exception as error:
            traceback.print_exc()
            reason = f"The worker on {channel.node} failed: {error}"
        self.stop_worker(channel.address, reason, crashed=True)
