"""Getting a generation scored: admitting evaluators, giving them work and reading their reports."""

import math
import time
from collections.abc import Iterable

from msgspec.structs import replace

from potluck.core.errors import CancelledError, InvalidRequestError
from potluck.core.evolution import read_evolve_settings
from potluck.core.jobs import Share, Status
from potluck.evolve import protocol
from potluck.evolve.pool import DeviceState, EvaluatorPool, EvaluatorState
from potluck.evolve.protocol import HEARTBEAT_S, Built
from potluck.evolve.search import WEIGHTS, digest_of
from potluck.evolve.state import Evolution
from potluck.jobs.channel import Gone
from potluck.jobs.task import TaskError

_POLL_S = 0.1
_RECONCILE_EVERY_S = 0.5
_STARTUP_S = 120.0  # An evaluator may take this long to start Python and import torch.
_MAX_REPAIRS = 3
_MAX_SCORELESS_GENERATIONS = 5
_SLOW_FAILURES_S = 10.0  # After this long without a score, fewer failures end the job.


class Admission:
    """Brings an evaluator that has built its model to the job's weights and generation.

    The first model to be admitted is the reference, the submitter's if it can run the task. A new
    job takes its first weights from there. `build()` is seeded, so the other models are usually the
    same, and only what differs has to travel: fixed tensors come from a donor, through the leader.
    """

    def __init__(self, pool: EvaluatorPool, evolution: Evolution | None) -> None:
        self.evolution = evolution  # A new job has none until the first weights arrive.
        self._pool, self._note = pool, pool.status.note
        self._reference: Built | None = None

    def admit_waiting(self) -> None:
        workers = self._pool.workers
        waiting = [each for each in workers.values() if each.built and not each.joins]
        if self._reference is None and any(e.device.node.is_submitter for e in workers.values()):
            waiting = [each for each in waiting if each.device.node.is_submitter]
        for each in waiting:
            if each.donor in workers:
                continue
            if self.evolution:
                self._admit(each, self.evolution)
            elif not any(other.donor for other in workers.values()):
                each.donor = each.address
                self._pool.send(each.address, protocol.SendTensors(None, []))

    def on_tensors(self, donor: EvaluatorState, report: protocol.Tensors) -> None:
        assert donor.built
        if report.to is None:
            self.evolution = Evolution.fresh(donor.built, report.data)
            self._admit(donor, self.evolution)
        elif (each := self._pool.workers.get(report.to)) and not each.joins:
            self.join(each, report.data)

    def join(self, each: EvaluatorState, fixed: bytes = b"") -> None:
        """Sends the leader's search to a new evaluator, or to one whose own has drifted."""
        assert self.evolution and each.built
        state, history = self.evolution.search.state(), self.evolution.history
        if each.joins:
            self._pool.dispatcher.remove(each)
        elif digest_of(state.vectors.get(WEIGHTS, b"")) == each.built.digest:
            state = replace(state, vectors={k: v for k, v in state.vectors.items() if k != WEIGHTS})
        each.joins += 1
        self._pool.dispatcher.queues.append(each)
        seed = history.champion_seed(state.generation)
        self._pool.send(each.address, protocol.Join(history.settings, state, seed, fixed))

    def _admit(self, each: EvaluatorState, evolution: Evolution) -> None:
        built, device = each.built, each.device
        assert built
        same_shapes = list(built.evolving.items()) == list(evolution.history.shapes.items())
        if self._reference is None:
            if not same_shapes:
                raise InvalidRequestError(
                    "The task now builds a model with other parameters than the checkpoint's. "
                    "Undo that change, or start again with --overwrite in place of --resume."
                )
            self._reference = built
            for note in evolution.apply_edits(built, self._pool.source.text):
                self._note(note)
        reference = self._reference
        if not same_shapes or _fixed_shapes(built) != _fixed_shapes(reference):
            why = "The task builds another model there. Compare package versions."
            self._pool.cannot_start(each, why)
            return
        names = [name for name, known in reference.fixed.items() if built.fixed[name] != known]
        if names or built.digest != reference.digest:
            self._note(f"{device} built other weights from the same seed, and is sent the job's.")
        if not names:
            self.join(each)
        elif donors := self._pool.joined:
            each.donor = donors[0].address
            self._pool.send(each.donor, protocol.SendTensors(each.address, names))
        else:
            self._note(f"Nobody has the job's frozen weights now, so it goes on with {device}'s.")
            self._reference = replace(reference, fixed=built.fixed)
            self.join(each)


