"""The leader's side of averaging, and the defaults for a round's length and outer step."""

import math
from collections import Counter
from collections.abc import Iterable

from potluck.core.errors import Failure
from potluck.core.train_settings import Bits, TrainSettings
from potluck.jobs.channel import Address
from potluck.train import protocol
from potluck.train.leader.replicas import ReplicaFailure, ReplicaPool, ReplicaState
from potluck.train.protocol import MOMENTS, MOMENTUM, WEIGHTS, Digest, Exchanged, Response, Route

MAX_NON_FINITE_ROUNDS = 3
PLAIN_AVERAGE = 1.0, 0.0  # With this outer rate and momentum, a round is a plain average.

_MOMENTUM_FROM, _MOMENTUM_UNTIL = 0.45, 0.92  # Fractions of the job.
_MOMENTUM_BY_ROUND = 20
_MIN_ROUNDS_FOR_MOMENTUM = 12
_ROUND_STEPS = 40
_MIN_ROUNDS = 8
_WORK_PER_EXCHANGE = 12  # A round should take this many times as long as averaging it.


class Averager:
    """Coordinates the replicas' exchanges by a two-phase commit. No weights pass through it.

    - Members change nothing until all of them have the whole mean, and the leader commits it. One
      that dies before then costs only its own share, since the others exchange again.
    - After each commit they report a digest of their weights. A replica whose digest differs from
      the majority's is stale, as is one that has just joined, and loads the others' weights.
    - Synchronous replicas exchange exact gradients, and the commit is their optimisers' step. Only
      rounding can part their weights, so they have no anchor and no digest.
    """

    def __init__(self, pool: ReplicaPool, bits: Bits) -> None:
        self._pool, self._bits, self._note = pool, bits, pool.status.note
        self._stale: set[ReplicaState] = set()

    def average(self, lr: float, momentum: float, *, last: bool) -> None:
        # Gradients are exact, and no later round would make up for the last one's rounding.
        bits: Bits = 32 if self._pool.sync else 4 if last and self._bits == 2 else self._bits
        while self._pool.active and not self._exchange(self._pool.active, bits):
            pass
        commits = {r: protocol.Commit(lr, momentum, r.non_finite, last) for r in self._pool.active}
        self._find_stale(self._pool.call(commits))
        for each in self._stale:
            self._note(f"The weights on {each.name} had drifted, and are replaced by the others'.")

    def close_round(self, step: int) -> int:
        """Returns how many rounds in a row have now been non-finite in every replica.

        A replica that keeps going wrong while another doesn't is dropped.
        """
        replicas = self._pool.active
        for replica in replicas:
            replica.non_finite_streak = replica.non_finite_streak + 1 if replica.non_finite else 0
            replica.counted, replica.non_finite, replica.pace.paused = 0, False, False
        everywhere = min((replica.non_finite_streak for replica in replicas), default=0)
        for replica in filter(lambda replica: replica.non_finite_streak, replicas):
            self._note(
                f"The loss on {replica.name} wasn't finite, so its share of the round that ended "
                f"at step {step:,} was left out, and it starts again from the shared weights."
            )
            if replica.non_finite_streak >= MAX_NON_FINITE_ROUNDS and not everywhere:
                reason = f"Its loss wasn't finite in {replica.non_finite_streak} rounds in a row."
                report = protocol.Failed(Failure("error", reason), permanent=True)
                self._pool.fail(ReplicaFailure(replica, len(replica.nodes) - 1, reason, report))
        return everywhere

    def admit(self, newcomers: list[ReplicaState]) -> None:
        """Adds replicas between rounds. Only a replica that isn't alone keeps an anchor."""
        several = len(self._pool.active) + len(newcomers) > 1
        anchor = protocol.Anchor(averaging=several and not self._pool.sync)
        self._find_stale(self._pool.call(dict.fromkeys(self._pool.active, anchor)))
        if self._pool.active:
            for replica in newcomers:
                replica.active = True
                self._stale.add(replica)

    def sync_stale(self) -> None:
        """Has stale replicas load the shared weights from the others, which train on meanwhile."""
        pool, stale, self._stale = self._pool, self._stale, set()
        kinds = [WEIGHTS, *MOMENTS] if pool.sync else [WEIGHTS, MOMENTUM]
        donors = [replica for replica in pool.active if replica not in stale]
        for number, replica in enumerate(each for each in pool.active if each in stale):
            if not donors:
                reason = "The replicas that had the weights were lost."
                pool.fail(ReplicaFailure(replica, None, reason))
                continue
            donor, topic = donors[number % len(donors)], pool.new_topic("join")
            for address, names in replica.trained.items():
                routes = _routes(names, donor)
                for route in routes:
                    wanted = [names[index] for index in route.tensors]
                    pool.send(route.address, protocol.SendState(topic, address, kinds, wanted))
                senders = [route.address for route in routes]
                pool.send(address, protocol.LoadState(topic, senders, averaging=not pool.sync))

    def _exchange(self, members: list[ReplicaState], bits: Bits) -> bool:
        """Returns False if the exchange was aborted, and has to be repeated."""
        pool, topic = self._pool, self._pool.new_topic("round")
        weights = [0 if replica.non_finite else replica.counted for replica in members]
        shares = [weight / max(sum(weights), 1) for weight in weights]
        for member, replica in enumerate(members):
            for address, names in replica.trained.items():
                routes = [[] if other is replica else _routes(names, other) for other in members]
                pool.send(address, protocol.Exchange(topic, member, shares, routes, bits))
        aborted = False

        def watch(responses: Iterable[Response]) -> None:
            nonlocal aborted
            complete = all(isinstance(each, Exchanged) and each.complete for each in responses)
            if not aborted and not (complete and members == pool.active):
                aborted = True
                for replica in pool.active:
                    pool.broadcast(replica, protocol.Abort(topic))

        missing: list[Address] = []
        for replica, responses in pool.collect(members, watch).items():
            for response in responses:
                assert isinstance(response, Exchanged)
                replica.non_finite |= response.non_finite
                missing += filter(None, [response.missing])
        # Two replicas may both reach the leader but not each other. Then one of them has to go.
        if missing and members == pool.active and (cut_off := pool.workers.get(missing[0])):
            pool.fail(ReplicaFailure(cut_off, None, "Another replica couldn't reach it."))
        return not aborted

    def _find_stale(self, responses: dict[ReplicaState, list[Response]]) -> None:
        digests = {
            replica: sum(each.value for each in ranks if isinstance(each, Digest)) % (1 << 64)
            for replica, ranks in responses.items()
        }
        for majority, _ in Counter(digests.values()).most_common(1):
            self._stale = {replica for replica, digest in digests.items() if digest != majority}


