"""Requests at the node that their clients talk to: sent to a head, and to another if it is lost."""

import asyncio
import contextlib
import secrets
import time
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from functools import partial

import msgspec

from potluck.cluster import health
from potluck.cluster.state import Cluster, ModelRef, Placement
from potluck.control.model_manager import ModelManager
from potluck.control.state_sync import StateSync
from potluck.core.errors import (
    BusyError,
    DoesNotFitError,
    ModelNotFoundError,
    PotluckError,
    UnavailableError,
)
from potluck.mesh.mesh import Mesh
from potluck.serving.request_state import PromptTooLongError, Reply, Request, RequestState, origin
from potluck.serving.routing import ReplicaRouter
from potluck.stage import protocol
from potluck.threads import on_loop

MAX_WAITING_FOR_MODEL = 256
_LOOK_S = 0.25

# Bounded by the context, which ends every answer. None says only to look at the errand again.
_Inbox = asyncio.Queue[Reply | Exception | None]


class RequestClient:
    def __init__(
        self, mesh: Mesh, sync: StateSync, loader: ModelManager, patience_s: float
    ) -> None:
        self.draining = False
        self._mesh = mesh
        self._sync = sync
        self._loader = loader
        self._patience_s = patience_s
        self._loop = asyncio.get_running_loop()
        self._open: dict[str, tuple[RequestState, _Inbox]] = {}
        self._stuck_at: dict[str, float] = {}  # By model key.
        self._closed = False
        self._router = ReplicaRouter()
        self._decode = msgspec.msgpack.Decoder(protocol.Response).decode
        mesh.on("answer", self._receive)

    @property
    def busy(self) -> bool:
        return bool(self._open)

    async def model(self, name: str) -> ModelRef:
        """The model that a request names, with an order to load it if need be."""
        if self.draining:
            raise _shutting_down()
        try:
            return await self._loader.order(name, None, download=False)
        except (DoesNotFitError, ModelNotFoundError):
            if order := self._loader.running(name):  # The node that it needs may come back.
                return order.model
            raise

    async def ask(self, model: ModelRef, question: Request) -> AsyncGenerator[Reply]:
        """One Accepted, and then what the task gives, each once and in order."""
        if not self._sync.cluster.deployments[model.key].wanted:  # Evicted a moment ago.
            model = await self.model(model.name)
        if sum(errand.waiting for errand, _ in self._open.values()) >= MAX_WAITING_FOR_MODEL:
            raise BusyError("Too many requests are waiting for a model. Try again shortly.")
        id = secrets.token_hex(6)
        errand = RequestState(id, self._mesh.id, model.key, question, self._send)
        inbox: _Inbox = asyncio.Queue()
        self._open[id] = errand, inbox
        # One that comes when the model has long been stuck doesn't wait as long again.
        now = time.monotonic()
        patience_s = self._patience_s - (now - self._stuck_at.get(model.key, now))
        choose = partial(self._choose, question)
        try:
            while not (errand.done and inbox.empty()):
                if inbox.empty() and errand.waiting:
                    if self._closed:
                        raise _shutting_down()
                    errand.advance(self._sync.cluster, time.monotonic(), patience_s, choose)
                    if errand.waiting:
                        await self._sync.change(_LOOK_S)
                elif isinstance(reply := await inbox.get(), Exception):
                    raise reply
                elif reply:
                    patience_s = self._patience_s
                    yield reply
                    if not inbox.empty():  # Lets the server notice a client that has hung up.
                        await asyncio.sleep(0)
        finally:
            del self._open[id]
            errand.stop()

    def follow(self, cluster: Cluster) -> None:
        now = time.monotonic()
        self._stuck_at = {
            key: self._stuck_at.get(key, now)
            for key, order in cluster.deployments.items()
            if health.stuck(cluster, order)
        }
        for errand, inbox in self._open.values():
            if errand.placement:
                errand.follow(cluster)
                if errand.placement is None:
                    inbox.put_nowait(None)

    def close(self) -> None:
        self._closed = True
        for _, inbox in self._open.values():
            inbox.put_nowait(_shutting_down())

    def _choose(self, question: Request, ready: Sequence[Placement]) -> Placement:
        # Reports lag, but this node knows its own requests at once.
        ours = Counter(errand.placement.id for errand, _ in self._open.values() if errand.placement)
        cluster, by_id = self._sync.cluster, {placement.id: placement for placement in ready}
        loads = {
            id: sum((health.requests_of(cluster, placement) | {self._mesh.id: ours[id]}).values())
            for id, placement in by_id.items()
        }
        return by_id[self._router.choose(loads, question.messages)]

    def _send(
        self, placement: Placement, message: protocol.StartRequest | protocol.StopRequest
    ) -> None:
        stages = placement.plan.stages
        addressed = protocol.Addressed(placement.id, len(stages) - 1, protocol.encode(message))
        self._mesh.send(stages[-1].node, "stage", protocol.encode(addressed))

    def _receive(self, _sender: str, payload: bytes) -> None:
        on_loop(self._loop, partial(self._hear, self._decode(payload)))

    def _hear(self, message: protocol.Response) -> None:
        errand_id, placement_id = origin(message.request)
        if (entry := self._open.get(errand_id)) and entry[0].is_current(message.request):
            errand, inbox = entry
            try:
                inbox.put_nowait(errand.hear(message))
            except (PotluckError, PromptTooLongError) as refusal:
                inbox.put_nowait(refusal)
        elif isinstance(message, protocol.TokenOutput):  # The head may have missed its Stop.
            for _, placement in self._sync.cluster.placements():
                if placement.id == placement_id:
                    with contextlib.suppress(UnavailableError):
                        self._send(placement, protocol.StopRequest(message.request))


def _shutting_down() -> UnavailableError:
    return UnavailableError("This node is shutting down. Ask another.")
