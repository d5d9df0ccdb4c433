"""The settings that a job was last started with, kept so that `--resume` needs none repeated.

Clients read this too, so nothing here imports torch.
"""

from pathlib import Path
from typing import Any

import msgspec

from potluck.core.train_settings import TrainSettings
from potluck.disk import Versioned, read_versioned, replacing
from potluck.jobs.out import CHECKPOINTS, writing

SETTINGS_VERSION = 1
_FILE = Path(CHECKPOINTS, "settings.json")


class _SavedSettings(Versioned, frozen=True):
    """The content of settings.json."""

    settings: dict[str, Any]


def save_settings(out: Path, settings: TrainSettings) -> None:
    text = msgspec.json.encode(_SavedSettings(SETTINGS_VERSION, msgspec.to_builtins(settings)))
    with writing(out):
        (out / CHECKPOINTS).mkdir(parents=True, exist_ok=True)
        with replacing(out / _FILE) as file:
            file.write(msgspec.json.format(text) + b"\n")


def load_settings(out: Path) -> dict[str, Any]:
    remedy = "Delete it, and give the job's flags again."
    found = read_versioned(out / _FILE, _SavedSettings, SETTINGS_VERSION, remedy)
    return found.settings if found else {}
