"""The files in HOME/jobs: each job's record, and its log."""

import contextlib
import logging
import os
import threading
import time
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from potluck.core.errors import BusyError, DiskError, InvalidRequestError
from potluck.core.jobs import JobSpec, JobView
from potluck.core.units import MIB
from potluck.disk import Record
from potluck.threads import ThreadPool, in_thread

JOB_VERSION = 1
_CLOSE_TIMEOUT_S = 10.0  # A disk that has hung must not keep the node from stopping.
_MAX_LOG_BYTES = 2 * MIB  # A longer log becomes ID.log.1, in place of the one before.
_MAX_LOG_FILES = 40

log = logging.getLogger(__name__)


class JobRecord(Struct, frozen=True):
    """What is stored of a job: enough to list it and to resume it."""

    spec: JobSpec
    view: JobView


class JobStore:
    """The jobs that were submitted to a home's node, in HOME/jobs/ID.json.

    A node's changes go through one thread, so they reach the disk in order and the event loop
    never waits for it. `read` and `cancel` block, and also serve commands while no node runs.
    """

    def __init__(self, home: Path) -> None:
        self.folder = home / "jobs"
        self.logs = JobLogs(self.folder)
        self._writer = ThreadPool("job-store", threads=1, backlog=4096)

    def read(self) -> list[JobRecord]:
        """Oldest first. Those that hadn't ended are paused, until a node resumes them."""
        found = []
        for path in self.folder.glob("*.json"):
            try:
                record = self._file(path.stem).read(keep_damaged=True)
            except InvalidRequestError as error:  # A newer Potluck's is left alone.
                log.warning("%s", error)
                continue
            if record and record.view.id == path.stem:
                found.append(replace(record, view=paused(record.view)))
        return sorted(found, key=lambda record: record.view.started_at)

    def cancel(self, record: JobRecord) -> JobView:
        """Cancels a job that isn't running."""
        if not record.view.ended:
            record = replace(record, view=cancelled(record.view))
            self._write(record)
        return record.view

    async def create(self, record: JobRecord) -> None:
        """Returns once a new job's record is on disk. If it raises, none is left there."""
        try:
            await in_thread(lambda: self._write(record), self._writer)
        except BaseException:
            self.delete(record.view.id)
            raise

    def save(self, record: JobRecord) -> None:
        """Queues a write. If that fails it is logged, and the job goes on."""

        def write() -> None:
            try:
                self._write(record)
            except DiskError as error:
                log.warning("%s", error)

        if not self._writer.post(write):
            log.warning("Job %s isn't saved: the disk of %s has hung.", record.view.id, self.folder)

    def delete(self, id: str) -> None:
        def unlink() -> None:
            with contextlib.suppress(OSError):
                self._file(id).path.unlink()

        self._writer.post(unlink)

    async def flush(self) -> None:
        """Returns once the changes queued so far are on disk, or have failed with a warning."""
        with contextlib.suppress(BusyError):
            await in_thread(lambda: None, self._writer)

    def close(self) -> None:
        self._writer.drain(_CLOSE_TIMEOUT_S)

    def _write(self, record: JobRecord) -> None:
        self._file(record.view.id).write(record)

    def _file(self, id: str) -> Record[JobRecord]:
        return Record(self.folder / f"{id}.json", JobRecord, JOB_VERSION, private=True)


def paused(view: JobView) -> JobView:
    if view.ended:
        return view
    status = replace(view.status, phase="paused", rate=0.0, left_s=None)
    return replace(view, state="waiting", status=status)


def cancelled(view: JobView) -> JobView:
    return replace(view, state="cancelled", ended_at=time.time())


def real_out(spec: JobSpec) -> str:
    """The job's output folder, in a form that is the same for every spelling of it."""
    return os.path.normcase(os.path.realpath(spec.out))


class JobLogs:
    """What a job's processes print on this node, in HOME/jobs/ID.log.

    The threads that read their stderr write it. A full disk loses lines, and stops no job.
    """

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
                full = file.tell() > _MAX_LOG_BYTES
            if full:
                path.replace(path.with_suffix(".log.1"))

    def _make_room(self) -> None:
        self._folder.mkdir(exist_ok=True)
        files = sorted(self._folder.glob("*.log*"), key=lambda path: path.stat().st_mtime)
        for path in files[:-_MAX_LOG_FILES]:
            path.unlink()
