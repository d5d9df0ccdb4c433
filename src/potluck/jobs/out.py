"""A job's `--out` folder: who may write there, and how a result arrives whole.

    .potluck-job      the ledger: which files here a job wrote. Nothing else is ever deleted
    checkpoints/      see checkpoints.py
    anything else     the result, or the user's own

A node calls `claim`, so nothing here imports torch.
"""

import itertools
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec.structs import replace

from potluck.core.errors import DiskError, InvalidRequestError
from potluck.core.jobs import LEDGER, JobSpec
from potluck.disk import Versioned, move, read_versioned, replacing

CHECKPOINTS = "checkpoints"
LEDGER_VERSION = 1

_CHECKPOINT = re.compile(r"(\d{6,})-(step|best)-\d+")
_PARTIAL = re.compile(rf"({_CHECKPOINT.pattern}|result)\.partial")
# A folder still counts as empty with these, which come from the system or a half-written ledger.
_CLUTTER = re.compile(r"\.DS_Store|Thumbs\.db|desktop\.ini|lost\+found|\.potluck-job.*")
# A result beside another model's files would be loaded as a mixture of the two.
_MODEL_FILE = re.compile(r"(adapter_)?config\.json|.*\.safetensors(\.index\.json)?")


class _Ledger(Versioned, frozen=True):
    """Which kind of job uses the folder, and which of its files a job wrote."""

    kind: str = ""
    files: tuple[str, ...] = ()
    finished: bool = False  # The files are the result of the job that last claimed the folder.


def claim(spec: JobSpec) -> None:
    """Refuses a folder that the job may not use, or makes it ready. `resume` outranks `overwrite`.

    Overwriting deletes the old checkpoints now, and the old result when there is a new one.
    """
    out = Path(spec.out)
    with writing(out):
        if out.exists() and not out.is_dir():
            raise InvalidRequestError(f"{out} is a file. Give --out a new or empty folder.")
        if out.exists() and os.path.realpath(spec.name) == os.path.realpath(out):
            raise InvalidRequestError(f"{out} is what the job starts from. Choose another --out.")
        out.mkdir(parents=True, exist_ok=True)
        ledger = _read_ledger(out)
        if spec.resume and ledger:
            _check_resumable(spec, out, ledger)
            return
        _check_replaceable(spec, out, ledger)
        for folder in checkpoint_folders(out):
            discard(folder)
        remove_partial(out)
        _write_ledger(out, _Ledger(LEDGER_VERSION, spec.kind, ledger.files if ledger else ()))


def _check_resumable(spec: JobSpec, out: Path, ledger: _Ledger) -> None:
    if ledger.kind not in ("", spec.kind):
        raise InvalidRequestError(
            f"{out} was written by `potluck {ledger.kind}`. Resume it so, or choose another --out."
        )
    if ledger.finished and not any(map(is_resumable, checkpoint_folders(out))):
        raise InvalidRequestError(
            f"{out} holds a result, but no checkpoint to resume from. "
            "Choose another --out, or start again with --overwrite in place of --resume."
        )


def _check_replaceable(spec: JobSpec, out: Path, ledger: _Ledger | None) -> None:
    names = {path.name for path in out.iterdir() if not _CLUTTER.fullmatch(path.name)}
    if ledger and not checkpoint_folders(out):
        names.discard(CHECKPOINTS)  # A job that ended before its first one left nothing to lose.
    foreign = sorted(names - set(ledger.files if ledger else ()))
    if theirs := next(filter(_MODEL_FILE.fullmatch, foreign), None):
        raise InvalidRequestError(
            f"{out} already holds {theirs}, which no job wrote, so not even --overwrite replaces "
            "it. Choose another --out, or move that model away."
        )
    if names and not spec.overwrite:
        remedy = "--overwrite to write beside its files"
        if checkpoint_folders(out):
            remedy = "--resume to continue its job, or --overwrite to start again"
        elif ledger and ledger.files:
            remedy = "--overwrite to replace its result"
        elif spec.resume:
            raise InvalidRequestError(f"{out} holds no job to resume. Check --out.")
        raise InvalidRequestError(
            f"{out} already exists and is not empty. Choose another --out, or add {remedy}."
        )


@contextmanager
def publishing(out: Path, *, last: str) -> Iterator[Path]:
    """The files written in the given folder replace `out`'s result if the block ends well.

    `last` is the file without which the result can't be loaded. The old one goes first and the
    new one comes last, so a kill leaves the old result, the new one or none, but no mixture.
    """
    staging = out / CHECKPOINTS / "result.partial"
    try:
        with writing(out):
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir(parents=True)
            yield staging
            _publish(staging, out, last)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _publish(staging: Path, out: Path, last: str) -> None:
    ledger = _read_ledger(out) or _Ledger(LEDGER_VERSION)
    files = (*sorted(path.name for path in staging.iterdir() if path.name != last), last)
    for file in files:
        with (staging / file).open("rb+") as opened:
            os.fsync(opened.fileno())
        if file not in ledger.files and os.path.lexists(out / file):  # Keep the user's own file.
            others = (out / f"{file}.{number}.kept" for number in itertools.count(1))
            move(out / file, next(path for path in others if not os.path.lexists(path)))
    for file in reversed(ledger.files):
        if Path(file).name == file:  # The ledger may have come with a downloaded folder.
            (out / file).unlink(missing_ok=True)
    _write_ledger(out, replace(ledger, files=files, finished=False))
    for file in files:
        if file == last:
            sync_folder(out)
        move(staging / file, out / file)
    _write_ledger(out, replace(ledger, files=files, finished=True))


def checkpoint_folders(out: Path) -> list[Path]:
    """Lists the finished checkpoints, oldest first."""
    found = (path for path in (out / CHECKPOINTS).glob("*") if _CHECKPOINT.fullmatch(path.name))
    return sorted(found, key=serial)


def is_resumable(checkpoint: Path) -> bool:
    return "-step-" in checkpoint.name


def serial(checkpoint: Path) -> int:
    return int(checkpoint.name.partition("-")[0])


def discard(checkpoint: Path) -> None:
    """Deletes a checkpoint. It is renamed first, so that a kill can't leave half of one."""
    partial = checkpoint.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    shutil.rmtree(move(checkpoint, partial), ignore_errors=True)


def remove_partial(out: Path) -> None:
    """Deletes what a killed job left half written."""
    for path in (out / CHECKPOINTS).glob("*"):
        if _PARTIAL.fullmatch(path.name):
            shutil.rmtree(path, ignore_errors=True)


def sync_folder(folder: Path) -> None:
    """Makes the names in it outlast a power cut. Windows can't, and needn't."""
    if sys.platform != "win32":
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        except OSError:
            pass  # Some network and FUSE file systems refuse, and keep their own order.
        finally:
            os.close(handle)


@contextmanager
def writing(out: Path) -> Iterator[None]:
    """Turns an OSError in the block into an error that names the folder and the next step."""
    try:
        yield
    except OSError as error:
        raise DiskError(
            f"Can't write in {out}: {error.strerror or error}. Free some space or check the "
            "folder's permissions. Finished checkpoints are kept, and --resume continues from them."
        ) from error


def _read_ledger(out: Path) -> _Ledger | None:
    return read_versioned(out / LEDGER, _Ledger, LEDGER_VERSION, "Choose another --out.")


def _write_ledger(out: Path, ledger: _Ledger) -> None:
    with replacing(out / LEDGER) as file:
        file.write(msgspec.json.encode(ledger))
    sync_folder(out)
