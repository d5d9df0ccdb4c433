"""Running training steps and validation on the replicas, and recording their results."""

import math
import time
from collections.abc import Callable
from itertools import accumulate, pairwise

from potluck.core.errors import PotluckError
from potluck.core.train_settings import Schedule, TrainSettings
from potluck.train import protocol
from potluck.train.leader.dispatch import UNLIMITED, InnerLoop
from potluck.train.leader.replicas import ReplicaPool, ReplicaState
from potluck.train.leader.state import History
from potluck.train.leader.tasks import TrainingTask
from potluck.train.planner.replicas import divide_rows

_MAX_SKIPPED_STEPS = 10
_VALIDATIONS = 10  # In a whole job, by default.
_WORK_PER_VALIDATION = 10  # Training should take at least this many times as long as validating.


class StepRunner:
    """Sends batches to the active replicas, and keeps the history of their steps.

    One runner lasts from a checkpoint, or the start, until every replica is lost. `history.step`
    moves only at the end of an inner loop, but the position in the data moves with each batch that
    is sent. A lost replica's rows are therefore not sent again until the next epoch.
    """

    def __init__(
        self, pool: ReplicaPool, task: TrainingTask, settings: TrainSettings, history: History
    ) -> None:
        self.history = history
        self.unsaved = False
        self._pool, self._task, self._settings = pool, task, settings
        self._started_at: float | None = None  # When `history.seconds` would have been 0.

    @property
    def step(self) -> int:
        """The furthest step that any replica has finished."""
        finished = (each.pace.dispatched - each.pace.pending for each in self._pool.active)
        return self.history.step + max(finished, default=0)

    @property
    def step_s(self) -> float | None:
        """The step time of the fastest replica."""
        return min(filter(None, (each.pace.step_s for each in self._pool.active)), default=None)

    @property
    def finished(self) -> bool:
        return self._steps_left() == 0

    @property
    def seconds_left(self) -> float:
        """What is left of the time limit."""
        used_s = self.tick() - self.history.limit_from_s
        return (self._settings.time_limit or math.inf) - used_s

    def tick(self) -> float:
        """Updates and returns the job's running time, which includes its pauses."""
        if self._started_at is not None:
            self.history.seconds = time.monotonic() - self._started_at
        return self.history.seconds

    def total_steps(self) -> int:
        return self._dispatched_step() + self._steps_left()

    def run(
        self, quota: int, seconds: float, should_pause: Callable[[], bool], *, averaging: bool
    ) -> int:
        """Runs one inner loop, and returns how many steps it made."""
        history, now = self.history, time.monotonic()
        if self._started_at is None:
            self._started_at = now - history.seconds
            self._sample_progress()
        if history.warmup is None:
            history.warmup = _default_warmup(self._settings, self.total_steps())
        limit = self._task.steps - history.step if self._task.steps else UNLIMITED
        lockstep = not averaging or self._pool.sync or self._settings.round_steps is not None
        loop = InnerLoop(min(quota, limit), limit, now + seconds, lockstep)
        while replicas := self._pool.active:
            loop.closing = loop.closing or not self._batches_left() or should_pause()
            if due := loop.due([replica.pace for replica in replicas], time.monotonic()):
                self._dispatch([replica for replica in replicas if replica.pace in due], averaging)
            elif any(replica.pace.pending for replica in replicas):
                self._pool.poll()
                while self._pool.stepped:
                    self._record(*self._pool.stepped.pop(0), averaging)
            else:
                break
        made = self._dispatched_step() - history.step
        history.step += made
        for replica in replicas:
            replica.pace.dispatched = 0
        return made

    def _dispatch(self, replicas: list[ReplicaState], averaging: bool) -> None:
        task, history, settings = self._task, self.history, self._settings
        next_steps = (history.step + replica.pace.dispatched + 1 for replica in replicas)
        step = max(self._dispatched_step(), *next_steps)
        done = max((step - 1) / (task.steps or math.inf), history.position / (task.end or math.inf))
        warmup = (history.warmup or 0) if settings.warmup is None else settings.warmup
        lr = task.lr * _decay(settings.schedule, done, warmup / max(self.total_steps(), 1))
        self.unsaved = True
        if sync := averaging and self._pool.sync:
            batches = self._divide(self._next_batch(), replicas)
        else:
            batches = [self._next_batch() for _ in replicas[: self._batches_left()]]
        for replica, batch in zip(replicas, batches, strict=False):
            self._pool.broadcast(replica, protocol.Step(batch, lr, warmup, sync))
            replica.pace.dispatch(time.monotonic())
            replica.steps.append(step)

    def _next_batch(self) -> bytes:
        batch = self._task.batch(self.history.position)
        self.history.position += self._task.stride
        return batch

    def _divide(self, batch: bytes, replicas: list[ReplicaState]) -> list[bytes]:
        assert isinstance(self._task.spec, protocol.ModelSpec)
        rows = protocol.unpack_rows(batch, self._task.spec.workload.length)
        counts = divide_rows(len(rows), [replica.plan for replica in replicas])
        edges = pairwise(accumulate(counts, initial=0))
        return [protocol.pack_rows(rows[first:end]) for first, end in edges]

    def _record(self, replica: ReplicaState, report: protocol.Stepped, averaging: bool) -> None:
        history, step = self.history, replica.steps.popleft()
        replica.pace.finish(time.monotonic(), report.seconds)
        replica.last_done = report.done
        replica.done += report.done
        history.done += report.done
        history.nodes += [n for n in dict.fromkeys(replica.nodes) if n not in history.nodes]
        self._sample_progress()
        if report.loss is not None:
            history.add_loss(step, report.loss, max(report.counted, 1))
            if averaging:
                replica.counted += report.counted
            else:
                replica.non_finite_streak = 0
        elif averaging:
            replica.non_finite = replica.pace.paused = True
        else:
            replica.non_finite_streak += 1
            if replica.non_finite_streak >= min(_MAX_SKIPPED_STEPS, self.total_steps() / 2):
                raise diverged(step, self._task.lr)
            self._pool.status.note("A step whose loss or gradient wasn't finite was skipped.")

    def _sample_progress(self) -> None:
        self._pool.status.sample(self.tick(), {"steps": self.step, "done": self.history.done})

    def _dispatched_step(self) -> int:
        dispatched = (replica.pace.dispatched for replica in self._pool.active)
        return self.history.step + max(dispatched, default=0)

    def _steps_left(self) -> int:
        """The steps that are yet to be sent. For a job that ends with its data, it estimates."""
        left = math.inf
        if self._task.steps:
            left = self._task.steps - self._dispatched_step()
        if self._task.end:
            times = [replica.pace.step_s or 0.0 for replica in self._pool.active]
            even = self._settings.round_steps or not all(times)
            batches_per_step = len(times) if even else sum(min(times) / each for each in times)
            if self._pool.sync:
                batches_per_step = 1
            left = min(left, math.ceil(self._batches_left() / max(batches_per_step, 1)))
        return int(max(left, 0))

    def _batches_left(self) -> int:
        if self._task.end is None:
            return UNLIMITED
        return max(0, math.ceil((self._task.end - self.history.position) / self._task.stride))


