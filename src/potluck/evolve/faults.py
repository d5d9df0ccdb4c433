"""What a task's failures lead to: a note, a place left out, or the end of the job."""

from potluck.core.errors import PotluckError
from potluck.evolve.crew import Crew, Evaluator, Place
from potluck.evolve.dealing import Dealer
from potluck.evolve.progress import Progress
from potluck.jobs.task import TaskError

_MOST_IN_A_ROW = 5  # Failures of one place, on what others can score.
_BARREN_GENERATIONS = 5
_BARREN_S = 10.0  # Past this, failures are slow, and fewer of them are waited for.


class Faults:
    def __init__(self, crew: Crew, dealer: Dealer, progress: Progress) -> None:
        self._crew, self._dealer, self._progress = crew, dealer, progress
        self.latest = ""
        self._fatal = False
        self._stricken: set[Place] = set()  # They have lost a process since their last score.
        self._given_up = 0  # Since the last score.
        self._scored_at: float | None = None
        self._first_failure_at: float | None = None

    def report(self, place: Place, text: str, now: float, *, fatal: bool = False) -> None:
        """A place is named once for each kind of failure. A `fatal` one cost it a process."""
        place.failures += 1
        self._fatal = fatal
        if fatal:
            self._stricken.add(place)
        self.latest = f"On {place}: {text}"
        self._first_failure_at = self._first_failure_at or now
        self._progress.note(self.latest, kind=f"{place} {text.splitlines()[0][:60]}")

    def scored(self, place: Place, index: int | None, now: float) -> None:
        """The index is None for a score that came too late."""
        place.proven, place.failures = True, 0
        self._given_up, self._scored_at = 0, now
        self._stricken.discard(place)
        keys = [] if index is None else self._dealer.failures.get(index, [])
        # By the time that a crash or a hang is known, its candidate is mostly scored already.
        for other in self._stricken.union(self._crew.places[key] for key in keys):
            if other.failures >= _MOST_IN_A_ROW:
                why = f"The task keeps failing there, while it works on {place}."
                self.leave_out(other, TaskError(why), now)

    def given_up(self, count: int, population: int, now: float) -> None:
        """Raises once there is no sense in going on."""
        self._given_up += count
        if now - (self._scored_at or self._first_failure_at or now) <= _BARREN_S:
            most = _BARREN_GENERATIONS * (population + 1)
        elif self._scored_at is None:
            most = 1 if self._fatal else 3
        else:  # One bad seed can fail a whole generation, and that alone shouldn't end the job.
            most = 8 if self._fatal else max(16, population + 2)
        if self._given_up >= most:
            raise self.barren()

    def barren(self) -> TaskError:
        cause = self.latest or "fitness() returned minus infinity."
        return TaskError(f"The task gives no scores. {cause}")

    def remove(self, evaluator: Evaluator, *, crashed: bool = False) -> None:
        """Its place gets another, unless it is left out."""
        self._crew.stop_worker(evaluator)
        if evaluator.joins:
            self._dealer.remove(evaluator.hand, crashed=crashed)

    def leave_out(self, place: Place, trouble: PotluckError, now: float) -> None:
        for each in self._crew.at(place):
            self.remove(each)
        self._crew.rest(place, trouble, now)
        if not self._crew.hopeless():  # Or the job's error is about to say it.
            self._progress.note(f"{place} is left out. {trouble}")

    def cannot_start(self, evaluator: Evaluator, text: str, now: float) -> None:
        place = evaluator.place
        if len(self._crew.at(place)) == 1:
            self.leave_out(place, TaskError(f"On {place}: {text}"), now)
        else:
            self.remove(evaluator)
            self._crew.pause(place, now)
            self._progress.note(f"{place} works with fewer cores. {text}")
