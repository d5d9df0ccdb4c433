"""A node's settings: flags first, then POTLUCK_ variables, then config.toml."""

import difflib
import os
import re
import socket
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from potluck.core.errors import InvalidRequestError
from potluck.core.plan import TYPICAL_PROMPT_TOKENS, Activations, Constraints, LoadOptions
from potluck.core.shape import KvType
from potluck.core.units import MIB, encoding_of, is_loopback, parse_size
from potluck.models.names import canonical_name

CONFIG_VERSION = 1
_MAX_CONFIG_BYTES = 1 << 16
_LISTS = ("peer", "device", "allow-origin", "allow-host", "model-dir", "load")
_SWITCHES = ("no-discovery", "remeasure", "no-standby", "no-restore", "allow-code")
_KEY_SOURCES = {"api-key", "api-key-file"}
_HOST = r"(\[[0-9a-f:.]+\]|[\w.-]+)"
_SWITCH = {"yes": True, "on": True, "no": False, "off": False}

Port = Annotated[int, Meta(ge=0, le=65535)]
Seconds = Annotated[float, Meta(ge=0, le=86400)]


def _host_name() -> str:
    return socket.gethostname().split(".")[0][:63] or "node"


class Settings(Struct, frozen=True, rename="kebab"):
    name: str = field(default_factory=_host_name)
    host: str = "127.0.0.1"
    port: Port = 8373
    mesh_port: Port = 8374
    bind: str = "0.0.0.0"
    peer: tuple[str, ...] = ()
    advertise: str | None = None
    no_discovery: bool = False
    memory: str | None = None
    threads: Annotated[int, Meta(ge=1, le=512)] | None = None
    device: tuple[str, ...] = ()
    api_key: str | None = None
    join: str | None = None
    remeasure: bool = False
    no_standby: bool = False
    no_restore: bool = False
    patience: Seconds = 30.0
    drain: Seconds = 25.0
    log_format: Literal["text", "json"] = "text"
    disk: str | None = None
    model_dir: tuple[str, ...] = ()
    allow_origin: tuple[str, ...] = ()
    allow_host: tuple[str, ...] = ()
    load: tuple[str, ...] = ()
    api_key_file: str | None = None
    secret_file: str | None = None
    allow_code: bool = False

    @property
    def memory_bytes(self) -> int | None:
        return None if self.memory is None else _size("--memory", self.memory)

    @property
    def disk_bytes(self) -> int | None:
        return None if self.disk is None else _size("--disk", self.disk)


def load_settings(config: Path, flags: Mapping[str, object]) -> Settings:
    """`flags` go by field name, with None for those that were left out."""
    given = {key.replace("_", "-"): value for key, value in flags.items() if value is not None}
    values: dict[str, object] = {}
    for source, layer in (
        (str(config), _read_config(config)),
        ("A POTLUCK_ variable", read_environment()),
        ("A flag", given),
    ):
        if keys := layer.keys() & _KEY_SOURCES:
            if len(keys) > 1:
                raise InvalidRequestError(f"{source} sets both api-key and api-key-file. Keep one.")
            values = {key: value for key, value in values.items() if key not in _KEY_SOURCES}
        values |= layer
        try:
            settings = msgspec.convert(values, Settings, strict=False)
        except msgspec.ValidationError as error:
            problem, _, key = str(error).partition(" - at `$.")
            raise InvalidRequestError(
                f"{source} has a wrong value for {key.rstrip('`')}. {problem}."
            ) from None
    if settings.api_key_file:
        settings = replace(settings, api_key=read_secret(settings.api_key_file, "--api-key-file"))
    _check(settings)
    return settings


def with_secret(settings: Settings) -> tuple[Settings, str | None]:
    """Reads the cluster's secret, which only a node needs. An invitation may take its place."""
    if settings.secret_file:
        text = read_secret(settings.secret_file, "--secret-file")
    else:
        text = os.environ.get("POTLUCK_SECRET", "")
    if is_invitation(text.strip()):
        return replace(settings, join=settings.join or text.strip()), None
    return settings, text or None


def _size(flag: str, text: str) -> int:
    try:
        return parse_size(text)
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{flag} {error}") from None


def _check(settings: Settings) -> None:
    name = settings.name
    if not (0 < len(name) <= 63 and name.isprintable() and name == name.strip()) or (
        set(name) & set(",:=")
    ):
        raise InvalidRequestError(
            f"{name!r} can't name a node. Use up to 63 printable characters, but no , : or =."
        )
    if settings.memory_bytes is not None and settings.memory_bytes < MIB:
        raise InvalidRequestError(f"--memory {settings.memory} needs a unit, such as 6G or 800M.")
    if not is_loopback(settings.host) and not settings.api_key:
        raise InvalidRequestError(
            f"--host {settings.host} opens the API to the network, so it needs a key. Add "
            "--api-key, or set POTLUCK_API_KEY."
        )
    if settings.disk_bytes is not None and settings.disk_bytes < MIB:
        raise InvalidRequestError(f"--disk {settings.disk} needs a unit, such as 200G.")
    for entry in settings.load:
        parse_entry(entry)
    _check_access(settings)