class Validator:
    """Measures the loss on held-out rows, which are divided among the active replicas."""

    def __init__(
        self, pool: ReplicaPool, task: TrainingTask, runner: StepRunner, settings: TrainSettings
    ) -> None:
        self._pool, self._task, self._runner, self._every = (
            pool,
            task,
            runner,
            settings.validate_every,
        )
        self.took_s = 0.0  # The last validation, and saving its weights if they were the best.

    def steps_until_due(self) -> float:
        runner, history = self._runner, self._runner.history
        if not self._task.validates:
            return math.inf
        affordable = _WORK_PER_VALIDATION * self.took_s / (runner.step_s or math.inf)
        interval = self._every or math.ceil(max(runner.total_steps() / _VALIDATIONS, affordable))
        return max(0, history.validated_at + interval - history.step)

    def run(self) -> None:
        history, replicas = self._runner.history, self._pool.active
        done = any(step == history.step for step, _ in history.validation[-1:])
        if done or not self._task.validates or not replicas or self._pool.context.stopping:
            return
        self._pool.status.phase, started = "validating", time.monotonic()
        commands = map(protocol.Evaluate, self._task.validation(len(replicas)))
        asked = dict(zip(replicas, commands, strict=False))
        responses = self._pool.call(asked).values()
        if len(responses) < len(asked):
            self.run()  # A replica was lost with its rows.
            return
        sums = [r for ranks in responses for r in ranks if isinstance(r, protocol.Evaluated)]
        loss = sum(each.total for each in sums) / max(sum(each.counted for each in sums), 1)
        if math.isfinite(loss):
            history.validation.append((history.step, loss))
        history.validated_at, self.took_s = history.step, time.monotonic() - started


def diverged(step: int, lr: float) -> PotluckError:
    return PotluckError(
        f"The loss was no longer a finite number at step {step:,}, with a learning rate of {lr:g}. "
        "Lower --lr, or try --precision fp32. --resume goes on from the last checkpoint."
    )


def _default_warmup(settings: TrainSettings, steps: int) -> int:
    return min(steps // (10 if settings.from_scratch else 20), 500)


def _decay(schedule: Schedule, done: float, warmup: float) -> float:
    """The learning rate's factor. `done` and `warmup` are fractions of the whole job."""
    done = (done - warmup) / (1 - warmup) if done > warmup else 0.0
    if schedule == "cosine":
        return (1 + math.cos(math.pi * done)) / 2
    return 1 - done if schedule == "linear" else 1.0
