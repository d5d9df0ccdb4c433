"""Addresses: HOST:PORT as users write it, this machine's own, and the book of those to dial."""

import ipaddress
import logging
import random
import re
import socket
import threading
import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import psutil
from msgspec import Struct

from potluck.core.errors import InvalidRequestError, PotluckError
from potluck.disk import Versioned, read_versioned, write_versioned
from potluck.mesh.diagnosis import FAULTS, AddressSource, DialAttempt, DialOutcome
from potluck.mesh.protocol import MAX_MEMBERS

DEFAULT_PORT = 8374
MAX_PER_NODE = 12  # No more of one node's addresses are advertised or dialled.
MEMBERS_FILE = "members.json"
MEMBERS_VERSION = 1

# The backoff after a failed dial doubles from the first value up to one of the next two.
_FIRST_RETRY_S = 0.2
_EAGER_RETRY_S = 3.0  # For an address that the user gave, or that has worked.
_IDLE_RETRY_S = 30.0
_EAGER_FAILURES = 200  # About ten minutes. A replaced container never comes back to its address.
_LOOK_UP_AGAIN_S = 10.0  # For a name with a connected address, whose node reports the others.
_MAX_INCOMING = 32  # This many refused diallers are kept for the diagnosis.

IP = ipaddress.IPv4Address | ipaddress.IPv6Address

_NAME = re.compile(r"(?![\d.]+$)[\w-]{1,63}(\.[\w-]{1,63})*\.?", re.ASCII)
_HOST_AND_PORT = re.compile(r"(?:\[(.+)\]|([^:]+))(?::([0-9]{1,5}))?")
_VIRTUAL_INTERFACES = ("docker", "br-", "veth", "virbr", "vmnet", "vboxnet", "cni", "podman")

log = logging.getLogger(__name__)


class Address(Struct, frozen=True):
    """A host, which is an IP address or a name, and a port."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str, flag: str, default_port: int = DEFAULT_PORT) -> "Address":
        """The error for bad text names `flag` as its source."""
        host, port = text.strip(), default_port
        if match := _HOST_AND_PORT.fullmatch(host):
            host, port = match[1] or match[2], int(match[3] or default_port)
        ip = parse_ip(host)
        usable = not (ip.is_unspecified or ip.is_multicast) if ip else _NAME.fullmatch(host)
        # An IPv6 zone may be any text, and must not become a part of zenoh's endpoint syntax.
        is_plain = re.fullmatch(r"[\w.:%-]{1,253}", host, re.ASCII)
        if not (usable and is_plain and 0 < port < 65536):
            raise InvalidRequestError(
                f"{flag} {text[:80]!r} isn't a machine's address. Write HOST:PORT, such as "
                f"192.168.1.20:{DEFAULT_PORT}, [fd00::2]:{DEFAULT_PORT} or den:{DEFAULT_PORT}."
            )
        return cls(str(ip) if ip else host.lower(), port)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def ip(self) -> IP | None:
        return parse_ip(self.host)

    @property
    def is_loopback(self) -> bool:
        ip = self.ip
        return ip.is_loopback if ip else self.host == "localhost"

    def resolve(self) -> list["Address"]:
        """The name's addresses now, IPv4 first as nodes listen there by default."""
        try:
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            return []
        hosts: dict[str, None] = {}
        for family, *_, where in sorted(found, key=lambda row: row[0] != socket.AF_INET):
            scope = where[-1] if family == socket.AF_INET6 else 0
            hosts[f"{str(where[0]).partition('%')[0]}%{scope!s}" if scope else str(where[0])] = None
        return [Address(host, self.port) for host in hosts]


def parse_ip(host: str) -> IP | None:
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return None
    return ip.ipv4_mapped or ip if ip.version == 6 else ip


def parse_all(texts: Iterable[str]) -> tuple[Address, ...]:
    """The valid ones among addresses that another node or a file gave."""
    valid: dict[Address, None] = {}
    for text in islice(texts, 4 * MAX_PER_NODE):
        with suppress(InvalidRequestError):
            valid[Address.parse(text, "")] = None
    return tuple(valid)[:MAX_PER_NODE]


