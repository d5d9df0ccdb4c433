"""Which nodes work on a job: planning replicas, spawning them, and replacing failed ones."""

import contextlib
import math
import threading
import time
from collections.abc import Iterable

from msgspec.structs import replace

from potluck.core.errors import DoesNotFitError, PotluckError, UnavailableError
from potluck.core.train_settings import TrainSettings
from potluck.core.training import Replica, TrainingPlan
from potluck.jobs.channel import Address, Gone, NodeResources
from potluck.jobs.nodes import absent, chosen
from potluck.jobs.pytorch import pack
from potluck.train import protocol
from potluck.train.leader.replicas import ReplicaFailure, ReplicaPool, ReplicaState
from potluck.train.leader.tasks import TrainingTask
from potluck.train.planner.memory import TrainingCluster

_POLL_NODES_EVERY_S = 0.5
_PLAN_EVERY_S = 10.0  # Even if no node comes or goes, memory may be freed or a link be found.
_MAX_CRASHES = 3  # So many at one step are not chance.


class Provisioner:
    """Keeps as many replicas in the pool as the nodes have room for.

    With no replica, it plans for all usable nodes. While replicas average, it adds more on idle
    nodes. Otherwise a new node is of use only in a new plan, which it suggests with `could_replan`.

    A node whose worker fails is backed off from. It is excluded until it restarts if the failure
    is permanent, or keeps recurring at one step. Nodes are told apart by their incarnations.
    """

    def __init__(self, pool: ReplicaPool, task: TrainingTask, settings: TrainSettings) -> None:
        self.obstacle: PotluckError | None = None  # Why there is no replica at all.
        self.could_replan = False
        self._pool, self._context, self._note = pool, pool.context, pool.status.note
        self._task, self._settings = task, settings
        self._crashes: dict[str, tuple[int, int]] = {}  # The last one's step, and how many at it.
        self._excluded: dict[str, PotluckError] = {}
        self._nodes: dict[str, NodeResources] = {}  # By machine, as they were when planned for.
        self._can_average = False  # The plan leaves room for averaging, so replicas may be added.
        self._max_replicas = 0
        self._seen: set[str] = set()
        self._planned_for: set[str] = set()
        self._polled_at = self._planned_at = -math.inf
        self._base_error: PotluckError | None = None

    def usable_nodes(self) -> list[NodeResources]:
        return [
            node
            for node in self._chosen_nodes()
            if node.incarnation not in self._excluded
            and not self._pool.backoffs[node.incarnation].remaining_s
        ]

    def leaving(self) -> list[ReplicaState]:
        """The replicas on a node that stops or pauses, which waits a little for their release."""
        offered = _devices(self._context.resources())
        return [
            replica
            for replica in self._pool.replicas
            if any((rank.machine, rank.device) not in offered for rank in replica.plan.ranks)
        ]

    def release(self, replicas: list[ReplicaState], step: int) -> None:
        for replica in replicas:
            if replica in self._pool.replicas:
                self._note(f"{replica.name} left at step {step:,}, since a node stops or pauses.")
                self._pool.stop_replica(replica)
                self._planned_at = -math.inf

    def stop_all(self) -> None:
        for replica in list(self._pool.replicas):
            self._pool.stop_replica(replica)
        self._polled_at = self._planned_at = -math.inf
        self.could_replan = False

    def reconcile(self, step: int, *, blank: bool) -> None:
        """Spawns what it can. Raises if the job is held up by something that waiting won't fix.

        `blank` says that new replicas will be sent the trained tensors.
        """
        if self._base_error:
            raise self._base_error
        while self._pool.failures:
            self._handle_failure(self._pool.failures.pop(0), step)
        now = time.monotonic()
        if now - self._polled_at < _POLL_NODES_EVERY_S:
            return
        self.release([replica for replica in self.leaving() if not replica.active], step)
        self._polled_at, nodes = now, self.usable_nodes()
        present = {node.incarnation for node in nodes}
        changed, grown = present != self._seen, bool(present - self._seen)
        self._seen = present
        self._planned_for &= present  # A node that failed or paused counts as new when it is back.
        if not changed and now - self._planned_at < _PLAN_EVERY_S:
            return
        self._planned_at = now
        busy = {machine for replica in self._pool.replicas for machine in replica.machines}
        idle = [node for node in nodes if node.machine.id not in busy]
        room = self._max_replicas - len(self._pool.replicas)
        if not busy:
            self._start(nodes, blank)
        elif idle and self._can_average and room > 0:
            plan = self._plan(idle, more=True)
            plan = replace(plan, replicas=plan.replicas[:room])
            self._apply(plan, idle, blank, explain=grown or bool(plan.replicas))
        elif not self._can_average or room <= 0:
            new = [node for node in idle if node.incarnation not in self._planned_for]
            self.could_replan = bool(new) and self._would_use(new, nodes)
        if busy and self._would_use_resumed_device(busy, nodes):
            self.could_replan = True

    def _would_use_resumed_device(self, busy: set[str], nodes: list[NodeResources]) -> bool:
        """A node may have kept a worker on one device while another was paused."""
        resumed = _devices(node for node in nodes if node.machine.id in busy)
        resumed -= _devices(self._nodes.values())
        with contextlib.suppress(DoesNotFitError):
            replicas = self._plan(nodes).replicas if resumed else ()
            return any((r.machine, r.device) in resumed for each in replicas for r in each.ranks)
        return False

    def _chosen_nodes(self) -> list[NodeResources]:
        return chosen(self._pool.willing_nodes(), self._settings.nodes, self._pool.status)

    def _would_use(self, new: list[NodeResources], nodes: list[NodeResources]) -> bool:
        with contextlib.suppress(DoesNotFitError):
            used = {rank.machine for each in self._plan(nodes).replicas for rank in each.ranks}
            if any(node.machine.id in used for node in new):
                return True
        for node in new:
            self._note(f"{node.machine.name} is left out for now: the job would learn no quicker.")
        return False

    def _start(self, nodes: list[NodeResources], blank: bool) -> None:
        willing = [node.incarnation for node in self._chosen_nodes()]
        backoffs = [self._pool.backoffs[each] for each in willing if each not in self._excluded]
        if any(backoff.ends_soon for backoff in backoffs):
            self._planned_at = -math.inf
            return  # Waiting is quicker than planning without that node and then again with it.
        try:
            plan = self._plan(nodes)
        except DoesNotFitError as error:
            backing_off = len(nodes) < len(backoffs)
            causes = [self._excluded[each] for each in willing if each in self._excluded]
            if causes and not backing_off:
                raise causes[0] from None
            self.obstacle = None if backing_off else error
        else:
            self.obstacle, self._can_average = None, plan.averaging
            self._max_replicas, self._pool.sync = plan.max_replicas, plan.sync
            self._planned_for = {node.incarnation for node in nodes}
            self._apply(plan, nodes, blank, explain=True)

    def _plan(self, nodes: list[NodeResources], *, more: bool = False) -> TrainingPlan:
        if not nodes:
            why = [f"{n.machine.name}: {n.refusal}" for n in self._context.resources() if n.refusal]
            why += [f"{name} is away." for name in absent(self._settings.nodes, self._pool.status)]
            among = " that --nodes names" if self._settings.nodes else ""
            raise DoesNotFitError(" ".join([f"No node{among} can train.", *why]))
        threads = {node.machine.id: node.threads for node in nodes}
        cluster = TrainingCluster([node.machine for node in nodes], threads, self._context.links())
        return self._task.plan(cluster, more=more)

    def _apply(
        self, plan: TrainingPlan, nodes: list[NodeResources], blank: bool, *, explain: bool
    ) -> None:
        for reason in plan.reasons if explain else ():
            self._note(reason)
        self._nodes |= {node.machine.id: node for node in nodes}
        for planned in plan.replicas:
            self._spawn_replica(planned, blank)

    def _spawn_replica(self, plan: Replica, blank: bool) -> None:
        """Spawns a worker for every rank, or none at all."""
        nodes = [self._nodes[rank.machine] for rank in plan.ranks]
        replica = ReplicaState(plan, [node.machine.name for node in nodes])
        self._pool.replicas.append(replica)
        addresses = replica.addresses
        for node, rank in zip(nodes, plan.ranks, strict=True):
            try:
                addresses.append(self._pool.spawn(rank.machine, rank.memory, replica))
            except (DoesNotFitError, UnavailableError) as error:
                self._note(f"{node.machine.name} can't take a worker now: {error}")
                self._pool.backoffs[node.incarnation].escalate()
                self._pool.stop_replica(replica)
                return
        topic, model = self._pool.new_topic("part"), self._task.spec
        for index, address in enumerate(addresses):
            build = protocol.Build(topic, model, self._settings, plan, index, addresses, blank)
            self._pool.send(address, build)
            threading.Thread(target=self._serve_base, args=(address,), daemon=True).start()

    def _serve_base(self, worker: Address) -> None:
        """Sends a worker the base model's tensors as it asks for them, for as long as it lives."""
        try:
            while True:
                name = self._context.receive(protocol.BASE, worker).body.decode()
                self._context.send(worker, protocol.BASE, pack({name: self._task.tensor(name)}))
        except Gone:
            pass
        except PotluckError as error:
            self._base_error = error
        except Exception as error:
            self._base_error = PotluckError(f"Can't read the base model: {error}")

    def _handle_failure(self, failure: ReplicaFailure, step: int) -> None:
        replica, report = failure.replica, failure.report
        ranks = replica.plan.ranks if failure.rank is None else [replica.plan.ranks[failure.rank]]
        who = replica.name if failure.rank is None else replica.nodes[failure.rank]
        self._planned_at = -math.inf
        blamed = [self._nodes[rank.machine].incarnation for rank in ranks]
        for node in blamed:
            self._pool.backoffs[node].escalate()
        if failure.rank is not None and (report or failure.crashed):
            last_step, crashes = self._crashes.get(blamed[0], (step, 0))
            crashes = crashes + 1 if last_step == step else 1
            self._crashes[blamed[0]] = step, crashes
            if crashes >= _MAX_CRASHES or (report and report.permanent):
                kind = type(report.failure.error()) if report else PotluckError
                self._excluded[blamed[0]] = kind(f"Training failed on {who}: {failure.reason}")
                self._note(f"{who} is left out until it is restarted: {failure.reason}")
                return
        self._note(f"Lost {who} after step {step:,}: {failure.reason}")


def _devices(nodes: Iterable[NodeResources]) -> set[tuple[str, str]]:
    return {(node.machine.id, device.name) for node in nodes for device in node.machine.devices}
