"""What this copy of Potluck was installed with, and so how its owner adds to it."""

import os
import re
import shlex
import sys
from importlib.metadata import requires
from importlib.util import find_spec

from potluck.core.errors import InvalidRequestError

# The image and the Nix package set this, since pip can change neither.
_VARIABLE = "POTLUCK_PACKAGING"
_EXTRA = ("torch", "transformers", "peft", "safetensors")
_ADDING_THE_EXTRA = {
    "container": "Build the image with --build-arg EXTRAS=train.",
    "nix": "Set services.potluck.training, or give the Nix package `training = true`.",
}
_ADDING_A_GPU = {
    "container": "Run the image's cuda or vulkan variant, and pass the GPU to it.",
    "nix": "Set services.potluck.acceleration, or use the flake's cuda or vulkan package.",
}


def pip_install(*words: str) -> str:
    """The command for this environment, as this system's shell reads it."""
    command = [sys.executable, "-m", "pip", "install", *words]
    if sys.platform == "win32":  # Its shells take the > in a requirement for a redirection.
        return " ".join(f'"{word}"' if re.search("[ <>]", word) else word for word in command)
    return shlex.join(command)


def has_extra() -> bool:
    """Without importing any of it."""
    return all(find_spec(name) for name in _EXTRA)


def adding_the_extra() -> str:
    # Package by package, since pip may look for `potluck[train]` on an index, where it isn't ours.
    lines = (line.partition(";") for line in requires("potluck") or ())
    wanted = [package.strip() for package, _, marker in lines if "train" in marker]
    by_pip = (
        "Install it with this, which may download some GB, and restart any running node:\n"
        + pip_install(*wanted)
    )
    return _ADDING_THE_EXTRA.get(os.environ.get(_VARIABLE, ""), by_pip)


def without_extra(machine: str) -> InvalidRequestError:
    return InvalidRequestError(f"{machine} lacks Potluck's `train` extra. {adding_the_extra()}")


def adding_a_gpu() -> str | None:
    """None where pip can replace libllama."""
    return _ADDING_A_GPU.get(os.environ.get(_VARIABLE, ""))
