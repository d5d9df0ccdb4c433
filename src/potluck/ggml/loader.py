"""Loading the engine's shared libraries."""

import ctypes
import os
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from potluck.core.errors import PotluckError
from potluck.ggml.location import PACKAGE, PIN, RUNTIME, library_folder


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
            f"The libraries in {library_folder()} lack {name}, so they aren't built from the "
            f"source of {PACKAGE} {PIN}."
        )


def load_gpu_runtime() -> None:
    """Loads what was installed beside the engine, where the system wouldn't look for it."""
    runtime = library_folder().absolute().parent.parent / RUNTIME
    for name in ("cudart", "cublasLt", "cublas"):  # Each needs those before it.
        for path in (*runtime.rglob(f"lib{name}.so*"), *runtime.rglob(f"{name}64_*.dll")):
            _load(path)


def _open(name: str) -> ctypes.CDLL:
    where = library_folder()
    for file in (f"lib{name}.so", f"lib{name}.dylib", f"{name}.dll", f"lib{name}.dll"):
        if (where / file).exists():
            return _load(where / file)
    raise PotluckError(f"{where} has no {name} library. Run `potluck engine install`.")


def _load(path: Path) -> ctypes.CDLL:
    try:
        if sys.platform == "win32":
            _search_on_windows(path.parent.absolute())
            return ctypes.CDLL(str(path.absolute()), winmode=0)
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise PotluckError(
            f"{path} can't be loaded: {error}. A GPU's build needs its driver and runtime."
        ) from error


@cache
def _search_on_windows(own: Path) -> None:
    """ggml loads its back ends by PATH, which Microsoft Store's Python ignores for its own list."""
    toolkits = filter(None, map(os.environ.get, ("CUDA_PATH", "HIP_PATH")))
    others = [Path(toolkit, part) for toolkit in toolkits for part in ("bin", "bin/x64")]
    folders = [str(folder) for folder in (own, *others) if folder.is_dir()]
    os.environ["PATH"] = os.pathsep.join([*folders, os.environ.get("PATH", "")])
    if sys.platform == "win32":
        for folder in folders:
            os.add_dll_directory(folder)
