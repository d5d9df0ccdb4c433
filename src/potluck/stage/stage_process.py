"""The node's side of one stage: its process, and the routing of its envelopes.

Invariants:
- Nothing of an earlier placement is taken for this one's. A process is sent a placement's
  envelopes, and its own are passed on, only from its Ready for that placement until it is next
  bound. Every envelope names its placement, and any other is dropped.
- An envelope is passed on as it is, by the thread that read it. The event loop is not involved,
  and between two stages of one machine neither is the network.
- A new process loads its weights only once the processes that were ended before it have gone, and
  so have freed their memory.
- A process that has served and is no longer wanted saves its caches before it goes, and a new stage
  of a moved ring is ready only once it has those that requests may be waiting for.
- A process's first failure is its only one.
"""

import contextlib
import logging
import secrets
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from potluck.cluster.reconcile import Assignment
from potluck.cluster.state import StageReport
from potluck.core.errors import (
    BusyError,
    CancelledError,
    DiskError,
    DoesNotFitError,
    Failure,
    PotluckError,
    UnavailableError,
)
from potluck.core.hardware import CPU
from potluck.core.units import format_size
from potluck.core.views import Progress
from potluck.engine.cores import cpu_tuning
from potluck.engine.host import note_request_size, release_freed_memory
from potluck.mesh.addresses import Address
from potluck.mesh.mesh import Mesh
from potluck.models.library import Library
from potluck.process.supervisor import ChildProcess, Exit, Liveness
from potluck.stage import protocol
from potluck.stage.handover import Handover
from potluck.stage.preparation import Preparation
from potluck.threads import ThreadPool

_LIVENESS = Liveness(silence_s=4.5)  # A long batch doesn't stop the heartbeats.
_STEADY_AFTER_S = 30.0
_SAVING_S = 10.0  # A process that is saving its caches is killed after this long.
_RETIRING_S = 2.0  # How long after another member this node may hear that a stage is retired.
_FAST_HOP_S, _QUICK_S = 2e-3, 0.15
_LOOPBACK = "127.0.0.1"
_UNWANTED = "The stage is no longer wanted."
# Launches have their own threads, so that no other slow work can delay a recovery.
LAUNCHES = ThreadPool("stage launch", threads=64, backlog=1024)

log = logging.getLogger(__name__)


@dataclass
class StageEnvironment:
    """What stages need of their node. Only `StageManager.reconfigure` changes it."""

    name: str
    mesh: Mesh
    library: Library
    threads: int
    changed: Callable[[], None]  # Called when the node's report should be published at once.
    fetched: Callable[[], None]  # Called when the store may have changed. Blocks.
    caches: Path  # The folder of saved caches.
    cache_bytes: int


