"""The leader's side of averaging. No weights pass through it.

- Members change nothing until all of them have the whole exchange, and the leader commits it.
  One that dies before then costs its own share: the others exchange again.
- After each commit they report a digest. One that differs takes the others' weights.
"""

from collections import Counter
from collections.abc import Callable, Iterable

from potluck.core.errors import Failure
from potluck.core.train_settings import Bits
from potluck.jobs.channel import Address
from potluck.train import protocol
from potluck.train.leader.crew import Crew, Loss, Team
from potluck.train.protocol import Answer, Gathered, Route, Settled

MOST_SPOILT_ROUNDS = 3


class Rounds:
    def __init__(self, crew: Crew, bits: Bits, note: Callable[[str], None]) -> None:
        self._crew, self._bits, self._note = crew, bits, note
        self._stale: set[Team] = set()

    def average(self, lr: float, momentum: float, *, last: bool) -> None:
        while self._crew.active and not self._exchange(self._crew.active):
            pass
        commits = {t: protocol.Commit(lr, momentum, t.spoilt, last) for t in self._crew.active}
        self._compare(self._crew.ask(commits))
        for team in self._stale:
            self._note(f"The weights on {team.name} had drifted, and are replaced by the others'.")

    def reckon(self, step: int) -> int:
        """After a round. Gives how many in a row have now gone wrong in every group."""
        teams = self._crew.active
        for team in teams:
            team.spoilt_in_a_row = team.spoilt_in_a_row + 1 if team.spoilt else 0
            team.counted, team.spoilt, team.pace.resting = 0, False, False
        everywhere = min((team.spoilt_in_a_row for team in teams), default=0)
        for team in filter(lambda team: team.spoilt_in_a_row, teams):
            self._note(
                f"The loss on {team.name} wasn't finite, so its share of the round that ended at "
                f"step {step:,} was left out, and it starts again from the shared weights."
            )
            if team.spoilt_in_a_row >= MOST_SPOILT_ROUNDS and not everywhere:
                reason = f"Its loss wasn't finite in {team.spoilt_in_a_row} rounds in a row."
                failed = protocol.Failed(Failure("error", reason), certain=True)
                self._crew.lose(Loss(team, len(team.nodes) - 1, reason, failed))
        return everywhere

    def admit(self, newcomers: list[Team]) -> None:
        """Between rounds. Only a group that isn't alone keeps an anchor."""
        averaging = len(self._crew.active) + len(newcomers) > 1
        self._compare(self._crew.ask(dict.fromkeys(self._crew.active, protocol.Anchor(averaging))))
        if self._crew.active:
            for team in newcomers:
                team.active = True
                self._stale.add(team)

    def catch_up(self) -> None:
        """Those who lack the shared weights take them from the others, who train on meanwhile."""
        stale, self._stale = self._stale, set()
        sound = [team for team in self._crew.active if team not in stale]
        for number, team in enumerate(team for team in self._crew.active if team in stale):
            if not sound:
                self._crew.lose(Loss(team, None, "The groups that had the weights were lost."))
                continue
            donor, topic = sound[number % len(sound)], self._crew.topic("join")
            for address, names in team.trained.items():
                routes = _routes(names, donor)
                for route in routes:
                    wanted = [names[place] for place in route.tensors]
                    give = protocol.Give(
                        topic, address, [protocol.WEIGHTS, protocol.MOMENTUM], wanted
                    )
                    self._crew.send(route.address, give)
                self._crew.send(address, protocol.Take(topic, [r.address for r in routes], True))

    def _exchange(self, members: list[Team]) -> bool:
        topic = self._crew.topic("round")
        weights = [0 if team.spoilt else team.counted for team in members]
        shares = [weight / max(sum(weights), 1) for weight in weights]
        for member, team in enumerate(members):
            for address, names in team.trained.items():
                routes = [[] if other is team else _routes(names, other) for other in members]
                self._crew.send(
                    address, protocol.Exchange(topic, member, shares, routes, self._bits)
                )
        abandoned = False

        def watch(answers: Iterable[Answer]) -> None:
            nonlocal abandoned
            whole = all(isinstance(answer, Gathered) and answer.whole for answer in answers)
            if not abandoned and not (whole and members == self._crew.active):
                abandoned = True
                for team in self._crew.active:
                    self._crew.tell(team, protocol.Abandon(topic))

        missing: list[Address] = []
        for team, answers in self._crew.collect(members, watch).items():
            for answer in answers:
                assert isinstance(answer, Gathered)
                team.spoilt |= answer.spoilt
                missing += filter(None, [answer.missing])
        # Two that reach the leader may not reach each other. Each blames the other; one must go.
        if missing and members == self._crew.active and (cut := self._crew.team_of(missing[0])):
            self._crew.lose(Loss(cut, None, "Another group couldn't reach it."))
        return not abandoned

    def _compare(self, answers: dict[Team, list[Answer]]) -> None:
        digests = {
            team: sum(each.digest for each in seats if isinstance(each, Settled)) % (1 << 64)
            for team, seats in answers.items()
        }
        for usual, _ in Counter(digests.values()).most_common(1):
            self._stale = {team for team, digest in digests.items() if digest != usual}


def _routes(names: list[str], team: Team) -> list[Route]:
    places = {name: place for place, name in enumerate(names)}
    routes = (
        Route(address, [places[name] for name in theirs if name in places])
        for address, theirs in team.trained.items()
    )
    return [route for route in routes if route.tensors]
