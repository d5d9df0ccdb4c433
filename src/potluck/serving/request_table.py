"""Choosing a replica for a request."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, takewhile

from potluck.cluster import health
from potluck.cluster.health import ModelWait
from potluck.cluster.state import Cluster, Deployment, Placement
from potluck.core.errors import UnavailableError
from potluck.core.requests import Generation, Message
from potluck.stage import protocol

# JOINED: One request's way through as many heads as it takes. No I/O: time is passed in.
# JOINED: The request's truth is its question and the tokens said so far, and it is kept here, at the node
# JOINED: that the client talks to. Each attempt has an id of its own, so a late message from an earlier one
# JOINED: is never taken for an answer. Pieces are numbered, so none is repeated, and a gap starts a new
# JOINED: attempt.

Reply = (
    protocol.Accepted
    | protocol.Cached
    | protocol.TokenOutput
    | protocol.Finished
    | protocol.Embedded
)

_MAX_CRASHES = 2 * health.MAX_CRASHES  # In a row, without a new token.


@dataclass(frozen=True)
class InferenceRequest:
    prompt: str | tuple[int, ...]
    generation: Generation = field(default_factory=Generation)
    task: protocol.RequestKind = "answer"
    messages: tuple[Message, ...] = ()  # What the prompt was made from, to choose a replica by.


class PromptTooLongError(Exception):
    def __init__(self, tokens: int, context: int) -> None:
        self.tokens = tokens
        self.context = context


class RequestState:
    def __init__(
        self,
        id: str,
        node: str,
        model_key: str,
        question: InferenceRequest,
        send: Callable[[Placement, protocol.StartRequest | protocol.StopRequest], None],
    ) -> None:
        """`send` may raise UnavailableError."""
        self.model_key = model_key
        self.placement: Placement | None = None
        self.accepted = False
        self.done = False
        self._id = id
        self._node = node
        self._question = question
        self._send = send
        self._said: list[int] = []
        self._attempt = ""
        self.attempts = 0
        self._crashes = 0
        self._wait = ModelWait()
        self._told_cached = False

    @property
    def waiting(self) -> bool:
        return self.placement is None and not self.done

    def follow(self, cluster: Cluster) -> None:
        """Call on every change: a head that was out of reach for a moment may have missed Start."""
        if (placement := self.placement) is None:
            return
        if (
            placement not in cluster.deployments[self.model_key].placements
            or health.failure_of(cluster, placement)
            or not health.is_present(cluster, placement, -1)
        ):
            self._crashes += health.failed_stage(cluster, placement) is not None
            self.stop()

    def advance(
        self,
        cluster: Cluster,
        now: float,
        patience_s: float,
        choose: Callable[[Sequence[Placement]], Placement],
    ) -> None:
        """Starts an attempt if none is under way and one can be. Raises if none ever will."""
        if not self.waiting:
            return
        order = cluster.deployments[self.model_key]
        if not order.wanted:
            raise UnavailableError(f"{order.model.name} was unloaded. Ask again to load it.")
        if failure := health.given_up(cluster, order):
            raise failure.error()
        if self._crashes >= _MAX_CRASHES:
            raise UnavailableError(
                f"The engine crashed {self._crashes} times during this request, which may be the "
                "cause. The nodes' logs have the details."
            )
        if ready := self._ready(cluster, order):
            self._wait.restart()
            self._start(choose(ready))
        else:
            self._wait.check(cluster, order, now, patience_s)

    def is_current(self, request: str) -> bool:
        return self.placement is not None and request == self._attempt

    def hear(self, message: protocol.Response) -> Reply | None:
        """What the client should get of it, if anything."""
        if self.placement is None or message.request != self._attempt:
            return None
        if isinstance(message, protocol.Refused):
            if message.prompt_tokens is None:
                raise message.failure.error()
            raise PromptTooLongError(message.prompt_tokens, self.placement.plan.context)
        if isinstance(message, protocol.Accepted):
            first, self.accepted = not self.accepted, True
            if self._question.task == "count":
                self._finish()
            return message if first else None
        if isinstance(message, protocol.Cached) and self.accepted:
            first, self._told_cached = not self._told_cached, True
            return message if first else None
        before = _pieces_before(message)
        if before > len(self._said) or not self.accepted:
            self.stop()
        elif before == len(self._said):
            self._crashes = 0
            if isinstance(message, protocol.TokenOutput):
                self._said.append(message.token)
            else:
                self._finish()
            return message
        return None

    def stop(self) -> None:
        placement, self.placement = self.placement, None
        if placement:
            self._try(placement, protocol.StopRequest(self._attempt))

    def _finish(self) -> None:
        self.placement, self.done = None, True

    def _ready(self, cluster: Cluster, order: Deployment) -> list[Placement]:
        # A draining node refuses new requests, so those that it has are under way.
        under_way = self.accepted or cluster.members[self._node].leaving
        return [
            placement
            for placement in health.ranked(cluster, order)[: order.options.constraints.replicas]
            if health.state_of(cluster, placement) == "ready"
            and (under_way or not health.is_leaving(cluster, placement))
        ]

    def _start(self, placement: Placement) -> None:
        self.attempts += 1
        self._attempt = f"{self._id}/{self.attempts}/{placement.id}"
        question, said = self._question, tuple(self._said)
        start = protocol.StartRequest(
            self._attempt, self._node, question.prompt, question.generation, said, question.task
        )
        if self._try(placement, start):
            self.placement = placement

    def _try(
        self, placement: Placement, message: protocol.StartRequest | protocol.StopRequest
    ) -> bool:
        try:
            self._send(placement, message)
        except UnavailableError:
            return False
        return True


def origin(request: str) -> tuple[str, str]:
    """The ids of the errand and of the placement that an attempt belongs to."""
    errand, _, placement = request.split("/")
    return errand, placement


def _pieces_before(message: Reply) -> int:
    if isinstance(message, protocol.Finished):
        return message.length - (message.last is not None)
    return message.index if isinstance(message, protocol.TokenOutput) else 0


_REMEMBERED = 4096
_WORTH_SHARING_CHARS = 1000


class ReplicaRouter:
    """Sends a request to the least loaded replica, unless another has read its start before."""

    def __init__(self) -> None:
        self._readers: dict[int, set[str]] = {}  # By a hash of the first so many messages.

    def choose(self, loads: Mapping[str, int], messages: Sequence[Message]) -> str:
        prefixes = [0]
        for message in messages:
            prefixes.append(hash((prefixes[-1], message)))
        known = dict.fromkeys(loads, 0)
        for count, prefix in enumerate(prefixes[1:], start=1):
            known.update(dict.fromkeys(self._readers.get(prefix, set()) & loads.keys(), count))
        # A chat's own history is worth sharing a replica with one more request. A short one, or a
        # system prompt alone, only settles ties.
        opening = sum(1 for _ in takewhile(lambda message: message.role == "system", messages))
        chars = [0, *accumulate(len(message.content) for message in messages)]
        worth = {id: n > opening and chars[n] >= _WORTH_SHARING_CHARS for id, n in known.items()}
        choice = min(loads, key=lambda id: (loads[id] - worth[id], -known[id]))
        for prefix in prefixes[1:]:
            self._readers[prefix] = self._readers.pop(prefix, set()) | {choice}
        while len(self._readers) > _REMEMBERED:
            del self._readers[next(iter(self._readers))]
        return choice
