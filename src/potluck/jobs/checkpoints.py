"""A job's checkpoints: OUT/checkpoints/SERIAL-step-STEP/, of safetensors files and JSON.

- A checkpoint is written under another name, synced, then renamed: it exists whole or not at all.
- Older ones are deleted only after that. The highest serial is the latest, whatever its step.
- Its index has every file's digest, so damage is found before any of it is used.
- The one with the lowest loss is never deleted. If it was saved only for that, it is called
  SERIAL-best-STEP, and lacks what resuming needs.
"""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec
import torch
from safetensors import safe_open

from potluck.core.errors import InvalidRequestError
from potluck.core.jobs import CHECKPOINT_RECORD
from potluck.disk import Versioned, move, read_versioned
from potluck.jobs import out as folders
from potluck.jobs.pytorch import pack

CHECKPOINT_VERSION = 1
_INDEX = "index.json"

T = TypeVar("T")


class _Index(Versioned, frozen=True):
    """A checkpoint's table of contents, which is written last."""

    step: int
    digests: dict[str, str]  # SHA-256, by file.
    tensors: dict[str, str]  # The file that holds each tensor.


class Checkpoint:
    """One checkpoint: named tensors, which are read on demand, and one JSON record."""

    def __init__(self, folder: Path, index: _Index) -> None:
        self.step = index.step
        self.folder = folder
        self._index = index

    @classmethod
    def at(cls, folder: Path) -> "Checkpoint | None":
        index = read_versioned(folder / _INDEX, _Index, CHECKPOINT_VERSION)
        return cls(folder, index) if index else None

    def is_intact(self) -> bool:
        digests = self._index.digests
        present = {path.name for path in self.folder.glob("*") if path.is_file()}
        if not set(self._index.tensors.values()) <= digests.keys() <= present:
            return False
        try:
            for name, digest in digests.items():
                with (self.folder / name).open("rb") as file:
                    if hashlib.file_digest(file, "sha256").hexdigest() != digest:
                        return False
        except OSError:
            return False
        return True

    def record(self, kind: type[T]) -> T:
        try:
            return msgspec.json.decode((self.folder / CHECKPOINT_RECORD).read_bytes(), type=kind)
        except (OSError, msgspec.DecodeError) as error:
            raise InvalidRequestError(
                f"{self.folder} is not a checkpoint of this kind of job: {error}. "
                "Choose another --out, or start again with --overwrite."
            ) from error

    def names(self) -> list[str]:
        return list(self._index.tensors)

    def tensor(self, name: str) -> torch.Tensor:
        with safe_open(self.folder / self._index.tensors[name], "pt") as file:
            tensor: torch.Tensor = file.get_tensor(name)
            return tensor.clone()  # A view would keep the file mapped after its deletion.


class CheckpointWriter:
    """Fills a checkpoint that is being written. It is for one thread."""

    def __init__(self, out: Path, folder: Path, step: int) -> None:
        self._out = out
        self._folder = folder
        self._index = _Index(CHECKPOINT_VERSION, step, {}, {})

    def add(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Writes the tensors now. That copies them in memory, so pass a few at a time."""
        assert self._index.tensors.keys().isdisjoint(tensors)
        file = f"{len(self._index.digests):05}.safetensors"
        self.write(file, pack(tensors))
        self._index.tensors.update(dict.fromkeys(tensors, file))

    def record(self, value: object) -> None:
        """Stores anything that msgspec can write as JSON. NaN and infinity become null."""
        self.write(CHECKPOINT_RECORD, msgspec.json.encode(value))

    def _finish(self) -> None:
        self.write(_INDEX, msgspec.json.encode(self._index))
        folders.sync_folder(self._folder)

    def write(self, name: str, data: bytes) -> None:
        with folders.writing(self._out), (self._folder / name).open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        self._index.digests[name] = hashlib.sha256(data).hexdigest()


class Checkpoints:
    """The checkpoints of one `--out` folder, of which the last `keep` and the best are kept."""

    def __init__(
        self, out: Path, keep: int = 3, loss: Callable[[Checkpoint], float | None] = lambda _: None
    ) -> None:
        assert keep > 0
        self.notes: list[str] = []  # They tell the user which checkpoints were damaged.
        self._out = out
        self._keep = keep
        self._loss = loss
        self._losses: dict[Path, float | None] = {}
        self._intact: dict[Path, bool] = {}  # Each checkpoint is verified at most once.

    @contextmanager
    def writing(self, step: int, *, resumable: bool = True) -> Iterator[CheckpointWriter]:
        """If the block raises, nothing has changed."""
        with folders.writing(self._out):
            folders.remove_partial(self._out)
            serial = max(map(folders.serial, folders.checkpoint_folders(self._out)), default=0) + 1
            name = f"{serial:06}-{'step' if resumable else 'best'}-{step}"
            folder = self._out / folders.CHECKPOINTS / name
            partial = folder.with_suffix(".partial")
            partial.mkdir(parents=True)
        try:
            writer = CheckpointWriter(self._out, partial, step)
            yield writer
            with folders.writing(self._out):
                writer._finish()
                move(partial, folder)
                folders.sync_folder(folder.parent)
                folders.sync_folder(self._out)
                self._intact[folder] = True
                self._prune()
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def latest(self) -> Checkpoint | None:
        """Finds the newest intact checkpoint, if there are any. Raises if all are damaged."""
        found = list(filter(folders.is_resumable, folders.checkpoint_folders(self._out)))
        for folder in reversed(found):
            if checkpoint := self._verified(folder, "an earlier checkpoint"):
                return checkpoint
        if found:
            raise InvalidRequestError(
                f"Every checkpoint in {found[0].parent} is damaged. "
                "Restore one from a copy, or start again with --overwrite."
            )
        return None

    def best(self) -> Checkpoint | None:
        """Finds the intact checkpoint with the lowest loss, and the newest of several such."""
        ranked = []
        for folder in folders.checkpoint_folders(self._out):
            if folder not in self._losses:
                self._losses[folder], checkpoint = None, Checkpoint.at(folder)
                with suppress(InvalidRequestError):  # Its record is damaged.
                    self._losses[folder] = self._loss(checkpoint) if checkpoint else None
            if (loss := self._losses[folder]) is not None:
                ranked.append((loss, -folders.serial(folder), folder))
        verified = (self._verified(folder, "the next best") for *_, folder in sorted(ranked))
        return next(filter(None, verified), None)

    def _verified(self, folder: Path, substitute: str) -> Checkpoint | None:
        checkpoint = Checkpoint.at(folder)
        if folder not in self._intact:
            self._intact[folder] = checkpoint is not None and checkpoint.is_intact()
            if not self._intact[folder]:
                self.notes.append(f"{folder} is damaged, so {substitute} is used.")
        return checkpoint if self._intact[folder] else None

    def _prune(self) -> None:
        found, best = folders.checkpoint_folders(self._out), self.best()
        usable = [f for f in found if folders.is_resumable(f) and self._intact.get(f, True)]
        for folder in found:
            if folder not in usable[-self._keep :] and not (best and folder == best.folder):
                # On Windows, one that is being run can't be deleted until a later time.
                with suppress(PermissionError):
                    folders.discard(folder)
