"""What a node remembers of the cluster's deployments across a restart."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import TypeVar

from msgspec import Struct, field

from potluck.cluster.roster import KnownMember, StoredRoster, day_of
from potluck.cluster.state import Deployment, ModelRef, Version
from potluck.core.errors import DiskError
from potluck.core.plan import LoadOptions
from potluck.disk import Record
from potluck.threads import ThreadPool

CONTEXTS_VERSION = 1
DEPLOYMENTS_VERSION = 1
ROSTER_VERSION = 1
_CLOSE_TIMEOUT_S = 10.0  # A disk that has hung must not keep the node from stopping.

T = TypeVar("T")

log = logging.getLogger(__name__)


class _StoredDeployment(Struct, frozen=True):
    """A deployment without its placements, as orders.json holds it.

    An unload is kept until all know of it: a member that was away would bring the model back.
    """

    model: ModelRef
    version: Version = field(name="stamp")
    options: LoadOptions
    wanted: bool
    pinned: bool
    draft: ModelRef | None


class DeploymentStore:
    """Keeps the deployments, the roster and each model's last context in the node's home.

    One thread writes the files, so writes are in order and the event loop never waits for the
    disk. A value that is replaced before its write has begun is never written.
    """

    def __init__(self, home: Path, *, restore: bool) -> None:
        self._restore = restore
        self._contexts_file = Record(home / "contexts.json", dict[str, int], CONTEXTS_VERSION)
        self._file = Record(home / "orders.json", list[_StoredDeployment], DEPLOYMENTS_VERSION)
        self.contexts = self._contexts_file.read(keep_damaged=True) or {}  # By model key.
        self._roster_file = Record(home / "roster.json", StoredRoster, ROSTER_VERSION)
        self._stored = (self._file.read(keep_damaged=True) or []) if restore else []
        self.restored = [
            Deployment(s.model, s.version, s.options, s.wanted, s.pinned, s.draft)
            for s in self._stored
        ]
        self._stored_roster = self._roster_file.read(keep_damaged=True)
        # Without a roster, as after an upgrade, any member may have missed the stored unloads.
        unloads = frozenset(each.model.key for each in self._stored if not each.wanted)
        unknown = {"": KnownMember("", day_of(time.time()), loads=unloads)} if unloads else {}
        self.roster = self._stored_roster or StoredRoster(unknown)
        self._writer = ThreadPool("persistence", threads=1, backlog=1)
        self._lock = threading.Lock()
        self._unwritten: dict[Path, Callable[[], None]] = {}  # If it has any, a write is queued.
        self._last_write: Future[None] | None = None

    def save(self, deployments: Sequence[Deployment]) -> None:
        # A context that only a request asked for is not remembered.
        wanted = (d for d in deployments if d.wanted and d.pinned)
        asked = {d.model.key: size for d in wanted if (size := d.options.constraints.context)}
        forgotten = self.contexts.keys() & {
            d.model.key for d in deployments if d.options.forgets_context
        }
        if forgotten or not asked.items() <= self.contexts.items():
            self.contexts.update(asked)
            for key in forgotten:
                del self.contexts[key]
            self._write_soon(self._contexts_file, dict(self.contexts))
        stored = [
            _StoredDeployment(d.model, d.version, d.options, d.wanted, d.pinned, d.draft)
            for d in deployments
        ]
        if self._restore and stored != self._stored:
            self._stored = stored
            self._write_soon(self._file, stored)

    def save_roster(self, roster: StoredRoster) -> None:
        if roster != self._stored_roster:
            self._stored_roster = roster
            self._write_soon(self._roster_file, roster)

    def forget_context(self, key: str) -> None:
        if self.contexts.pop(key, None):
            self._write_soon(self._contexts_file, dict(self.contexts))

    async def flush(self) -> None:
        """Returns once all that has been saved so far is on disk, or has failed with a warning."""
        if self._last_write and not self._last_write.done():
            await asyncio.shield(asyncio.wrap_future(self._last_write))

    def close(self) -> None:
        self._writer.drain(_CLOSE_TIMEOUT_S)

    def _write_soon(self, file: Record[T], value: T) -> None:
        with self._lock:
            if not self._unwritten:
                self._last_write = self._writer.submit(self._write_all)
            self._unwritten[file.path] = partial(file.write, value)

    def _write_all(self) -> None:
        with self._lock:
            writes, self._unwritten = self._unwritten, {}
        for write in writes.values():
            try:
                write()
            except DiskError as error:
                log.warning("%s", error)