def parse_bind(text: str) -> IP:
    host = text.strip().removeprefix("[").removesuffix("]")
    ip = parse_ip("127.0.0.1" if host.lower() == "localhost" else host)
    if ip is None or ip.is_multicast:
        raise InvalidRequestError(
            f"--bind {text[:80]!r} isn't an IP address. Give one of this machine's, or 0.0.0.0 "
            "for all of them. The port goes in --mesh-port."
        )
    return ip


def interface_ips() -> list[IP]:
    """Addresses of the interfaces that are up, those likeliest to reach other machines first."""
    states = psutil.net_if_stats()
    ranked = []
    for name, entries in psutil.net_if_addrs().items():
        if name in states and not states[name].isup:
            continue
        for entry in entries:
            ip = parse_ip(entry.address) if entry.family != psutil.AF_LINK else None
            # IPv4 link-local stays: a bare cable between two machines has nothing else.
            if ip and not ip.is_loopback and not (ip.version == 6 and ip.is_link_local):
                ranked.append(((name.lower().startswith(_VIRTUAL_INTERFACES), ip.version), ip))
    return [ip for _, ip in sorted(ranked, key=lambda pair: pair[0])]


def listening_ips(bind: IP) -> list[IP]:
    if not bind.is_unspecified:
        return [bind]
    ips = [ip for ip in interface_ips() if ip.version <= bind.version]
    return ips[:MAX_PER_NODE] or [ipaddress.ip_address("127.0.0.1" if bind.version == 4 else "::1")]


class _StoredMembers(Versioned, frozen=True):
    """What members.json holds: each member's addresses, by its id."""

    members: dict[str, tuple[str, ...]]


@dataclass
class DialTarget:
    """An address to dial, with the last attempt's outcome and the time of the next."""

    address: Address
    source: AddressSource
    outcome: DialOutcome = DialOutcome.TRYING
    detail: str = ""
    busy: bool = False  # It is being dialled, or is connected.
    worked: bool = False
    failures: int = 0
    due_at: float = 0.0

    def attempt(self) -> DialAttempt:
        return DialAttempt(str(self.address), self.source, self.outcome, self.detail)

    @property
    def is_given_name(self) -> bool:
        """It may stand for many machines, so each of its addresses becomes a target."""
        return self.source == AddressSource.GIVEN and self.address.ip is None


