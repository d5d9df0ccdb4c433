"""A training job's spec, from what a caller says and what an earlier run of it was told."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from potluck.client.defaults import whole_name
from potluck.core.errors import InvalidRequestError
from potluck.core.jobs import JobSpec
from potluck.core.train_settings import read_settings
from potluck.jobs.task import read_task
from potluck.train.saved_settings import load_settings

# To give one of a pair on resuming replaces the other too.
_RIVALS = (("steps", "epochs"), ("round_steps", "round_time"))


def training_spec(
    out: str | os.PathLike[str], given: Mapping[str, Any], *, resume: bool, overwrite: bool
) -> JobSpec:
    """None in `given` is the same as leaving that setting out."""
    folder = Path(out).expanduser().absolute()
    said = {name: value for name, value in given.items() if value is not None}
    for name in said.keys() & {"model", "tokenizer"}:
        said[name] = whole_name(said[name])
    if "data" in said:
        said["data"] = str(Path(said["data"]).expanduser().absolute())
    if isinstance(targets := said.get("lora_targets"), str):
        said["lora_targets"] = targets.replace(",", " ").split()
    earlier = load_settings(folder) if resume else {}
    for rivals in _RIVALS:
        if said.keys() & rivals:
            earlier |= dict.fromkeys(rivals)
    if "model" not in earlier | said:
        raise InvalidRequestError(
            f"{folder} holds no training job to resume. Check --out, or name a model and --data."
            if resume
            else "Name a model to train, such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    settings = read_settings(earlier | said)
    if settings.is_task:
        read_task(Path(settings.model))
    elif settings.data and not os.path.lexists(settings.data):
        raise InvalidRequestError(f"There is no file {settings.data}. Check --data.")
    return JobSpec(
        kind="train",
        name=settings.model,
        out=str(folder),
        settings=msgspec.to_builtins(settings),
        runs_code=settings.is_task,
        resume=resume,
        overwrite=overwrite,
    )
