"""Makes a checkpoint a model, by adding to its folder the files that a result has.

A job doesn't write them itself, since that would add a copy of the weights to every checkpoint.
"""

import tempfile
from pathlib import Path
from typing import Any

from potluck.core.errors import BadModelError, DiskError, PotluckError
from potluck.core.jobs import LEDGER, MODEL_CONFIGS
from potluck.core.train_settings import read_settings
from potluck.disk import move
from potluck.jobs.checkpoints import Checkpoint
from potluck.train.leader.state import History
from potluck.train.leader.tasks import export_model, fingerprint, open_model
from potluck.train.saved_settings import load_settings


def open_checkpoint(folder: Path) -> None:
    try:
        _add_model(folder)
    except (OSError, PotluckError) as error:
        if not folder.exists():
            raise BadModelError(
                f"The job has just deleted {folder}. Name a newer checkpoint, or raise --keep."
            ) from None
        if isinstance(error, PotluckError):
            raise type(error)(f"Can't use the checkpoint {folder}. {error}") from error
        raise DiskError(
            f"Can't write the model's files in {folder}: {error.strerror}. Free some space, or "
            "copy the folder to where you may write."
        ) from error


def _add_model(folder: Path) -> None:
    checkpoint = Checkpoint.at(folder)
    if not checkpoint or not checkpoint.is_intact():
        raise BadModelError("It is damaged. Name another.")
    # The job's own file is the newer, if the base model was moved before the job resumed.
    saved = load_settings(folder.parent.parent) or checkpoint.record(dict[str, Any]).get("settings")
    if not saved or (settings := read_settings(saved)).is_task:
        raise BadModelError(
            "It isn't a language model's, or isn't in its job's --out. Those of task files and of "
            "evolution can only be resumed."
        )
    base = open_model(settings, lambda _: None)
    if fingerprint(base) != checkpoint.record(History).identity["the model"]:
        raise BadModelError(f"{settings.model} has changed since it was trained. Put it back.")
    with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as scratch:
        export_model(base, settings, checkpoint, Path(scratch), {})
        # The folder is a model once it has a configuration, so that comes last.
        for file in sorted(Path(scratch).iterdir(), key=lambda each: each.name in MODEL_CONFIGS):
            if file.is_file() and file.name != LEDGER and not (folder / file.name).exists():
                move(file, folder / file.name)
