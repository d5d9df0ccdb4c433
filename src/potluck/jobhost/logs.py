"""What a job's processes print on this node, in HOME/jobs/ID.log."""

import contextlib
import threading
import time
from pathlib import Path

from potluck.core.units import MIB

_MOST_BYTES = 2 * MIB  # Then it becomes ID.log.1, in place of the one before.
_MOST_FILES = 40


class Logs:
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
