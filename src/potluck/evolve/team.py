"""The leader's dealings with its evaluators: one turn reads their letters and gives them work."""

import time
from collections.abc import Iterable
from typing import Any

from potluck.core.errors import CancelledError
from potluck.core.evolution import read_evolve_settings
from potluck.core.hardware import Device
from potluck.evolve import protocol
from potluck.evolve.admission import Admission
from potluck.evolve.crew import Crew, Evaluator
from potluck.evolve.dealing import Dealer
from potluck.evolve.faults import Faults
from potluck.evolve.progress import Progress
from potluck.evolve.run import Run
from potluck.evolve.watchdog import PULSE_S
from potluck.jobs.channel import LeaderContext
from potluck.jobs.task import TaskError, TaskSource

_IDLE_S = 0.1
_TEND_S = 0.5
_MOST_REPAIRS = 3


class Team:
    def __init__(
        self,
        office: LeaderContext,
        source: TaskSource,
        options: dict[str, Any],
        run: Run | None,
    ) -> None:
        def begin(device: Device) -> protocol.Begin:
            return protocol.Begin(source, options, device.name, device.pool)

        self.progress, self.dealer = Progress(), Dealer()
        self.crew = Crew(office, begin, self.progress.note)
        self.faults = Faults(self.crew, self.dealer, self.progress)
        self.admission = Admission(
            office,
            self.crew,
            self.dealer,
            run,
            source.text,
            self.progress.note,
            lambda each, why: self.faults.cannot_start(each, why, time.monotonic()),
        )
        self.genomes: dict[int, str] = {}  # Of this generation, where the task makes them.
        self.files: dict[str, bytes] = {}  # The result.
        self._office = office
        self._settings = read_evolve_settings(options)  # Until there is a run.
        self._tended_at = -_TEND_S

    def begin(self, indices: Iterable[int], step: protocol.Next | None) -> None:
        if step:
            for each in self.crew.joined():
                protocol.send(self._office, each.address, step)
        self.genomes = {}
        self.dealer.begin(indices)
        self._deal(time.monotonic())

    def turn(self) -> None:
        """Waits briefly at most. Raises when the job must end."""
        if self._office.stopping:
            raise CancelledError("The job was stopped.")
        self._read()
        now = time.monotonic()
        if now - self._tended_at > _TEND_S:
            self.tend()
        self.admission.tend()
        if (run := self.admission.run) and self.dealer.failures:
            proven = [place.key for place in self.crew.places.values() if place.proven]
            if count := self.dealer.give_up(self.crew.working(), proven):
                run.history.failed += count
                self.progress.note("Candidates that fail twice are ranked last.")
                self.faults.given_up(count, run.settings.population, now)
        self._deal(now)

    def tend(self) -> None:
        now = self._tended_at = time.monotonic()
        gone = {each: self._office.gone(each.address) for each in self.crew.evaluators.values()}
        self._read(wait=False)  # Their last words.
        for each, reason in gone.items():
            if each.address in self.crew.evaluators:
                self._check(each, reason, now)
        if trouble := self.crew.hopeless():
            raise trouble
        self.crew.tend(now)
        self.publish()

    def publish(self) -> None:
        now, run = time.monotonic(), self.admission.run
        status = self.progress.status(self.crew, run, self.dealer.open, now)
        self._office.publish(status, waiting=not self.crew.evaluators)

    def _deal(self, now: float) -> None:
        addresses = {each.hand: each.address for each in self.crew.evaluators.values()}
        for hand, lots in self.dealer.deal(now, self.crew.working()).items():
            protocol.send(self._office, addresses[hand], protocol.Deal(lots))

    def _read(self, wait: bool = True) -> None:
        patience = _IDLE_S if wait else 0
        while True:
            try:
                letter = self._office.receive(protocol.TOPIC, timeout_s=patience)
            except TimeoutError:
                return
            patience = 0
            if each := self.crew.evaluators.get(letter.sender):
                each.heard_at = time.monotonic()
                self._hear(each, protocol.ANSWERS.decode(letter.body), each.heard_at)

    def _hear(self, each: Evaluator, answer: protocol.Answer, now: float) -> None:
        match answer:
            case protocol.Scores():
                if self._fits(each, answer.memory, now):
                    self._scores(each, answer, now)
            case protocol.Built():
                each.built, each.place.overhead = answer, answer.overhead
                self._fits(each, answer.memory, now)
            case protocol.Given():
                self.admission.given(each, answer)
            case protocol.Exported():
                self.files = answer.files
            case protocol.Slow():
                self.progress.note(f"On {each.place}: {answer.report}", f"{each.place} is slow")
            case protocol.Stuck(candidate=(generation, index)):
                assert self.admission.run
                self.faults.report(each.place, answer.report, now, fatal=True)
                if generation == self.admission.run.generation:
                    self.dealer.failed(index, each.place.key)
                self.faults.remove(each)
            case protocol.Stuck():
                self.faults.cannot_start(each, answer.report, now)

    def _fits(self, each: Evaluator, memory: protocol.Memory | None, now: float) -> bool:
        if trouble := memory and self.crew.grow(each, memory):
            self.faults.remove(each)
            if not self.crew.at(each.place):
                self.faults.leave_out(each.place, trouble, now)
        return not trouble

    def _scores(self, each: Evaluator, letter: protocol.Scores, now: float) -> None:
        run, place = self.admission.run, each.place
        assert run
        if letter.joins != each.joins:
            return
        if letter.digest != run.digests[letter.generation]:
            drift = f"The weights on {place} drifted from the job's"
            if each.joins > _MOST_REPAIRS:
                why = f"{drift} again and again. Check its memory, and what the task changes."
                self.faults.leave_out(place, TaskError(why), now)
            else:
                self.progress.note(f"{drift}, and were replaced. Its scores since are not used.")
                self.admission.join(each)
            return
        each.hand.time(letter.seconds, len(letter.outcomes))
        if current := letter.generation == run.generation and bool(each.hand.lots):
            self.dealer.reported(each.hand, now)
        for outcome in letter.outcomes:
            if isinstance(outcome.score, str):
                self.faults.report(place, outcome.score, now)
                if current:
                    self.dealer.failed(outcome.index, place.key)
                continue
            self.faults.scored(place, outcome.index if current else None, now)
            if current and self.dealer.scored(outcome.index, outcome.score):
                place.done += 1
                if outcome.genome is not None:
                    self.genomes[outcome.index] = outcome.genome

    def _check(self, each: Evaluator, reason: str | None, now: float) -> None:
        if reason and not self._office.crashed(each.address):
            self.progress.note(f"{each.place} is lost, and others take its candidates. {reason}")
            self.faults.remove(each)
            return
        settings = self.admission.run.settings if self.admission.run else self._settings
        limit_s = settings.timeout if each.joins else settings.setup_timeout + 120
        if not reason and now - each.heard_at > limit_s + 3 * PULSE_S:
            # Native code holds Python's lock, so not even the evaluator's watchdog runs.
            reason = "It timed out in native code. If it is slow and not hung, raise --timeout."
        if not reason:
            return
        text = f"The task's process ended. {reason}"
        if not each.joins and each.place.failures:
            self.faults.cannot_start(each, text, now)
        else:
            self.faults.report(each.place, text, now, fatal=True)
            self.faults.remove(each, crashed=True)
