"""A request at the node that its client talks to: sent to a head, and turned back into text."""

import asyncio
import contextlib
import secrets
from collections import Counter
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field

import msgspec

from potluck.cluster import health
from potluck.cluster.routing import Router
from potluck.cluster.state import Cluster, ModelRef, Order, Placement
from potluck.core.errors import Failure, UnavailableError
from potluck.core.requests import Generation, Message
from potluck.mesh.mesh import Mesh
from potluck.node import wire
from potluck.node.gossip import Gossip
from potluck.node.loader import Loader
from potluck.node.threads import on_loop

Reply = wire.Accepted | wire.Cached | wire.Piece | wire.Finished | wire.Embedded


@dataclass(frozen=True)
class Question:
    prompt: str | tuple[int, ...]
    generation: Generation = field(default_factory=Generation)
    task: wire.Task = "answer"
    messages: tuple[Message, ...] = ()  # What the prompt was made from, to choose a replica by.


class PromptTooLongError(Exception):
    def __init__(self, tokens: int, context: int) -> None:
        self.tokens = tokens
        self.context = context


@dataclass
class _Open:
    placement: Placement
    # Bounded by the context, which ends every answer.
    inbox: asyncio.Queue[wire.Answer | Failure] = field(default_factory=asyncio.Queue)


class Answers:
    def __init__(self, mesh: Mesh, gossip: Gossip, loader: Loader) -> None:
        self._node_id = mesh.id
        self._gossip = gossip
        self._loader = loader
        self._mesh = mesh
        self._loop = asyncio.get_running_loop()
        self._open: dict[str, _Open] = {}
        self._router = Router()
        self._decode = msgspec.msgpack.Decoder(wire.Answer).decode
        mesh.on("answer", self._receive)

    def _choose(self, cluster: Cluster, order: Order, request: Question) -> Placement | None:
        ready = {p.id: p for p in order.placements if health.state_of(cluster, p) == "ready"}
        if not ready:
            return None
        # Reports lag, but this node knows its own requests at once.
        ours = Counter(entry.placement.id for entry in self._open.values())
        loads = {
            id: sum((health.requests_of(cluster, placement) | {self._node_id: ours[id]}).values())
            for id, placement in ready.items()
        }
        return ready[self._router.choose(loads, request.messages)]

    async def model(self, name: str) -> ModelRef:
        """The model that a request names, loaded if need be."""
        while not (order := self._loader.running(name)) or not health.alive(
            self._gossip.cluster, order
        ):
            async for _ in self._loader.load(name, None, download=False):
                pass
        return order.model

    async def ask(self, model: ModelRef, question: Question) -> AsyncGenerator[Reply]:
        """One Accepted, and then what the task gives, each once and in order."""
        while not (
            placement := self._choose(
                self._gossip.cluster, self._gossip.cluster.orders[model.key], question
            )
        ):
            async for _ in self._loader.load(model.name, None, download=False):
                pass
        id = secrets.token_hex(8)
        self._open[id] = entry = _Open(placement)
        try:
            start = wire.Start(
                id, self._node_id, question.prompt, question.generation, (), question.task
            )
            self._send(placement, start)
            while True:
                message = await entry.inbox.get()
                if isinstance(message, Failure):
                    raise message.error()
                if isinstance(message, wire.Refused):
                    if message.prompt_tokens is not None:
                        raise PromptTooLongError(message.prompt_tokens, placement.plan.context)
                    raise message.failure.error()
                yield message
                if question.task == "count" or isinstance(message, wire.Finished | wire.Embedded):
                    return
        finally:
            del self._open[id]
            with contextlib.suppress(UnavailableError):
                self._send(placement, wire.Stop(id))

    def follow(self, cluster: Cluster) -> None:
        """End the requests whose placement has gone."""
        ordered = {placement.id for _, placement in cluster.placements()}
        for entry in self._open.values():
            if failure := health.failure_of(cluster, entry.placement):
                entry.inbox.put_nowait(failure)
            elif entry.placement.id not in ordered:
                self._end(entry, "The model was unloaded or moved during the answer. Ask again.")

    def close(self) -> None:
        for entry in self._open.values():
            self._end(entry, "This node is shutting down. Ask another.")

    def _end(self, entry: _Open, why: str) -> None:
        entry.inbox.put_nowait(UnavailableError(why).failure())

    def _send(self, placement: Placement, message: wire.Start | wire.Stop) -> None:
        stages = placement.plan.stages
        addressed = wire.Addressed(placement.id, len(stages) - 1, wire.encode(message))
        self._mesh.send(stages[-1].node, "stage", wire.encode(addressed))

    def _receive(self, _sender: str, payload: bytes) -> None:
        message = self._decode(payload)
        if entry := self._open.get(message.request):
            on_loop(self._loop, lambda: entry.inbox.put_nowait(message))
