"""Drives the control loop on a real node: events come from the mesh, the stages and a timer."""

import asyncio
import contextlib
import logging
import math
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

import msgspec

from potluck.cluster import control_loop
from potluck.cluster.placement import LoadRequest, ModelInfo
from potluck.cluster.reconcile import Reconciler
from potluck.cluster.state import Cluster, Deployment, Member, ModelRef
from potluck.control.model_reader import ModelReader
from potluck.control.persistence import DeploymentStore
from potluck.control.protocol import LOAD, POLL, REPORT_CHANNEL, UNLOAD
from potluck.core.errors import Failure, PotluckError, UnavailableError
from potluck.core.protocol import Method
from potluck.core.views import Event
from potluck.mesh.mesh import Mesh
from potluck.models.library import Library
from potluck.threads import in_thread, on_loop

_HANDOVERS = 3  # How many lost coordinators a load or an unload outlasts.
_ADVICE_S = 5.0  # A connection's problem is logged once it is this old. It may only be coming up.
_LOGGED_BY_THE_MESH = ("joined", "left")

Q = TypeVar("Q")

log = logging.getLogger(__name__)


class StateSync:
    """The node's view of the cluster, and its way to load and unload models.

    It decides nothing. It hands events to the `ControlLoop`, and carries out the actions that come
    back. It lives on the event loop. Other threads may call `local_change` and `read_model`.
    """

    def __init__(
        self,
        mesh: Mesh,
        library: Library,
        reconciler: Reconciler[Any],
        store: DeploymentStore,
        describe: Callable[[], Member],
        refresh_room: Callable[[], None],
    ) -> None:
        """Call `publish` once `describe` works. `refresh_room` may block."""
        self.watchers: list[Callable[[Cluster], None]] = []  # Called after every change.
        host = control_loop.Host(describe, mesh.peers, lambda: mesh.rotations, time.time)
        restored = control_loop.Persist(tuple(store.restored), store.roster)
        self._control = control_loop.ControlLoop(mesh.id, host, reconciler, restored)
        self.roster = self._control.roster  # Call `publish` after changing it.
        self._mesh = mesh
        self._store = store
        self._refresh_room = refresh_room
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._callers = deque[asyncio.Future[control_loop.Outcome]]()  # One for each open command.
        self._task: asyncio.Task[None] | None = None  # The poll or the plan that is under way.
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf
        self._crash: Exception | None = None
        self._closed = False
        self._decode = msgspec.msgpack.Decoder(Member).decode
        self._reader = ModelReader(library, mesh)
        mesh.on(REPORT_CHANNEL, self._receive)
        mesh.on_peers(self.local_change)
        mesh.serve(POLL, self._serve_poll)
        mesh.serve(LOAD, self._serve_command)
        mesh.serve(UNLOAD, lambda key: self._serve_command(control_loop.UnloadRequest(key)))

    @property
    def cluster(self) -> Cluster:
        return self._control.cluster

    @property
    def events(self) -> tuple[Event, ...]:
        return tuple(self._control.event_log.events)

    @property
    def leaving(self) -> bool:
        return self._control.leaving

    def publish(self) -> Member:
        """Acts on this node's present state and reports it to the others. Gives that report."""
        self._handle(self._control.publish)
        return self.cluster.members[self._mesh.id]

    def read_model(self, model: ModelRef) -> ModelInfo:
        """Blocks, so call it from another thread."""
        return self._reader.read(self.cluster, model)

    def local_change(self) -> None:
        on_loop(self._loop, partial(self._handle, self._control.local_change))

    def apply(self, deployments: Iterable[Deployment]) -> None:
        self._handle(partial(self._control.apply, deployments))

    def receive(self, report: Member) -> None:
        """Acts at once on another member's report that came in a response."""
        self._handle(partial(self._control.receive, report, paced=False))

    def leave(self) -> None:
        self._handle(self._control.leave)

    async def load(self, request: LoadRequest) -> None:
        """Returns once the deployment is on disk, without waiting for its stages."""
        await self._command(LOAD, request)

    async def unload(self, key: str) -> None:
        await self._command(UNLOAD, key)

    async def poll(self) -> Cluster:
        """The cluster, with each member's memory and deployments as they are at this moment."""
        await asyncio.gather(*map(self._poll_member, self.cluster.members))
        return self.cluster

    async def wait_for_change(self, timeout_s: float) -> None:
        with contextlib.suppress(TimeoutError):
            # Python 3.11's wait_for loses a cancellation that comes together with the event.
            async with asyncio.timeout(timeout_s):
                await self._changed.wait()

    async def run(self) -> None:
        """Logs lasting problems with connections, and ends the node if the timer has crashed."""
        seen: set[str] = set()
        logged: set[str] = set()
        while self._crash is None:
            advice = self._mesh.diagnosis().advice()
            for line in advice:
                if line in seen - logged:
                    log.info("%s", line)
            seen, logged = set(advice), seen.intersection(advice)
            await asyncio.sleep(_ADVICE_S)
        raise self._crash

    def close(self) -> None:
        """No stage is started after this. Blocks until the deployments are on disk."""
        self._closed = True
        self._store.close()

    def _handle(self, event: Callable[[float], None]) -> None:
        if self._closed:
            return
        event(_now())
        if (wake_at := self._control.wake_at) < self._timer_at:
            if self._timer:
                self._timer.cancel()
            self._timer_at = wake_at
            self._timer = self._loop.call_later(max(0.0, wake_at - _now()), self._tick)
        while (action := self._control.next_action()) is not None:
            self._carry_out(action)

    def _tick(self) -> None:
        self._timer_at = math.inf
        try:
            self._handle(self._control.tick)
        except Exception as error:  # Otherwise the node would run on, and never report again.
            self._crash = error

    def _carry_out(self, action: control_loop.Action) -> None:
        match action:
            case control_loop.Publish(report, peers):
                body = msgspec.msgpack.encode(report)
                for peer in peers:
                    with contextlib.suppress(UnavailableError):
                        self._mesh.send(peer, REPORT_CHANNEL, body)
            case control_loop.Notify(cluster):
                for watcher in self.watchers:
                    watcher(cluster)
                self._changed.set()
                self._changed = asyncio.Event()
            case control_loop.Log(event) if event.kind not in _LOGGED_BY_THE_MESH:
                level = logging.WARNING if event.kind in ("lost", "stuck") else logging.INFO
                log.log(level, "%s", event.text)
            case control_loop.Persist(deployments, roster):
                self._store.save(deployments)
                self._store.save_roster(roster)
            case control_loop.Poll(members):
                self._task = asyncio.create_task(self._poll_for_command(members))
            case control_loop.RunPlanner():
                self._task = asyncio.create_task(self._run_planner(action))
            case control_loop.Respond(outcome):
                if not (caller := self._callers.popleft()).cancelled():
                    caller.set_result(outcome)

    def _receive(self, _sender: str, payload: bytes) -> None:
        event = partial(self._control.receive, self._decode(payload))
        on_loop(self._loop, partial(self._handle, event))

    async def _poll_member(self, member: str) -> None:
        with contextlib.suppress(PotluckError):  # Its last report will have to do.
            report = await self._mesh.ask(member, POLL, None)
            if member != self._mesh.id:
                self.receive(report)

    async def _poll_for_command(self, members: Iterable[str]) -> None:
        try:
            await asyncio.gather(*map(self._poll_member, members))
        finally:
            self._handle(self._control.polled)

    async def _run_planner(self, action: control_loop.RunPlanner) -> None:
        try:
            outcome = await in_thread(partial(action.run, self.read_model))
        except PotluckError as error:
            outcome = error.failure()
        except Exception as error:
            log.exception("A model could not be placed")
            message = f"Unexpected {error!r}. The coordinator's log has the details."
            outcome = PotluckError(message).failure()
        self._handle(partial(self._control.planned, outcome))

    async def _command(self, method: Method[Q, tuple[Deployment, ...]], request: Q) -> None:
        """If the coordinator is lost meanwhile, the next one is asked."""
        for handovers_left in range(_HANDOVERS, -1, -1):
            coordinator = self.cluster.coordinator
            try:
                self.apply(await self._mesh.ask(coordinator, method, request))
                break
            except UnavailableError:
                self.publish()  # The step drops the coordinator if the mesh has lost it.
                if self.cluster.coordinator == coordinator or not handovers_left:
                    raise
        await self._store.flush()

    async def _serve_poll(self, _: None) -> Member:
        await in_thread(self._refresh_room)
        return self.publish()

    async def _serve_command(self, command: control_loop.Command) -> tuple[Deployment, ...]:
        self._callers.append(response := self._loop.create_future())
        self._handle(partial(self._control.submit, command))
        outcome: control_loop.Outcome = await response
        if isinstance(outcome, Failure):
            raise outcome.error()
        await self._store.flush()
        return outcome


def _now() -> float:
    """Recovery detects sleep by a jump in this clock, and `monotonic` stops on Linux and macOS."""
    if sys.platform == "linux":
        return time.clock_gettime(time.CLOCK_BOOTTIME)
    if sys.platform == "darwin":
        return time.clock_gettime(time.CLOCK_MONOTONIC)
    return time.monotonic()
