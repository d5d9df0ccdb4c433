"""A job's evaluators: one for each core and each GPU that the members offer and memory allows."""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from potluck.core.errors import BusyError, DoesNotFitError, PotluckError, UnavailableError
from potluck.core.hardware import RAM, Device
from potluck.core.units import MIB, format_size
from potluck.evolve import protocol
from potluck.evolve.dealing import Hand
from potluck.evolve.protocol import Built, Memory
from potluck.jobs.channel import Address, LeaderContext, NodeResources

_FIRST_BYTES = 16 * MIB  # Until the task has run there, and its need is known.
_REST_S = 300.0


@dataclass(eq=False)
class Place:
    """One device of a node, for as long as that node runs."""

    key: str
    offer: NodeResources
    device: Device
    present: bool = True
    need: Memory = field(default_factory=dict)  # Of one evaluator.
    overhead: int = 0
    proven: bool = False  # It has scored a candidate.
    failures: int = 0  # In a row.
    trouble: PotluckError | None = None  # Why it has no evaluator.
    rests_until: float = 0.0
    done: int = 0

    @property
    def node(self) -> str:
        return self.offer.machine.name

    def __str__(self) -> str:
        return self.node if self.device.kind == "cpu" else f"{self.node} ({self.device.name})"


@dataclass(eq=False)
class Evaluator:
    address: Address
    place: Place
    hand: Hand
    heard_at: float
    is_first: bool  # On its node, which leaves room for one process beyond what it offers.
    claim: Memory
    built: Built | None = None
    joins: int = 0
    donor: Address | None = None  # Who has been asked for tensors on its behalf.


class Crew:
    def __init__(
        self,
        office: LeaderContext,
        begin: Callable[[Device], protocol.Begin],
        note: Callable[[str], None],
    ) -> None:
        self.places: dict[str, Place] = {}
        self.evaluators: dict[Address, Evaluator] = {}
        self._office = office
        self._begin = begin
        self._note = note

    def joined(self) -> list[Evaluator]:
        return [each for each in self.evaluators.values() if each.joins]

    def at(self, place: Place) -> list[Evaluator]:
        return [each for each in self.evaluators.values() if each.place is place]

    def working(self) -> set[str]:
        """Places that score, or will again once their evaluator has restarted."""
        proven = (place for place in self.places.values() if place.proven and place.present)
        restarting = {place.key for place in proven if not place.trouble}
        return restarting | {each.place.key for each in self.joined()}

    def tend(self, now: float) -> None:
        """Sees who is here, and hires wherever there is room."""
        for place in self.places.values():
            place.present = False
        for offer in sorted(self._office.resources(), key=lambda offer: not offer.is_submitter):
            if offer.refusal:
                self._note(f"{offer.machine.name} is left out. {offer.refusal}")
                continue
            for device in offer.machine.devices:
                key = f"{offer.machine.id} {offer.incarnation} {device.name}"
                place = self.places.setdefault(key, Place(key, offer, device))
                place.offer, place.present = offer, True
                if now >= place.rests_until:
                    self._fill(place, now)
        links = self._office.links()
        here = next((p.offer.machine.id for p in self.places.values() if p.offer.is_submitter), "")
        for each in self.evaluators.values():
            link = links.get((here, each.place.offer.machine.id))
            each.hand.trip_s = 2 * link.latency_ms / 1000 if link else 0.0

    def grow(self, evaluator: Evaluator, memory: Memory) -> DoesNotFitError | None:
        """Sets aside what it has turned out to need, or says why that can't be done."""
        place = evaluator.place
        place.need = dict(Counter(place.need) | Counter(memory))
        evaluator.claim = _claim(place, memory, evaluator.is_first)
        try:
            self._office.resize(evaluator.address, evaluator.claim)
        except DoesNotFitError:
            return _too_small(place, memory)
        except UnavailableError:
            pass  # It is found gone in a moment.
        return None

    def stop_worker(self, evaluator: Evaluator) -> None:
        del self.evaluators[evaluator.address]
        self._office.stop_worker(evaluator.address)

    def rest(self, place: Place, trouble: PotluckError, now: float) -> None:
        """It is tried again later, in case its owner has put it right."""
        place.trouble, place.need, place.failures, place.proven = trouble, {}, 0, False
        self.pause(place, now)

    def pause(self, place: Place, now: float) -> None:
        place.rests_until = now + _REST_S

    def hopeless(self) -> PotluckError | None:
        """Why nobody can work, unless someone does, or one who did may come back."""
        if self.evaluators or any(place.proven for place in self.places.values()):
            return None
        troubles = [place.trouble for place in self.places.values() if place.present]
        lasting = [e for e in troubles if e and not isinstance(e, UnavailableError | BusyError)]
        return lasting[0] if lasting and len(lasting) == len(troubles) else None

    def _fill(self, place: Place, now: float) -> None:
        machine = place.offer.machine
        # The first shows what the task needs there, and whether it runs at all.
        wanted = place.offer.threads if place.device.kind == "cpu" and place.proven else 1
        for count in itertools.count(len(self.at(place))):
            if count >= wanted:
                return
            others = [e for e in self.evaluators.values() if e.place.offer.machine.id == machine.id]
            is_first = not any(each.is_first for each in others)
            claim = _claim(place, place.need or {place.device.pool: _FIRST_BYTES}, is_first)
            total = sum((Counter(each.claim) for each in others), Counter(claim))
            try:
                if total - Counter(machine.memory):
                    raise _too_small(place, claim)
                address = self._office.spawn(machine.id, claim)
            except PotluckError as error:
                self._refused(place, count, error, now)
                return
            place.trouble = None
            hand = Hand(place.key)
            self.evaluators[address] = Evaluator(address, place, hand, now, is_first, claim)
            protocol.send(self._office, address, self._begin(place.device))

    def _refused(self, place: Place, count: int, error: PotluckError, now: float) -> None:
        place.rests_until = now + 5
        if not count:
            place.trouble = error
            self._note(f"{place} is left out for now. {error}")
        elif isinstance(error, DoesNotFitError):
            self._note(f"{place} has memory for {count} of its {place.offer.threads} cores.")


def _claim(place: Place, need: Memory, is_first: bool) -> Memory:
    return dict(Counter(need) + Counter({RAM: 0 if is_first else place.overhead}))


def _too_small(place: Place, need: Memory) -> DoesNotFitError:
    return DoesNotFitError(
        f"The task needs at least {format_size(max(need.values(), default=0))} on {place}, which "
        "has less to spare. Unload a model, raise that node's --memory, or make the task smaller."
    )
