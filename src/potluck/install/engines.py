"""Installing the best engine that works here.

A candidate is fetched into a folder of its own and tested there. Only then is the record switched
to it, so a failure or a kill at any moment leaves the engine in use as it was.
"""

import os
import secrets
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import filelock
from msgspec import Struct

from potluck.core.errors import DiskError, InvalidRequestError, PotluckError, UnavailableError
from potluck.disk import write_versioned
from potluck.engine.installation import adding_a_gpu
from potluck.ggml import location
from potluck.install.gpus import GGML_NAMES, Backend, Gpus, find_gpus
from potluck.install.selftest import SelfTest, self_test
from potluck.install.sources import Source, fetch, locate, sources

Report = Callable[[str], None]


class Engine(Struct, frozen=True):
    """An engine that has passed its self-test."""

    version: str
    folder: str
    origin: str
    test: SelfTest


def current_engine() -> Engine:
    folder, origin = location.find_engine() or (location.library_folder(), "")
    try:
        return Engine(location.PIN, str(folder), origin, self_test(folder))
    except PotluckError as error:
        raise UnavailableError(
            f"The engine in {folder} doesn't work. {error} `potluck engine install` replaces it."
        ) from error


def install_missing_engine(report: Report) -> None:
    report("Potluck needs an engine, which is a build of libllama, and gets one now.")
    report(f"The engine is {install_engine(None, report)[0].origin}")


def install_engine(
    asked: Backend | None, report: Report, *, prebuilt: bool = True
) -> tuple[Engine, bool]:
    """The engine in use afterwards, and whether it is a new one."""
    if step := adding_a_gpu():
        raise InvalidRequestError(f"This installation's engine is part of its package. {step}")
    if os.environ.get(location.PATH_VARIABLE):
        raise InvalidRequestError(
            f"{location.PATH_VARIABLE} names the engine, so no other would be used. Unset it first."
        )
    root = location.engines_folder()
    try:
        root.mkdir(exist_ok=True)
        lock = filelock.FileLock(root / "install.lock")
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            report("Waiting for another `potluck engine install` to end.")
            lock.acquire()
        try:
            return _install(asked or _asked_before_an_upgrade(), report, prebuilt)
        finally:
            lock.release()
    except OSError as error:
        raise DiskError(
            f"Can't write in {root}: {error.strerror}. Check the free space, and run `potluck "
            "engine install` as the user who installed Potluck."
        ) from error


def _asked_before_an_upgrade() -> Backend | None:
    earlier = location.read_record()
    asked = earlier.asked if earlier and earlier.pin != location.PIN else None
    return next((each for each in GGML_NAMES if each == asked), None)


def _install(asked: Backend | None, report: Report, prebuilt: bool) -> tuple[Engine, bool]:
    gpus, current, failures = find_gpus(), None, []
    with suppress(PotluckError):
        current = current_engine()
    (log := location.engines_folder() / "install.log").unlink(missing_ok=True)
    for source in sources([asked] if asked else gpus.backends(), gpus, prebuilt=prebuilt):
        if current and prebuilt and _serves(current.test, source.backend, exactly=bool(asked)):
            return current, False
        try:
            link = locate(source)
            report(f"Trying {source.origin}." if link else _compiling(source))
            return _switch_to(source, link, log, asked, _reason(source, asked, gpus)), True
        except PotluckError as error:
            failures.append(str(error))
            report(f"Not {source.origin}. {error}")
    kept = " The engine in use stays." if current else ""
    raise UnavailableError(
        f"No {asked or 'working'} engine could be installed, for the reasons above. The last: "
        f"{failures[-1]}{kept}"
    )


def _compiling(source: Source) -> str:
    return f"Compiling libllama for {source.backend}, which takes some minutes."


def _serves(test: SelfTest, backend: Backend, *, exactly: bool) -> bool:
    """An engine with a GPU's back end serves a CPU, unless `cpu` was asked for or a GPU fails."""
    if backend == "cpu":
        has_gpus = set(test.backends) & set(GGML_NAMES.values()) - {"CPU"}
        return not (exactly and has_gpus) and not any(each.problem for each in test.devices)
    return GGML_NAMES[backend] in test.working


def _reason(source: Source, asked: Backend | None, gpus: Gpus) -> str:
    if asked:
        return "It was asked for."
    if gpus.vendor is None:
        return "No GPU was found."
    if source.backend == "cpu":
        return f"No engine that could be had works with the {gpus.vendor} GPU."
    if gpus.vendor == "NVIDIA" and "cuda" not in gpus.backends():
        return "CUDA would be faster, but `nvidia-smi` shows no driver for CUDA 12 or later."
    return f"It is the best that works with the {gpus.vendor} GPU."


def _switch_to(
    source: Source, link: str | None, log: Path, asked: Backend | None, reason: str
) -> Engine:
    folder = location.engines_folder() / f"{source.backend}-{secrets.token_hex(4)}"
    # A running node goes on with the engine before, so that one is deleted only next time.
    before = location.read_record()
    kept = {before.folder} if before else set()
    try:
        fetch(source, link, folder, log)
        test = self_test(folder / location.LIBRARIES)
        if GGML_NAMES[source.backend] not in test.working:
            problems = (device.problem for device in test.devices if device.problem)
            idle = "It finds no device. Install or update the GPU's driver."
            raise UnavailableError(next(problems, test.load_error or idle))
        record = location.EngineRecord(
            location.ENGINE_VERSION, location.PIN, folder.name, source.origin, reason, asked
        )
        write_versioned(location.record_path(), record)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    for other in folder.parent.iterdir():
        if other.is_dir() and other.name not in {folder.name, *kept}:
            shutil.rmtree(other, ignore_errors=True)
    return Engine(
        location.PIN, str(folder / location.LIBRARIES), f"{source.origin}. {reason}", test
    )
