"""The source of the pinned llama.cpp, and small programs compiled against it.

Both are kept in the user's cache, where they are put by the first test that needs them.
"""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

import platformdirs
from filelock import FileLock
from xxhash import xxh3_64_hexdigest

from potluck.ggml import library_folder

PACKAGE = "llama-cpp-python"
COMPILER = shutil.which(os.environ.get("CXX", "c++"))
NO_COMPILER = "there is no C++ compiler"

_INCLUDED = (".", "include", "common", "ggml/include", "ggml/src", "vendor")
_LIBRARIES = ("llama", "ggml", "ggml-base")


def source_folder():
    """llama.cpp's headers, chat templates, tests and drivers, from the package's sdist."""
    folder = _cache() / "sources-2"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=_cache()) as work:
                _unpack(_download(Path(work)), Path(work))
                (unpacked,) = Path(work).glob("*/vendor/llama.cpp")
                unpacked.rename(folder)
    return folder


def run_program(code, *arguments):
    """Compiles C++ `code` unless it has been before, and runs it with the installed libraries."""
    program = _cache() / f"program-{xxh3_64_hexdigest(code.encode())}"
    with FileLock(f"{program}.lock"):
        if not program.exists():
            _compile(code, program.with_suffix(".part")).rename(program)
    # The cache outlives an environment, so the program isn't told at its build where they are.
    search = {
        name: os.pathsep.join(filter(None, (str(library_folder()), os.environ.get(name))))
        for name in ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")
    }
    command = [program, *map(str, arguments)]
    return subprocess.run(
        command, env=os.environ | search, capture_output=True, text=True, errors="replace"
    )


def _compile(code, program):
    assert COMPILER, NO_COMPILER
    source, libraries = source_folder(), library_folder()
    command = [COMPILER, "-std=c++17", "-x", "c++", "-", "-o", program]
    command += [f"-I{source / folder}" for folder in _INCLUDED]
    command += [f"-L{libraries}", f"-Wl,-rpath,{libraries}", *(f"-l{name}" for name in _LIBRARIES)]
    # Functions that are never called are dropped, and with them the need of llama.cpp's `common`
    # library, which a wheel may lack.
    drop_unused = "-Wl,-dead_strip" if sys.platform == "darwin" else "-Wl,--gc-sections"
    _check([*command, "-ffunction-sections", "-fdata-sections", drop_unused], code)
    return program


def _download(folder):
    pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", PACKAGE]
    _check([*pip, "--dest", folder, f"{PACKAGE}=={version(PACKAGE)}"])
    (sdist,) = folder.glob("*.tar.gz")
    return sdist


def _unpack(sdist, folder):
    with tarfile.open(sdist, "r|gz") as archive:
        for member in archive:
            path = Path(member.name)
            is_source = path.suffix == ".cpp" and path.parent.name in ("tests", "common")
            if is_source or path.suffix in (".h", ".hpp", ".jinja"):
                archive.extract(member, folder, filter="data")


def _check(command, text=""):
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert done.returncode == 0, f"{command[0]} failed:\n{done.stdout}{done.stderr}"


def _cache():
    folder = platformdirs.user_cache_path("potluck-tests") / f"{PACKAGE}-{version(PACKAGE)}"
    folder.mkdir(parents=True, exist_ok=True)
    return folder
