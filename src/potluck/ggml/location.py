"""Which folder's libraries are the engine.

In order: LLAMA_CPP_LIB_PATH, the one that `potluck engine install` chose, and llama-cpp-python's.
"""

import os
from functools import cache
from pathlib import Path

from potluck.core.errors import UnavailableError
from potluck.disk import Versioned, read_versioned

# Of llama-cpp-python, whose copy of llama.cpp every engine is built from. It is exact, since stages
# use libllama's structures and tensor names, and members must agree bit for bit.
PIN = "0.3.38"
PACKAGE = "llama-cpp-python"
PATH_VARIABLE = "LLAMA_CPP_LIB_PATH"
ENGINE_VERSION = 1

# Where an installed engine's folder has its libraries, and the GPU runtime that came with them.
LIBRARIES = "llama_cpp/lib"
RUNTIME = "runtime"


class EngineRecord(Versioned, frozen=True):
    """The engine that `potluck engine install` chose. Writing this is what switches to it."""

    pin: str
    folder: str  # Its name in `engines_folder`.
    origin: str
    reason: str
    asked: str | None  # The back end that the user named, which an upgrade asks for again.


def engines_folder() -> Path:
    """Beside Potluck's own files, so that every node and service of an installation shares it."""
    from importlib.metadata import distribution  # Slow to import, and children don't need it.

    return Path(str(distribution("potluck").locate_file("potluck-engines")))


def record_path() -> Path:
    return engines_folder() / "engine.json"


def read_record() -> EngineRecord | None:
    return read_versioned(record_path(), EngineRecord, ENGINE_VERSION)


def find_engine() -> tuple[Path, str] | None:
    """The folder of its libraries, and where they came from."""
    if override := os.environ.get(PATH_VARIABLE):
        return Path(override), f"named by {PATH_VARIABLE}"
    record = read_record()
    if record and record.pin == PIN and (engines_folder() / record.folder).is_dir():
        return engines_folder() / record.folder / LIBRARIES, f"{record.origin}. {record.reason}"
    from importlib.metadata import distributions

    package = next(iter(distributions(name=PACKAGE)), None)
    if package and package.version == PIN:
        return Path(str(package.locate_file(LIBRARIES))), f"from the package {PACKAGE}"
    return None


@cache
def library_folder() -> Path:
    """A process and its children keep to one engine, even if another is installed meanwhile."""
    if found := find_engine():
        return found[0]
    raise UnavailableError("No engine is installed. Run `potluck engine install`.")
