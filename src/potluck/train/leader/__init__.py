"""A training job's leader. It owns the data, the plan and the checkpoints, and holds no model.

loop.py runs the job. provisioner.py plans replicas and spawns them into the pool of replicas.py.
steps.py gives them batches as dispatch.py decides, averaging.py ends their rounds, and state.py
saves and restores them. tasks.py hides whether a language model or a task file is trained.
"""

from pathlib import Path
from typing import Any

from potluck.core.errors import CancelledError, InvalidRequestError
from potluck.core.jobs import JobSpec
from potluck.core.train_settings import read_settings
from potluck.jobs.channel import LeaderContext
from potluck.jobs.checkpoints import Checkpoints
from potluck.jobs.status import StatusReporter
from potluck.train.leader.loop import TrainingLoop
from potluck.train.leader.state import History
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

    checkpoints = Checkpoints(out, settings.keep)
    saved = checkpoints.latest()
    if saved is None:
        save_settings(out, settings)
    if settings.is_task:
        task: TrainingTask = FileTask(settings, out, context.may_run_code)
    else:
        task = LanguageModelTask(settings, out, report)
    if saved:  # Settings that don't fit the checkpoint must not replace the saved ones.
        _check_unchanged(saved.record(History).identity, task.identity, out)
        save_settings(out, settings)
    status.unit = task.unit
    for note in task.notes:
        status.note(note)
    loop = TrainingLoop(status, task, settings, checkpoints)
    try:
        loop.run(wait_for_nodes=spec.resume)
        final = checkpoints.latest()
        assert final
        task.export(final)
        status.phase = "done"
    finally:
        loop.publish()
    history = final.record(History)
    return {
        "out": str(out),
        "first_loss": history.first_loss,
        "final_loss": history.final_loss(),
        "validation_loss": dict(history.validation).get(history.step),
        "nodes": len(history.nodes),
        "node_names": sorted(history.nodes),
        "steps": history.step,
        "rounds": history.rounds,
        task.unit: history.done,
        "seconds": history.seconds,
        f"{task.unit}_per_s": history.done / history.seconds,
    }


def _check_unchanged(before: dict[str, str], now: dict[str, str], out: Path) -> None:
    for what, value in now.items():
        if before.get(what) != value:
            raise InvalidRequestError(
                f"Can't resume: {what} is not what the checkpoint in {out} was made with. "
                "Put it back, or start again with another --out or with --overwrite."
            )
