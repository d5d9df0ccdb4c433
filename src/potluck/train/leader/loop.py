"""A training job from its first plan to its last checkpoint."""

import math
import time

import msgspec
from msgspec.structs import replace

from potluck.core.errors import CancelledError
from potluck.core.jobs import Share, Status
from potluck.core.train_settings import TrainSettings
from potluck.jobs.checkpoints import Checkpoints
from potluck.jobs.nodes import absent
from potluck.jobs.status import StatusReporter
from potluck.train.leader import averaging, best, state
from potluck.train.leader.averaging import MAX_NON_FINITE_ROUNDS, Averager
from potluck.train.leader.dispatch import UNLIMITED
from potluck.train.leader.provisioner import Provisioner
from potluck.train.leader.replicas import ReplicaPool, ReplicaState
from potluck.train.leader.state import History
from potluck.train.leader.steps import StepRunner, Validator, diverged
from potluck.train.leader.tasks import TrainingTask

_DISCOVERY_S = 8.0  # A node that has just started may not have found its peers yet.
_STRAGGLER_S = 30.0  # A replica that loads for this much longer than another joins later.
_MIN_LEFT_TO_REPLAN_S = 60.0  # Nearer the end, saving and loading again would cost too much.


class TrainingLoop:
    """Activates the replicas that are ready, runs an inner loop of steps on them, and does what is
    due after it: averaging, validating, saving and planning again. It repeats that to the end.

    Recovery is the start-up path. With no replica left, it rolls back to the last checkpoint, plans
    for the nodes that are there, and waits until they are enough.
    """

    def __init__(
        self,
        status: StatusReporter,
        task: TrainingTask,
        settings: TrainSettings,
        checkpoints: Checkpoints,
    ) -> None:
        self._context, self._task, self._settings = status.context, task, settings
        self._checkpoints, self._status = checkpoints, status
        self._pool = ReplicaPool(status, self._on_poll)
        self._provisioner = Provisioner(self._pool, task, settings)
        self._averager = Averager(self._pool, settings.delta_bits)
        self._exchange_s = 0.0
        self._left_s: float | None = None  # As it was last published.
        self._final_replicas: list[ReplicaState] = []  # They are shown after they have stopped.
        self._roll_back()

    def run(self, *, wait_for_nodes: bool) -> None:
        """Returns with the result in the latest checkpoint.

        Without `wait_for_nodes`, it raises if the job doesn't fit on the nodes that are there now.
        """
        self._await_previous_nodes()
        ended = self._runner.finished
        while not ended:
            self._activate_replicas(wait_for_nodes)
            wait_for_nodes = True
            if self._runner.history.step == 0:
                self._validator.run()
            ended = self._advance()
            if not self._pool.active:
                self._roll_back()
        self._status.phase = "exporting"
        self.publish()
        self._final_replicas = self._pool.active
        self._provisioner.stop_all()

    def publish(self) -> None:
        runner, history = self._runner, self._runner.history
        step, steps = runner.step, runner.total_steps()
        rate, self._left_s = 0.0, None
        if not self._status.waiting and (steps_per_s := self._status.rate("steps")) > 0:
            rate = self._status.rate("done")
            self._left_s = max(0.0, min(runner.seconds_left, (steps - step) / steps_per_s))
        curves = {"loss": history.losses.points(step), "validation": list(history.validation)}
        progress = Status(
            step=step,
            steps=steps,
            rate=rate,
            left_s=self._left_s,
            curves={name: points for name, points in curves.items() if points},
            shares=_shares(self._pool.replicas or self._final_replicas),
        )
        self._status.publish(progress)

    def _roll_back(self) -> None:
        """Goes to the last checkpoint, or to the start if there is none."""
        self._provisioner.stop_all()
        self._pool.stepped.clear()
        self._saved = self._checkpoints.latest()
        for note in self._checkpoints.notes:
            self._status.note(note)
        history = History(identity=self._task.identity)
        if self._saved:
            history = self._saved.record(History)
            self._status.note(f"Going on from the checkpoint at step {history.step:,}.")
        history.settings = msgspec.to_builtins(self._settings)
        self._runner = StepRunner(self._pool, self._task, self._settings, history)
        self._averaging = False
        self._saved_s = history.seconds
        self._validator: Validator = Validator(self._pool, self._task, self._runner, self._settings)

    def _on_poll(self) -> None:
        if self._context.stopping and not self._runner.unsaved:
            raise CancelledError("The job was stopped. --resume continues it.")
        if self._status.is_due:
            self.publish()

    def _await_previous_nodes(self) -> None:
        deadline = time.monotonic() + _DISCOVERY_S
        names, wanted = self._settings.nodes, self._runner.history.machines

        def lacking() -> bool:
            if names:
                return bool(absent(names, self._status))
            return len(self._provisioner.usable_nodes()) < wanted

        while not self._runner.finished and lacking() and time.monotonic() < deadline:
            self._status.phase = "looking for its other nodes"
            self._pool.poll()

    def _provision(self) -> None:
        blank = bool(self._saved or self._pool.active)
        self._provisioner.reconcile(self._runner.step, blank=blank)

    def _activate_replicas(self, wait_for_nodes: bool) -> None:
        """Gives the job's weights to every replica that is ready. Newcomers join between rounds."""
        pool, history = self._pool, self._runner.history
        if not pool.active:
            replicas = self._await_replicas(wait_for_nodes)
            for replica in replicas:
                replica.active = True
            if self._saved:
                state.restore(pool, replicas, self._saved, history)
            self._averaging = bool(self._saved) and len(replicas) > 1 and not pool.sync
            if not self._averaging:
                history.round_step = 0
        newcomers = pool.ready
        should_average = len(pool.active) + len(newcomers) > 1
        if not history.round_step and (newcomers or should_average != self._averaging):
            self._averaging = should_average
            self._averager.admit(newcomers)
            for replica in newcomers:
                self._status.note(f"{replica.name} joined at step {history.step:,}.")
        self._averager.sync_stale()

    def _await_replicas(self, wait_for_nodes: bool) -> list[ReplicaState]:
        pool, status, deadline, noted = self._pool, self._status, math.inf, False
        while True:
            self._provision()
            ready, obstacle = pool.ready, self._provisioner.obstacle
            if obstacle and not wait_for_nodes:
                raise obstacle
            if obstacle and not noted:  # Its figures change with every plan, so it is noted once.
                noted = True
                status.note(f"Waiting for nodes. {obstacle}")
            wait_for_nodes = wait_for_nodes or bool(pool.replicas)
            status.waiting = not pool.replicas
            status.phase = "waiting for nodes" if status.waiting else "loading"
            if ready and not self._settings.round_steps:
                deadline = min(deadline, time.monotonic() + _STRAGGLER_S)
            if ready and (ready == pool.replicas or time.monotonic() > deadline):
                return ready
            pool.poll()

    def _advance(self) -> bool:
        """Runs one inner loop and whatever is due after it. True once the job has ended, saved."""
        runner, settings, history = self._runner, self._settings, self._runner.history
        self._status.phase = "training"
        quota, seconds = self._quota(), (self._averaging and settings.round_time) or math.inf
        made = runner.run(quota, seconds, self._should_pause, averaging=self._averaging)
        ending = runner.finished or runner.seconds_left <= 0
        if self._averaging:
            history.round_step += made
            if ending or not settings.round_steps or made >= quota:
                length = made if settings.round_time else settings.round_steps or quota
                self._end_round(length, last=ending)
        leaving = self._provisioner.leaving()
        if ending or not (leaving or self._validator.steps_until_due() or history.round_step):
            self._validator.run()
            best.note_rise(history, self._status, ending=ending)
        replanning = self._should_replan() and not ending
        last_chance = runner.unsaved and all(replica in leaving for replica in self._pool.active)
        if self._pool.active and (ending or replanning or last_chance or self._save_is_due()):
            if not self._save(ending):
                self._save_if_best()
                return False
            if replanning:
                self._status.note(f"Planning again at step {history.step:,}, for a new node.")
                self._provisioner.stop_all()
            if ending:
                return True
        self._save_if_best()
        self._provisioner.release(leaving, history.step)
        return False

    def _quota(self) -> int:
        """How many steps the next inner loop should make."""
        runner, settings = self._runner, self._settings
        if not self._averaging:
            return int(min(max(1, self._validator.steps_until_due()), UNLIMITED))
        if self._pool.sync:
            return 1
        if settings.round_steps:
            return max(0, settings.round_steps - runner.history.round_step)
        if settings.round_time:
            return UNLIMITED
        return averaging.round_steps(runner.total_steps(), runner.step_s, self._exchange_s)

    def _should_pause(self) -> bool:
        """Whether to end the inner loop early. It makes a step first, unless a node is stopping."""
        self._provision()
        if self._context.stopping or any(each.active for each in self._provisioner.leaving()):
            return True
        if not any(replica.pace.dispatched for replica in self._pool.active):
            return False
        joining = len(self._pool.active) == 1 and self._pool.ready and not self._averaging
        out_of_time = self._runner.seconds_left <= 0
        return bool(joining) or out_of_time or self._save_is_due() or self._should_replan()

    def _should_replan(self) -> bool:
        return self._provisioner.could_replan and (self._left_s or 0) > _MIN_LEFT_TO_REPLAN_S

    def _save_is_due(self) -> bool:
        overdue = self._runner.tick() - self._saved_s >= self._settings.checkpoint_every
        # Weights whose last step wasn't finite mustn't push out the checkpoints before them.
        suspect = not self._averaging and any(r.non_finite_streak for r in self._pool.active)
        return self._context.stopping or (overdue and not suspect)

    def _end_round(self, length: int, *, last: bool) -> None:
        history, started = self._runner.history, time.monotonic()
        outer = averaging.PLAIN_AVERAGE
        if not last and len(self._pool.active) != 1:
            steps = self._runner.total_steps()
            outer = averaging.outer_step(self._settings, history.step, steps, length)
        self._averager.average(*outer, last=last)
        self._exchange_s = time.monotonic() - started
        history.rounds += 1
        history.round_step = 0
        # A job with fewer rounds than the limit has diverged too if none of them was finite.
        limit = min(MAX_NON_FINITE_ROUNDS, history.rounds) if last else MAX_NON_FINITE_ROUNDS
        if self._averager.close_round(history.step) >= limit:
            raise diverged(history.step, self._task.lr)
        self._averager.sync_stale()

    def _save_if_best(self) -> None:
        history = self._runner.history
        while self._pool.active and best.is_unsaved_best(history, self._checkpoints):
            self._status.phase, started = "saving", time.monotonic()
            state.save(self._pool, self._checkpoints, history, self._task.files, resumable=False)
            self._validator.took_s += time.monotonic() - started

    def _save(self, ending: bool) -> bool:
        runner, history = self._runner, self._runner.history
        self._status.phase = "saving"
        runner.tick()
        history.machines = len({each for replica in self._pool.active for each in replica.machines})
        if ending:  # A later --resume has the whole time limit again.
            history = replace(history, limit_from_s=history.seconds)
        exact = self._averaging and self._settings.round_steps is not None and not ending
        if not state.save(self._pool, self._checkpoints, history, self._task.files, exact=exact):
            return False
        self._saved, self._saved_s = self._checkpoints.latest(), runner.tick()
        runner.unsaved = False
        if ending and not runner.finished:
            self._status.note(
                f"The time limit came at step {history.step:,} of {runner.total_steps():,}. "
                "--resume goes on from there."
            )
        if not ending:
            self._on_poll()
        return True


def _shares(replicas: list[ReplicaState]) -> tuple[Share, ...]:
    shares = []
    for number, replica in enumerate(replicas, 1):
        rate = replica.last_done / replica.pace.step_s if replica.pace.step_s else 0.0
        is_pipeline = len(replica.nodes) > 1
        for node, rank in zip(replica.nodes, replica.plan.ranks, strict=True):
            first, end = rank.layers
            role = f"layers {first}-{end - 1}" if is_pipeline else "the whole model"
            if len(replicas) > 1:
                role += f" of replica {number}" if is_pipeline else f", as replica {number}"
            shares.append(Share(node, rank.device, role, replica.done, rate))
    return tuple(shares)
