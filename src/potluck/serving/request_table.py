"""The open requests of one node, without I/O. Real nodes and the simulator both drive this table.

Invariants:
- All that a request needs, its prompt and its output tokens so far, is kept here, at the node that
  its client talks to. So any head can carry it on.
- Each attempt at a head has an id of its own, so a late response to an earlier one is ignored.
- Token outputs are numbered. The client gets each once and in order, and a gap starts a new
  attempt.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, takewhile

from potluck.cluster import health
from potluck.cluster.state import Cluster, Deployment, Placement
from potluck.core.errors import BusyError, PotluckError, UnavailableError
from potluck.core.requests import Generation, Message
from potluck.stage import protocol

MAX_WAITING_FOR_MODEL = 256
RETRY_S = 0.25  # How often a driver calls `retry` while any request is waiting.
SHUTTING_DOWN = "This node is shutting down. Ask another."
# Crashes in a row without a new token. It is above a model's own limit, so that a bad file is
# blamed on the model and not on the request.
_MAX_CRASHES = 2 * health.MAX_CRASHES
_REMEMBERED_PREFIXES = 4096
_WORTH_SHARING_CHARS = 1000

# The responses that reach a request's client.
Reply = (
    protocol.Accepted
    | protocol.Cached
    | protocol.TokenOutput
    | protocol.Finished
    | protocol.Embedded
    | protocol.Tokenized
)
ToHead = protocol.StartRequest | protocol.StopRequest


@dataclass(frozen=True)
class InferenceRequest:
    """What a head is asked to do."""

    prompt: str | tuple[int, ...]
    generation: Generation = field(default_factory=Generation)
    task: protocol.RequestKind = "generate"
    messages: tuple[Message, ...] = ()  # What the prompt was made from, to choose a replica by.
    pictures: tuple[bytes, ...] = ()
    suffix: str | None = None


class PromptTooLongError(Exception):
    """A head refused a prompt. Chats and embeddings each put that in their own words."""

    def __init__(self, tokens: int, context: int) -> None:
        self.tokens = tokens
        self.context = context

    def count(self, trained_context: int) -> str:
        """A head stops counting soon after the most that any context could hold."""
        is_exact = self.tokens <= trained_context + protocol.UNSETTLED_TOKENS
        return f"{self.tokens:,}" if is_exact else f"more than {trained_context:,}"


@dataclass(eq=False)
class RequestState:
    """One request, through as many attempts as it takes. Only the table changes it."""

    id: str  # Unique in the cluster, and without a slash.
    model_key: str
    request: InferenceRequest
    deliver: Callable[[Reply | Exception], None]  # Must not block. Nothing follows an exception.
    placement: Placement | None = None  # Where the present attempt runs.
    attempt: str = ""
    attempts: int = 0
    output_tokens: list[int] = field(default_factory=list)
    accepted: bool = False
    cached_delivered: bool = False
    done: bool = False  # Its last reply has been delivered.
    crashes: int = 0
    timeout_s: float = 0.0
    wait: health.ModelWait = field(default_factory=health.ModelWait)


class RequestTable:
    """Sends each request to a head, and to another if that one is lost.

    A request that hasn't ended either has an attempt under way or is in `waiting`. One that waits
    is tried on every change of the cluster and on `retry`, and fails when its timeout has passed.
    """

    def __init__(
        self, node: str, timeout_s: float, send: Callable[[Placement, ToHead], None]
    ) -> None:
        """`send` addresses the placement's head, and may raise UnavailableError."""
        self.requests: dict[str, RequestState] = {}
        self.waiting: dict[str, RequestState] = {}
        self._node = node
        self._timeout_s = timeout_s
        self._send = send
        self._cluster = Cluster()
        self._stuck_at: dict[str, float] = {}  # By model key.
        self._router = ReplicaRouter()
        self._shut_down = False

    def open(self, state: RequestState, now: float) -> None:
        """The cluster must have a deployment for its model."""
        if self._shut_down:
            raise UnavailableError(SHUTTING_DOWN)
        if len(self.waiting) >= MAX_WAITING_FOR_MODEL:
            raise BusyError("Too many requests are waiting for a model. Try again shortly.")
        # A request that comes when the model has long been stuck doesn't wait as long again.
        state.timeout_s = self._timeout_s - (now - self._stuck_at.get(state.model_key, now))
        self.requests[state.id] = self.waiting[state.id] = state
        self._try_to_start(state, now)

    def close(self, state: RequestState) -> None:
        """Its client has all that it wants, or has gone."""
        self._end(state)
        del self.requests[state.id]

    def shut_down(self) -> None:
        self._shut_down = True
        for state in self.requests.values():
            self._fail(state, UnavailableError(SHUTTING_DOWN))

    def follow(self, cluster: Cluster, now: float) -> None:
        """Call on every change: a head that was out of reach for a moment may have lost a start."""
        self._cluster = cluster
        self._stuck_at = {
            key: self._stuck_at.get(key, now)
            for key, each in cluster.deployments.items()
            if health.stuck(cluster, each)
        }
        for state in self.requests.values():
            if (placement := state.placement) and (
                not (deployment := cluster.wanted(state.model_key))
                or placement not in deployment.placements
                or health.failure_of(cluster, placement)
                or not health.is_present(cluster, placement, -1)
            ):
                state.crashes += health.failed_stage(cluster, placement) is not None
                self._requeue(state)
        self.retry(now)

    def retry(self, now: float) -> None:
        for state in list(self.waiting.values()):
            self._try_to_start(state, now)

    def receive(self, response: protocol.Response, now: float) -> None:
        id, _, placement_id = response.request.split("/")
        state = self.requests.get(id)
        if not state or not state.placement or state.attempt != response.request:
            if isinstance(response, protocol.TokenOutput):
                self._stop_orphan(placement_id, response.request)
        elif isinstance(response, protocol.Refused):
            tokens, context = response.prompt_tokens, state.placement.plan.context
            too_long = None if tokens is None else PromptTooLongError(tokens, context)
            self._fail(state, too_long or response.failure.error())
        elif isinstance(response, protocol.Tokenized):
            self._deliver(state, response, last=True)
        elif isinstance(response, protocol.Accepted):
            if not state.accepted:
                state.accepted = True
                self._deliver(state, response, last=state.request.task == "count")
        elif isinstance(response, protocol.Cached) and state.accepted:
            if not state.cached_delivered:
                state.cached_delivered = True
                self._deliver(state, response, last=False)
        elif (index := _first_index(response)) > len(state.output_tokens) or not state.accepted:
            self._requeue(state)  # A response before this one was lost.
            self._try_to_start(state, now)
        elif index == len(state.output_tokens):
            state.crashes = 0
            if isinstance(response, protocol.TokenOutput):
                state.output_tokens.append(response.token)
            self._deliver(state, response, last=not isinstance(response, protocol.TokenOutput))

    def _deliver(self, state: RequestState, reply: Reply, *, last: bool) -> None:
        state.timeout_s = self._timeout_s
        if last:
            state.placement, state.done = None, True
        state.deliver(reply)

    def _try_to_start(self, state: RequestState, now: float) -> None:
        try:
            ready = self._ready_placements(state, now)
        except PotluckError as error:
            self._fail(state, error)
            return
        if not ready:
            return
        placement, request = self._choose(ready, state.request), state.request
        state.attempts += 1
        state.attempt = f"{state.id}/{state.attempts}/{placement.id}"
        work = request.prompt, request.generation, tuple(state.output_tokens), request.task
        more = state.accepted, request.pictures, request.suffix
        start = protocol.StartRequest(state.attempt, self._node, *work, *more)
        with contextlib.suppress(UnavailableError):
            self._send(placement, start)
            state.placement = placement
            del self.waiting[state.id]

    def _ready_placements(self, state: RequestState, now: float) -> list[Placement]:
        """Those that could take the request now. Raises if it shouldn't wait for one."""
        cluster = self._cluster
        if (deployment := cluster.wanted(state.model_key)) is None:
            raise UnavailableError("The model was unloaded. Ask again to load it.")
        _check_can_run(cluster, deployment, state.crashes)
        # A draining node refuses new requests, so those that it has are under way.
        under_way = state.accepted or cluster.members[self._node].leaving
        replicas = health.ranked(cluster, deployment)[: deployment.options.constraints.replicas]
        ready = [
            placement
            for placement in replicas
            if health.state_of(cluster, placement) == "ready"
            and (under_way or not health.is_leaving(cluster, placement))
        ]
        if ready:
            state.wait.restart()
        else:
            state.wait.check(cluster, deployment, now, state.timeout_s)
        return ready

    def _choose(self, ready: Sequence[Placement], request: InferenceRequest) -> Placement:
        if len(ready) == 1:
            return ready[0]
        # Reports lag, but this node knows its own requests at once.
        ours = Counter(state.placement.id for state in self.requests.values() if state.placement)
        by_id = {placement.id: placement for placement in ready}
        loads = {
            id: sum((health.requests_of(self._cluster, p) | {self._node: ours[id]}).values())
            for id, p in by_id.items()
        }
        return by_id[self._router.choose(loads, request.messages)]

    def _requeue(self, state: RequestState) -> None:
        self._end(state)
        self.waiting[state.id] = state

    def _fail(self, state: RequestState, error: Exception) -> None:
        self._end(state)
        state.deliver(error)

    def _end(self, state: RequestState) -> None:
        """Stops the attempt, or the wait for one."""
        self.waiting.pop(state.id, None)
        placement, state.placement = state.placement, None
        if placement:
            self._stop(placement, state.attempt)

    def _stop_orphan(self, placement_id: str, attempt: str) -> None:
        """A head works on an attempt that has ended, so it may have missed its StopRequest."""
        for _, placement in self._cluster.placements():
            if placement.id == placement_id:
                self._stop(placement, attempt)

    def _stop(self, placement: Placement, attempt: str) -> None:
        with contextlib.suppress(UnavailableError):
            self._send(placement, protocol.StopRequest(attempt))