def _check_access(settings: Settings) -> None:
    key = settings.api_key
    if key and not (key.isprintable() and key == key.strip()):
        raise InvalidRequestError(
            "No client could send this API key. Use printable characters, and no space at its ends."
        )
    for origin in settings.allow_origin:
        if origin == "*" and not key:
            raise InvalidRequestError(
                "--allow-origin '*' would let every web page use this node. Name the page's "
                "origin, or add --api-key."
            )
        if not re.fullmatch(rf"\*|[a-z][a-z0-9+.-]*://{_HOST}(:[0-9]{{1,5}})?/?", origin.lower()):
            raise InvalidRequestError(
                f"--allow-origin {origin[:80]!r} isn't an origin. Write it like "
                "http://localhost:3000, without a path."
            )
    for host in settings.allow_host:
        if not re.fullmatch(_HOST, host.lower()):
            raise InvalidRequestError(
                f"--allow-host {host[:80]!r} isn't a host's name. Write it like "
                "host.docker.internal, without a port."
            )
    for folder in settings.model_dir:
        if not (folder.strip() and folder.isprintable()):
            raise InvalidRequestError(f"--model-dir {folder[:80]!r} can't name a folder.")


def read_environment() -> dict[str, object]:
    values: dict[str, object] = {}
    for key in Settings.__struct_encode_fields__:
        if text := os.environ.get(f"POTLUCK_{key.upper().replace('-', '_')}", "").strip():
            if key == "model-dir":  # A path may hold commas and spaces.
                values[key] = list(filter(None, text.split(os.pathsep)))
            elif key == "load":  # An entry holds spaces.
                values[key] = list(filter(None, map(str.strip, re.split("[,\n]", text))))
            elif key in _LISTS:
                values[key] = text.replace(",", " ").split()
            else:
                values[key] = _SWITCH.get(text.lower(), text) if key in _SWITCHES else text
    return values


def _read_config(path: Path) -> dict[str, object]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_CONFIG_BYTES + 1)
        if len(data) > _MAX_CONFIG_BYTES:
            raise ValueError(f"it is larger than {_MAX_CONFIG_BYTES:,} bytes")
        table = tomllib.loads(data.decode(encoding_of(data)))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{path} can't be read: {error}. Correct or delete it.") from None
    values = {key.lower().replace("_", "-"): value for key, value in table.items()}
    if values.pop("version", CONFIG_VERSION) != CONFIG_VERSION:
        raise InvalidRequestError(f"{path} is for a newer Potluck. Upgrade, or delete it.")
    known = Settings.__struct_encode_fields__
    for key in values.keys() - set(known):
        close = difflib.get_close_matches(key, known, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"The keys are {', '.join(known)}."
        raise InvalidRequestError(f"{path} has an unknown key, {key}. {hint}")
    return {k: [v] if k in _LISTS and isinstance(v, str) else v for k, v in values.items()}


# JOINED: An entry of `up --load`: a model's name, then options such as `replicas=2`.

_Count = Annotated[int, Meta(ge=1, le=1 << 24)]


class _Options(Struct, frozen=True, rename="kebab", forbid_unknown_fields=True):
    replicas: Annotated[int, Meta(ge=1, le=1024)] = 1
    context: _Count | None = None
    kv_cache: KvType = "f16"
    split: str | None = None
    prompt_tokens: _Count = TYPICAL_PROMPT_TOKENS
    draft: str | None = None
    speculation: bool = True
    activations: Activations = "f32"


def parse_entry(entry: str) -> tuple[str, LoadOptions]:
    # Split only before an option, since a path may hold spaces.
    model, *words = re.split(r"\s(?=[A-Za-z_-]+=)", entry.strip())
    pairs = (word.strip().partition("=") for word in words)
    values = {key.lower().replace("_", "-"): value for key, _, value in pairs}
    try:
        given = msgspec.convert(values, _Options, strict=False)
        if given.draft is not None and given.draft.lower() != "none":
            canonical_name(given.draft)
        if given.split is not None and given.replicas > 1:
            raise InvalidRequestError("A split places one copy, so leave out split or replicas.")
        model = canonical_name(model)
    except (msgspec.ValidationError, InvalidRequestError) as error:
        problem = str(error).replace(" - at `$.", " for `").rstrip(".")
        raise InvalidRequestError(
            f"--load {entry[:200]!r}: {problem}. Options follow the model, as in 'org/repo "
            f"replicas=2'. They are {', '.join(_Options.__struct_encode_fields__)}."
        ) from None
    split = None if given.split is None else tuple(given.split.split("+"))
    constraints = Constraints(
        given.context, given.kv_cache, split, given.replicas, given.prompt_tokens
    )
    return model, LoadOptions(constraints, given.draft, given.speculation, given.activations)


# JOINED: A secret in a file of its own, as service managers and secret stores hand them over.

_MAX_BYTES = 1 << 16
# A secret that Potluck made has no digit 1, so it is never taken for an invitation.
_INVITATION = re.compile(r"(potluck up --join\s|pl1[a-z2-7]{20})")


def read_secret(name: str, flag: str) -> str:
    """The file's one line. No message repeats what it holds."""
    try:
        with Path(name).expanduser().open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:
        why = error.strerror if isinstance(error, OSError) else "No file can have that name"
        raise InvalidRequestError(
            f"Can't read {flag} {name}: {why}. Check the path, and who may read the file."
        ) from None
    text = data.decode(encoding_of(data), errors="replace").strip()
    if not text:
        raise InvalidRequestError(f"{flag} {name} is empty. Write the value into it.")
    if len(data) > _MAX_BYTES or "\ufffd" in text or not text.isprintable():
        raise InvalidRequestError(
            f"{flag} {name} isn't one line of UTF-8 text. Leave only the value in it."
        )
    return text


def is_invitation(text: str) -> bool:
    return _INVITATION.match(text) is not None
