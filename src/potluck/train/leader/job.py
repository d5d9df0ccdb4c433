"""A training job from its first plan to its last checkpoint.

Recovery is the start-up path: with no group left, it goes back to the last checkpoint, plans
for whoever is there, and waits until that is enough.
"""

import math
import time

from msgspec.structs import replace

from potluck.core.errors import CancelledError
from potluck.core.train_settings import TrainSettings
from potluck.jobs.channel import LeaderContext
from potluck.jobs.checkpoints import Checkpoints
from potluck.train.leader import rates, saving
from potluck.train.leader.board import Board
from potluck.train.leader.crew import Crew, Team
from potluck.train.leader.dealing import ENDLESS
from potluck.train.leader.history import History
from potluck.train.leader.rounds import MOST_SPOILT_ROUNDS, Rounds
from potluck.train.leader.staffing import Staffing
from potluck.train.leader.stepping import Stepping, diverged
from potluck.train.leader.subject import Subject
from potluck.train.leader.validating import Validating

_RETURN_S = 8.0  # A node that has just started may not have found its peers yet.
_STRAGGLER_S = 30.0  # A group that loads for longer than this after another joins it later.
_WORTH_REARRANGING_S = 60.0


class Job:
    def __init__(
        self,
        office: LeaderContext,
        subject: Subject,
        settings: TrainSettings,
        checkpoints: Checkpoints,
        board: Board,
    ) -> None:
        self._office, self._subject, self._settings = office, subject, settings
        self._checkpoints, self._board = checkpoints, board
        self._crew = Crew(office, self._meanwhile)
        self._staffing = Staffing(self._crew, subject, settings, board.note)
        self._rounds = Rounds(self._crew, settings.delta_bits, board.note)
        self._exchange_s = 0.0
        self._final_teams: list[Team] = []  # Still shown once they are dismissed.
        self._go_back()

    def run(self, *, patient: bool) -> None:
        """Returns with the result in the latest checkpoint. Unless `patient`, it must fit now."""
        self._await_return()
        ended = self._stepping.finished
        while not ended:
            self._muster(patient)
            patient = True
            if self._stepping.history.step == 0:
                self._validating.run()
            ended = self._advance()
            if not self._crew.active:
                self._go_back()
        self._board.phase = "exporting"
        self.show()
        self._final_teams = self._crew.active
        self._staffing.dismiss_all()

    def show(self, *, now: bool = False) -> None:
        stepping = self._stepping
        self._board.show(
            stepping.history,
            self._crew.teams or self._final_teams,
            stepping.step,
            stepping.steps(),
            stepping.seconds_left,
            now=now,
        )

    def _go_back(self) -> None:
        self._staffing.dismiss_all()
        self._crew.stepped.clear()
        self._saved = self._checkpoints.latest()
        for note in self._checkpoints.notes:
            self._board.note(note)
        history = History(identity=self._subject.identity)
        if self._saved:
            history = self._saved.record(History)
            self._board.note(f"Going on from the checkpoint at step {history.step:,}.")
        self._stepping = Stepping(self._crew, self._subject, self._settings, self._board, history)
        self._averaging = False
        self._saved_s = history.seconds
        self._validating: Validating = Validating(
            self._crew, self._subject, self._stepping, self._board, self._settings.validate_every
        )

    def _meanwhile(self) -> None:
        if self._office.stopping and not self._stepping.unsaved:
            raise CancelledError("The job was stopped. --resume continues it.")
        self.show()

    def _await_return(self) -> None:
        deadline = time.monotonic() + _RETURN_S
        wanted = 0 if self._stepping.finished else self._stepping.history.machines
        while len(self._staffing.usable()) < wanted and time.monotonic() < deadline:
            self._board.phase = "looking for its other nodes"
            self._crew.listen()

    def _review(self) -> None:
        blank = bool(self._saved or self._crew.active)
        self._staffing.review(self._stepping.step, blank=blank)

    def _ready(self) -> list[Team]:
        return [team for team in self._crew.teams if team.built and not team.active]

    def _muster(self, patient: bool) -> None:
        """Leaves every group that is ready with the job's weights."""
        crew, history = self._crew, self._stepping.history
        if not crew.active:
            teams = self._await_teams(patient)
            for team in teams:
                team.active = True
            if self._saved:
                saving.restore(crew, teams, self._saved, history)
            self._averaging = bool(self._saved) and len(teams) > 1
            history.round_step *= self._averaging
        newcomers = self._ready()
        averaging = len(crew.active) + len(newcomers) > 1
        if not history.round_step and (newcomers or averaging != self._averaging):
            self._averaging = averaging
            self._rounds.admit(newcomers)
            for team in newcomers:
                self._board.note(f"{team.name} joined at step {history.step:,}.")
        self._rounds.catch_up()

    def _await_teams(self, patient: bool) -> list[Team]:
        board, deadline, told = self._board, math.inf, False
        while True:
            self._review()
            ready, obstacle = self._ready(), self._staffing.obstacle
            if obstacle and not patient:
                raise obstacle
            if obstacle and not told:  # Its figures change with every plan.
                told = True
                board.note(f"Waiting for nodes. {obstacle}")
            patient = patient or bool(self._crew.teams)
            board.waiting = not self._crew.teams
            board.phase = "waiting for nodes" if board.waiting else "loading"
            if ready and not self._settings.round_steps:
                deadline = min(deadline, time.monotonic() + _STRAGGLER_S)
            if ready and (ready == self._crew.teams or time.monotonic() > deadline):
                return ready
            self._crew.listen()

    def _advance(self) -> bool:
        """Steps, and whatever is due after them. True once the job has ended and is saved."""
        stepping, settings = self._stepping, self._settings
        history = stepping.history
        self._board.phase = "training"
        quota, seconds = self._quota(), (self._averaging and settings.round_time) or math.inf
        made = stepping.run(quota, seconds, self._enough, averaging=self._averaging)
        ending = stepping.finished or stepping.seconds_left <= 0
        if self._averaging:
            history.round_step += made
            if ending or not settings.round_steps or made >= quota:
                self._average(
                    made if settings.round_time else settings.round_steps or quota, last=ending
                )
        leaving = self._staffing.leaving()
        if ending or not (leaving or self._validating.steps_until_due() or history.round_step):
            self._validating.run()
        rearranging = self._rearranging() and not ending
        last_chance = stepping.unsaved and all(team in leaving for team in self._crew.active)
        if self._crew.active and (ending or rearranging or last_chance or self._save_is_due()):
            if not self._save(ending):
                return False
            if rearranging:
                self._board.note(f"Planning again at step {history.step:,}, for a new node.")
                self._staffing.dismiss_all()
            if ending:
                return True
        self._staffing.release(leaving, history.step)
        return False

    def _quota(self) -> int:
        history, settings = self._stepping.history, self._settings
        if not self._averaging:
            return int(min(max(1, self._validating.steps_until_due()), ENDLESS))
        if settings.round_steps:
            return max(0, settings.round_steps - history.round_step)
        if settings.round_time:
            return ENDLESS
        return rates.round_steps(self._stepping.steps(), self._stepping.step_s, self._exchange_s)

    def _enough(self) -> bool:
        """Whether to pause as soon as may be. A stint makes one step at least, unless stopped."""
        self._review()
        if self._office.stopping or any(team.active for team in self._staffing.leaving()):
            return True
        if not any(team.pace.dealt for team in self._crew.active):
            return False
        joining = len(self._crew.active) == 1 and self._ready() and not self._averaging
        out_of_time = self._stepping.seconds_left <= 0
        return bool(joining) or out_of_time or self._save_is_due() or self._rearranging()

    def _rearranging(self) -> bool:
        left_s = self._board.left_s or 0
        return self._staffing.could_rearrange and left_s > _WORTH_REARRANGING_S

    def _save_is_due(self) -> bool:
        overdue = self._stepping.tick() - self._saved_s >= self._settings.checkpoint_every
        # Weights whose last step wasn't finite mustn't push out the checkpoints before them.
        suspect = not self._averaging and any(t.spoilt_in_a_row for t in self._crew.active)
        return self._office.stopping or (overdue and not suspect)

    def _average(self, round_steps: int, *, last: bool) -> None:
        history, started = self._stepping.history, time.monotonic()
        outer = rates.outer_step(self._settings, history.step, self._stepping.steps(), round_steps)
        plain = last or len(self._crew.active) == 1
        self._rounds.average(*(rates.PLAIN if plain else outer), last=last)
        self._exchange_s = time.monotonic() - started
        history.rounds += 1
        history.round_step = 0
        if self._rounds.reckon(history.step) >= min(
            MOST_SPOILT_ROUNDS, history.rounds if last else ENDLESS
        ):
            raise diverged(history.step, self._subject.lr)
        self._rounds.catch_up()

    def _save(self, ending: bool) -> bool:
        stepping, history = self._stepping, self._stepping.history
        self._board.phase = "saving"
        stepping.tick()
        history.machines = len({s.machine for team in self._crew.active for s in team.group.ranks})
        if ending:  # A later --resume has the whole time limit again.
            history = replace(history, limit_from_s=history.seconds)
        exact = self._averaging and self._settings.round_steps is not None and not ending
        if not saving.save(self._crew, self._checkpoints, history, exact=exact):
            return False
        self._saved, self._saved_s = self._checkpoints.latest(), stepping.tick()
        stepping.unsaved = False
        if ending and not stepping.finished:
            self._board.note(
                f"The time limit came at step {history.step:,} of {stepping.steps():,}. "
                "--resume goes on from there."
            )
        if not ending:
            self._meanwhile()
        return True
