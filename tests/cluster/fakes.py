"""A node and its processes for the simulator: real decisions, and pretend everything else."""

import itertools
from collections import Counter
from functools import reduce

from msgspec.structs import replace

from potluck.cluster import recovery
from potluck.cluster.reconcile import Reconciler, memory_of
from potluck.cluster.recovery_policy import RecoveryPolicy
from potluck.cluster.state import Cluster, Cores, Holding, Member, StageReport
from potluck.core.errors import PotluckError, UnavailableError
from potluck.core.hardware import RAM, Link, Speed
from potluck.core.timing import Activity
from potluck.scheduler.costs import CostModel
from potluck.scheduler.kv_cache import KVCacheManager
from potluck.scheduler.scheduler import Scheduler
from potluck.scheduler.speculation import Speculator
from potluck.serving.request_table import RequestState, origin
from potluck.stage import protocol
from tests.cluster.members import DEVICE
from tests.scheduler.simulator import END, FakeStage

CONTEXT = 128
LINK = Link(1, 1e8)
CRASH = UnavailableError("Its process ended.").failure()


class Process:
    """Does for a stage what node/stage_runner.py and node/worker do."""

    def __init__(self, node, assignment):
        self.node, self.world, self.spec = node, node.world, assignment.spec
        self.failure = self.cut_off = self.assignment = None
        self.loaded = False
        self.bind(None)
        self.world.started.append(self)
        load_s = self.world.random.uniform(0.1, 1.5) + self.world.slow_s.get(node.name, 0)
        node.after(load_s, self._load)

    def _load(self):
        self.loaded, self.ready_at = True, self.world.now
        self.failure = self.failure or self.world.poisoned.get(self.node.name)
        self.node.tell_soon()

    def crash(self):
        self.failure = self.failure or CRASH
        self.node.tell_soon()

    def end(self):
        self.failure = self.failure or UnavailableError("Unwanted.").failure()

    def bind(self, assignment):
        self.assignment, self.cut_off, self.clients, self.drawn = assignment, None, {}, 0
        self.stage, self.scheduler = FakeStage(CONTEXT, True), None
        self.ready_at = self.used_at = self.world.now
        if assignment and assignment.position == len(assignment.placement.plan.stages) - 1:
            costs = CostModel(assignment.placement.cost)
            speculator = Speculator(costs, None) if self.spec.speculate else None
            self.cache = KVCacheManager(CONTEXT, 4, can_trim=True)
            self.scheduler = Scheduler(self.cache, costs, speculator, lambda token: token == END)
        if assignment and self.loaded:
            self.node.tell_soon()

    def report(self):
        if not self.loaded:
            return StageReport(*self.assignment.id, "loading")
        return StageReport(
            *self.assignment.id,
            "ready",
            requests=dict(Counter(self.clients.values())),
            idle_s=self.world.now - self.used_at,
            activity=Activity(tokens=self.drawn),
            served=self.drawn > 0,
            steady=self.world.now - self.ready_at > 30,
        )

    def deliver(self, message):
        if self.failure or not self.loaded:
            return
        if isinstance(message, protocol.CancelBatches):
            self.stage.cancelled.update(message.numbers)
        elif isinstance(message, protocol.StartRequest):
            if message.request not in self.clients:
                self.clients[message.request] = message.client
                self._tell(protocol.Accepted(message.request, len(message.prompt)))
                start = message.request, message.prompt, message.generation, message.output_tokens
                if ending := self.scheduler.submit(*start):
                    self._report(ending)
        elif isinstance(message, protocol.StopRequest):
            self.scheduler.cancel(message.request)
            self.clients.pop(message.request, None)
        else:
            self._compute(message)
        if self.scheduler:
            self.used_at = self.world.now
            self._schedule()

    def _compute(self, frame):
        self.stage.queue.append(frame)
        batch, logits = self.stage.run()
        if self.scheduler is None:
            return self._pass(self.assignment.position + 1, (batch, logits is None))
        for drawn in self.scheduler.complete(batch.number, logits):
            self._report(drawn)
        return None

    def _report(self, drawn):
        self.drawn += 1
        piece = None
        if drawn.token is not None:
            piece = protocol.TokenOutput(drawn.request, drawn.index, drawn.token, b"", False, None)
        if drawn.finish is None:
            self._tell(piece)
        else:
            length = drawn.index + (piece is not None)
            self._tell(protocol.Finished(drawn.request, length, piece, drawn.finish, None))
            del self.clients[drawn.request]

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
                self.node.tell_soon()

    def _tell(self, answer):
        try:
            self.world.send(self.node, self.clients[answer.request], "hear_answer", answer)
        except UnavailableError:
            self.node.to_stage(
                self.assignment.placement,
                self.assignment.position,
                protocol.StopRequest(answer.request),
            )