class Scorer:
    """The leader's event loop. After `begin`, it is polled until no candidate is unscored.

    A score counts only if it comes with the digest of the leader's search, so an evaluator whose
    copy has drifted can't change the result. It is sent the leader's copy again.
    """

    def __init__(self, pool: EvaluatorPool, evolution: Evolution | None) -> None:
        self.admission = Admission(pool, evolution)
        self.genomes: dict[int, str] = {}  # Of this generation, where the task makes them.
        self.exported: dict[str, bytes] = {}
        self.last_failure = ""
        self._pool, self._dispatcher, self._note = pool, pool.dispatcher, pool.status.note
        self._first_settings = read_evolve_settings(pool.options)  # The task's aren't known yet.
        self._reconciled_at = -math.inf
        self._last_failure_crashed = False
        self._given_up = 0  # Candidates that were ranked last since the last score.
        self._scored_at: float | None = None
        self._first_failure_at: float | None = None

    def begin(self, indices: Iterable[int], step: protocol.Next | None = None) -> None:
        if step:
            for each in self._pool.joined:
                self._pool.send(each.address, step)
        self.genomes = {}
        self._dispatcher.begin(indices)
        self._dispatch()

    def poll(self) -> None:
        """Waits briefly at most. Raises when the job must end."""
        if self._pool.context.stopping:
            raise CancelledError("The job was stopped.")
        self._read_reports(_POLL_S)
        if time.monotonic() - self._reconciled_at > _RECONCILE_EVERY_S:
            self.reconcile()
        self.admission.admit_waiting()
        if self.admission.evolution and self._dispatcher.failures:
            self._give_up(self.admission.evolution)
        self._dispatch()

    def reconcile(self) -> None:
        """Replaces the evaluators that are gone or hung, and publishes the status."""
        pool, self._reconciled_at = self._pool, time.monotonic()
        exits = {each.address: each for each in pool.exits()}
        self._read_reports(0)  # An evaluator may have said why before it exited.
        for each in list(pool.workers.values()):
            if each.address in pool.workers:
                self._check_alive(each, exits.get(each.address))
        if error := pool.fatal_error():
            raise error
        pool.reconcile()
        self.publish()

    def publish(self) -> None:
        status, evolution, now = self._pool.status, self.admission.evolution, time.monotonic()
        status.waiting = not self._pool.workers
        if evolution is None:
            status.publish()
            return
        status.sample(now, {key: device.done for key, device in self._pool.devices.items()})
        shares, joined = [], [each.device for each in self._pool.joined]
        for key, state in self._pool.devices.items():
            if (count := joined.count(state)) or state.done:
                role = f"{count} evaluator{'' if count == 1 else 's'}" if count else "left"
                names = state.node.machine.name, state.device.name
                shares.append(Share(*names, role, state.done, status.rate(key, now)))
        rate, settings = sum(share.rate for share in shares), evolution.settings
        later = max(0, settings.generations - evolution.generation - 1) * (settings.population + 1)
        progress = Status(
            step=evolution.generation,
            steps=settings.generations,
            rate=rate,
            left_s=(later + self._dispatcher.unscored) / rate if rate else None,
            curves=evolution.history.curves,
            shares=tuple(shares),
        )
        status.publish(progress)

    def no_scores(self) -> TaskError:
        cause = self.last_failure or "fitness() returned minus infinity."
        return TaskError(f"The task gives no scores. {cause}")

    def _dispatch(self) -> None:
        now, working = time.monotonic(), self._pool.working()
        for each, batches in self._dispatcher.dispatch(now, working).items():
            self._pool.send(each.address, protocol.Work(batches))

    def _read_reports(self, timeout_s: float) -> None:
        while received := self._pool.receive(timeout_s):
            timeout_s, (sender, report) = 0, received
            self._pool.workers[sender].last_report_at = time.monotonic()
            self._handle(self._pool.workers[sender], report)

    def _handle(self, each: EvaluatorState, report: protocol.Report) -> None:
        match report:
            case protocol.Scores():
                if not report.memory or self._pool.resize(each, report.memory):
                    self._on_scores(each, report)
            case protocol.Built():
                each.built, each.device.base_ram = report, report.base_ram
                if report.memory:
                    self._pool.resize(each, report.memory)
            case protocol.Tensors():
                self.admission.on_tensors(each, report)
            case protocol.Exported():
                self.exported = report.files
            case protocol.Slow():
                self._note(f"On {each.device}: {report.text}", key=f"{each.device} is slow")
            case protocol.Failed(candidate=(generation, index)):
                assert self.admission.evolution
                self._on_failure(each.device, report.text, crashed=True)
                if generation == self.admission.evolution.generation:
                    self._dispatcher.failed(index, each.device.key)
                self._pool.remove(each)
            case protocol.Failed():
                self._pool.cannot_start(each, report.text)

    def _on_scores(self, each: EvaluatorState, report: protocol.Scores) -> None:
        evolution, device, dispatcher = self.admission.evolution, each.device, self._dispatcher
        assert evolution
        if report.joins != each.joins:  # These were sent before it was repaired.
            return
        if report.digest != evolution.digests[report.generation]:
            self._repair(each)
            return
        each.record_time(report.seconds, len(report.outcomes))
        if current := report.generation == evolution.generation and bool(each.batches):
            dispatcher.reported(each, each.last_report_at)
        for outcome in report.outcomes:
            if isinstance(outcome.score, str):
                self._on_failure(device, outcome.score)
                if current:
                    dispatcher.failed(outcome.index, device.key)
                continue
            self._given_up, self._scored_at = 0, each.last_report_at
            failed_on = dispatcher.failures.get(outcome.index, []) if current else []
            self._pool.record_success(device, failed_on)
            if current and dispatcher.scored(outcome.index, outcome.score):
                device.done += 1
                if outcome.genome is not None:
                    self.genomes[outcome.index] = outcome.genome

    def _repair(self, each: EvaluatorState) -> None:
        drift = f"The weights on {each.device} drifted from the job's"
        if each.joins > _MAX_REPAIRS:
            why = f"{drift} again and again. Check its memory, and what the task changes."
            self._pool.leave_out(each.device, TaskError(why))
        else:
            self._note(f"{drift}, and were replaced. Its scores since are not used.")
            self.admission.join(each)

    def _on_failure(self, device: DeviceState, text: str, *, crashed: bool = False) -> None:
        """The user is shown each kind of failure once for each device."""
        self._pool.record_failure(device, crashed=crashed)
        self.last_failure, self._last_failure_crashed = f"On {device}: {text}", crashed
        self._first_failure_at = self._first_failure_at or time.monotonic()
        self._note(self.last_failure, key=f"{device} {text.splitlines()[0][:60]}")

    def _give_up(self, evolution: Evolution) -> None:
        """Ranks last what keeps failing, and ends the job if nothing gets a score any more."""
        proven = [device.key for device in self._pool.devices.values() if device.proven]
        if not (count := self._dispatcher.give_up(self._pool.working(), proven)):
            return
        evolution.history.failed += count
        self._given_up += count
        self._note("Candidates that fail twice are ranked last.")
        now, population = time.monotonic(), evolution.settings.population
        if now - (self._scored_at or self._first_failure_at or now) <= _SLOW_FAILURES_S:
            limit = _MAX_SCORELESS_GENERATIONS * (population + 1)
        elif self._scored_at is None:
            limit = 1 if self._last_failure_crashed else 3
        else:  # One bad seed can fail a whole generation, and that alone shouldn't end the job.
            limit = 8 if self._last_failure_crashed else max(16, population + 2)
        if self._given_up >= limit:
            raise self.no_scores()

    def _check_alive(self, each: EvaluatorState, gone: Gone | None) -> None:
        if gone and not gone.crashed:
            self._note(f"{each.device} is lost, and others take its candidates. {gone}")
            self._pool.remove(each)
            return
        evolution = self.admission.evolution
        settings = evolution.settings if evolution else self._first_settings
        limit_s = settings.timeout if each.joins else settings.setup_timeout + _STARTUP_S
        if not gone and self._reconciled_at - each.last_report_at <= limit_s + 3 * HEARTBEAT_S:
            return
        # While native code holds Python's lock, not even the evaluator's watchdog runs.
        hung = "It timed out in native code. If it is slow and not hung, raise --timeout."
        text = f"The task's process ended. {gone or hung}"
        if not each.joins and each.device.failures:
            self._pool.cannot_start(each, text)
        else:
            self._on_failure(each.device, text, crashed=True)
            self._pool.remove(each, crashed=True)


def _fixed_shapes(built: Built) -> dict[str, list[int]]:
    return {name: shape for name, (shape, _) in built.fixed.items()}
