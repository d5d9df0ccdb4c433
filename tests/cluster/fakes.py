"""The simulator's nodes: the real control loop and request table, with fake stages and timers."""

import math
import sys
from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from potluck.cluster.control_loop import (
    ControlLoop,
    Host,
    Notify,
    Persist,
    Poll,
    Publish,
    Respond,
    RunPlanner,
)
from potluck.cluster.reconcile import Reconciler, memory_of
from potluck.cluster.recovery_policy import RecoveryAction
from potluck.cluster.state import Cores, Holding, Member, StageReport
from potluck.core.errors import BusyError, DiskError, DoesNotFitError, Failure, UnavailableError
from potluck.core.hardware import RAM, Disk, Link, Speed
from potluck.core.timing import Activity
from potluck.process.child import HEARTBEAT_S
from potluck.scheduler.costs import CostModel
from potluck.scheduler.kv_cache import KVCacheManager
from potluck.scheduler.scheduler import Scheduler
from potluck.scheduler.speculation import Speculator
from potluck.serving.request_table import RETRY_S, RequestState, RequestTable
from potluck.stage import protocol
from potluck.stage.watchdog import Watchdog
from tests.cluster.members import DEVICE
from tests.scheduler.simulator import END, FakeStage

CONTEXT = 128
LINK = Link(1, 1e8)
CRASH = UnavailableError("Its process ended.").failure()


class FakeProcess:
    """A stage: the real scheduler, around a model that only hashes its tokens."""

    def __init__(self, node, assignment):
        self.node, self.world, self.spec = node, node.world, assignment.spec
        self.failure = self.cut_off = self.assignment = None
        self.made_way = False
        self.loaded, self.excess, self.hung = False, {}, False
        self.watchdog = Watchdog()
        self.bind(None)
        self.world.started.append(self)
        load_s = self.world.random.uniform(0.1, 1.5) + self.world.slow_s.get(node.name, 0)
        node.after(load_s, self._load)

    def _load(self):
        self.loaded, self.ready_at = True, self.world.now
        self.failure = self.failure or self.world.poisoned.get(self.node.name)
        self.failure = self.failure or self.node.fetch(self.spec.stage)
        needs = self.world.needs.get(self.node.name, lambda _: 0)
        if not self.failure and (more := needs(self.spec) - self.spec.stage.memory[RAM]) > 0:
            self.excess, self.failure = {RAM: more}, DoesNotFitError("It needs more.").failure()
        self.node.local_change()

    def crash(self):
        self.failure = self.failure or CRASH
        self.node.local_change()

    def hang(self, spins):
        """It takes no more batches, and its heartbeats go on."""
        if self.loaded and self.assignment and not self.hung:
            self.hung = True
            costs = self.assignment.placement.cost.stages
            self.watchdog.expect(costs[self.assignment.position], CONTEXT)
            for rows in (1, 8):
                self.watchdog.stop()
                self.watchdog.start(rows)
            self._beat(spins)

    def _beat(self, spins):
        if why := self.watchdog.tick(HEARTBEAT_S, lambda: spins):
            self.failure = self.failure or UnavailableError(why).failure()
            self.node.local_change()
        elif not self.failure:
            self.node.after(HEARTBEAT_S, self._beat, spins)

    def end(self):
        self.failure = self.failure or UnavailableError("Unwanted.").failure()

    def bind(self, assignment):
        self.assignment, self.cut_off, self.clients, self.sampled = assignment, None, {}, 0
        self.stage, self.scheduler = FakeStage(CONTEXT, rollback=None), None
        self.ready_at = self.used_at = self.world.now
        if assignment and assignment.position == len(assignment.placement.plan.stages) - 1:
            costs = CostModel(assignment.placement.cost)
            speculator = Speculator(costs, None) if self.spec.speculate else None
            self.cache = KVCacheManager(CONTEXT, 4, rollback=None)
            self.scheduler = Scheduler(self.cache, costs, speculator, lambda token: token == END)
        self.bound_hung = self.hung  # A process that hangs never confirms a Rebind.
        if assignment and self.loaded:
            self.node.local_change()

    def report(self):
        if self.bound_hung or not self.loaded:
            return StageReport(*self.assignment.id, "loading")
        return StageReport(
            *self.assignment.id,
            "ready",
            requests=dict(Counter(self.clients.values())),
            idle_s=self.world.now - self.used_at,
            activity=Activity(tokens=self.sampled),
            served=self.sampled > 0,
            steady=self.world.now - self.ready_at > 30,
        )

    def deliver(self, message):
        if self.failure or self.hung or not self.loaded:
            return
        if isinstance(message, protocol.CancelBatches):
            self.stage.cancelled.update(message.numbers)
        elif isinstance(message, protocol.StartRequest):
            if message.request not in self.clients:
                self.clients[message.request] = message.client
                self._submit(message)
        elif isinstance(message, protocol.StopRequest):
            self.scheduler.cancel(message.request)
            self.clients.pop(message.request, None)
        else:
            self._compute(message)
        if self.scheduler:
            self.used_at = self.world.now
            self._schedule()

    def _submit(self, start):
        work = start.request, start.prompt, start.generation, start.output_tokens
        try:
            ending = self.scheduler.submit(*work, resumed=start.resumed)
        except BusyError as error:
            self._respond(protocol.Refused(start.request, error.failure(), None))
            self.clients.pop(start.request, None)
            return
        self._respond(protocol.Accepted(start.request, len(start.prompt)))
        if ending:
            self._report(ending)

    def _compute(self, forward):
        self.stage.queue.append(forward)
        batch, logits = self.stage.run()
        if self.scheduler is None:
            return self._pass(self.assignment.position + 1, (batch, logits is None))
        for sampled in self.scheduler.complete(batch.number, logits):
            self._report(sampled)
        return None

    def _report(self, sampled):
        self.sampled += 1
        output = None
        if sampled.token is not None:
            output = protocol.TokenOutput(
                sampled.request, sampled.index, sampled.token, b"", False, None
            )
        if sampled.finish is None:
            self._respond(output)
        else:
            length = sampled.index + (output is not None)
            self._respond(protocol.Finished(sampled.request, length, output, sampled.finish, None))
            del self.clients[sampled.request]

    def _schedule(self):
        if numbers := self.scheduler.cancel_batches():
            for position in range(self.assignment.position + 1):
                self._pass(position, protocol.CancelBatches(numbers))
        while batch := self.scheduler.next_batch():
            self._pass(0, (batch, False))

    def _pass(self, position, message):
        try:
            self.node.to_stage(self.assignment.placement, position, message)
        except UnavailableError:
            if not isinstance(message, protocol.CancelBatches):
                self.cut_off = position
                self.node.local_change()

    def _respond(self, response):
        try:
            self.world.send(self.node, self.clients[response.request], "receive_response", response)
        except UnavailableError:
            self.node.to_stage(
                self.assignment.placement,
                self.assignment.position,
                protocol.StopRequest(response.request),
            )


