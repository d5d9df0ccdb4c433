"""A job is training or evolution that a cluster does in the background."""

from collections.abc import Collection
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from potluck.core.errors import Failure, JobNotFoundError
from potluck.core.options import Flag

LEDGER = ".potluck-job"  # The file that marks a folder as a job's `--out`.
CHECKPOINT_RECORD = "record.json"
MODEL_CONFIGS = ("config.json", "adapter_config.json")  # A result has one, which is written last.

NODES = Flag("Work only on these nodes.", "A,B", "all", repeatable=False)

Kind = Literal["train", "evolve"]
JobState = Literal["running", "waiting", "done", "failed", "cancelled"]


class JobSpec(Struct, frozen=True, kw_only=True):
    """A job as it is submitted."""

    kind: Kind
    name: str  # The model or the task file, for people to read.
    out: str  # An absolute path on the submitting machine.
    settings: dict[str, Any]  # Opaque to nodes. Its paths are absolute.
    runs_code: bool = False  # It brings a task file, so other nodes need `--allow-code`.
    resume: bool = False
    overwrite: bool = False
    cwd: str | None = None  # The working directory of its processes on the submitting machine.


class Share(Struct, frozen=True):
    """One worker's part in a job."""

    node: str  # Its name.
    device: str
    role: str  # Such as "layers 0-14 of group 1".
    done: int = 0  # In the status's unit.
    rate: float = 0.0  # In that unit per second.


class Status(Struct, frozen=True, kw_only=True):
    """A job's progress, as its leader publishes it."""

    phase: str = "starting"
    step: int = 0  # Optimiser steps, or generations.
    steps: int = 0
    unit: str = "tokens"
    rate: float = 0.0
    left_s: float | None = None
    curves: dict[str, list[tuple[int, float]]] = {}  # By name: steps and finite values.
    shares: tuple[Share, ...] = ()
    notes: tuple[str, ...] = ()  # For the user, oldest first: the plan, who was left out and why.

    def thinned(self, points: int) -> "Status":
        """Each curve keeps its ends, and at most that many points in all."""

        def thin(curve: list[tuple[int, float]]) -> list[tuple[int, float]]:
            if len(curve) <= points:
                return curve
            return [curve[i * (len(curve) - 1) // (points - 1)] for i in range(points)]

        return replace(self, curves={name: thin(curve) for name, curve in self.curves.items()})


class JobView(Struct, frozen=True, kw_only=True):
    """A job as clients see it, with its result or error once it has ended."""

    id: str
    kind: Kind
    name: str
    out: str
    submitter: str  # The name of the node that leads it.
    state: JobState
    started_at: float
    ended_at: float | None = None
    status: Status = Status()
    result: dict[str, Any] | None = None  # What `--json` prints last.
    error: Failure | None = None

    @property
    def ended(self) -> bool:
        return self.state not in ("running", "waiting")


def node_names(given: Any) -> Any:
    """Takes the text of --nodes apart. Other values are left to be validated."""
    if not isinstance(given, str):
        return given
    names = tuple(filter(None, map(str.strip, given.split(","))))
    return () if given.strip().lower() == "all" else names or (given,)


def is_unopened_checkpoint(files: Collection[str]) -> bool:
    """Whether a folder with these files is a checkpoint that lacks a model's files so far."""
    is_checkpoint = CHECKPOINT_RECORD in files and "index.json" in files
    return is_checkpoint and not any(config in files for config in MODEL_CONFIGS)


def no_such_job(id: str) -> JobNotFoundError:
    return JobNotFoundError(
        f"There is no job {id[:80]!r}, or its node is out of reach. `potluck jobs` lists them."
    )
