"""A training job's leader. It owns the data, the plan and the checkpoints, and holds no model.

loop.py runs the job. provisioner.py plans replicas and spawns them into the pool of replicas.py.
steps.py gives them batches as dispatch.py decides, averaging.py ends their rounds, and state.py
saves and restores them. tasks.py hides whether a language model or a task file is trained.
best.py chooses the result, and opening.py makes any checkpoint a model.
"""

from pathlib import Path
from typing import Any

from potluck.core.errors import CancelledError, InvalidRequestError
from potluck.core.jobs import JobSpec
from potluck.core.train_settings import read_settings
from potluck.jobs.channel import LeaderContext
from potluck.jobs.checkpoints import Checkpoint, Checkpoints
from potluck.jobs.status import StatusReporter
from potluck.train.leader import best
from potluck.train.leader.loop import TrainingLoop
from potluck.train.leader.state import METRICS, History, validation_loss
from potluck.train.leader.tasks import FileTask, LanguageModelTask, TrainingTask
from potluck.train.saved_settings import save_settings


def lead(spec: JobSpec, context: LeaderContext) -> dict[str, Any]:
    settings, out = read_settings(spec.settings), Path(spec.out)
    status = StatusReporter(context, unit="tokens", window_s=120.0, max_notes=1000)

    def report(phase: str) -> None:
        if context.stopping:
            raise CancelledError("The job was stopped before its first step.")
        status.phase = phase
        if status.is_due:
            status.publish()

    checkpoints = Checkpoints(out, settings.keep, validation_loss)
    saved = checkpoints.latest() or checkpoints.best()
    if saved is None:
        save_settings(out, settings)
    resumed = saved.record(History).identity if saved else {}
    if settings.is_task:
        task: TrainingTask = FileTask(settings, out, context.may_run_code)
    else:
        task = LanguageModelTask(settings, out, report, resumed)
    if saved:  # Settings that don't fit the checkpoint must not replace the saved ones.
        _check_unchanged(resumed, task.identity, out)
        save_settings(out, settings)
    status.unit = task.unit
    for note in task.notes:
        status.note(note)
    loop = TrainingLoop(status, task, settings, checkpoints)
    try:
        loop.run(wait_for_nodes=spec.resume)
        final = checkpoints.latest()
        assert final
        history, chosen = final.record(History), best.choose(checkpoints, final, status)
        result = _summary(history, chosen, task.unit)
        task.export(chosen, {METRICS: history.metrics(**result)})
        status.phase = "done"
    finally:
        loop.publish()
    return {"out": str(out), **result}


def _summary(history: History, chosen: Checkpoint, unit: str) -> dict[str, Any]:
    loss = validation_loss(chosen)
    return {
        "first_loss": history.first_loss,
        "final_loss": history.final_loss(),
        "validation_loss": loss,
        "best_step": None if loss is None else chosen.step,
        "last_validation_loss": history.validation_loss,
        "nodes": len(history.nodes),
        "node_names": sorted(history.nodes),
        "steps": history.step,
        "rounds": history.rounds,
        unit: history.done,
        "seconds": history.seconds,
        f"{unit}_per_s": history.done / history.seconds,
    }


def _check_unchanged(before: dict[str, str], now: dict[str, str], out: Path) -> None:
    for what, value in now.items():
        if before.get(what) != value:
            raise InvalidRequestError(
                f"Can't resume: {what} is not what the checkpoint in {out} was made with. "
                "Put it back, or start again with another --out or with --overwrite."
            )
