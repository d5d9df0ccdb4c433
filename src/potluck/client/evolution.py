"""The job that `potluck evolve` and `Client.evolve` submit."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

import msgspec

from potluck.core.evolution import Algorithm, EvolveSpec, read_evolve_settings
from potluck.core.jobs import JobSpec
from potluck.jobs.task import read_task


class EvolveOptions(TypedDict, total=False):
    """None leaves a setting to the task's `SETTINGS`, or to its default."""

    generations: int | None
    population: int | None
    seed: int | None
    method: Algorithm | None
    sigma: float | None
    lr: float | None
    weight_decay: float | None
    parents: int | None
    target: float | None
    timeout: float | None
    checkpoint_every: float | None


def evolve_spec(
    task: str | os.PathLike[str],
    out: str | os.PathLike[str],
    options: Mapping[str, Any],
    *,
    resume: bool,
    overwrite: bool,
) -> JobSpec:
    """What can be refused without running the task is refused here, before `out` is touched."""
    if unknown := options.keys() - EvolveOptions.__annotations__.keys():
        raise TypeError(f"evolve() has no option {min(unknown)!r}.")
    given = {name: value for name, value in options.items() if value is not None}
    read_evolve_settings(given)
    path = Path(task).expanduser().absolute()
    read_task(path)
    return JobSpec(
        kind="evolve",
        name=path.name,
        out=str(Path(out).expanduser().absolute()),
        settings=msgspec.to_builtins(EvolveSpec(str(path), given)),
        runs_code=True,
        resume=resume,
        overwrite=overwrite,
    )
