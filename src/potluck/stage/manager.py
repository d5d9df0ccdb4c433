"""The stages on this node: their processes, and the messages that come for them."""

import logging
import secrets
import shutil
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import msgspec

from potluck.cluster.reconcile import Assignment, Reconciler, memory_of
from potluck.cluster.state import StageReport
from potluck.core.errors import CancelledError, DiskError, Failure, PotluckError, UnavailableError
from potluck.core.hardware import CPU
from potluck.core.views import Progress
from potluck.engine.host import cpu_tuning
from potluck.mesh.mesh import Mesh
from potluck.models.library import Library
from potluck.process.supervisor import ChildProcess, Exit, Liveness
from potluck.stage import protocol
from potluck.stage.preparation import prepare

_LIVENESS = Liveness(silence_s=4.5)
_STEADY_AFTER_S = 30.0
_UNWANTED = CancelledError("The stage is no longer wanted.")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StageEnvironment:
    name: str
    mesh: Mesh
    library: Library
    threads: int
    changed: Callable[[], None]  # Called when other members should hear at once.
    fetched: Callable[[], None]  # Called when the store may have changed. Blocks.


class StageProcess:
    def __init__(
        self, assignment: Assignment, around: StageEnvironment, after: Sequence["StageProcess"]
    ) -> None:
        """It takes its memory only once the stages in `after` have given theirs up."""
        self.spec = assignment.spec
        self.loaded = False
        self.failure: Failure | None = None
        self.cut_off: int | None = None
        self._first = assignment
        self._duty: Assignment | None = None
        self._serving: Assignment | None = None  # The duty, once the process has confirmed it.
        self._around = around
        self._folder = around.library.scratch() / secrets.token_hex(6)
        self._progress = Progress("waiting")
        self._busy = protocol.HeadStatus({})
        self._ready_at = self._used_at = time.monotonic()
        self._child: ChildProcess | None = None
        self._set_up = False
        self._lock = threading.Lock()  # Over the duty, `failure` and the start of the process.
        self._decode = msgspec.msgpack.Decoder(protocol.FromStage).decode
        threading.Thread(target=self._launch, args=(list(after),), daemon=True).start()

    def bind(self, assignment: Assignment | None) -> None:
        with self._lock:
            self._duty, self._serving, self.cut_off = assignment, None, None
            self._busy = protocol.HeadStatus({})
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

    def end(self) -> None:
        self._end(_UNWANTED.failure())

    @property
    def has_process(self) -> bool:
        return self._child is not None and self._child.running

    def wait(self) -> None:
        """After `end`, until its memory is free."""
        if self._child:
            self._child.wait()

    def _launch(self, after: list["StageProcess"]) -> None:
        tuning = cpu_tuning(self._around.threads) if self.spec.stage.device == CPU else {}
        try:
            with self._lock:
                if self.failure:
                    return
                # Its imports overlap with the preparing.
                child = ChildProcess(
                    "potluck.stage", _LIVENESS, self._hear, self._exited, tuning=tuning
                )
                self._child = child
            self._folder.mkdir(parents=True)
            setup = self._prepare()
            while after:
                after.pop().wait()
            with self._lock:
                if self.failure is None:
                    self._set_up = True
                    child.send(protocol.encode(msgspec.structs.replace(setup, placement="")))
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

    def _prepare(self) -> protocol.Setup:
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
        assignment = self._duty or self._first
        name = assignment.placement.id if self._duty else ""
        self._child.send(
            protocol.encode(protocol.Rebind(name, assignment.position, assignment.placement.cost))
        )

    def _hear(self, body: bytes) -> None:
        message, assignment = self._decode(body), self._serving
        if isinstance(message, protocol.ForStage) and assignment:
            self._pass_on(assignment, message)
        elif isinstance(message, protocol.ForClient) and assignment:
            self._answer(assignment, message)
        elif isinstance(message, protocol.HeadStatus) and assignment:
            if message.requests or self._busy.requests:
                self._used_at = time.monotonic()
            self._busy = message
        elif isinstance(message, protocol.Loading):
            total = self._progress.total_bytes or sum(self.spec.stage.memory.values())
            self._progress = Progress("loading", int(total * (1 + message.fraction) / 2), total)
        elif isinstance(message, protocol.Ready):
            self._confirm(message.placement)
        elif isinstance(message, protocol.Died):
            self._fail(message.failure.error())

    def _confirm(self, placement: str) -> None:
        if not self.loaded:
            self.loaded = True
            self._tidy()
            model, use = self._first.deployment.model.name, "" if self._duty else ", in reserve"
            log.info("%s: layers %s are loaded%s", model, self._layers, use)
        with self._lock:
            if self._duty and self._duty.placement.id == placement:
                self._serving = self._duty
                self._ready_at = self._used_at = time.monotonic()
                self._around.changed()

    def _pass_on(self, assignment: Assignment, message: protocol.ForStage) -> None:
        stages = assignment.placement.plan.stages
        addressed = protocol.encode(
            protocol.Addressed(assignment.placement.id, message.position, message.body)
        )
        try:
            self._around.mesh.relay(stages[message.position].node, "stage", addressed)
        except UnavailableError:
            # Only withdrawals go to other stages than the next, and they can be done without.
            with self._lock:
                if assignment is self._serving and message.position == (
                    assignment.position + 1
                ) % len(stages):
                    self.cut_off = message.position
                    self._around.changed()

    def _answer(self, assignment: Assignment, message: protocol.ForClient) -> None:
        try:
            self._around.mesh.relay(message.client, "answer", message.body)
        except UnavailableError:
            self.deliver(
                assignment.placement.id, protocol.encode(protocol.StopRequest(message.request))
            )

    def _exited(self, how: Exit) -> None:
        self._tidy()
        if how.cause == "frozen":
            self._fail(UnavailableError("Its process froze."))
            return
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
        return f"{self.spec.stage.first}-{self.spec.stage.end - 1}"


class StageManager:
    def __init__(
        self, around: StageEnvironment, limits: Mapping[str, int], *, standby: bool
    ) -> None:
        self._around = around
        self.reconciler = Reconciler(around.mesh.id, limits, self._start, standby=standby)
        self._runners: list[StageProcess] = []  # Ended ones too, until their processes have gone.
        self._decode = msgspec.msgpack.Decoder(protocol.Addressed).decode
        around.mesh.on("stage", self._receive)

    def held(self) -> Counter[str]:
        """Memory that loaded stages hold, by pool."""
        return memory_of(runner for runner in self.reconciler.processes if runner.loaded)

    def close(self) -> None:
        for runner in self._runners:
            runner.end()
        for runner in self._runners:
            runner.wait()

    def _start(self, assignment: Assignment) -> StageProcess:
        self._runners = [r for r in self._runners if not r.failure or r.has_process]
        runner = StageProcess(assignment, self._around, [r for r in self._runners if r.failure])
        self._runners.append(runner)
        return runner

    def _receive(self, _sender: str, payload: bytes) -> None:
        message = self._decode(payload)
        if runner := self.reconciler.bound.get((message.placement, message.position)):
            runner.deliver(message.placement, message.body)
