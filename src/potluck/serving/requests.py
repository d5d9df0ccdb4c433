"""A chat from start to end, on the node that its client talks to.

`Chats` has the model loaded and the prompt rendered. `RequestClient` sends the request to a head
through the request table, and `_events` turns the replies into what the HTTP API streams.
"""

import asyncio
import secrets
import shlex
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from datetime import datetime
from functools import lru_cache, partial

from msgspec.structs import replace

from potluck.chat.output_processor import OutputProcessor
from potluck.chat.protocol import Prompt, RenderRequest, Templates, check_prompt, check_template
from potluck.cluster.state import Cluster, ModelRef, Placement
from potluck.control.model_manager import ModelManager
from potluck.control.state_sync import StateSync
from potluck.core import pictures
from potluck.core.errors import (
    BadModelError,
    ContextExceededError,
    DiskError,
    DoesNotFitError,
    InvalidRequestError,
    ModelNotFoundError,
    UnavailableError,
)
from potluck.core.memory import CONTEXT_STEP
from potluck.core.requests import (
    PLAIN_TEXT_MARK,
    Begun,
    ChatEvent,
    ChatRequest,
    Generation,
    Message,
    Tokens,
)
from potluck.engine.layout import shape_of
from potluck.mesh.mesh import Mesh
from potluck.models.library import Library
from potluck.serving import request_table, truncation
from potluck.serving.renderer import Renderer
from potluck.serving.request_table import InferenceRequest, PromptTooLongError, Reply, RequestState
from potluck.stage import protocol
from potluck.threads import SingleFlight, in_thread, on_loop

_ROOM_FOR_OUTPUT = 512  # Tokens beyond the prompt, in the context that an error suggests.
_TEMPLATE_TOKENS = 1024  # More than a template adds of its own.


class RequestClient:
    """Drives the request table with the mesh and a timer, and gives each request a stream."""

    def __init__(self, mesh: Mesh, sync: StateSync, models: ModelManager, timeout_s: float) -> None:
        self._mesh = mesh
        self._sync = sync
        self._models = models
        self._table = request_table.RequestTable(mesh.id, timeout_s, self._send)
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        mesh.on(protocol.CLIENT_CHANNEL, self._receive)
        sync.watchers.append(self._follow)

    @property
    def busy(self) -> bool:
        return bool(self._table.requests)

    async def model(self, name: str) -> ModelRef:
        """The model that a request names, deployed if need be."""
        if self._sync.leaving:
            raise UnavailableError(request_table.SHUTTING_DOWN)
        try:
            return await self._models.deploy(name, None, download=False)
        except (DoesNotFitError, DiskError, ModelNotFoundError, UnavailableError):
            if deployment := await self._models.running(name):  # The node that it needs may return.
                return deployment.model
            raise

    async def stream(self, model: ModelRef, request: InferenceRequest) -> AsyncGenerator[Reply]:
        """One Accepted, and then what the task gives, each once and in order."""
        if not self._sync.cluster.wanted(model.key):  # It was evicted a moment ago.
            model = await self.model(model.name)
        inbox = asyncio.Queue[Reply | Exception]()  # The context's length bounds it.
        state = RequestState(secrets.token_hex(6), model.key, request, inbox.put_nowait)
        self._table.open(state, time.monotonic())
        try:
            self._retry_later()
            while not (state.done and inbox.empty()):
                if isinstance(reply := await inbox.get(), Exception):
                    raise reply
                yield reply
                if not inbox.empty():  # This lets the server notice a client that has hung up.
                    await asyncio.sleep(0)
        finally:
            self._table.close(state)

    def close(self) -> None:
        self._table.shut_down()

    def _send(self, placement: Placement, message: request_table.ToHead) -> None:
        stages = placement.plan.stages
        envelope = protocol.to_stage(placement.id, len(stages) - 1, message)
        self._mesh.send(stages[-1].node, protocol.STAGE_CHANNEL, envelope)

    def _receive(self, _sender: str, envelope: bytes) -> None:
        """Runs on a network thread."""
        response = protocol.read_message(envelope, protocol.RESPONSES)
        on_loop(self._loop, lambda: self._handle(response))

    def _handle(self, response: protocol.Response) -> None:
        self._table.receive(response, time.monotonic())
        self._retry_later()

    def _follow(self, cluster: Cluster) -> None:
        self._table.follow(cluster, time.monotonic())
        self._retry_later()

    def _retry_later(self) -> None:
        if self._table.waiting and not self._timer:
            self._timer = self._loop.call_later(request_table.RETRY_S, self._retry)

    def _retry(self) -> None:
        self._timer = None
        self._table.retry(time.monotonic())
        self._retry_later()


