"""Reads an imagined cluster from a TOML file, which gives each machine as its spec sheet does."""

import re
import tomllib
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from itertools import permutations, product
from json import detect_encoding
from typing import Any, NamedTuple, get_args

from potluck.core.errors import InvalidRequestError
from potluck.core.hardware import CPU, RAM, Device, Link, Links, Machine, Speed
from potluck.core.shape import Family
from potluck.core.units import MIB, parse_size

VERSION = 1
MAX_BYTES = MIB
_MAX_DEVICES = 1024
_MAX_LINK_OVERRIDES = _MAX_DEVICES**2  # All [[link]] tables may name so many pairs.

# The parts of a spec sheet's figures that real kernels and networks deliver.
_READ_SHARE = 0.65
_COMPUTE_SHARE = 0.5
_WIRE_SHARE = 0.93
_LAYER_OVERHEAD_S = {"cpu": 50e-6, "gpu": 30e-6}
_GPU_HOST_BYTES = 8192 * MIB  # A machine that lists only GPUs has this much RAM.
_NETWORKS = {"ethernet": (0.2, 1000.0), "wifi": (4.0, 250.0)}  # Latency in ms, and Mbit/s.

_SPEED_KEYS = ("bandwidth_gb_s", "tflops")
_LINK_KEYS = ("latency_ms", "mbit_s")

Port = tuple[float, float]  # The latency in ms and the Mbit/s from a machine to its switch.


class ClusterFile(NamedTuple):
    """A cluster file as a user sent it."""

    name: str
    data: bytes
    adds: bool = False  # Its machines join the real ones, and don't stand in for them.


def parse_cluster(
    data: bytes,
    label: str,
    members: Mapping[str, Port] = {},
    measured: Mapping[tuple[str, str], Link] = {},
) -> tuple[list[Machine], Links]:
    """`label` names the file in messages.

    The file may add to real `members`, whose links are `measured`. A machine with a member's name
    has only what the file gives that member: more GPUs, or another size of RAM.
    """
    values = _load(data, label)
    version = values.get("version")
    if type(version) is int and version > VERSION:
        raise InvalidRequestError(
            f"{label} has version {version}, and this Potluck reads {VERSION}. Upgrade Potluck."
        )
    top = _Table(values, label, ("version", "machine", "link"))
    if type(version) is not int or version != VERSION:
        raise top.error(f"the first line must be `version = {VERSION}`")

    machines: list[Machine] = []
    ports = dict(members)
    groups = {name.casefold(): [name] for name in members}
    unchanged = {name.casefold(): name for name in members}
    keys = ("name", "count", "memory", "network", "gpu", *_SPEED_KEYS, *_LINK_KEYS)
    for table in top.tables("machine", keys):
        name, count = table.text("name"), table.count()
        if not re.fullmatch(r"[^,:\s]([^,:]{0,62}[^,:\s])?", name):
            raise table.error("a name has 1 to 64 characters, and no comma or colon")
        member = unchanged.pop(name.casefold(), None)
        if member and (table.values.keys() - {"name", "memory", "gpu"} or len(table.values) < 2):
            raise table.error(
                f"{member} is a member, so it takes only `memory` and [[machine.gpu]]. Give a new "
                "machine another name"
            )
        devices, memory = _hardware(table, is_new=not member)
        if sum(len(machine.devices) for machine in machines) + count * len(devices) > _MAX_DEVICES:
            raise table.error(f"a cluster file holds at most {_MAX_DEVICES} devices")
        if member:
            machines.append(Machine(member, member, devices, memory))
            continue
        digits = len(str(count))
        names = [name] if count == 1 else [f"{name}-{n + 1:0{digits}}" for n in range(count)]
        for key, group in ({each: [each] for each in names} | {name: names}).items():
            if groups.setdefault(key.casefold(), group) is not group:
                raise table.error(f"the name {key!r} is taken. Use `count` for identical machines")
        machines += [Machine(each, each, devices, dict(memory)) for each in names]
        ports |= dict.fromkeys(names, _port(table))
    if not (machines or (members and "link" in values)):
        raise top.error("there is no [[machine]]. Add one")

    # Each machine's figures describe its way to the switch or access point.
    links = {
        (a, b): _link(ports[a][0] + ports[b][0], min(ports[a][1], ports[b][1]))
        for a, b in permutations(ports, 2)
    }
    usual = links | dict(measured)
    links = {(a, b): link for (a, b), link in links.items() if not (a in members and b in members)}
    links |= measured
    _override(top, links, usual, groups)
    return machines, links