class Peer(NamedTuple):
    incarnation: str
    session_id: int
    link: Link = LINK


class Client:
    """Collects what a request's client would be sent."""

    def __init__(self, node, request):
        self.node, self.request = node, request
        self.tokens, self.error, self.cancelled = [], None, False
        self.was_told_of_pause = False
        id, key = str(next(node.world.serials)), node.world.wanted.target.model.key
        self.state = RequestState(id, key, request, self._receive)

    def _receive(self, reply):
        output = reply.last if isinstance(reply, protocol.Finished) else reply
        if isinstance(output, protocol.TokenOutput):
            self.tokens.append(output.token)
        elif isinstance(reply, Exception):
            self.error = reply
            paused = any(member.pauses for member in self.node.cluster.members.values())
            self.was_told_of_pause = paused and "was paused from somewhere until" in str(reply)
        if self.error or self.state.done:
            self.node.after(0, self.node.close, self)


class FakeNode:
    """Drives the control loop and the request table, as StateSync and RequestClient do."""

    def __init__(self, world, name, memory, speed, stored):
        self.device = replace(DEVICE, speeds={"q8": Speed(*(speed * x for x in (1e10, 1e11) * 2))})
        self.world, self.name, self.memory, self.stored = world, name, {RAM: memory}, stored
        self.incarnation = f"{name}{next(world.serials)}"
        self.started_at = world.now + world.random.uniform(-1000, 1000)  # A wrong clock.
        self.peers = {}  # Those that the mesh lists.
        self.alive, self.doomed, self.frozen_until = True, False, 0.0
        self.up_at = world.now
        self.backlog = []  # What falls due while it is frozen.
        self.disk_bytes, self.layers = sys.maxsize, set()  # The room in its store, and what it has.
        self._reported_disk_bytes = self.disk_bytes
        self.outcomes = []  # Of the commands that it was given.
        model = world.wanted.target
        layers = tuple(range(len(model.shape.layers) + 1))
        self.holdings = (Holding(model.model, "llama", "Q8_0", "", 1, 1, 0.0, layers),)
        self._timer_at, self._retrying, self._unopened = math.inf, False, []
        self.reconciler = Reconciler(
            name, self.memory, lambda assignment: FakeProcess(self, assignment), standby=True
        )
        host = Host(self._describe, lambda: self.peers, lambda: 0, lambda: world.now)
        self.control = ControlLoop(name, host, self.reconciler, stored)
        self.table = RequestTable(name, world.timeout_s, self._to_head)
        self.publish()

    @property
    def cluster(self):
        return self.control.cluster

    @property
    def busy(self):
        return bool(self.table.requests or self._unopened)

    def after(self, delay_s, call, *args):
        self.world.at(self.world.now + delay_s, self, call, *args)

    def handle(self, event, *args):
        event(*args, self.world.now)
        if self.control.wake_at < self._timer_at:
            self._timer_at = self.control.wake_at
            late_s = self.world.random.uniform(0.001, 0.01)
            self.after(max(0, self._timer_at - self.world.now) + late_s, self._tick, self._timer_at)
        while (action := self.control.next_action()) is not None:
            self._carry_out(action)

    def publish(self):
        self.handle(self.control.publish)

    def local_change(self):
        self.after(0.001, self.handle, self.control.local_change)

    def list_peer(self, name, peer):
        """None unlists it."""
        self.peers.pop(name, None)
        if peer:
            self.peers[name] = peer
        self.local_change()

    def receive_report(self, report):
        self.handle(self.control.receive, report)

    def fetch(self, stage):
        """As with a real store, a disk that has filled is noticed here or at a poll."""
        self._reported_disk_bytes = self.disk_bytes
        layers, missing = self.world.wanted.target.shape.layers, set(range(stage.first, stage.end))
        if sum(layers[index].weight_bytes for index in missing - self.layers) > self.disk_bytes:
            return DiskError("The disk is full.").failure()
        self.layers |= missing
        return None

    def receive_poll(self, _):
        self._reported_disk_bytes = self.disk_bytes
        self.publish()

    def _describe(self):
        name, cores = self.name, Cores(self.name, (0,), 1)
        hardware = (self.device,), self.memory, cores
        identity = name, name, self.incarnation, self.started_at
        member = Member(*identity, *hardware, self.holdings, disk_bytes=self._reported_disk_bytes)
        return replace(member, pauses=self.world.pauses.get(name, {}))

    def _read_model(self, _):
        """As ModelReader does, it asks the members that have reported too little disk."""
        model, disks = self.world.wanted.target, {}
        for id, member in self.cluster.members.items():
            if member.disk_bytes < model.shape.weight_bytes:
                node, head = self.world.nodes[id], len(model.shape.layers)
                disks[id] = Disk(node.disk_bytes, (*sorted(node.layers), head))
        return replace(model, disks=disks)

    def _tick(self, timer_at):
        if timer_at == self._timer_at:  # Otherwise an earlier timer has replaced this one.
            self._timer_at = math.inf
            self.handle(self.control.tick)

    def _carry_out(self, action):
        match action:
            case Publish(report, peers):
                for peer in peers:
                    self.world.send(self, peer, "receive_report", report)
            case Notify(cluster):
                assert memory_of(self.reconciler.processes)[RAM] <= self.memory[RAM]
                self._drive_table(self.table.follow, cluster)
                self._open_requests()
            case Persist():
                self.stored = action
            case Poll(members):
                for member in (id for id in members if id == self.name or id in self.peers):
                    self.world.send(self, member, "receive_poll", None)
                self.after(0.2, self.handle, self.control.polled)  # The longest round trip.
            case RunPlanner():  # Planning takes time, in which the cluster may change.
                self.after(self.world.random.uniform(0.001, 0.1), self._run_planner, action)
            case Respond(outcome):
                self.outcomes.append(outcome)

    def _run_planner(self, action):
        outcome, task = action.run(self._read_model), action.task
        recovered = isinstance(task, RecoveryAction) and not isinstance(outcome, Failure)
        if recovered and outcome[0].placements != task.deployment.placements:
            self.world.moves.append((self.world.now, self.name, type(task).__name__))
        self.handle(self.control.planned, outcome)

    def ask(self, request):
        self._unopened.append(client := Client(self, request))
        self._open_requests()
        return client

    def close(self, client):
        client.cancelled = not (client.state.done or client.error)
        if client in self._unopened:
            self._unopened.remove(client)
        elif client.state.id in self.table.requests:
            self.table.close(client.state)

    def to_stage(self, placement, position, message):
        node = placement.plan.stages[position].node
        self.world.send(self, node, "receive_for_stage", ((placement.id, position), message))

    def receive_for_stage(self, addressed):
        if process := self.reconciler.bound.get(addressed[0]):
            process.deliver(addressed[1])

    def receive_response(self, response):
        self._drive_table(self.table.receive, response)

    def _open_requests(self):
        """A real node's model manager returns only once the model has a deployment."""
        while self._unopened and self._unopened[0].state.model_key in self.cluster.deployments:
            self._drive_table(self.table.open, self._unopened.pop(0).state)

    def _to_head(self, placement, message):
        self.to_stage(placement, len(placement.plan.stages) - 1, message)

    def _drive_table(self, event, *args):
        event(*args, self.world.now)
        if self.table.waiting and not self._retrying:
            self._retrying = True
            self.after(RETRY_S, self._retry)

    def _retry(self):
        self._retrying = False
        self._drive_table(self.table.retry)
