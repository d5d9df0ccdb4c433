"""The loss on held-out rows, which the groups share out: at the start, the end and now and then."""

import math
import time

from potluck.train import protocol
from potluck.train.leader.board import Board
from potluck.train.leader.crew import Crew, Team
from potluck.train.leader.stepping import Stepping
from potluck.train.leader.subject import Subject

_TIMES = 10
_WORK_PER_VALIDATION = 10


class Validating:
    def __init__(
        self, crew: Crew, subject: Subject, stepping: Stepping, board: Board, every: int | None
    ) -> None:
        self._crew, self._subject, self._stepping = crew, subject, stepping
        self._board, self._every = board, every
        self._took_s = 0.0

    def steps_until_due(self) -> float:
        stepping, history = self._stepping, self._stepping.history
        if not self._subject.validates:
            return math.inf
        affordable = _WORK_PER_VALIDATION * self._took_s / (stepping.step_s or math.inf)
        gap = self._every or math.ceil(max(stepping.steps() / _TIMES, affordable))
        return max(0, history.validated_at + gap - history.step)

    def run(self) -> None:
        history, teams = self._stepping.history, self._crew.active
        done = any(step == history.step for step, _ in history.validation[-1:])
        if done or not self._subject.validates or not teams or self._crew.office.stopping:
            return
        self._board.phase, started = "validating", time.monotonic()
        parts = map(protocol.Evaluate, self._subject.validation(len(teams)))
        questions: dict[Team, protocol.Order] = dict(zip(teams, parts, strict=False))
        answers = self._crew.ask(questions)
        if len(answers) < len(questions):
            self.run()  # A group was lost with its rows.
            return
        sums = [a for seats in answers.values() for a in seats if isinstance(a, protocol.Evaluated)]
        loss = sum(each.total for each in sums) / max(sum(each.counted for each in sums), 1)
        if math.isfinite(loss):
            history.validation.append((history.step, loss))
        history.validated_at, self._took_s = history.step, time.monotonic() - started