class Asked:
    def __init__(self, node, question):
        self.node, self.question = node, question
        self.tokens, self.error, self.errand, self.cancelled = [], None, None, False


class Node:
    """Wires the decisions together as node/node.py, gossip.py and answers.py do."""

    def __init__(self, world, name, memory, speed, orders):
        self.device = replace(DEVICE, speeds={"q8": Speed(*(speed * x for x in (1e10, 1e11) * 2))})
        self.world, self.name, self.memory = world, name, {RAM: memory}
        self.incarnation = f"{name}{next(world.serials)}"
        self.started_at = world.now + world.random.uniform(-1000, 1000)  # A wrong clock.
        self.peers = {}  # The incarnation of each that the mesh lists.
        self.cluster = Cluster().with_deployments(orders)
        self.keeper = RecoveryPolicy(name)
        self.crew = Reconciler(
            name, self.memory, lambda assignment: Process(self, assignment), standby=True
        )
        self.asked = {}
        self.alive, self.leaving, self.frozen_until = True, False, 0.0
        self._unread = []
        self.doomed, self.backlog = False, []  # What falls due while it is frozen.
        self.patience_s = world.patience_s
        self._serials, self._due, self._told, self._working = itertools.count(), False, None, False
        model = world.wish.target
        layers = tuple(range(len(model.shape.layers) + 1))
        self._holdings = (Holding(model.model, "llama", "Q8_0", "", 1, 1, 0.0, layers),)
        self.tell()
        self.after(world.random.random(), self._tick)

    def after(self, delay_s, call, *args):
        self.world.at(self.world.now + delay_s, self, call, *args)

    def tell_soon(self):
        if not self._due:
            self._due = True
            self.after(0.001 + self.cluster.pace_s, self.tell)

    def tell(self):
        self._due, self._told = False, self._news()
        own = Member(
            self.name,
            self.name,
            self.incarnation,
            self.started_at,
            next(self._serials),
            (self.device,),
            self.memory,
            Cores(self.name, (0,), 1),
            {id: LINK for id in self.peers if id in self.cluster.members},
            self.crew.reports(),
            self._holdings,
            tuple(self.cluster.deployments.values()),
            tuple(process.spec for process in self.crew.processes),
            self.leaving,
            stuck=dict(self.keeper.stuck),
            departures=dict(self.keeper.departures),
        )
        for peer in self.peers:
            self.world.send(self, peer, "hear", own)
        self._become(self.cluster.with_report(own))

    def hear(self, member):
        self._unread.append(member)
        if not self.cluster.pace_s:
            self._read()
        elif len(self._unread) == 1:
            self.after(self.cluster.pace_s, self._read)

    def _read(self):
        unread = [m for m in self._unread if self.peers.get(m.id) == m.incarnation]
        self._unread = []
        if any(member.id not in self.cluster.members for member in unread):
            self.tell_soon()
        if unread:
            self._become(reduce(Cluster.with_report, unread, self.cluster))

    def order(self, orders):
        self._become(self.cluster.with_deployments(orders))
        self.tell()

    def list_peer(self, name, incarnation):
        """None unlists it."""
        if self.peers.pop(name, None):
            self._become(self.cluster.keeping({self.name, *self.peers}))
        if incarnation:
            self.peers[name] = incarnation
        self.tell_soon()

    def ask(self, question):
        id, asked = str(next(self.world.serials)), Asked(self, question)

        def send(placement, message):
            self.to_stage(placement, len(placement.plan.stages) - 1, message)

        asked.errand = RequestState(id, self.name, self.world.wish.target.model.key, question, send)
        self.asked[id] = asked
        self._advance()
        return asked

    def cancel(self, asked):
        asked.cancelled = not asked.errand.done
        asked.errand.stop()
        self.asked = {id: other for id, other in self.asked.items() if other is not asked}

    def to_stage(self, placement, position, message):
        node = placement.plan.stages[position].node
        self.world.send(self, node, "hear_stage", ((placement.id, position), message))

    def hear_stage(self, addressed):
        if process := self.crew.bound.get(addressed[0]):
            process.deliver(addressed[1])

    def hear_answer(self, message):
        errand_id, placement_id = origin(message.request)
        asked = self.asked.get(errand_id)
        if asked and asked.errand.is_current(message.request):
            reply = asked.errand.hear(message)
            piece = reply.last if isinstance(reply, protocol.Finished) else reply
            if isinstance(piece, protocol.TokenOutput):
                asked.tokens.append(piece.token)
            self._advance()
        elif isinstance(message, protocol.TokenOutput):
            for _, placement in self.cluster.placements():
                if placement.id == placement_id and placement.plan.stages[-1].node in self.peers:
                    self.to_stage(
                        placement,
                        len(placement.plan.stages) - 1,
                        protocol.StopRequest(message.request),
                    )

    def _become(self, cluster):
        self.cluster = cluster
        if self.crew.follow(cluster):
            self.tell_soon()
        assert memory_of(self.crew.processes)[RAM] <= self.memory[RAM]
        for asked in self.asked.values():
            asked.errand.follow(cluster)
        self._advance()
        self._keep()

    def _advance(self):
        for id, asked in list(self.asked.items()):
            try:
                if asked.errand.model_key in self.cluster.deployments:
                    choose = self.world.random.choice
                    asked.errand.advance(self.cluster, self.world.now, self.patience_s, choose)
            except PotluckError as error:
                asked.error = error
            if asked.error or asked.errand.done:
                del self.asked[id]

    def _keep(self):
        if self._working:
            self.keeper.watch(self.cluster, self.world.now)
        elif chore := self.keeper.next_chore(self.cluster, self.world.now):
            self._working = True  # Planning takes time, in which the cluster may change.
            self.after(self.world.random.uniform(0.001, 0.1), self._do, self.cluster, chore)

    def _do(self, cluster, chore):
        order, failure = chore.deployment, None
        try:
            order = recovery.carry_out(cluster, chore, self.world.wish, self.name)
        except PotluckError as error:
            failure = error.failure()
        self.keeper.finish(chore, failure, self.world.now)
        if order.placements != chore.deployment.placements:
            self.world.moves.append((self.world.now, self.name, type(chore).__name__))
        self.cluster, self._working = self.cluster.with_deployments([order]), False
        if order != chore.deployment or self._news() != self._told:
            self.order([])

    def _news(self):
        """A real node also reports every few seconds without any."""
        reports = self.crew.reports()
        stages = [(r.state, r.requests, r.idle_s > 2, r.served, r.steady) for r in reports]
        return stages, self.cluster.deployments, len(self.crew.processes), dict(self.keeper.stuck)

    def _tick(self):
        if self._news() != self._told:
            self.tell()
        else:
            self._advance()
            self._keep()
        self.after(1.0, self._tick)
