"""The jobs that were submitted to a home's node, in HOME/jobs/ID.json."""

import contextlib
import os
import time
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from potluck.core.errors import InvalidRequestError
from potluck.core.jobs import JobSpec, JobView
from potluck.disk import Record

JOB_VERSION = 1


class Stored(Struct, frozen=True):
    spec: JobSpec
    view: JobView


class JobStore:
    def __init__(self, home: Path) -> None:
        self.folder = home / "jobs"

    def read(self) -> list[Stored]:
        """Oldest first. Those that hadn't ended are paused, until a node takes them up."""
        found = []
        for path in self.folder.glob("*.json"):
            with contextlib.suppress(InvalidRequestError):  # A newer Potluck's is left alone.
                if (stored := self._record(path.stem).read()) and stored.view.id == path.stem:
                    found.append(replace(stored, view=paused(stored.view)))
        return sorted(found, key=lambda stored: stored.view.started_at)

    def write(self, stored: Stored) -> None:
        self._record(stored.view.id).write(stored)

    def cancel(self, stored: Stored) -> JobView:
        """For a job that isn't running."""
        if not stored.view.ended:
            stored = replace(stored, view=cancelled(stored.view))
            self.write(stored)
        return stored.view

    def forget(self, id: str) -> None:
        with contextlib.suppress(OSError):
            self._record(id).path.unlink()

    def _record(self, id: str) -> Record[Stored]:
        return Record(self.folder / f"{id}.json", Stored, JOB_VERSION, private=True)


def paused(view: JobView) -> JobView:
    if view.ended:
        return view
    status = replace(view.status, phase="paused", rate=0.0, left_s=None)
    return replace(view, state="waiting", status=status)


def cancelled(view: JobView) -> JobView:
    return replace(view, state="cancelled", ended_at=time.time())


def real_out(spec: JobSpec) -> str:
    """The same for every spelling of a folder."""
    return os.path.normcase(os.path.realpath(spec.out))
