"""A training job's leader. It owns the data, the plan and the checkpoints, and holds no model."""

from pathlib import Path
from typing import Any

from potluck.core.errors import CancelledError, InvalidRequestError
from potluck.core.jobs import JobSpec
from potluck.core.train_settings import TrainSettings, read_settings
from potluck.jobs.channel import LeaderContext
from potluck.jobs.checkpoints import Checkpoints
from potluck.train.leader.board import Board
from potluck.train.leader.history import History
from potluck.train.leader.job import Job
from potluck.train.leader.subject import Subject
from potluck.train.saved_settings import save_settings


def lead(spec: JobSpec, office: LeaderContext) -> dict[str, Any]:
    settings, out = read_settings(spec.settings), Path(spec.out)
    board, checkpoints = Board(office), Checkpoints(out, settings.keep)
    saved = checkpoints.latest()
    if saved is None:
        save_settings(out, settings)
    subject = _open(settings, out, office, board)
    if saved:
        _check_unchanged(saved.record(History).identity, subject.identity, out)
        save_settings(out, settings)
    board.unit = subject.unit
    for note in subject.notes:
        board.note(note)
    job = Job(office, subject, settings, checkpoints, board)
    try:
        job.run(patient=spec.resume)
        final = checkpoints.latest()
        assert final
        subject.export(final)
        board.phase = "done"
    finally:
        job.show(now=True)
    return _result(final.record(History), subject, out)


def _open(settings: TrainSettings, out: Path, office: LeaderContext, board: Board) -> Subject:
    def report(phase: str) -> None:
        if office.stopping:
            raise CancelledError("The job was stopped before its first step.")
        board.phase = phase
        board.show(History(identity={}))

    # Apart, since a task needn't wait for transformers to load.
    if settings.is_task:
        from potluck.train.leader.task import TaskSubject

        return TaskSubject(settings, out, office.may_run_code)
    from potluck.train.leader.language import LanguageSubject

    return LanguageSubject(settings, out, report)


def _check_unchanged(before: dict[str, str], now: dict[str, str], out: Path) -> None:
    for what, value in now.items():
        if before.get(what) != value:
            raise InvalidRequestError(
                f"Can't resume: {what} is not what the checkpoint in {out} was made with. "
                "Put it back, or start again with another --out or with --overwrite."
            )


def _result(history: History, subject: Subject, out: Path) -> dict[str, Any]:
    validation = dict(history.validation)
    return {
        "out": str(out),
        "first_loss": history.first_loss,
        "final_loss": history.final_loss(),
        "validation_loss": validation.get(history.step),
        "nodes": len(history.nodes),
        "node_names": sorted(history.nodes),
        "steps": history.step,
        "rounds": history.rounds,
        subject.unit: history.done,
        "seconds": history.seconds,
        f"{subject.unit}_per_s": history.done / history.seconds,
    }