def ports_of(names: Collection[str], links: Links) -> dict[str, Port]:
    """Each machine's way to its switch, from links that were measured between machines."""
    own = {a: {b: links[a, b] for b in names if (a, b) in links} for a in names}
    # A link's latency is both its ends'. The far end's is taken as half of that machine's best.
    half_ms = {a: min((link.latency_ms for link in own[a].values()), default=0) / 2 for a in names}
    return {
        name: (
            max(0.0, min(link.latency_ms - half_ms[peer] for peer, link in peers.items())),
            max(link.bytes_per_s for link in peers.values()) / _link(0, 1).bytes_per_s,
        )
        if peers
        else _NETWORKS["ethernet"]
        for name, peers in own.items()
    }


def _load(data: bytes, label: str) -> dict[str, Any]:
    if len(data) > MAX_BYTES:
        raise InvalidRequestError(f"{label} is larger than 1 MiB, the limit for a cluster file.")
    try:
        text = re.sub(r"\r+\n?", "\n", data.decode(detect_encoding(data)))
        # tomllib takes quadratic time over a dotted key.
        if any(line.count(".") > 100 for line in text.split("\n")):
            raise RecursionError
        return tomllib.loads(text)
    except UnicodeDecodeError:
        raise InvalidRequestError(f"{label} is not UTF-8 or UTF-16. Save it as UTF-8.") from None
    except RecursionError:
        raise InvalidRequestError(f"{label} is nested too deeply for a cluster file.") from None
    except ValueError as error:
        raise InvalidRequestError(f"{label} is not valid TOML: {error}.") from None