class Chats:
    """Turns a chat request into a prompt for a head, and the head's replies into chat events."""

    def __init__(self, library: Library, sync: StateSync, client: RequestClient) -> None:
        self._library = library
        self._sync = sync
        self._client = client
        self._renderer = Renderer()
        self._templates = lru_cache(maxsize=16)(self._read_templates)
        self._trained_context = lru_cache(maxsize=16)(self._read_trained_context)
        self._reading = SingleFlight[Templates]()
        sync.watchers.append(self._follow)

    async def chat(self, request: ChatRequest) -> AsyncGenerator[ChatEvent]:
        if request.truncate and len(request.messages) > 1:
            request = await self._truncated(request)
        model, prompt = await self._prepare(request)
        if prompt.grammar:
            generation = replace(request.generation, grammar=prompt.grammar)
            request = replace(request, generation=generation)
        inference = _inference(request, prompt, "generate")
        output = OutputProcessor(request, prompt.syntax, lambda: f"call_{secrets.token_hex(12)}")
        try:
            async with aclosing(self._client.stream(model, inference)) as replies:
                async for event in _events(replies, output):
                    yield event
        except PromptTooLongError as error:
            trained = await in_thread(lambda: self._trained_context(model.key))
            raise _too_long(request.model, error, trained) from None

    async def count_tokens(self, request: ChatRequest) -> int:
        model, prompt = await self._prepare(request)
        inference = _inference(request, prompt, "count")
        async with aclosing(self._client.stream(model, inference)) as replies:
            accepted = await anext(replies)
        assert isinstance(accepted, protocol.Accepted)
        return accepted.prompt_tokens

    async def render(self, request: ChatRequest) -> str:
        _, prompt = await self._prepare(request)
        return str(prompt.text).replace(PLAIN_TEXT_MARK, "")

    async def reasons(self, key: str) -> bool:
        """Whether the model's template has reasoning. The model needn't be loaded."""
        request = ChatRequest("", (Message("user", "Hello"),), Generation())
        with suppress(BadModelError, InvalidRequestError):  # Then it can't chat at all.
            syntax = (await self._render(key, request)).syntax
            return bool(syntax and syntax.tags)
        return False

    async def tokenize(
        self, name: str, text: str | tuple[int, ...], *, add_special: bool
    ) -> Tokens:
        model = await self._client.model(name)
        inference = InferenceRequest(
            text, task="tokenize as a prompt" if add_special else "tokenize"
        )
        async with aclosing(self._client.stream(model, inference)) as replies:
            reply = await anext(replies)
        assert isinstance(reply, protocol.Tokenized)
        return reply.tokens

    async def _truncated(self, request: ChatRequest) -> ChatRequest:
        deployment = self._sync.cluster.wanted((await self._client.model(request.model)).key)
        if not deployment or not deployment.placements:
            return request
        context = min(placement.plan.context for placement in deployment.placements)
        context = min(context, request.context or context)
        limit = truncation.prompt_limit(context, request.generation.max_tokens)
        # A token has at least a byte, so most chats are spared the round trip for a count.
        most_tokens = len(repr((request.messages, request.tools)).encode()) + _TEMPLATE_TOKENS
        if most_tokens <= limit and not request.pictures:
            return request

        async def fits(messages: tuple[Message, ...]) -> bool:
            return await self.count_tokens(replace(request, messages=messages)) <= limit

        return replace(request, messages=await truncation.fitted(request.messages, context, fits))

    async def _prepare(self, request: ChatRequest) -> tuple[ModelRef, Prompt]:
        texts = (request.prompt or "", request.suffix or "", *(m.content for m in request.messages))
        check_prompt(sum(map(len, texts)))
        has_tools = request.tools.offered or request.tools.choice == "required"
        if request.prompt is not None and has_tools:
            raise InvalidRequestError("A raw prompt can't have tools. Send messages instead.")
        model = await self._client.model(request.model)
        if request.suffix is not None and not isinstance(request.prompt, str):
            raise InvalidRequestError("A suffix needs a prompt of text. Send one, or leave it out.")
        if request.pictures and not await in_thread(partial(self._has_projector, model.key)):
            raise InvalidRequestError(
                f"{model.name} has no projector, so it can't read pictures. Choose a vision model, "
                "or put its mmproj file beside it, and pull and load it again."
            )
        if request.prompt is not None and request.schema is None:
            return model, Prompt(request.prompt, None, None)
        return model, await self._render(model.key, request)

    async def _render(self, key: str, request: ChatRequest) -> Prompt:
        templates = await self._reading.run(key, lambda: in_thread(partial(self._templates, key)))
        inputs = RenderRequest(templates, replace(request, pictures=()), datetime.now())
        return await self._renderer.render(key, inputs)

    def _follow(self, cluster: Cluster) -> None:
        if not any(cluster.placements()):
            self._renderer.stop_idle()

    def _has_projector(self, key: str) -> bool:
        return self._library.manifest(key).projector is not None

    def _read_trained_context(self, key: str) -> int:
        return shape_of(self._library.manifest(key).header).trained_context

    def _read_templates(self, key: str) -> Templates:
        header = self._library.manifest(key).header
        if header.embeds:
            raise InvalidRequestError(
                "This is an embedding model, so it can't chat or complete text. Send it to "
                "/v1/embeddings, or choose a chat model."
            )
        default, bos, eos = header.chat_format()
        tool_use = header.get_str("tokenizer.chat_template.tool_use", "")
        check_template(max(len(default or ""), len(tool_use), len(bos), len(eos)))
        return Templates(default, bos, eos, tool_use or None, header.control_tokens())


