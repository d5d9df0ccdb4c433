"""What the user is shown of a job."""

import math
import time
from collections import deque
from collections.abc import Sequence

from potluck.core.jobs import Share, Status
from potluck.jobs.channel import LeaderContext
from potluck.train.leader.crew import Team
from potluck.train.leader.history import History

_PUBLISH_EVERY_S = 0.25
_RATE_OVER_S = 120.0
_MOST_NOTES = 1000


class Board:
    def __init__(self, office: LeaderContext) -> None:
        self.phase = "starting"
        self.waiting = False
        self.unit = "tokens"
        self.left_s: float | None = None
        self._office = office
        self._notes: dict[str, None] = {}
        self._marks: deque[tuple[float, int, int]] = deque()  # Seconds, steps and units done.
        self._shown = (-math.inf, "")

    def note(self, text: str) -> None:
        """Each is said once."""
        if len(self._notes) < _MOST_NOTES:
            self._notes[text] = None

    def mark(self, seconds: float, step: int, done: int) -> None:
        """After each step. `seconds` counts the pauses for averaging, saving and validating."""
        marks = self._marks
        if marks and seconds < marks[-1][0]:  # It went back to a checkpoint.
            marks.clear()
        if len(marks) > 1 and marks[-1][0] - marks[-2][0] < _PUBLISH_EVERY_S:
            marks.pop()
        marks.append((seconds, step, done))
        while len(marks) > 10 and seconds - marks[1][0] > _RATE_OVER_S:
            marks.popleft()

    def show(
        self,
        history: History,
        teams: Sequence[Team] = (),
        step: int = 0,
        steps: int = 0,
        limit_s: float = math.inf,
        *,
        now: bool = False,
    ) -> None:
        shown_at, phase = self._shown
        if not now and phase == self.phase and time.monotonic() - shown_at < _PUBLISH_EVERY_S:
            return
        self._shown = time.monotonic(), self.phase
        rate, self.left_s = 0.0, None
        if self._marks and not self.waiting:
            seconds, made, done = (
                b - a for a, b in zip(self._marks[0], self._marks[-1], strict=True)
            )
            if seconds > 0 and made > 0:
                rate = done / seconds
                self.left_s = max(0.0, min(limit_s, (steps - step) * seconds / made))
        curves = {"loss": history.losses.points(step), "validation": list(history.validation)}
        status = Status(
            phase=self.phase,
            step=step,
            steps=steps,
            unit=self.unit,
            rate=rate,
            left_s=self.left_s,
            curves={name: points for name, points in curves.items() if points},
            shares=tuple(_shares(teams)),
            notes=tuple(self._notes),
        )
        self._office.publish(status, waiting=self.waiting)


def _shares(teams: Sequence[Team]) -> list[Share]:
    shares = []
    for number, team in enumerate(teams, 1):
        rate = team.batch / team.pace.step_s if team.pace.step_s else 0.0
        for node, seat in zip(team.nodes, team.group.ranks, strict=True):
            first, end = seat.layers
            role = f"layers {first}-{end - 1}" if len(team.nodes) > 1 else "the whole model"
            if len(teams) > 1:
                role += f" of group {number}" if len(team.nodes) > 1 else f", as group {number}"
            shares.append(Share(node, seat.device, role, team.done, rate))
    return shares