class _Table:
    """One TOML table, which knows where it is for the sake of messages."""

    def __init__(self, values: dict[str, Any], where: str, keys: tuple[str, ...]) -> None:
        self._where = where
        self.values = values
        for key in values:
            if key not in keys:
                close = get_close_matches(key.lower()[:64], keys, n=1, cutoff=0.5)
                hint = f"Did you mean {close[0]!r}? " if close else ""
                raise self.error(f"unknown key {key[:64]!r}. {hint}Keys here: {', '.join(keys)}")

    def error(self, message: str) -> InvalidRequestError:
        return InvalidRequestError(f"{self._where}: {message}.")

    def tables(self, key: str, keys: tuple[str, ...]) -> list["_Table"]:
        found = self.values.get(key, [])
        found = [found] if isinstance(found, dict) else found
        if not isinstance(found, list) or not all(isinstance(item, dict) for item in found):
            raise self.error(f"`{key}` must be a table, or a list of tables")
        return [_Table(item, f"{self._where}, {key} {n}", keys) for n, item in enumerate(found, 1)]

    def text(self, key: str, default: str | None = None) -> str:
        value = self.values.get(key, default)
        if not isinstance(value, str):
            raise self.error(f"`{key}` is needed, as text in quotes")
        return value

    def number(self, key: str, default: float | None = None, least: float = 1e-3) -> float:
        value = self.values.get(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise self.error(f"`{key}` is needed, as a number without quotes")
        if not least <= value <= 1e6:
            raise self.error(f"`{key}` must be from {least:g} to 1000000")
        return float(value)

    def count(self) -> int:
        value = self.values.get("count", 1)
        if type(value) is not int or not 1 <= value <= _MAX_DEVICES:
            raise self.error(f"`count` must be a whole number from 1 to {_MAX_DEVICES}")
        return value

    def size(self) -> int:
        try:
            size = parse_size(self.text("memory"))
        except InvalidRequestError:
            size = 0
        if not MIB <= size <= 1 << 46:
            raise self.error('`memory` is needed, as a size from 1M to 64T in quotes, like "16G"')
        return size

    def device(self, name: str, pool: str) -> Device:
        read = self.number("bandwidth_gb_s") * 1e9 * _READ_SHARE
        compute = self.number("tflops") * 1e12 / 2 * _COMPUTE_SHARE  # Two FLOPs a multiply-add.
        overhead_s = _LAYER_OVERHEAD_S["cpu" if name == CPU else "gpu"]
        speed = Speed(read, compute, min(read, compute), compute / 2, overhead_s)
        speeds = dict.fromkeys(get_args(Family), speed)
        return Device(name, "cpu" if name == CPU else "gpu", self.text("name", name), pool, speeds)


def _hardware(table: _Table, *, is_new: bool) -> tuple[tuple[Device, ...], dict[str, int]]:
    """A machine's devices, and its bytes by memory pool."""
    gpus = table.tables("gpu", ("name", "count", "memory", *_SPEED_KEYS))
    if sum(gpu.count() for gpu in gpus) > _MAX_DEVICES:
        raise table.error(f"a cluster file holds at most {_MAX_DEVICES} devices")
    has_cpu = (is_new and not gpus) or any(key in table.values for key in _SPEED_KEYS)
    devices = [table.device(CPU, RAM)] if has_cpu else []
    memory: dict[str, int] = {}
    for number, gpu in enumerate(kind for kind in gpus for _ in range(kind.count())):
        name = f"GPU{number}"
        unified = str(gpu.values.get("memory")).lower() == "unified"
        devices.append(gpu.device(name, RAM if unified else name))
        if not unified:
            memory[name] = gpu.size()
    if "memory" in table.values or (is_new and any(device.pool == RAM for device in devices)):
        memory[RAM] = table.size()
    return tuple(devices), ({RAM: _GPU_HOST_BYTES} if is_new else {}) | memory


def _port(table: _Table) -> Port:
    network = table.text("network", "ethernet").lower().replace("-", "")
    if network not in _NETWORKS:
        raise table.error('`network` must be "ethernet" or "wifi"')
    latency_ms, mbit_s = _NETWORKS[network]
    return table.number("latency_ms", latency_ms, least=0), table.number("mbit_s", mbit_s)


def _link(latency_ms: float, mbit_s: float) -> Link:
    return Link(latency_ms, mbit_s * 1e6 / 8 * _WIRE_SHARE)


def _override(top: _Table, links: Links, usual: Links, groups: dict[str, list[str]]) -> None:
    """Applies the [[link]] tables. `groups` gives the machines that each name stands for."""
    named = 0
    for table in top.tables("link", ("between", "works", *_LINK_KEYS)):
        ends = table.values.get("between")
        if not isinstance(ends, list) or len(ends) != 2:
            raise table.error('`between` must name two machines, like ["desktop", "mac"]')
        for end in map(str, ends):
            if end.casefold() not in groups:
                close = get_close_matches(end.casefold()[:64], groups, n=1)
                hint = f" (did you mean {close[0]!r}?)" if close else ""
                raise table.error(f"no machine is called {end[:64]!r}{hint}")
        works = table.values.get("works", True)
        if not isinstance(works, bool):
            raise table.error("`works` must be true or false")
        latency_ms = table.number("latency_ms", 0, least=0)
        bytes_per_s = _link(0, table.number("mbit_s", 1)).bytes_per_s
        one, other = (groups[str(end).casefold()] for end in ends)
        named += len(one) * len(other)
        if named > _MAX_LINK_OVERRIDES:
            raise table.error("the links name the same machines too many times. Merge them")
        for a, b in product(one, other):
            for pair in ((a, b), (b, a)) if a != b else ():
                old = links.pop(pair, usual[pair])
                if works:
                    links[pair] = Link(
                        latency_ms if "latency_ms" in table.values else old.latency_ms,
                        bytes_per_s if "mbit_s" in table.values else old.bytes_per_s,
                    )
