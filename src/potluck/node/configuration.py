"""The settings that a node remembers in settings.json, and who may change which.

From weakest to strongest, a value comes from config.toml, a variable, a service's flags, what the
owner set, what others set, and a typed flag. But a remembered value gives way to any of the first
three that has changed since it was set, so the latest choice holds.
"""

import math
import os
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field

from potluck.core.administration import SettingView, Source, Value
from potluck.core.errors import ForbiddenError, InvalidRequestError
from potluck.disk import Record
from potluck.node.home import Home
from potluck.node.settings import (
    KEY_SOURCES,
    SETTINGS,
    Settings,
    combine,
    from_text,
    key_advice,
    read_config,
    read_environment,
)

REMEMBERED_VERSION = 1
# A service repeats its flags at each start. This says when they were chosen, in ns since 1970.
SERVICE_VARIABLE = "POTLUCK_SERVICE"
CAPS = ("memory", "disk", "cache-disk", "threads")
SHARED = ("name", *CAPS)  # `up` remembers these, and others than the owner may change them.
PATHS = ("api-key-file", "secret-file", "model-dir")
_SECRETS = ("api-key", "join")

_Layers = dict[Source, Mapping[str, object]]


class _Choice(Struct, frozen=True):
    """A remembered value. This and the next are a stored format."""

    value: Any
    at_ns: int = 0
    beside: dict[Source, str | None] = {}  # By source, what each weaker one gave when this was set.


class _Remembered(Struct):
    """The choices, by key. The owner's caps are kept apart, since they bound the others'."""

    owner: dict[str, _Choice] = field(default_factory=dict)
    others: dict[str, _Choice] = field(default_factory=dict)

    def forget(self, key: str) -> None:
        for each in _rivals(key):
            self.owner.pop(each, None)
            self.others.pop(each, None)


