"""What a service runs, whichever manager runs it."""

import math
import os
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from potluck.core.errors import InvalidRequestError
from potluck.node.configuration import PATHS, SERVICE_VARIABLE
from potluck.node.settings import Settings, read_environment, with_secret

SECRET_NAMES = ("api-key", "secret", "hub-token")
_STOPPING_S = 15  # Stages and connections get this long to end, after the drain.
_PATH_VARIABLES = (
    *("POTLUCK_HOME", "POTLUCK_CACHE", "XDG_DATA_HOME", "XDG_CONFIG_HOME", "XDG_CACHE_HOME"),
    *("HF_HOME", "HF_HUB_CACHE", "HF_TOKEN_PATH", "LLAMA_CPP_LIB_PATH", "SSL_CERT_FILE"),
    "OLLAMA_MODELS",
)
_OTHER_VARIABLES = (
    *("HF_ENDPOINT", "HF_HUB_OFFLINE", "PYTHONPATH", "LD_LIBRARY_PATH", "POTLUCK_OLLAMA_REGISTRY"),
    *("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GGML_VK_VISIBLE_DEVICES"),
)


@dataclass(frozen=True)
class Service:
    """The command and the environment that a service runs with, and its secrets by file.

    Anyone may read the command and the environment, so they only name the secrets' files.
    """

    command: tuple[str, ...]
    environment: dict[str, str]
    secrets: dict[Path, str] = field(repr=False)
    stop_timeout_s: int

    def names(self, file: Path) -> bool:
        return any(word.endswith(str(file)) for word in (*self.command, *self.environment.values()))


def define(settings: Settings, flags: Mapping[str, object], secrets_folder: Path) -> Service:
    """Carries the settings from flags and variables. The node reads config.toml by itself."""
    # Imported here, so that other commands start quickly.
    from potluck.mesh.identity import Invitation, clean_secret

    given = read_environment().keys() | {name.replace("_", "-") for name in flags}
    values = {key: value for key, value in msgspec.to_builtins(settings).items() if key in given}
    environment = {name: text for name in _OTHER_VARIABLES if (text := os.environ.get(name))}
    environment |= {
        name: _absolute(text) for name in _PATH_VARIABLES if (text := os.environ.get(name))
    }
    environment[SERVICE_VARIABLE] = str(time.time_ns())
    secrets: dict[Path, str] = {}

    def keep(name: str, text: str) -> str:
        secrets[secrets_folder / name] = text
        return str(secrets_folder / name)

    if (key := values.pop("api-key", None)) and not settings.api_key_file:
        values["api-key-file"] = keep("api-key", key)
    joining, secret = with_secret(settings)
    invitation = Invitation.parse(joining.join) if joining.join else None
    in_variable = not (settings.join or settings.secret_file)
    if (values.pop("join", None) or in_variable) and invitation:
        values["secret-file"] = keep("secret", invitation.code())
    elif secret:
        secret = clean_secret(secret)  # A bad one is then refused now, and not at each start.
        if not settings.secret_file:
            values["secret-file"] = keep("secret", secret)
    if token := os.environ.get("HF_TOKEN", "").strip():
        environment["HF_TOKEN_PATH"] = keep("hub-token", token)

    words = [word for key, value in values.items() for word in _flags(key, value)]
    command = (sys.executable, "-P", "-m", "potluck", "up", *words)
    for text in (*command, *environment.values()):
        if not text.isprintable():
            raise InvalidRequestError(
                f"A service's file can't hold {text[:80]!r}. Use printable characters."
            )
    return Service(command, environment, secrets, math.ceil(settings.drain) + _STOPPING_S)


def _flags(key: str, value: object) -> list[str]:
    if isinstance(value, bool) or value is None:
        return [f"--{key}"] if value else []
    items = value if isinstance(value, tuple | list) else [value]
    return [f"--{key}={_absolute(str(item)) if key in PATHS else item}" for item in items]


def _absolute(path: str) -> str:
    """A service starts in another folder."""
    return str(Path(path).expanduser().absolute())