def _inference(
    request: ChatRequest, prompt: Prompt, task: protocol.RequestKind
) -> InferenceRequest:
    """It has only the pictures that the template has rendered."""
    shown = set(pictures.MARK.findall(str(prompt.text))) if request.pictures else set()
    files = tuple(file for file in request.pictures if pictures.digest(file) in shown)
    return InferenceRequest(
        prompt.text, request.generation, task, request.messages, files, request.suffix
    )


async def _events(
    replies: AsyncGenerator[Reply], output: OutputProcessor
) -> AsyncGenerator[ChatEvent]:
    prompt_tokens = cached = 0
    async for reply in replies:
        if isinstance(reply, protocol.Accepted):
            prompt_tokens = reply.prompt_tokens
            yield Begun(prompt_tokens)
        elif isinstance(reply, protocol.Cached):
            cached = reply.tokens
        elif isinstance(reply, protocol.TokenOutput | protocol.Finished):
            finished = reply if isinstance(reply, protocol.Finished) else None
            token = reply.last if isinstance(reply, protocol.Finished) else reply
            events = output.feed(token.text, token.control, token.logprob) if token else []
            if finished:
                events += output.finish(finished.reason, prompt_tokens, cached, finished.trace)
            elif output.finished:
                events += output.finish("stop", prompt_tokens, cached, None)
            for event in events:
                yield event
            if finished or output.finished:
                return


def _too_long(model: str, error: PromptTooLongError, trained: int) -> ContextExceededError:
    count = error.count(trained)
    facts = f"The prompt has {count} tokens, and the context holds {error.context:,}."
    if error.tokens >= trained:
        return ContextExceededError(
            f"{facts} This model was trained for at most {trained:,}, so shorten the prompt."
        )
    context = min(trained, -(-(error.tokens + _ROOM_FOR_OUTPUT) // CONTEXT_STEP) * CONTEXT_STEP)
    return ContextExceededError(
        f"{facts} Shorten it, or run `potluck load {shlex.quote(model)} --context {context}`."
    )
