"""A chat from start to end: load the model if need be, render the prompt, choose a replica."""

import secrets
import shlex
from collections.abc import AsyncGenerator
from contextlib import aclosing
from datetime import datetime
from functools import lru_cache

from msgspec.structs import replace

from potluck.chat.output_processor import OutputProcessor
from potluck.chat.protocol import Prompt, RenderRequest, Templates, check_prompt, check_template
from potluck.cluster import describe
from potluck.cluster.state import Cluster, ModelRef
from potluck.control.state_sync import StateSync
from potluck.core.errors import ContextExceededError, InvalidRequestError, ModelNotFoundError
from potluck.core.memory import CONTEXT_STEP
from potluck.core.requests import Begun, ChatEvent, ChatRequest
from potluck.models.architectures.embedding import CANNOT_CHAT, embeds
from potluck.models.library import Library, canonical_name
from potluck.models.shape import shape_of
from potluck.serving.renderer import Renderer
from potluck.serving.request_state import PromptTooLongError, Reply, Request
from potluck.serving.requests import RequestClient
from potluck.stage import protocol
from potluck.threads import in_thread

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
        question = Request(prompt.text, request.generation, messages=request.messages)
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
        question = Request(prompt.text, task="count")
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