class Configuration:
    """One home's settings, from every source. Its methods block on the disk."""

    def __init__(self, home: Home, flags: Mapping[str, object] = {}) -> None:
        """`flags` go by field name."""
        given = {key.replace("_", "-"): value for key, value in flags.items()}
        installed = os.environ.get(SERVICE_VARIABLE, "")
        self._service = given if installed else None
        self._flags = {} if installed else given
        self._installed_ns = int(installed) if installed.isdecimal() else 0
        self._config = home.config
        self._file = Record(
            home.path / "settings.json", _Remembered, REMEMBERED_VERSION, private=True
        )

    def load(self) -> Settings:
        layers = self._layers(self._read())
        try:
            return self._combine(layers)
        except InvalidRequestError as error:
            if keys := ", ".join(key for key in layers["owner"] if key not in SHARED):
                advice = f"Remembered: {keys}. `potluck config KEY --unset` forgets one."
                raise InvalidRequestError(f"{error} {advice}") from None
            raise

    def views(self, running: Settings | None, *, owner: bool) -> dict[str, SettingView]:
        layers = self._layers(self._read())
        settings, views = self._combine(layers), {}
        for key, option in SETTINGS.items():
            value, source = getattr(settings, option.name), _source(layers, key)
            hidden = bool(value) and (key in _SECRETS or (key in PATHS and not owner))
            pending = running is not None and value != getattr(running, option.name)
            views[key] = SettingView(None if hidden else value, source, hidden, pending)
        return views

    def remember_flags(self) -> None:
        """For a node that has started, and so has its home to itself."""
        remembered = self._read(keep_damaged=True)
        if keys := [key for key in SHARED if key in self._flags]:
            for key in keys:
                remembered.forget(key)
                remembered.owner[key] = self._choice(key, self._flags.pop(key))
            self._file.write(remembered)

    def change(self, key: str, value: Value, *, owner: bool, save: bool = True) -> Settings:
        """None forgets the value. Gives the settings that result, or raises and saves nothing."""
        key, remembered = setting_key(key), self._read(keep_damaged=True)
        if key == "join":
            raise InvalidRequestError("A node joins only once: run `potluck up --join CODE`.")
        if owner:
            remembered.forget(key)
        elif key not in SHARED:
            raise _owners_alone(f"{key} can be changed")
        elif remembered.others.pop(key, None) is None and value is None and key in remembered.owner:
            raise _owners_alone(f"The owner's {key} can be forgotten")
        flags = {k: v for k, v in self._flags.items() if k not in _rivals(key)}
        if value is not None:
            given = from_text(key, value.strip()) if isinstance(value, str) else value
            layers: _Layers = {**self._layers(remembered), "flag": flags}
            checked = combine([*self._named(layers), ("The command", {key: given})])
            value = getattr(checked, SETTINGS[key].name)
            if not owner and self._passes_cap(layers, key, value):
                cap = getattr(self._combine(layers), SETTINGS[key].name)
                raise _owners_alone(f"The owner has capped {key} at {cap}. That can be raised")
            paths = () if key not in PATHS else value if isinstance(value, tuple) else (value,)
            if not all(
                Path(str(path)).is_absolute() or str(path).startswith("~/") for path in paths
            ):
                raise InvalidRequestError(f"Give {key} a full path, such as {Path.home() / 'x'}.")
            (remembered.owner if owner else remembered.others)[key] = self._choice(key, value)
        layers = self._layers(remembered)
        if key not in SHARED:
            self._combine({**layers, "flag": {}})  # The next start may have no flags.
        settings = self._combine({**layers, "flag": flags})
        if save:
            self._file.write(remembered)
            self._flags = flags
        return settings

    def _read(self, *, keep_damaged: bool = False) -> _Remembered:
        return self._file.read(keep_damaged=keep_damaged) or _Remembered()

    def _standing(self) -> _Layers:
        layers: _Layers = {"file": read_config(self._config), "variable": read_environment()}
        return layers if self._service is None else layers | {"service": self._service}

    def _choice(self, key: str, value: object) -> _Choice:
        beside = {source: _given(layer, key) for source, layer in self._standing().items()}
        return _Choice(value, time.time_ns(), beside)

    def _layers(self, remembered: _Remembered) -> _Layers:
        standing = self._standing()

        def in_force(choices: Mapping[str, _Choice]) -> dict[str, object]:
            return {
                key: choice.value
                for key, choice in choices.items()
                if key in SETTINGS
                and (choice.at_ns >= self._installed_ns or not _given(self._service or {}, key))
                and all(
                    _given(layer, key) in (None, choice.beside[source])
                    for source, layer in standing.items()
                    if source in choice.beside
                )
            }

        layers: _Layers = {**standing, "owner": in_force(remembered.owner)}
        others = in_force(remembered.others)
        layers["others"] = {k: v for k, v in others.items() if not self._passes_cap(layers, k, v)}
        return {**layers, "flag": self._flags}

    def _passes_cap(self, layers: _Layers, key: str, value: object) -> bool:
        if key not in CAPS or (source := _source(layers, key)) == "default":
            return False
        cap, asked = (self._combine({source: {key: v}}) for v in (layers[source][key], value))
        return _amount(asked, key) > _amount(cap, key)

    def _named(self, layers: _Layers) -> list[tuple[str, Mapping[str, object]]]:
        files = {"file": self._config, "owner": self._file.path, "others": self._file.path}
        names = {**files, "variable": "A POTLUCK_ variable"}
        return [(str(names.get(source, "A flag")), layer) for source, layer in layers.items()]

    def _combine(self, layers: _Layers) -> Settings:
        return combine(self._named(layers))


def setting_key(text: str) -> str:
    key = text.strip().lower().replace("_", "-").lstrip("-")
    if key not in SETTINGS:
        raise InvalidRequestError(f"There is no setting {text[:80]!r}. {key_advice(key)}")
    return key


def value_text(key: str, setting: SettingView) -> str:
    value = setting.value
    if setting.hidden:
        return "(hidden)"
    if value in (None, ()):
        return f"({SETTINGS[key].flag.default or 'none'})"
    if isinstance(value, tuple):
        return ", ".join(value)
    return value if isinstance(value, str) else str(value).lower().removesuffix(".0")


def _source(layers: _Layers, key: str) -> Source:
    return next((source for source in reversed(layers) if key in layers[source]), "default")


def _given(layer: Mapping[str, object], key: str) -> str | None:
    values = [layer[each] for each in _rivals(key) if each in layer]
    return msgspec.json.encode(values).decode() if values else None


def _rivals(key: str) -> Collection[str]:
    """The keys that give this one's setting."""
    return KEY_SOURCES if key in KEY_SOURCES else (key,)


def _amount(settings: Settings, key: str) -> float:
    sizes = settings.memory_bytes, settings.disk_bytes, settings.cache_bytes
    amount = (*sizes, settings.threads)[CAPS.index(key)]
    return math.inf if amount is None else amount


def _owners_alone(what: str) -> ForbiddenError:
    return ForbiddenError(
        f"{what} only on that machine. Run `potluck config` there, as the user that runs Potluck."
    )
