"""A node's settings: flags first, then POTLUCK_ variables, then config.toml.

`configuration.py` adds what the node remembers.

Each field of `Settings` is all three, and a row in the manual. To add one, add the field and run
`make docs`.
"""

import difflib
import os
import re
import socket
import tomllib
from collections.abc import Iterable, Mapping
from json import detect_encoding
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import asdict, replace

from potluck.core.errors import InvalidRequestError
from potluck.core.options import Flag, options_of
from potluck.core.plan import LoadOptions
from potluck.core.units import MIB, is_loopback, parse_duration, parse_size
from potluck.models.names import canonical_name

CONFIG_VERSION = 1
_MAX_CONFIG_BYTES = 1 << 16
_MAX_SECRET_BYTES = 1 << 16
KEY_SOURCES = {"api-key", "api-key-file"}
_HOST = r"(\[[0-9a-f:.]+\]|[\w.-]+)"
_SWITCH_WORDS = {"yes": True, "on": True, "no": False, "off": False}
# A secret that Potluck made has no digit 1, so it is never taken for an invitation.
_INVITATION = re.compile(r"(potluck up --join\s|pl1[a-z2-7]{20})")

_List = tuple[str, ...]
_Threads = Annotated[int, Meta(ge=1, le=512)]
_Port = Annotated[int, Meta(ge=0, le=65535)]
_Seconds = Annotated[float, Meta(ge=0, le=86400)]


def _host_name() -> str:
    return socket.gethostname().split(".")[0][:63] or "node"


class Settings(Struct, frozen=True, rename="kebab"):
    """How a node runs. `combine` gives only settings that have passed its checks."""

    join: Annotated[str | None, Flag("Join a cluster, once: see `potluck invite`.", "CODE")] = None
    name: Annotated[
        str, Flag("What `status` and `--split` call this node.", "NAME", "the host name")
    ] = field(default_factory=_host_name)
    memory: Annotated[
        str | None,
        Flag(
            "The most RAM that the node's processes take, and the most of each GPU, such as 6G.",
            "SIZE",
            "what is free, less a reserve",
        ),
    ] = None
    disk: Annotated[
        str | None,
        Flag("The most that the model store takes.", "SIZE", "all but 1 GiB of what is free"),
    ] = None
    cache_disk: Annotated[
        str, Flag("The most that saved conversations take. With 0 none is saved, or moved.", "SIZE")
    ] = "10G"
    threads: Annotated[_Threads | None, Flag("For CPU stages.", default="one a physical core")] = (
        None
    )
    device: Annotated[_List, Flag("Offer only this device, such as CUDA0.", "D", "all")] = ()
    load: Annotated[
        _List,
        Flag("Keep a model loaded, as 'org/repo replicas=2'.", "MODEL", separator=r"\s*[,\n]\s*"),
    ] = ()
    keep_alive: Annotated[
        str | None,
        Flag(
            "Unload a model that a request loaded once it has been idle this long, such as 30m.",
            "DURATION",
            "when another needs its memory",
        ),
    ] = None
    yield_: Annotated[
        bool,
        Flag(
            "Pause while other programs want the GPU or the memory, on battery, and when too hot.",
            spelling="yield",
        ),
    ] = False
    yield_below: Annotated[
        str | None,
        Flag("With --yield, the free RAM to protect.", "SIZE", "5% of it, and at least 1 GiB"),
    ] = None
    yield_quiet: Annotated[
        _Seconds, Flag("With --yield, the quiet spell before it returns.", "SECONDS")
    ] = 60.0
    remeasure: Annotated[bool, Flag("Measure the devices again before 30 days are up.")] = False
    no_standby: Annotated[bool, Flag("Keep no layers ready for another node's loss.")] = False
    no_restore: Annotated[bool, Flag("Don't bring back earlier models and jobs.")] = False
    allow_code: Annotated[bool, Flag("Run the task files of other members' jobs.")] = False
    allow_wake: Annotated[bool, Flag("Let members wake this machine by wake-on-LAN.")] = False
    no_scan: Annotated[
        bool, Flag("Don't list the models in Ollama's, LM Studio's and Hugging Face's folders.")
    ] = False
    allow_picture_urls: Annotated[bool, Flag("Fetch the pictures that requests link to.")] = False
    patience: Annotated[
        _Seconds, Flag("How long requests wait for a lost node that their model needs.", "SECONDS")
    ] = 30.0
    drain: Annotated[
        _Seconds, Flag("How long a stopping node lets requests finish and jobs save.", "SECONDS")
    ] = 25.0
    log_format: Annotated[Literal["text", "json"], Flag("json gives one object a line.")] = "text"

    port: Annotated[_Port, Flag("For HTTP.", "PORT")] = 8373
    host: Annotated[str, Flag("For HTTP. Beyond loopback, add `--api-key`.", "ADDR")] = "127.0.0.1"
    api_key: Annotated[str | None, Flag("The key that HTTP clients must send.", "KEY")] = None
    api_key_file: Annotated[str | None, Flag("A file whose one line is that key.", "FILE")] = None
    model_dir: Annotated[
        _List, Flag("A folder whose models API callers may load.", "FOLDER", separator=os.pathsep)
    ] = ()
    allow_origin: Annotated[
        _List, Flag("A web page that may use the API, as `http://localhost:3000`.", "ORIGIN")
    ] = ()
    allow_host: Annotated[
        _List, Flag("Without a key, a host name to answer besides localhost.", "NAME")
    ] = ()

    secret_file: Annotated[
        str | None, Flag("A file whose one line is the cluster's secret or an invitation.", "FILE")
    ] = None
    mesh_port: Annotated[_Port, Flag("For other nodes.", "PORT")] = 8374
    bind: Annotated[str, Flag("For other nodes.", "ADDR", "every address")] = "0.0.0.0"
    peer: Annotated[_List, Flag("A member to dial.", "HOST:MESH_PORT")] = ()
    advertise: Annotated[
        str | None, Flag("Where others reach this node, if it is behind NAT.", "HOST:PORT")
    ] = None
    no_discovery: Annotated[bool, Flag("Don't use mDNS.")] = False

    @property
    def memory_bytes(self) -> int | None:
        return None if self.memory is None else _size("--memory", self.memory)

    @property
    def disk_bytes(self) -> int | None:
        return None if self.disk is None else _size("--disk", self.disk)

    @property
    def keep_alive_s(self) -> float | None:
        try:
            return None if self.keep_alive is None else parse_duration(self.keep_alive)
        except InvalidRequestError as error:
            raise InvalidRequestError(f"--keep-alive {error}") from None

    @property
    def yield_below_bytes(self) -> int | None:
        return None if self.yield_below is None else _size("--yield-below", self.yield_below)

    @property
    def cache_bytes(self) -> int:
        return 0 if self.cache_disk.strip() == "0" else _size("--cache-disk", self.cache_disk)