def _routes(names: list[str], replica: ReplicaState) -> list[Route]:
    """Finds which of the replica's ranks has each of the named tensors."""
    indices = {name: index for index, name in enumerate(names)}
    routes = (
        Route(address, [indices[name] for name in theirs if name in indices])
        for address, theirs in replica.trained.items()
    )
    return [route for route in routes if route.tensors]


def round_steps(steps: int, step_s: float | None, exchange_s: float) -> int:
    """The fastest replica's steps in one round of a job of `steps`. A slow link adds to them."""
    default = min(_ROUND_STEPS, math.ceil(steps / _MIN_ROUNDS))
    worthwhile = math.ceil(_WORK_PER_EXCHANGE * exchange_s / step_s) if step_s else 0
    return max(default, min(worthwhile, math.ceil(steps / 4)))


def outer_step(settings: TrainSettings, step: int, steps: int, length: int) -> tuple[float, float]:
    """The rate and the momentum for a round of that `length`, which ended at `step`.

    Momentum m goes on pushing for about 1/(1-m) rounds. The first deltas are large and don't
    recur, and at the end nothing could undo an excess, so those rounds are plain averages.
    """
    early = step <= min(_MOMENTUM_FROM * steps, _MOMENTUM_BY_ROUND * length)
    if early or step >= _MOMENTUM_UNTIL * steps:
        return PLAIN_AVERAGE
    momentum, rounds = settings.outer_momentum, steps / max(length, 1)
    if momentum is None:
        highest = 0.9 if settings.from_scratch and settings.optimizer != "muon" else 0.5
        momentum = min(highest, 1 - 4 / rounds) if rounds >= _MIN_ROUNDS_FOR_MOMENTUM else 0.0
    return settings.outer_lr or max(0.7, 1 - 0.4 * momentum), momentum
