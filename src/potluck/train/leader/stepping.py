"""Dealing batches to the crew, and booking what comes of them."""

import math
import time
from collections.abc import Callable

from potluck.core.errors import PotluckError
from potluck.core.train_settings import TrainSettings
from potluck.train import protocol
from potluck.train.leader import rates
from potluck.train.leader.board import Board
from potluck.train.leader.crew import Crew, Team
from potluck.train.leader.dealing import ENDLESS, Stint
from potluck.train.leader.history import History
from potluck.train.leader.subject import Subject

_MOST_SKIPPED_STEPS = 10


def diverged(step: int, lr: float) -> PotluckError:
    return PotluckError(
        f"The loss was no longer a finite number at step {step:,}, with a learning rate of {lr:g}. "
        "Lower --lr, or try --precision fp32. --resume goes on from the last checkpoint."
    )


class Stepping:
    """Of one run from a checkpoint or from the start. It ends when every group is lost."""

    def __init__(
        self, crew: Crew, subject: Subject, settings: TrainSettings, board: Board, history: History
    ) -> None:
        self.history = history
        self.unsaved = False
        self._crew, self._subject, self._settings, self._board = crew, subject, settings, board
        self._started_at: float | None = None  # When `history.seconds` would have been 0.

    @property
    def step(self) -> int:
        return self.history.step + self._furthest(lambda team: team.pace.dealt - team.pace.pending)

    @property
    def step_s(self) -> float | None:
        """Of the fastest group."""
        return min(filter(None, (team.pace.step_s for team in self._crew.active)), default=None)

    @property
    def finished(self) -> bool:
        return self.steps_left() == 0

    @property
    def seconds_left(self) -> float:
        used_s = self.tick() - self.history.limit_from_s
        return (self._settings.time_limit or math.inf) - used_s

    def tick(self) -> float:
        if self._started_at is not None:
            self.history.seconds = time.monotonic() - self._started_at
        return self.history.seconds

    def steps_left(self) -> int:
        """Beyond those dealt. Towards an end in the data, it is an estimate."""
        left = math.inf
        if self._subject.steps:
            left = self._subject.steps - self._dealt_step()
        if self._subject.end:
            times = [team.pace.step_s or 0.0 for team in self._crew.active]
            even = self._settings.round_steps or not all(times)
            batches = len(times) if even else sum(min(times) / each for each in times)
            left = min(left, math.ceil(self._batches_left() / max(batches, 1)))
        return int(max(left, 0))

    def steps(self) -> int:
        return self._dealt_step() + self.steps_left()

    def run(
        self, quota: int, seconds: float, enough: Callable[[], bool], *, averaging: bool
    ) -> int:
        """One stint. Gives the steps that it made."""
        crew, history = self._crew, self.history
        now = time.monotonic()
        if self._started_at is None:
            self._started_at = now - history.seconds
            self._board.mark(history.seconds, history.step, history.done)
        if history.warmup is None:
            history.warmup = rates.usual_warmup(self._settings, self.steps())
        most = self._subject.steps - history.step if self._subject.steps else ENDLESS
        lockstep = not averaging or self._settings.round_steps is not None
        stint = Stint(min(quota, most), most, now + seconds, lockstep)
        while teams := crew.active:
            stint.closing = stint.closing or not self._batches_left() or enough()
            due = stint.due([team.pace for team in teams], time.monotonic())
            if due:
                self._deal([team for team in teams if team.pace in due])
            elif any(team.pace.pending for team in teams):
                crew.listen()
                self._book(averaging)
            else:
                break
        made = self._furthest(lambda team: team.pace.dealt)
        history.step += made
        for team in teams:
            team.pace.dealt = 0
        return made

    def _deal(self, teams: list[Team]) -> None:
        subject, history, settings = self._subject, self.history, self._settings
        step = max(self._dealt_step(), *(history.step + team.pace.dealt + 1 for team in teams))
        done = max(
            (step - 1) / (subject.steps or math.inf), history.position / (subject.end or math.inf)
        )
        warmup = (history.warmup or 0) if settings.warmup is None else settings.warmup
        lr = subject.lr * rates.decay(settings.schedule, done, warmup / max(self.steps(), 1))
        self.unsaved = True
        for team in teams[: self._batches_left()]:
            self._crew.tell(team, protocol.Step(subject.batch(history.position), lr, warmup))
            history.position += subject.stride
            team.pace.deal(time.monotonic())
            team.steps.append(step)

    def _book(self, averaging: bool) -> None:
        history = self.history
        while self._crew.stepped:
            team, report = self._crew.stepped.pop(0)
            step = team.steps.popleft()
            team.pace.finish(time.monotonic(), report.seconds)
            team.batch = report.done
            team.done += report.done
            history.done += report.done
            history.nodes += [n for n in dict.fromkeys(team.nodes) if n not in history.nodes]
            self._board.mark(self.tick(), self.step, history.done)
            if report.loss is not None:
                history.add_loss(step, report.loss, max(report.counted, 1))
                team.counted += report.counted
                team.spoilt_in_a_row *= averaging
            elif averaging:
                team.spoilt = team.pace.resting = True
            else:
                self._skip(team, step)

    def _skip(self, team: Team, step: int) -> None:
        team.spoilt_in_a_row += 1
        if team.spoilt_in_a_row >= min(_MOST_SKIPPED_STEPS, self.steps() / 2):
            raise diverged(step, self._subject.lr)
        self._board.note("A step whose loss or gradient wasn't finite was skipped.")

    def _batches_left(self) -> int:
        if self._subject.end is None:
            return ENDLESS
        return max(0, math.ceil((self._subject.end - self.history.position) / self._subject.stride))

    def _dealt_step(self) -> int:
        return self.history.step + self._furthest(lambda team: team.pace.dealt)

    def _furthest(self, count: Callable[[Team], int]) -> int:
        return max(map(count, self._crew.active), default=0)