def _check_can_run(cluster: Cluster, deployment: Deployment, crashes: int) -> None:
    if failure := health.given_up(cluster, deployment):
        raise failure.error()
    if crashes >= _MAX_CRASHES:
        raise UnavailableError(
            f"The engine crashed {crashes} times during this request, which may be the cause. "
            "The nodes' logs have the details."
        )


def _first_index(reply: Reply) -> int:
    """How many output tokens come before this reply."""
    if isinstance(reply, protocol.Finished):
        return reply.length - (reply.last is not None)
    return reply.index if isinstance(reply, protocol.TokenOutput) else 0


class ReplicaRouter:
    """Chooses the least loaded replica, unless another is likely to have the prefix cached."""

    def __init__(self) -> None:
        # The replicas that were sent each prefix of messages, by its hash, the oldest first.
        self._replicas: dict[int, set[str]] = {}

    def choose(self, loads: Mapping[str, int], messages: Sequence[Message]) -> str:
        prefixes = [0]
        for message in messages:
            prefixes.append(hash((prefixes[-1], message)))
        known = dict.fromkeys(loads, 0)
        for count, prefix in enumerate(prefixes[1:], start=1):
            known.update(dict.fromkeys(self._replicas.get(prefix, set()) & loads.keys(), count))
        # A chat's own history is worth sharing a replica with one more request. A short one, or a
        # system prompt alone, only breaks ties.
        opening = sum(1 for _ in takewhile(lambda message: message.role == "system", messages))
        chars = [0, *accumulate(len(message.content) for message in messages)]
        worth = {id: n > opening and chars[n] >= _WORTH_SHARING_CHARS for id, n in known.items()}
        choice = min(loads, key=lambda id: (loads[id] - worth[id], -known[id]))
        for prefix in prefixes[1:]:
            self._replicas[prefix] = self._replicas.pop(prefix, set()) | {choice}
        while len(self._replicas) > _REMEMBERED_PREFIXES:
            del self._replicas[next(iter(self._replicas))]
        return choice
