"""The leader's workers, a team to each group: sending them orders, and hearing from them.

Only the leader's main thread calls this. A team is lost whole, and only within `listen`.
"""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from potluck.core.training import Replica
from potluck.jobs.channel import Address, Gone, LeaderContext
from potluck.train import protocol
from potluck.train.leader.dealing import Pace
from potluck.train.protocol import Answer, Failed, Order, Stepped

_CHECK_EVERY_S = 0.1


@dataclass(eq=False)
class Team:
    group: Replica
    addresses: list[Address]
    nodes: list[str]
    trained: dict[Address, list[str]] = field(default_factory=dict)  # Of seats that are built.
    active: bool = False  # It has the job's weights, or has been told where to take them.
    pace: Pace = field(default_factory=Pace)
    steps: deque[int] = field(default_factory=deque)  # The numbers of its pending steps.
    counted: int = 0  # Its weight in this round.
    spoilt: bool = False  # This round's loss or weights stopped being finite.
    spoilt_in_a_row: int = 0  # Rounds, or steps if it is alone.
    done: int = 0  # Tokens, or examples,
    batch: int = 0  # and those of its last step.

    @property
    def built(self) -> bool:
        return len(self.trained) == len(self.addresses)

    @property
    def name(self) -> str:
        return " + ".join(dict.fromkeys(self.nodes))


@dataclass(frozen=True)
class Loss:
    team: Team
    rank: int | None  # The seat at fault, if that is known.
    reason: str
    failed: Failed | None = None
    crashed: bool = False


class Crew:
    def __init__(self, office: LeaderContext, meanwhile: Callable[[], None]) -> None:
        self.office = office
        self.teams: list[Team] = []
        self.losses: list[Loss] = []  # For whoever replaces teams to take.
        self.stepped: list[tuple[Team, Stepped]] = []  # For whoever deals steps to take.
        self._meanwhile = meanwhile
        self._answers: dict[Address, Answer] = {}
        self._topics = itertools.count()
        self._checked_at = 0.0

    @property
    def active(self) -> list[Team]:
        return [team for team in self.teams if team.active]

    def topic(self, purpose: str) -> str:
        """One that has never been used, and starts no other."""
        return f"{purpose}/{next(self._topics)}/"

    def send(self, to: Address, order: Order) -> None:
        with contextlib.suppress(Gone):  # `listen` finds that out.
            self.office.send(to, protocol.ORDERS, protocol.encode(order))

    def tell(self, team: Team, order: Order) -> None:
        for address in team.addresses:
            self.send(address, order)

    def ask(self, questions: Mapping[Team, Order]) -> dict[Team, list[Answer]]:
        for team, order in questions.items():
            self.tell(team, order)
        return self.collect(questions)

    def collect(
        self, teams: Iterable[Team], watch: Callable[[Iterable[Answer]], None] = lambda _: None
    ) -> dict[Team, list[Answer]]:
        """Waits for an answer from each of their seats, but not from a team that is lost."""
        left = list(teams)
        while any(a not in self._answers for team in left for a in team.addresses):
            self.listen()
            left = [team for team in left if team in self.teams]
            watch(self._answers.values())
        answers, self._answers = self._answers, {}
        return {team: [answers[address] for address in team.addresses] for team in left}

    def listen(self, timeout_s: float = _CHECK_EVERY_S) -> None:
        with contextlib.suppress(TimeoutError):
            letter = self.office.receive(protocol.REPORTS, timeout_s=timeout_s)
            if team := self.team_of(letter.sender):
                self._hear(team, letter.sender, protocol.report_decoder.decode(letter.body))
        if time.monotonic() - self._checked_at >= _CHECK_EVERY_S:
            self._checked_at = time.monotonic()
            for team in list(self.teams):
                self._check(team)
            self._meanwhile()

    def team_of(self, address: Address) -> Team | None:
        return next((team for team in self.teams if address in team.addresses), None)

    def lose(self, loss: Loss) -> None:
        if loss.team in self.teams:
            self.losses.append(loss)
            self.stop_worker(loss.team)

    def stop_worker(self, team: Team) -> None:
        self.teams.remove(team)
        for address in team.addresses:
            self.office.stop_worker(address)

    def _hear(self, team: Team, sender: Address, report: protocol.Report) -> None:
        if isinstance(report, Failed):
            self._check(team)
            rank = None if report.lost else team.addresses.index(sender)
            self.lose(Loss(team, rank, report.failure.message, report))
        elif isinstance(report, protocol.Built):
            team.trained[sender] = report.trained
        elif not isinstance(report, Stepped):
            self._answers[sender] = report
        elif sender == team.addresses[-1]:
            self.stepped.append((team, report))

    def _check(self, team: Team) -> None:
        for rank, address in enumerate(team.addresses):
            if reason := self.office.gone(address):
                self.lose(Loss(team, rank, reason, crashed=self.office.crashed(address)))
