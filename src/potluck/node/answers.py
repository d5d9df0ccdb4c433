"""A request at the node that its client talks to: sent to a head, and turned back into text."""

import asyncio
import contextlib
import secrets
from collections import Counter
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field

import msgspec

from potluck.chat.text import AnswerText
from potluck.cluster import health
from potluck.cluster.routing import Router
from potluck.cluster.state import Cluster, Order, Placement
from potluck.core.errors import Failure, UnavailableError
from potluck.core.requests import ChatEvent, ChatRequest, Done, Text, Usage
from potluck.mesh.mesh import Mesh
from potluck.node import wire
from potluck.node.threads import on_loop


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
    def __init__(self, node_id: str, mesh: Mesh) -> None:
        self._node_id = node_id
        self._mesh = mesh
        self._loop = asyncio.get_running_loop()
        self._open: dict[str, _Open] = {}
        self._router = Router()
        self._decode = msgspec.msgpack.Decoder(wire.Answer).decode
        mesh.on("answer", self._receive)

    def choose(self, cluster: Cluster, order: Order, request: ChatRequest) -> Placement | None:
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

    async def answer(
        self, placement: Placement, prompt: str, request: ChatRequest
    ) -> AsyncGenerator[ChatEvent]:
        id = secrets.token_hex(8)
        self._open[id] = entry = _Open(placement)
        try:
            self._send(placement, wire.Start(id, self._node_id, prompt, request.generation))
            async for event in _events(entry, AnswerText(request.stop)):
                yield event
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


async def _events(entry: _Open, text: AnswerText) -> AsyncGenerator[ChatEvent]:
    prompt_tokens = cached = made = 0
    while True:
        message = await entry.inbox.get()
        if isinstance(message, Failure):
            raise message.error()
        if isinstance(message, wire.Refused):
            if message.prompt_tokens is not None:
                raise PromptTooLongError(message.prompt_tokens, entry.placement.plan.context)
            raise message.failure.error()
        if isinstance(message, wire.Accepted):
            prompt_tokens = message.prompt_tokens
            yield Text("")
        elif isinstance(message, wire.Cached):
            cached = message.tokens
        else:
            finished = message if isinstance(message, wire.Finished) else None
            made += message.text is not None
            if released := text.feed(message.text or b"", last=finished is not None):
                yield Text(released)
            if finished or text.stopped:
                reason = finished.reason if finished and not text.stopped else "stop"
                trace = finished.trace if finished else None
                yield Done(reason, Usage(prompt_tokens, cached, made), trace)
                return