SETTINGS = {option.key: option for option in options_of(Settings)}


def combine(layers: Iterable[tuple[str, Mapping[str, object]]]) -> Settings:
    """Each layer has its source's name, for errors, and beats the layers before it."""
    values: dict[str, object] = {}
    for source, layer in layers:
        if keys := layer.keys() & KEY_SOURCES:
            if len(keys) > 1:
                raise InvalidRequestError(f"{source} sets both api-key and api-key-file. Keep one.")
            values = {key: value for key, value in values.items() if key not in KEY_SOURCES}
        values |= layer
        try:
            settings = msgspec.convert(values, Settings, strict=False)
        except msgspec.ValidationError as error:
            problem, _, key = str(error).partition(" - at `$.")
            raise InvalidRequestError(
                f"{source} has a wrong value for {key.rstrip('`')}. {problem}."
            ) from None
    if settings.api_key_file:
        settings = replace(settings, api_key=_read_secret(settings.api_key_file, "--api-key-file"))
    _check(settings)
    return settings


def with_secret(settings: Settings) -> tuple[Settings, str | None]:
    """Reads the cluster's secret, which only a node needs. An invitation may take its place."""
    if settings.secret_file:
        text = _read_secret(settings.secret_file, "--secret-file")
    else:
        text = os.environ.get("POTLUCK_SECRET", "")
    if _INVITATION.match(text.strip()):
        return replace(settings, join=settings.join or text.strip()), None
    return settings, text or None


