"""Requests at the node that their clients talk to: sent to a head, and to another if it is lost."""

import asyncio
import contextlib
import secrets
import shlex
import time
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from datetime import datetime
from functools import lru_cache, partial

import msgspec
from msgspec.structs import replace

from potluck.chat.output_processor import OutputProcessor
from potluck.chat.protocol import Prompt, RenderRequest, Templates, check_prompt, check_template
from potluck.cluster import describe, health
from potluck.cluster.state import Cluster, ModelRef, Placement
from potluck.control.model_manager import ModelManager
from potluck.control.state_sync import StateSync
from potluck.core.errors import (
    BusyError,
    ContextExceededError,
    DoesNotFitError,
    InvalidRequestError,
    ModelNotFoundError,
    PotluckError,
    UnavailableError,
)
from potluck.core.memory import CONTEXT_STEP
from potluck.core.requests import Begun, ChatEvent, ChatRequest
from potluck.mesh.mesh import Mesh
from potluck.models.architectures.embedding import CANNOT_CHAT, embeds
from potluck.models.library import Library, canonical_name
from potluck.models.shape import shape_of
from potluck.serving.renderer import Renderer
from potluck.serving.request_table import (
    InferenceRequest,
    PromptTooLongError,
    ReplicaRouter,
    Reply,
    RequestState,
    origin,
)
from potluck.stage import protocol
from potluck.threads import in_thread, on_loop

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

    async def ask(self, model: ModelRef, question: InferenceRequest) -> AsyncGenerator[Reply]:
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

    def _choose(self, question: InferenceRequest, ready: Sequence[Placement]) -> Placement:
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


# JOINED: A chat from start to end: load the model if need be, render the prompt, choose a replica.

_ROOM_FOR_ANSWER = 512


class Chats:
    def __init__(self, library: Library, sync: StateSync, answers: RequestClient) -> None:
        self._library = library
        self._sync = sync
        self._answers = answers
        self._prompter = Renderer()
        self._templates = lru_cache(maxsize=16)(self._read_templates)
        self._trained_context = lru_cache(maxsize=16)(self._read_trained_context)
        sync.watchers.append(self._follow)

    async def chat(self, request: ChatRequest) -> AsyncGenerator[ChatEvent]:
        model, prompt = await self._prepare(request)
        if prompt.grammar:
            generation = replace(request.generation, grammar=prompt.grammar)
            request = replace(request, generation=generation)
        question = InferenceRequest(prompt.text, request.generation, messages=request.messages)
        answer = OutputProcessor(request, prompt.syntax, lambda: f"call_{secrets.token_hex(12)}")
        try:
            async with aclosing(self._answers.ask(model, question)) as replies:
                async for event in _events(replies, answer):
                    yield event
        except PromptTooLongError as error:
            trained = await in_thread(lambda: self._trained_context(model.key))
            raise _too_long(request.model, error, trained) from None

    async def count_tokens(self, request: ChatRequest) -> int:
        model, prompt = await self._prepare(request)
        question = InferenceRequest(prompt.text, task="count")
        async with aclosing(self._answers.ask(model, question)) as replies:
            accepted = await anext(replies)
        assert isinstance(accepted, protocol.Accepted)
        return accepted.prompt_tokens

    async def _prepare(self, request: ChatRequest) -> tuple[ModelRef, Prompt]:
        self._check_name(request.model)
        if request.prompt is not None:
            check_prompt(len(request.prompt))
            if request.tools.offered or request.tools.choice == "required":
                raise InvalidRequestError("A raw prompt can't have tools. Send messages instead.")
        model = await self._answers.model(request.model)
        if request.prompt is not None and request.schema is None:
            return model, Prompt(request.prompt, None, None)
        templates = await in_thread(lambda: self._templates(model.key))
        return model, await self._prompter.compose(
            model.key, RenderRequest(templates, request, datetime.now())
        )

    def _follow(self, cluster: Cluster) -> None:
        if not any(cluster.placements()):
            self._prompter.rest()

    def _check_name(self, model: str) -> None:
        """Clients come set to another service's model."""
        try:
            canonical_name(model)
        except InvalidRequestError:
            names = sorted({view.name for view in describe.models(self._sync.cluster).values()})
            step = f"It has: {', '.join(names)}." if names else "Get one with `potluck pull`."
            raise ModelNotFoundError(f"This cluster has no model {model!r}. {step}") from None

    def _read_trained_context(self, key: str) -> int:
        return shape_of(self._library.manifest(key).header).trained_context

    def _read_templates(self, key: str) -> Templates:
        header = self._library.manifest(key).header
        if embeds(header):
            raise InvalidRequestError(CANNOT_CHAT)
        default, bos, eos = header.chat_format()
        tool_use = header.get_str("tokenizer.chat_template.tool_use", "")
        check_template(max(len(default or ""), len(tool_use), len(bos), len(eos)))
        return Templates(default, bos, eos, tool_use or None)


async def _events(
    replies: AsyncGenerator[Reply], answer: OutputProcessor
) -> AsyncGenerator[ChatEvent]:
    prompt_tokens = cached = 0
    async for message in replies:
        if isinstance(message, protocol.Accepted):
            prompt_tokens = message.prompt_tokens
            yield Begun(prompt_tokens)
        elif isinstance(message, protocol.Cached):
            cached = message.tokens
        elif isinstance(message, protocol.TokenOutput | protocol.Finished):
            finished = message if isinstance(message, protocol.Finished) else None
            piece = message.last if isinstance(message, protocol.Finished) else message
            events = answer.feed(piece.text, piece.control, piece.logprob) if piece else []
            if finished:
                events += answer.finish(finished.reason, prompt_tokens, cached, finished.trace)
            elif answer.finished:
                events += answer.finish("stop", prompt_tokens, cached, None)
            for event in events:
                yield event
            if finished or answer.finished:
                return


def _too_long(model: str, error: PromptTooLongError, trained: int) -> ContextExceededError:
    facts = f"The prompt has {error.tokens:,} tokens, and the context holds {error.context:,}."
    if error.tokens >= trained:
        return ContextExceededError(
            f"{facts} This model was trained for at most {trained:,}, so shorten the prompt."
        )
    context = min(trained, -(-(error.tokens + _ROOM_FOR_ANSWER) // CONTEXT_STEP) * CONTEXT_STEP)
    return ContextExceededError(
        f"{facts} Shorten it, or run `potluck load {shlex.quote(model)} --context {context}`."
    )
