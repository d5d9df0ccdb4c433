"""Finding and loading the shared libraries that llama-cpp-python installs."""

import ctypes
import os
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from potluck.core.errors import PotluckError


class SharedLibrary:
    """C functions as attributes, each given its prototype on first use."""

    def __init__(self, prototypes: Mapping[str, tuple[Any, ...]], *names: str) -> None:
        """A prototype is the result's type, and then the arguments'."""
        self._prototypes = prototypes
        self._handles = [_open(name) for name in names]

    def __getattr__(self, name: str) -> Any:
        for handle in self._handles:
            if function := getattr(handle, name, None):
                function.restype, *arguments = self._prototypes[name]
                function.argtypes = arguments
                setattr(self, name, function)
                return function
        raise PotluckError(
            f"The libraries in {library_folder()} lack {name}. Reinstall Potluck, which needs one "
            "exact version of llama-cpp-python."
        )


def library_folder() -> Path:
    if override := os.environ.get("LLAMA_CPP_LIB_PATH"):
        return Path(override)
    package = find_spec("llama_cpp")
    if package is None or package.origin is None:
        raise PotluckError("llama-cpp-python is not installed. Reinstall Potluck.")
    return Path(package.origin).parent / "lib"


def _open(name: str) -> ctypes.CDLL:
    where = library_folder()
    for file in (f"lib{name}.so", f"lib{name}.dylib", f"{name}.dll", f"lib{name}.dll"):
        if (where / file).exists():
            try:
                return _load(where / file)
            except OSError as error:
                raise PotluckError(
                    f"{where / file} can't be loaded: {error}. A GPU build needs its driver and "
                    "runtime: install those, or the CPU build of llama-cpp-python."
                ) from error
    raise PotluckError(f"{where} has no {name} library. Reinstall llama-cpp-python.")


def _load(path: Path) -> ctypes.CDLL:
    if sys.platform == "win32":
        # GPU runtimes are found by PATH, which Windows reads only in its classic search (mode 0).
        folders = [str(path.parent)]
        for toolkit in filter(None, map(os.environ.get, ("CUDA_PATH", "HIP_PATH"))):
            folders += [str(Path(toolkit, part)) for part in ("bin", "bin/x64")]
        os.environ["PATH"] = os.pathsep.join([*folders, os.environ.get("PATH", "")])
        return ctypes.CDLL(str(path), winmode=0)
    return ctypes.CDLL(str(path))