def parse_entry(entry: str) -> tuple[str, LoadOptions]:
    """Reads an entry of `--load`: a model's name, then load options such as `replicas=2`."""
    # Split only before an option, since a path may hold spaces.
    model, *words = re.split(r"\s(?=[A-Za-z_-]+=)", entry.strip())
    pairs = (word.strip().partition("=") for word in words)
    values: dict[str, Any] = {key.lower().replace("_", "-"): value for key, _, value in pairs}
    known = options_of(LoadOptions)
    fields = []
    for option in known:
        kind: Any = Annotated[option.kind, option.bounds]
        if option.flag.word and values.get(option.key) == option.flag.word:
            kind = str
        kind = kind | None if option.optional else kind
        fields.append((option.name, kind, field(default=option.default, name=option.key)))
        if option.is_tuple and option.key in values:
            values[option.key] = values[option.key].split("+")  # Commas separate whole entries.
    schema = msgspec.defstruct("Entry", fields, forbid_unknown_fields=True)
    try:
        options = LoadOptions.of(asdict(msgspec.convert(values, schema, strict=False)))
        if options.draft is not None and options.draft.lower() != "none":
            canonical_name(options.draft)
        if options.constraints.split is not None and options.constraints.replicas > 1:
            raise InvalidRequestError("A split places one copy, so leave out split or replicas.")
        return canonical_name(model), options
    except (msgspec.ValidationError, InvalidRequestError) as error:
        problem = str(error).replace(" - at `$.", " for `").rstrip(".")
        raise InvalidRequestError(
            f"--load {entry[:200]!r}: {problem}. Options follow the model, as in 'org/repo "
            f"replicas=2'. They are {', '.join(option.key for option in known)}."
        ) from None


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
    if 0 < settings.cache_bytes < MIB:
        raise InvalidRequestError(
            f"--cache-disk {settings.cache_disk} needs a unit, such as 20G, or 0."
        )
    if settings.disk_bytes is not None and settings.disk_bytes < MIB:
        raise InvalidRequestError(f"--disk {settings.disk} needs a unit, such as 200G.")
    if (settings.keep_alive_s or 1) < 1:
        raise InvalidRequestError(f"--keep-alive {settings.keep_alive} is under a second. Try 30m.")
    if settings.yield_below_bytes is not None and settings.yield_below_bytes < MIB:
        raise InvalidRequestError(f"--yield-below {settings.yield_below} needs a unit, such as 4G.")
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
    for key, option in SETTINGS.items():
        if text := os.environ.get(f"POTLUCK_{option.name.rstrip('_').upper()}", "").strip():
            values[key] = from_text(key, text)
    return values


def from_text(key: str, text: str) -> object:
    """A value as a variable or `potluck config` spells it."""
    if (option := SETTINGS[key]).is_tuple:
        return list(filter(None, re.split(option.flag.separator, text)))
    return _SWITCH_WORDS.get(text.lower(), text) if option.kind is bool else text


def key_advice(unknown: str) -> str:
    close = difflib.get_close_matches(unknown, SETTINGS, n=1)
    return f"Did you mean {close[0]}?" if close else f"The keys are {', '.join(SETTINGS)}."


def read_config(path: Path) -> dict[str, object]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_CONFIG_BYTES + 1)
        if len(data) > _MAX_CONFIG_BYTES:
            raise ValueError(f"it is larger than {_MAX_CONFIG_BYTES:,} bytes")
        table = tomllib.loads(data.decode(detect_encoding(data)))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{path} can't be read: {error}. Correct or delete it.") from None
    values = {key.lower().replace("_", "-"): value for key, value in table.items()}
    if values.pop("version", CONFIG_VERSION) != CONFIG_VERSION:
        raise InvalidRequestError(f"{path} is for a newer Potluck. Upgrade, or delete it.")
    for key in values.keys() - SETTINGS.keys():
        raise InvalidRequestError(f"{path} has an unknown key, {key}. {key_advice(key)}")
    return {k: [v] if SETTINGS[k].is_tuple and isinstance(v, str) else v for k, v in values.items()}


def _read_secret(name: str, flag: str) -> str:
    """The file's one line. No message repeats what it holds."""
    try:
        with Path(name).expanduser().open("rb") as file:
            data = file.read(_MAX_SECRET_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:
        why = error.strerror if isinstance(error, OSError) else "No file can have that name"
        raise InvalidRequestError(
            f"Can't read {flag} {name}: {why}. Check the path, and who may read the file."
        ) from None
    text = data.decode(detect_encoding(data), errors="replace").strip()
    if not text:
        raise InvalidRequestError(f"{flag} {name} is empty. Write the value into it.")
    if len(data) > _MAX_SECRET_BYTES or "\ufffd" in text or not text.isprintable():
        raise InvalidRequestError(
            f"{flag} {name} isn't one line of UTF-8 text. Leave only the value in it."
        )
    return text
