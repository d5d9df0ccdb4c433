"""One stage on this node, from fetching its weights to the end of its process.

The process's messages are passed on from its reader thread, without the event loop. Everything
else here may be called from any thread.
"""

import logging
import shutil
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec

from potluck.cluster.health import lost
from potluck.cluster.reconcile import Duty
from potluck.cluster.state import StageReport
from potluck.core.errors import (
    CancelledError,
    DiskError,
    Failure,
    PotluckError,
    UnavailableError,
)
from potluck.core.progress import Progress
from potluck.mesh.mesh import Mesh
from potluck.models.library import Library
from potluck.node import wire
from potluck.node.child import Child
from potluck.node.preparation import prepare

_FROZEN_AFTER_S = 8.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Surroundings:
    name: str
    mesh: Mesh
    library: Library
    threads: int
    changed: Callable[[], None]  # Called when other members should hear at once.
    fetched: Callable[[], None]  # Called when the store may have changed. Blocks.


class StageRunner:
    def __init__(self, duty: Duty, around: Surroundings, after: Sequence["StageRunner"]) -> None:
        """It takes its memory only once the stages in `after` have given theirs up."""
        self.plan = duty.placement.plan.stages[duty.position]
        self.ready = False
        self.failure: Failure | None = None
        self._duty = duty
        self._around = around
        self._folder = around.library.scratch() / f"{duty.placement.id}-{duty.position}"
        self._progress = Progress("waiting")
        self._requests: dict[str, int] = {}
        self._used_at = time.monotonic()
        self._child: Child | None = None
        self._lock = threading.Lock()  # Over `failure` and `_child`, so no child starts too late.
        self._decode = msgspec.msgpack.Decoder(wire.FromStage).decode
        threading.Thread(target=self._launch, args=(list(after),), daemon=True).start()

    def report(self) -> StageReport:
        placement, index = self._duty.id
        if self.failure:
            return StageReport(placement, index, "failed", failure=self.failure)
        if not self.ready:
            return StageReport(placement, index, "loading", self._progress)
        idle_s = time.monotonic() - self._used_at
        return StageReport(placement, index, "ready", requests=self._requests, idle_s=idle_s)

    def deliver(self, body: bytes) -> None:
        if self._child and not self.failure:
            self._child.send(body)

    def check_pulse(self, since: float) -> None:
        """`since` is when this process last woke, as the child will have slept with it."""
        if self._child and time.monotonic() - max(since, self._child.heard_at) > _FROZEN_AFTER_S:
            self._fail(UnavailableError("Its process is frozen. Ask again to load it anew."))

    def end(self, failure: Failure) -> None:
        with self._lock:
            if self.failure:
                return
            self.failure = failure
            if self._child:
                self._child.kill()
        self._around.changed()

    @property
    def has_process(self) -> bool:
        return self._child is not None and self._child.running

    def wait(self) -> None:
        """After `end`, until its memory is free."""
        if self._child:
            self._child.wait()

    def _launch(self, after: list["StageRunner"]) -> None:
        try:
            self._folder.mkdir(parents=True)
            setup = self._prepare()
            while after:
                after.pop().wait()
            with self._lock:
                if self.failure is None:
                    self._child = Child("potluck.node.worker", self._hear, self._exited)
                    self._child.send(wire.encode(setup))
                    return
        except PotluckError as error:
            self._fail(error)
        except OSError as error:
            self._fail(DiskError(f"{error}. Check the disk that holds POTLUCK_HOME."))
        except Exception as error:
            log.exception("A stage could not be prepared")
            self._fail(PotluckError(f"Unexpected {error!r}. That node's log has the details."))
        self._tidy()

    def _prepare(self) -> wire.Setup:
        around = self._around
        try:
            return prepare(self._duty, around.library, self._folder, around.threads, self._advance)
        finally:
            around.fetched()

    def _advance(self, progress: Progress) -> None:
        if self.failure:
            raise CancelledError("The stage is no longer wanted.")
        self._progress = progress

    def _hear(self, body: bytes) -> None:
        message = self._decode(body)
        if isinstance(message, wire.ForStage):
            self._pass_on(message)
        elif isinstance(message, wire.ForClient):
            self._answer(message)
        elif isinstance(message, wire.Busy):
            self._requests, self._used_at = message.requests, time.monotonic()
        elif isinstance(message, wire.Loading):
            total = self._progress.total_bytes or sum(self.plan.memory.values())
            self._progress = Progress("loading", int(total * (1 + message.fraction) / 2), total)
        elif isinstance(message, wire.Ready):
            self._tidy()
            self.ready, self._used_at = True, time.monotonic()
            log.info("%s: layers %s are ready", self._duty.order.model.name, self._layers)
            self._around.changed()
        elif isinstance(message, wire.Died):
            self._fail(message.failure.error())

    def _pass_on(self, message: wire.ForStage) -> None:
        placement = self._duty.placement
        addressed = wire.encode(wire.Addressed(placement.id, message.position, message.body))
        try:
            self._around.mesh.send(placement.plan.stages[message.position].node, "stage", addressed)
        except UnavailableError:
            # Only withdrawals go to other stages than the next, and they can be done without.
            if message.position == (self._duty.position + 1) % len(placement.plan.stages):
                self.end(lost(placement, message.position))

    def _answer(self, message: wire.ForClient) -> None:
        try:
            self._around.mesh.send(message.client, "answer", message.body)
        except UnavailableError:
            self.deliver(wire.encode(wire.Stop(message.request)))

    def _exited(self, how: str) -> None:
        self._tidy()
        self._fail(
            UnavailableError(
                f"Its process ended ({how}). Ask again to load it anew; if memory ran out, lower "
                "that node's --memory."
            )
        )

    def _fail(self, error: PotluckError) -> None:
        if not self.failure:
            message = f"Layers {self._layers} on {self._around.name} failed. {error}"
            log.warning("%s: %s", self._duty.order.model.name, message)
            self.end(Failure(error.code, message))

    def _tidy(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    @property
    def _layers(self) -> str:
        return f"{self.plan.first}-{self.plan.end - 1}"
