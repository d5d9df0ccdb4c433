"""The jobs that were submitted to a home's node, in HOME/jobs/ID.json."""

import contextlib
import os
import threading
import time
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from potluck.core.errors import InvalidRequestError
from potluck.core.jobs import JobSpec, JobView
from potluck.core.units import MIB
from potluck.disk import Record

JOB_VERSION = 1


class JobRecord(Struct, frozen=True):
    spec: JobSpec
    view: JobView


class JobStore:
    def __init__(self, home: Path) -> None:
        self.folder = home / "jobs"

    def read(self) -> list[JobRecord]:
        """Oldest first. Those that hadn't ended are paused, until a node takes them up."""
        found = []
        for path in self.folder.glob("*.json"):
            with contextlib.suppress(InvalidRequestError):  # A newer Potluck's is left alone.
                if (stored := self._record(path.stem).read()) and stored.view.id == path.stem:
                    found.append(replace(stored, view=paused(stored.view)))
        return sorted(found, key=lambda stored: stored.view.started_at)

    def write(self, stored: JobRecord) -> None:
        self._record(stored.view.id).write(stored)

    def cancel(self, stored: JobRecord) -> JobView:
        """For a job that isn't running."""
        if not stored.view.ended:
            stored = replace(stored, view=cancelled(stored.view))
            self.write(stored)
        return stored.view

    def forget(self, id: str) -> None:
        with contextlib.suppress(OSError):
            self._record(id).path.unlink()

    def _record(self, id: str) -> Record[JobRecord]:
        return Record(self.folder / f"{id}.json", JobRecord, JOB_VERSION, private=True)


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


# JOINED: What a job's processes print on this node, in HOME/jobs/ID.log.

_MOST_BYTES = 2 * MIB  # Then it becomes ID.log.1, in place of the one before.
_MOST_FILES = 40


class JobLogs:
    """A full disk loses lines, and stops no job."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.Lock()

    def path(self, job: str) -> Path:
        return self._folder / f"{job}.log"

    def write(self, job: str, source: str, line: str) -> None:
        path = self.path(job)
        with self._lock, contextlib.suppress(OSError):
            if not path.exists():
                self._make_room()
            with path.open("a", encoding="utf-8") as file:
                file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {source}: {line}\n")
                full = file.tell() > _MOST_BYTES
            if full:
                path.replace(path.with_suffix(".log.1"))

    def _make_room(self) -> None:
        self._folder.mkdir(exist_ok=True)
        files = sorted(self._folder.glob("*.log*"), key=lambda path: path.stat().st_mtime)
        for path in files[:-_MOST_FILES]:
            path.unlink()