class AddressBook:
    """The addresses worth dialling, where each came from, and when to try it next.

    `take_due` hands a target out, and `release` takes it back with a backoff, so no address is
    dialled twice at once. A target lasts while any source lists it. It is thread-safe.
    """

    def __init__(
        self, home: Path, given: Iterable[Address], only: Collection[str] | None = None
    ) -> None:
        """With `only`, every other member that was remembered is forgotten."""
        self._path = home / MEMBERS_FILE
        self._lock = threading.Lock()
        self._targets = {address: DialTarget(address, AddressSource.GIVEN) for address in given}
        self._books: dict[AddressSource, dict[str, tuple[Address, ...]]] = {
            AddressSource.LEARNT: {},  # By member id.
            AddressSource.MDNS: {},  # By record name.
            AddressSource.NAMED: {},  # By the name that was given.
        }
        self._incoming: dict[str, DialAttempt] = {}
        self._saved: _StoredMembers | None = None
        try:
            remedy = "It will be written anew."
            self._saved = read_versioned(self._path, _StoredMembers, MEMBERS_VERSION, remedy)
        except PotluckError as error:
            log.warning("%s", error)  # The file is only a shortcut to finding the members.
        for id, texts in self._saved.members.items() if self._saved else ():
            if only is None or id in only:
                self._enter(AddressSource.LEARNT, id, parse_all(texts), AddressSource.REMEMBERED)
        self.save()

    def learn(self, source: AddressSource, key: str, addresses: tuple[Address, ...]) -> None:
        """Replaces one entry of a source's book. An mDNS record without addresses is withdrawn."""
        with self._lock:
            self._enter(source, key, addresses, source)

    def looked_up(self, name: DialTarget, addresses: Sequence[Address]) -> None:
        """After a failed look-up the old addresses stay, since DNS may only be down."""
        if not addresses:
            return self.report(name, DialOutcome.UNKNOWN_NAME, "")
        # DNS servers shuffle their records, which must not count as a change.
        found = tuple(sorted(addresses, key=str)[:MAX_MEMBERS])
        self.learn(AddressSource.NAMED, str(name.address), found)
        detail = found[0].host if len(found) == 1 else f"{len(found)} addresses"
        return self.report(name, DialOutcome.LOOKED_UP, detail)

    def retry_all(self) -> None:
        """For when this machine's network has changed, so that what failed may work now."""
        with self._lock:
            for target in self._targets.values():
                target.due_at = 0.0

    def take_due(self) -> list[DialTarget]:
        now = time.monotonic()
        with self._lock:
            due = [t for t in self._targets.values() if not t.busy and t.due_at <= now]
            for target in due:
                target.busy = True
        return sorted(due, key=lambda target: target.failures)

    def report(self, target: DialTarget, outcome: DialOutcome, detail: str) -> None:
        with self._lock:
            changed = (outcome, detail) != (target.outcome, target.detail)
            target.outcome, target.detail = outcome, detail
            if outcome == DialOutcome.CONNECTED:
                target.worked, target.failures = True, 0
        if changed and outcome in FAULTS:
            log.warning("Can't join %s", target.attempt())

    def release(self, target: DialTarget) -> None:
        """Schedules the next attempt, once this one or its connection has ended."""
        with self._lock:
            if target.outcome == DialOutcome.CONNECTED:
                target.outcome = DialOutcome.LOST
            doubled_s = _FIRST_RETRY_S * 2 ** min(target.failures, 10)
            wait_s = min(doubled_s, self._max_backoff_s(target))
            target.failures += 1
            target.due_at = time.monotonic() + wait_s * random.uniform(0.5, 1)
            target.busy = False
            self._prune()

    def report_incoming(self, host: str, outcome: DialOutcome, detail: str) -> None:
        attempt = DialAttempt(host, AddressSource.INCOMING, outcome, detail)
        with self._lock:
            previous = self._incoming.pop(host, None)
            if outcome not in FAULTS:
                return
            self._incoming[host] = attempt
            if len(self._incoming) > _MAX_INCOMING:
                del self._incoming[next(iter(self._incoming))]
        if attempt != previous:
            log.warning("Turned away %s", attempt)

    def attempts(self) -> tuple[DialAttempt, ...]:
        with self._lock:
            return (*map(DialTarget.attempt, self._targets.values()), *self._incoming.values())

    def save(self) -> None:
        """Writes the members' addresses, if they have changed. Blocks."""
        with self._lock:
            book = self._books[AddressSource.LEARNT]
            members = {key: tuple(map(str, addresses)) for key, addresses in book.items()}
        remembered = _StoredMembers(MEMBERS_VERSION, members)
        if (members or self._saved) and remembered != self._saved:
            self._saved = remembered
            try:
                write_versioned(self._path, remembered, private=True)
            except PotluckError as error:
                log.warning("Members' addresses won't be remembered. %s", error)

    def _max_backoff_s(self, target: DialTarget) -> float:
        names = self._books[AddressSource.NAMED]
        found = (self._targets[address] for address in names.get(str(target.address), ()))
        if any(each.outcome == DialOutcome.CONNECTED for each in found):
            return _LOOK_UP_AGAIN_S
        eager = (
            target.source == AddressSource.GIVEN
            or any(target.address in addresses for addresses in names.values())
            or (target.worked and target.failures < _EAGER_FAILURES)
        )
        return _EAGER_RETRY_S if eager and target.outcome != DialOutcome.SELF else _IDLE_RETRY_S

    def _enter(
        self, book: AddressSource, key: str, addresses: tuple[Address, ...], source: AddressSource
    ) -> None:
        """New targets are labelled with `source`."""
        entries = self._books[book]
        before = entries.pop(key, ())
        if addresses or book == AddressSource.LEARNT:
            entries[key] = addresses
        if len(entries) > MAX_MEMBERS:
            del entries[next(iter(entries))]
        elif before == addresses:
            return
        for address in addresses:
            target = self._targets.setdefault(address, DialTarget(address, source))
            if address not in before:
                target.due_at = 0.0
        self._prune()

    def _prune(self) -> None:
        """A busy target stays, or its address could come back and be dialled a second time."""
        wanted = {a for each in self._books.values() for known in each.values() for a in known}
        self._targets = {
            address: target
            for address, target in self._targets.items()
            if address in wanted or target.busy or target.source == AddressSource.GIVEN
        }
