"""One stage's process, from fetching its weights to its end. It may serve several duties in turn.

The process's messages are passed on from its reader thread, without the event loop. Everything
else here may be called from any thread. Messages pass, either way, only while the process has
confirmed the present duty, so none of an earlier placement is taken for this one's.
"""

import logging
import secrets
import shutil
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec

from potluck.cluster.reconcile import Duty
from potluck.cluster.state import StageReport
from potluck.core.errors import CancelledError, DiskError, Failure, PotluckError, UnavailableError
from potluck.core.hardware import CPU
from potluck.core.progress import Progress
from potluck.engine.host import cpu_tuning
from potluck.mesh.mesh import Mesh
from potluck.models.library import Library
from potluck.node import wire
from potluck.node.child import Child
from potluck.node.preparation import prepare

_FROZEN_AFTER_S = 4.5
_STEADY_AFTER_S = 30.0
_UNWANTED = CancelledError("The stage is no longer wanted.")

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
        self.role = duty.role
        self.loaded = False
        self.failure: Failure | None = None
        self.cut_off: int | None = None
        self._first = duty
        self._duty: Duty | None = None
        self._serving: Duty | None = None  # The duty, once the process has confirmed it.
        self._around = around
        self._folder = around.library.scratch() / secrets.token_hex(6)
        self._progress = Progress("waiting")
        self._busy = wire.Busy({})
        self._ready_at = self._used_at = time.monotonic()
        self._child: Child | None = None
        self._set_up = False
        self._lock = threading.Lock()  # Over the duty, `failure` and the start of the process.
        self._decode = msgspec.msgpack.Decoder(wire.FromStage).decode
        threading.Thread(target=self._launch, args=(list(after),), daemon=True).start()

    def bind(self, duty: Duty | None) -> None:
        with self._lock:
            self._duty, self._serving, self.cut_off = duty, None, None
            self._busy = wire.Busy({})
            if self._set_up:
                self._rebind()

    def report(self) -> StageReport:
        assert self._duty is not None
        if self._serving is None:
            return StageReport(*self._duty.id, "loading", self._progress)
        busy, now = self._busy, time.monotonic()
        return StageReport(
            *self._duty.id,
            "ready",
            requests=busy.requests,
            idle_s=now - self._used_at,
            activity=busy.activity,
            served=busy.activity.tokens > 0,
            steady=now - self._ready_at > _STEADY_AFTER_S,
        )

    def deliver(self, placement: str, body: bytes) -> None:
        with self._lock:
            if self._child and self._serving and self._serving.placement.id == placement:
                self._child.send(body)

    def check_pulse(self, since: float) -> None:
        """`since` is when this process last woke, as the child will have slept with it."""
        if self._child and time.monotonic() - max(since, self._child.heard_at) > _FROZEN_AFTER_S:
            self._fail(UnavailableError("Its process froze."))

    def end(self) -> None:
        self._end(_UNWANTED.failure())

    @property
    def has_process(self) -> bool:
        return self._child is not None and self._child.running

    def wait(self) -> None:
        """After `end`, until its memory is free."""
        if self._child:
            self._child.wait()

    def _launch(self, after: list["StageRunner"]) -> None:
        tuning = cpu_tuning(self._around.threads) if self.role.stage.device == CPU else {}
        try:
            with self._lock:
                if self.failure:
                    return
                # Its imports overlap with the preparing.
                child = Child("potluck.node.worker", self._hear, self._exited, tuning=tuning)
                self._child = child
            self._folder.mkdir(parents=True)
            setup = self._prepare()
            while after:
                after.pop().wait()
            with self._lock:
                if self.failure is None:
                    self._set_up = True
                    child.send(wire.encode(msgspec.structs.replace(setup, placement="")))
                    self._rebind()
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
            return prepare(self._first, around.library, self._folder, around.threads, self._advance)
        finally:
            around.fetched()

    def _advance(self, progress: Progress) -> None:
        if self.failure:
            raise CancelledError(str(_UNWANTED))
        self._progress = progress

    def _rebind(self) -> None:
        assert self._child is not None
        duty = self._duty or self._first
        name = duty.placement.id if self._duty else ""
        self._child.send(wire.encode(wire.Rebind(name, duty.position, duty.placement.cost)))

    def _hear(self, body: bytes) -> None:
        message, duty = self._decode(body), self._serving
        if isinstance(message, wire.ForStage) and duty:
            self._pass_on(duty, message)
        elif isinstance(message, wire.ForClient) and duty:
            self._answer(duty, message)
        elif isinstance(message, wire.Busy) and duty:
            if message.requests or self._busy.requests:
                self._used_at = time.monotonic()
            self._busy = message
        elif isinstance(message, wire.Loading):
            total = self._progress.total_bytes or sum(self.role.stage.memory.values())
            self._progress = Progress("loading", int(total * (1 + message.fraction) / 2), total)
        elif isinstance(message, wire.Ready):
            self._confirm(message.placement)
        elif isinstance(message, wire.Died):
            self._fail(message.failure.error())

    def _confirm(self, placement: str) -> None:
        if not self.loaded:
            self.loaded = True
            self._tidy()
            model, use = self._first.order.model.name, "" if self._duty else ", in reserve"
            log.info("%s: layers %s are loaded%s", model, self._layers, use)
        with self._lock:
            if self._duty and self._duty.placement.id == placement:
                self._serving = self._duty
                self._ready_at = self._used_at = time.monotonic()
                self._around.changed()

    def _pass_on(self, duty: Duty, message: wire.ForStage) -> None:
        stages = duty.placement.plan.stages
        addressed = wire.encode(wire.Addressed(duty.placement.id, message.position, message.body))
        try:
            self._around.mesh.relay(stages[message.position].node, "stage", addressed)
        except UnavailableError:
            # Only withdrawals go to other stages than the next, and they can be done without.
            with self._lock:
                if duty is self._serving and message.position == (duty.position + 1) % len(stages):
                    self.cut_off = message.position
                    self._around.changed()

    def _answer(self, duty: Duty, message: wire.ForClient) -> None:
        try:
            self._around.mesh.relay(message.client, "answer", message.body)
        except UnavailableError:
            self.deliver(duty.placement.id, wire.encode(wire.Stop(message.request)))

    def _exited(self, how: str) -> None:
        self._tidy()
        advice = (
            "If memory ran out, lower that node's --memory; otherwise suspect the model's file."
        )
        self._fail(UnavailableError(f"Its process ended ({how}). {advice}"))

    def _fail(self, error: PotluckError) -> None:
        message = f"Layers {self._layers} on {self._around.name} failed. {error}"
        self._end(Failure(error.code, message))

    def _end(self, failure: Failure) -> None:
        with self._lock:
            if self.failure:
                return
            self.failure = failure
            if self._child:
                self._child.kill()
        self._around.changed()

    def _tidy(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    @property
    def _layers(self) -> str:
        return f"{self.role.stage.first}-{self.role.stage.end - 1}"
