"""The addresses worth dialling, where each came from, and when to try it next."""

import logging
import random
import threading
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from potluck.core.errors import PotluckError
from potluck.disk import Versioned, read_versioned, write_versioned
from potluck.mesh.addresses import Address, parse_all
from potluck.mesh.diagnosis import Attempt, Outcome, Source
from potluck.mesh.frames import MAX_MEMBERS
from potluck.mesh.identity import MEMBERS_FILE

MEMBERS_VERSION = 1
_FIRST_RETRY_S = 0.2
_EAGER_RETRY_S = 3.0  # The longest wait for an address that the user gave, or that has worked.
_IDLE_RETRY_S = 30.0
_EAGER_FAILURES = 200  # About ten minutes. A replaced container never comes back to its address.
_LOOK_UP_AGAIN_S = 10.0  # While one of a name's addresses is connected, and tells of the others.
_MAX_INCOMING = 32
_FAULTS = (Outcome.OTHER_SECRET, Outcome.OTHER_VERSION, Outcome.DUPLICATE)
_log = logging.getLogger(__name__)


class _Remembered(Versioned, frozen=True):
    members: dict[str, tuple[str, ...]]


@dataclass
class Target:
    address: Address
    source: Source
    outcome: Outcome = Outcome.TRYING
    detail: str = ""
    busy: bool = False  # Being dialled, or connected.
    worked: bool = False
    failures: int = 0
    due_at: float = 0.0

    @property
    def is_given_name(self) -> bool:
        """It may stand for many machines, so each of its addresses becomes a target."""
        return self.source == Source.GIVEN and self.address.ip is None


class Directory:
    def __init__(
        self, home: Path, given: Iterable[Address], only: Collection[str] | None = None
    ) -> None:
        """With `only`, every other member that was remembered is forgotten."""
        self._path = home / MEMBERS_FILE
        self._lock = threading.Lock()
        self._targets = {address: Target(address, Source.GIVEN) for address in given}
        self._books: dict[Source, dict[str, tuple[Address, ...]]] = {
            Source.LEARNT: {},  # By member id.
            Source.MDNS: {},  # By record name.
            Source.NAMED: {},  # By the name that was given.
        }
        self._incoming: dict[str, Attempt] = {}
        self._saved: _Remembered | None = None
        try:
            self._saved = read_versioned(
                self._path, _Remembered, MEMBERS_VERSION, "It will be written anew."
            )
        except PotluckError as error:
            _log.warning("%s", error)  # Only a shortcut: members are found in other ways too.
        for member_id, texts in self._saved.members.items() if self._saved else ():
            if only is None or member_id in only:
                self._enter(Source.LEARNT, member_id, parse_all(texts), Source.REMEMBERED)
        self.save()

    def learn(self, member_id: str, addresses: tuple[Address, ...]) -> None:
        with self._lock:
            self._enter(Source.LEARNT, member_id, addresses, Source.LEARNT)

    def discover(self, record: str, addresses: tuple[Address, ...]) -> None:
        """No addresses means that the record was withdrawn."""
        with self._lock:
            self._enter(Source.MDNS, record, addresses, Source.MDNS)

    def looked_up(self, name: Target, addresses: Sequence[Address]) -> None:
        """After a failed look-up the old addresses stay, since DNS may only be down."""
        if not addresses:
            return self.report(name, Outcome.UNKNOWN_NAME, "")
        # Servers shuffle their answers, which is no news.
        found = tuple(sorted(addresses, key=str)[:MAX_MEMBERS])
        with self._lock:
            self._enter(Source.NAMED, str(name.address), found, Source.NAMED)
        detail = found[0].host if len(found) == 1 else f"{len(found)} addresses"
        return self.report(name, Outcome.LOOKED_UP, detail)

    def hurry(self) -> None:
        """Our own network changed, so what failed before may work now."""
        with self._lock:
            for target in self._targets.values():
                target.due_at = 0.0

    def take_due(self) -> list[Target]:
        now = time.monotonic()
        with self._lock:
            due = [t for t in self._targets.values() if not t.busy and t.due_at <= now]
            for target in due:
                target.busy = True
        return sorted(due, key=lambda target: target.failures)

    def report(self, target: Target, outcome: Outcome, detail: str) -> None:
        with self._lock:
            news = (outcome, detail) != (target.outcome, target.detail)
            target.outcome, target.detail = outcome, detail
            if outcome == Outcome.CONNECTED:
                target.worked, target.failures = True, 0
        if news and outcome in _FAULTS:
            _log.warning("Can't join %s", _attempt(target))

    def release(self, target: Target) -> None:
        """The attempt or the connection is over."""
        with self._lock:
            if target.outcome == Outcome.CONNECTED:
                target.outcome = Outcome.LOST
            wait_s = min(_FIRST_RETRY_S * 2 ** min(target.failures, 10), self._longest_s(target))
            target.failures += 1
            target.due_at = time.monotonic() + wait_s * random.uniform(0.5, 1)
            target.busy = False
            self._prune()

    def report_incoming(self, host: str, outcome: Outcome, detail: str) -> None:
        attempt = Attempt(host, Source.INCOMING, outcome, detail)
        with self._lock:
            previous = self._incoming.pop(host, None)
            if outcome not in _FAULTS:
                return
            self._incoming[host] = attempt
            if len(self._incoming) > _MAX_INCOMING:
                del self._incoming[next(iter(self._incoming))]
        if attempt != previous:
            _log.warning("Turned away %s", attempt)

    def attempts(self) -> tuple[Attempt, ...]:
        with self._lock:
            return (*map(_attempt, self._targets.values()), *self._incoming.values())

    def save(self) -> None:
        with self._lock:
            book = self._books[Source.LEARNT]
            members = {key: tuple(map(str, addresses)) for key, addresses in book.items()}
        remembered = _Remembered(MEMBERS_VERSION, members)
        if (members or self._saved) and remembered != self._saved:
            self._saved = remembered
            try:
                write_versioned(self._path, remembered, private=True)
            except PotluckError as error:
                _log.warning("Members' addresses won't be remembered. %s", error)

    def _longest_s(self, target: Target) -> float:
        names = self._books[Source.NAMED]
        found = (self._targets[address] for address in names.get(str(target.address), ()))
        if any(each.outcome == Outcome.CONNECTED for each in found):
            return _LOOK_UP_AGAIN_S
        eager = (
            target.source == Source.GIVEN
            or any(target.address in addresses for addresses in names.values())
            or (target.worked and target.failures < _EAGER_FAILURES)
        )
        return _EAGER_RETRY_S if eager and target.outcome != Outcome.SELF else _IDLE_RETRY_S

    def _enter(
        self, book: Source, key: str, addresses: tuple[Address, ...], source: Source
    ) -> None:
        entries = self._books[book]
        before = entries.pop(key, ())
        if addresses or book == Source.LEARNT:
            entries[key] = addresses
        if len(entries) > MAX_MEMBERS:
            del entries[next(iter(entries))]
        elif before == addresses:
            return
        for address in addresses:
            target = self._targets.setdefault(address, Target(address, source))
            if address not in before:
                target.due_at = 0.0
        self._prune()

    def _prune(self) -> None:
        """A busy target stays, or its address could come back and be dialled a second time."""
        wanted = {a for each in self._books.values() for known in each.values() for a in known}
        self._targets = {
            address: target
            for address, target in self._targets.items()
            if address in wanted or target.busy or target.source == Source.GIVEN
        }


def _attempt(target: Target) -> Attempt:
    return Attempt(str(target.address), target.source, target.outcome, target.detail)