class StageProcess:
    """One stage's process, from the fetching of its weights to its exit.

    It keeps one StageSpec for life, and may be bound to any placement that has such a stage, or to
    none as a standby.
    """

    def __init__(
        self,
        assignment: Assignment,
        node: StageEnvironment,
        handover: Handover,
        ended: Sequence["StageProcess"],
    ) -> None:
        """It takes its memory only once the processes in `ended` have given theirs up."""
        self.spec = assignment.spec
        self.loaded = False
        self.failure: Failure | None = None
        self.made_way = False
        self.excess: dict[str, int] = {}
        self.cut_off: int | None = None
        self._initial = assignment
        self._bound: Assignment | None = None
        self._serving: Assignment | None = None  # The same, once the process has confirmed it.
        self._node = node
        self._folder = Path(tempfile.gettempdir(), f"potluck-{secrets.token_hex(6)}")
        self._progress = Progress("waiting")
        self._status = protocol.HeadStatus({})
        self._ready_at = self._used_at = time.monotonic()
        self._child: ChildProcess | None = None
        self._has_setup = False
        self._lock = threading.Lock()  # It guards the assignments, `failure` and the launch.
        self._verifies = False  # Set once the process has found a damaged tensor.
        self._handover = handover
        self._saves = False  # Whether its process can.
        self._saved = threading.Event()  # Set while it holds no cache that it hasn't saved.
        self._saved.set()
        self._has_served = False
        self._awaited: set[str] = set()  # What `_serving` waits for: "process", "caches" or both.
        self._post_launch(list(ended))

    def bind(self, assignment: Assignment | None) -> None:
        with self._lock:
            self._bound, self._serving, self.cut_off = assignment, None, None
            self._status = protocol.HeadStatus({})
            self._awaited = {"process"}
            if assignment and not self._has_served:
                is_moving = assignment.placement.recovered or assignment.placement.moved
                if LAUNCHES.post(partial(self._fetch_caches, assignment)) and is_moving:
                    self._awaited.add("caches")
            if self._has_setup:
                self._send_rebind(assignment)

    def report(self) -> StageReport:
        assert self._bound is not None
        if self._serving is None:
            return StageReport(*self._bound.id, "loading", self._progress)
        status, now = self._status, time.monotonic()
        return StageReport(
            *self._bound.id,
            "ready",
            requests=status.requests,
            idle_s=now - self._used_at,
            activity=status.activity,
            served=status.activity.tokens > 0,
            steady=now - self._ready_at > _STEADY_AFTER_S,
            dropped_draft=status.draft_failure is not None,
            measured=status.measured,
        )

    def end(self) -> None:
        self._end(CancelledError(_UNWANTED).failure(), saves=True)

    def make_way(self, kind: type[PotluckError], reason: str) -> None:
        """Ends it because a setting has changed. Recovery then places its layers anew."""
        error = kind(f"Layers {self._layers} on {self._node.name} stopped: {reason}.")
        self.made_way = self.failure is None
        self._end(error.failure(), saves=True)

    @property
    def has_process(self) -> bool:
        return self._child is not None and self._child.running

    def wait(self) -> None:
        """After `end`, blocks until its memory is free."""
        if self._child:
            self._child.wait()

    # Saved caches.

    @property
    def has_unsaved(self) -> bool:
        return not self._saved.is_set()

    def follow_cap(self) -> None:
        with self._lock:
            self._send_cap()

    def _send_cap(self) -> None:
        if self._child and self._has_setup and self._saves:
            self._child.send(protocol.to_stage("", 0, protocol.SetCap(self._handover.cap_bytes)))

    def save_if_retired(self, placements: Collection[str]) -> None:
        """Blocks until it has, unless it serves one of these placements."""
        deadline = time.monotonic() + _RETIRING_S
        while self.has_unsaved and time.monotonic() < deadline:
            with self._lock:
                bound = None if self.failure else self._bound
                if self._child and not (bound or self.failure):
                    self._child.send(protocol.to_stage("", 0, protocol.Save()))
            if bound is None:
                self._saved.wait(_SAVING_S)
            if bound is None or bound.placement.id in placements:
                return
            time.sleep(0.005)

    def _fetch_caches(self, assignment: Assignment) -> None:
        arrived = partial(self._stop_awaiting, "caches", assignment.placement.id)
        try:
            with contextlib.suppress(PotluckError):  # The launch meets that too, and reports it.
                self._handover.fetch(assignment, arrived, lambda: self._bound is assignment)
        finally:
            arrived()

    # Routing envelopes.

    def deliver(self, placement: str, envelope: bytes) -> None:
        with self._lock:
            if self._child and self._serving and self._serving.placement.id == placement:
                self._child.send(envelope)

    def _route(self, envelope: bytes) -> None:
        to, serving = protocol.read_destination(envelope), self._serving
        if to.kind == protocol.TO_NODE:
            self._on_event(protocol.read_message(envelope, protocol.STAGE_EVENTS))
        elif serving and serving.placement.id == to.placement:
            if to.kind == protocol.TO_STAGE:
                self._send_to_stage(serving, to.position, envelope)
            else:
                self._send_to_client(serving, to.client, envelope)
                note_request_size(len(envelope))

    def _send_to_stage(self, serving: Assignment, position: int, envelope: bytes) -> None:
        stages = serving.placement.plan.stages
        try:
            self._node.mesh.relay(stages[position].node, protocol.STAGE_CHANNEL, envelope)
        except UnavailableError:
            # Only cancellations go to other stages than the next, and the ring works without them.
            with self._lock:
                if serving is self._serving and position == (serving.position + 1) % len(stages):
                    self.cut_off = position
                    self._node.changed()

    def _send_to_client(self, serving: Assignment, client: str, envelope: bytes) -> None:
        try:
            self._node.mesh.relay(client, protocol.CLIENT_CHANNEL, envelope)
        except UnavailableError:
            stop = protocol.StopRequest(protocol.read_message(envelope, protocol.RESPONSES).request)
            self.deliver(serving.placement.id, protocol.to_stage(*serving.id, stop))

    # Launching, and what the process says of itself.

    def _post_launch(self, ended: list["StageProcess"]) -> None:
        if not LAUNCHES.post(partial(self._launch, ended)):
            self._fail(BusyError("Too many stages are starting. Load the model again shortly."))

    def _launch(self, ended: list["StageProcess"]) -> None:
        devices = self.spec.stage.device, self.spec.stage.draft_device
        tuning = cpu_tuning(self._node.threads) if CPU in devices else {}
        try:
            with self._lock:
                if self.failure:
                    return
                # It starts first, so that its imports overlap with the preparing of its files.
                child = self._child = self._child or ChildProcess(
                    "potluck.stage", _LIVENESS, self._route, self._on_exit, tuning=tuning
                )
            self._folder.mkdir(mode=0o700, exist_ok=self._verifies)
            setup = self._prepare(child)
            while ended:
                ended.pop().wait()
            with self._lock:
                if self.failure is None:
                    self._has_setup, self._saves = True, setup.saving is not None
                    child.send(protocol.to_stage("", setup.position, setup))
                    self._send_cap()  # It may have changed during the fetch.
                    self._send_rebind(self._bound)
                    return
        except PotluckError as error:
            self._fail(error)
        except OSError as error:
            self._fail(DiskError(f"{error}. Check the disks of POTLUCK_HOME and TMPDIR."))
        except Exception as error:
            log.exception("A stage could not be prepared")
            self._fail(PotluckError(f"Unexpected {error!r}. That node's log has the details."))
        self._delete_files()

    def _prepare(self, child: ChildProcess) -> protocol.Setup:
        node, stage = self._node, self._initial
        try:
            preparation = Preparation(
                stage, node.threads, node.library, self._folder, self._advance
            )
            if not self._verifies:
                child.send(protocol.to_stage("", stage.position, preparation.check()))
            return preparation.setup(self._handover.saving(stage), verify=self._verifies)
        finally:
            node.fetched()
            release_freed_memory()  # A conversion leaves much, and the stage is about to need it.

    def _advance(self, progress: Progress) -> None:
        if self.failure:
            raise CancelledError(_UNWANTED)
        self._progress = progress

    def _send_rebind(self, bound: Assignment | None) -> None:
        assert self._child is not None
        assignment = bound or self._initial
        placement = assignment.placement.id if bound else ""
        route = self._route_of(assignment) if bound else None
        rebind = protocol.Rebind(placement, assignment.position, assignment.placement.cost, route)
        self._child.send(protocol.to_stage(placement, assignment.position, rebind))

    def _route_of(self, assignment: Assignment) -> protocol.Route | None:
        """Only a quick ring on fast links gains by direct connections. All its stages agree."""
        mesh, cost, stages = (
            self._node.mesh,
            assignment.placement.cost,
            assignment.placement.plan.stages,
        )
        computing_s = sum(stage.decode_s for stage in cost.stages)
        if len(stages) < 2 or cost.links_s > _FAST_HOP_S * len(stages) or computing_s > _QUICK_S:
            return None
        before, after = (stages[(assignment.position + step) % len(stages)] for step in (-1, 1))
        bind = _LOOPBACK if before.node == mesh.id else mesh.bind
        peer = mesh.peers().get(after.node)
        host = Address.parse(peer.address, "").host if peer else _LOOPBACK
        return protocol.Route(len(stages), bind, host)

    def _on_event(self, event: protocol.StageEvent) -> None:
        if isinstance(event, protocol.LoadProgress):
            self._progress = Progress("loading", event.done_bytes, event.total_bytes)
        elif isinstance(event, protocol.Ready):
            self._on_ready(event.placement)
        elif isinstance(event, protocol.Saved):
            self._on_saved()
        elif isinstance(event, protocol.Damaged) and not self._verifies:
            with self._lock:
                self._verifies, self._has_setup = True, False
            self._post_launch([])
        elif isinstance(event, protocol.Died | protocol.Damaged):
            self._fail(event.failure.error())
        elif isinstance(event, protocol.Underestimated):
            self.excess = event.excess
            more = format_size(sum(event.excess.values()))
            message = f"Layers {self._layers} on {self._node.name} need {more} more than planned."
            self._end(DoesNotFitError(message).failure())
        elif serving := self._serving:
            if event.requests or self._status.requests:
                self._used_at = time.monotonic()
            deployment = serving.deployment
            if event.draft_failure and not self._status.draft_failure and deployment.draft:
                names = deployment.model.name, deployment.draft.name
                log.warning(
                    "%s goes on without its draft model %s. %s", *names, event.draft_failure
                )
            is_news, self._status = event.measured != self._status.measured, event
            if is_news:
                self._node.changed()

    def _on_ready(self, placement: str) -> None:
        if not self.loaded:
            self.loaded = True
            self._delete_files()
            model, use = self._initial.deployment.model.name, "" if self._bound else ", on standby"
            log.info("%s: layers %s are loaded%s", model, self._layers, use)
            self._node.changed()
        self._stop_awaiting("process", placement)

    def _stop_awaiting(self, what: str, placement: str) -> None:
        with self._lock:
            if self._bound and self._bound.placement.id == placement and what in self._awaited:
                self._awaited.remove(what)
                if not (self._awaited or self.failure):
                    self._serving, self._has_served = self._bound, True
                    self._ready_at = self._used_at = time.monotonic()
                    if self._saves:
                        self._saved.clear()
                    self._node.changed()

    # Ending.

    def _on_saved(self) -> None:
        if self.spec.model not in self._node.library:  # It was removed while the stage saved.
            shutil.rmtree(self._handover.root / self.spec.model, ignore_errors=True)
        with self._lock:
            self._saved.set()
            if self.failure and self._child:
                self._child.kill()

    def _on_exit(self, how: Exit) -> None:
        if self.has_unsaved:
            self._on_saved()
        self._delete_files()
        if how.cause == "frozen":
            self._fail(UnavailableError("Its process froze."))
            return
        advice = (
            "If memory ran out, lower that node's --memory; otherwise suspect the model's file."
        )
        self._fail(UnavailableError(f"Its process ended ({how}). {advice}"))

    def _fail(self, error: PotluckError) -> None:
        message = f"Layers {self._layers} on {self._node.name} failed. {error}"
        self._end(Failure(error.code, message))

    def _end(self, failure: Failure, *, saves: bool = False) -> None:
        with self._lock:
            if self.failure:
                return
            self.failure = failure
            if self._child and saves and self.has_unsaved:
                self._send_rebind(None)
                self._child.send(protocol.to_stage("", 0, protocol.Save()))
                timer = threading.Timer(_SAVING_S, self._child.kill)
                timer.daemon = True
                timer.start()
            elif self._child:
                self._child.kill()
        self._node.changed()

    def _delete_files(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    @property
    def _layers(self) -> str:
        return f"{self.spec.stage.first}-{self.spec.stage.end - 1}"
