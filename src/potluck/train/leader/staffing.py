"""Who works on a job: planning, hiring, and what becomes of a machine whose worker was lost."""

import contextlib
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from potluck.core.errors import DoesNotFitError, PotluckError, UnavailableError
from potluck.core.train_settings import TrainSettings
from potluck.core.training import Replica, TrainingPlan
from potluck.jobs.channel import Address, Gone, NodeResources
from potluck.jobs.pytorch import pack
from potluck.train import protocol
from potluck.train.leader.crew import Crew, Loss, Team
from potluck.train.leader.subject import Subject

_LOOK_EVERY_S = 0.5
_PLAN_EVERY_S = 10.0  # If nobody comes or goes, memory may still be freed, or a link be found.
_FIRST_REST_S = 1.0
_LONGEST_REST_S = 300.0
_FORGIVEN_AFTER_S = 900.0
_MOST_FAULTS = 3  # At one step. Then it isn't chance.


@dataclass
class _Record:
    """Of one run of one node."""

    rest_s: float = 0.0
    rests_until: float = -math.inf
    fault_step: int = -1
    faults: int = 0
    error: PotluckError | None = None  # Why it is no longer asked.


class Staffing:
    def __init__(
        self, crew: Crew, subject: Subject, settings: TrainSettings, note: Callable[[str], None]
    ) -> None:
        self.obstacle: PotluckError | None = None  # Why there is no team at all.
        self.could_rearrange = False  # A new machine would be of use, but not as things stand.
        self._crew, self._office = crew, crew.office
        self._subject, self._settings, self._note = subject, settings, note
        self._records: dict[str, _Record] = {}  # By incarnation.
        self._hired_from: dict[str, NodeResources] = {}  # By machine.
        self._averaging = False  # The plan has room for more groups.
        self._seen: set[str] = set()
        self._planned_for: set[str] = set()
        self._looked_at = self._planned_at = -math.inf
        self._supply_error: PotluckError | None = None

    def usable(self) -> list[NodeResources]:
        offers = self._office.resources()
        for offer in offers:
            if offer.refusal:
                self._note(f"{offer.machine.name} is left out: {offer.refusal}")
        now = time.monotonic()
        records = [(offer, self._record(offer)) for offer in offers if not offer.refusal]
        return [o for o, record in records if not record.error and record.rests_until <= now]

    def leaving(self) -> list[Team]:
        """Those with a node that is stopping, which waits a little for them to be dismissed."""
        staying = {offer.machine.id for offer in self._office.resources()}
        return [t for t in self._crew.teams if any(s.machine not in staying for s in t.group.ranks)]

    def release(self, teams: list[Team], step: int) -> None:
        for team in filter(self._crew.teams.__contains__, teams):
            self._note(f"{team.name} left at step {step:,}, since a node is stopping.")
            self._crew.stop_worker(team)
            self._planned_at = -math.inf

    def review(self, step: int, *, blank: bool) -> None:
        """Hires what it can. Raises if the job is held up by something that waiting won't mend."""
        if self._supply_error:
            raise self._supply_error
        while self._crew.losses:
            self._judge(self._crew.losses.pop(0), step)
        now = time.monotonic()
        if now - self._looked_at < _LOOK_EVERY_S:
            return
        self.release([team for team in self.leaving() if not team.active], step)
        self._looked_at, offers = now, self.usable()
        present = {offer.incarnation for offer in offers}
        changed, grown = present != self._seen, bool(present - self._seen)
        self._seen = present
        if not changed and now - self._planned_at < _PLAN_EVERY_S:
            return
        self._planned_at = now
        busy = {seat.machine for team in self._crew.teams for seat in team.group.ranks}
        idle = [offer for offer in offers if offer.machine.id not in busy]
        if not busy:
            self._start(offers, blank)
        elif idle and self._averaging:
            plan = self._plan(idle, more=True)
            self._hire(plan, idle, blank, tell=grown or bool(plan.replicas))
        elif not self._averaging:
            new = [offer for offer in idle if offer.incarnation not in self._planned_for]
            self.could_rearrange = bool(new) and self._would_use(new, offers)

    def _would_use(self, new: list[NodeResources], offers: list[NodeResources]) -> bool:
        with contextlib.suppress(DoesNotFitError):
            used = {seat.machine for group in self._plan(offers).replicas for seat in group.ranks}
            if any(offer.machine.id in used for offer in new):
                return True
        for offer in new:
            self._note(f"{offer.machine.name} is left out for now: it would make nothing quicker.")
        return False

    def dismiss_all(self) -> None:
        for team in list(self._crew.teams):
            self._crew.stop_worker(team)
        self._looked_at = self._planned_at = -math.inf
        self.could_rearrange = False

    def _start(self, offers: list[NodeResources], blank: bool) -> None:
        records = [self._record(offer) for offer in self._office.resources() if not offer.refusal]
        rests_s = [r.rests_until - time.monotonic() for r in records if not r.error]
        if any(0 < rest_s <= _FIRST_REST_S for rest_s in rests_s):
            self._planned_at = -math.inf
            return  # That is sooner than planning without it, and again with it.
        try:
            plan = self._plan(offers)
        except DoesNotFitError as error:
            resting = len(offers) < len(rests_s)
            if not resting and (fault := next((r.error for r in records if r.error), None)):
                raise fault from None
            self.obstacle = None if resting else error
        else:
            self.obstacle, self._averaging = None, plan.averaging
            self._planned_for = {offer.incarnation for offer in offers}
            self._hire(plan, offers, blank, tell=True)

    def _plan(self, offers: list[NodeResources], *, more: bool = False) -> TrainingPlan:
        if not offers:
            why = [f"{o.machine.name}: {o.refusal}" for o in self._office.resources() if o.refusal]
            raise DoesNotFitError(" ".join(["No node can train.", *why]))
        threads = {offer.machine.id: offer.threads for offer in offers}
        machines = [offer.machine for offer in offers]
        return self._subject.arrange(machines, threads, self._office.links(), more=more)

    def _hire(
        self, plan: TrainingPlan, offers: list[NodeResources], blank: bool, *, tell: bool
    ) -> None:
        for reason in plan.reasons if tell else ():
            self._note(reason)
        self._hired_from |= {offer.machine.id: offer for offer in offers}
        for group in plan.replicas:
            if not (addresses := self._hire_seats(group)):
                continue
            nodes = [self._hired_from[seat.machine].machine.name for seat in group.ranks]
            self._crew.teams.append(Team(group, addresses, nodes))
            topic = self._crew.topic("part")
            for rank, address in enumerate(addresses):
                build = protocol.Build(
                    topic, self._subject.plan, self._settings, group, rank, addresses, blank
                )
                self._crew.send(address, build)
                threading.Thread(target=self._supply, args=(address,), daemon=True).start()

    def _hire_seats(self, group: Replica) -> list[Address]:
        addresses: list[Address] = []
        for seat in group.ranks:
            try:
                addresses.append(self._office.spawn(seat.machine, seat.memory))
            except (DoesNotFitError, UnavailableError) as error:
                offer = self._hired_from[seat.machine]
                self._note(f"{offer.machine.name} can't take a worker now: {error}")
                self._rest(self._record(offer))
                for address in addresses:
                    self._office.stop_worker(address)
                return []
        return addresses

    def _supply(self, worker: Address) -> None:
        try:
            while True:
                name = self._office.receive(protocol.BASE, worker).body.decode()
                self._office.send(worker, protocol.BASE, pack({name: self._subject.tensor(name)}))
        except Gone:
            pass
        except PotluckError as error:
            self._supply_error = error
        except Exception as error:
            self._supply_error = PotluckError(f"Can't read the base model: {error}")

    def _judge(self, loss: Loss, step: int) -> None:
        seats = loss.team.group.ranks
        blamed = seats if loss.rank is None else [seats[loss.rank]]
        who = loss.team.name if loss.rank is None else loss.team.nodes[loss.rank]
        self._planned_at = -math.inf
        records = [self._record(self._hired_from[seat.machine]) for seat in blamed]
        for record in records:
            self._rest(record)
        if loss.rank is not None and (loss.failed or loss.crashed):
            record = records[0]
            record.faults = record.faults + 1 if record.fault_step == step else 1
            record.fault_step = step
            if record.faults >= _MOST_FAULTS or (loss.failed and loss.failed.certain):
                kind = type(loss.failed.failure.error()) if loss.failed else PotluckError
                record.error = kind(f"Training failed on {who}: {loss.reason}")
                self._note(f"{who} is left out until it is restarted: {loss.reason}")
                return
        self._note(f"Lost {who} after step {step:,}: {loss.reason}")

    def _rest(self, record: _Record) -> None:
        now = time.monotonic()
        forgiven = now - record.rests_until > _FORGIVEN_AFTER_S
        record.rest_s = _FIRST_REST_S if forgiven else min(2 * record.rest_s, _LONGEST_REST_S)
        record.rests_until = now + record.rest_s

    def _record(self, offer: NodeResources) -> _Record:
        return self._records.setdefault(offer.incarnation, _Record())
