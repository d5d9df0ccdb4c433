"""The routes that llama.cpp's server has beside OpenAI's. Its clients needn't name a model."""

from typing import Annotated

from fastapi import Response
from msgspec.structs import replace
from pydantic import BeforeValidator, Field, field_validator

from potluck.api import fields, streams
from potluck.api.backend import Backend
from potluck.api.errors import error_body
from potluck.api.middleware import RequestStats
from potluck.api.openai.chat import ChatBody, Limit
from potluck.api.openai.completions import CompletionBody
from potluck.api.routes import Routes
from potluck.api.streams import Json
from potluck.core.aliases import without_latest
from potluck.core.errors import InvalidRequestError
from potluck.core.requests import PLAIN_TEXT_MARK, ChatEvent, ChatRequest, Done, Text

MAX_TOKENIZED = 1 << 20  # Characters or tokens.


class TokenizeBody(fields.Body):
    """A text to tokenize."""

    model: fields.ModelName = ""
    content: Annotated[str, Field(max_length=MAX_TOKENIZED)] = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(fields.Body):
    """Token ids to turn into text."""

    model: fields.ModelName = ""
    tokens: Annotated[
        tuple[fields.Token, ...], Field(max_length=MAX_TOKENIZED, fail_fast=True)
    ] = ()


class TemplateBody(ChatBody):
    """A conversation to render."""

    model: fields.ModelName = ""


class NativeCompletionBody(CompletionBody):
    """One prompt to continue, with llama.cpp's defaults."""

    model: fields.ModelName = ""
    max_tokens: Limit = None
    temperature: fields.Temperature = 0.8
    top_k: fields.TokenCount = 40
    top_p: fields.Probability = 0.95
    min_p: fields.Probability = 0.05


class _ExtraFile(fields.Body):
    """Text from another file, as context."""

    text: str


def _one_text(prompt: object) -> str:
    if not isinstance(prompt, str):
        raise ValueError("Input should be a valid string")
    return prompt


class InfillBody(NativeCompletionBody):
    """The text before and after a gap. `prompt` is how the text in the gap begins."""

    input_prefix: str
    input_suffix: str
    input_extra: Annotated[list[_ExtraFile], fields.ITEMS] = Field(default_factory=list)
    prompt: Annotated[fields.Inputs, BeforeValidator(_one_text, json_schema_input_type=str)] = (
        Field(default=[""])
    )
    # llama.cpp's editor plugins always send these two, so they are ignored and not refused.
    n_indent: int = 0
    samplers: Annotated[list[str], fields.ITEMS] = Field(default_factory=list)

    @field_validator("max_tokens", mode="before")
    @classmethod
    def _at_least_one(cls, limit: object) -> object:
        """Those plugins ask for no tokens to fill the prefix cache."""
        return 1 if limit == 0 else limit

    def requests(self) -> list[ChatRequest]:
        files = "".join(file.text.removesuffix("\n") + "\n\n" for file in self.input_extra)
        prefix = f"{files}{self.input_prefix}{self.prompt[0]}"
        return [replace(r, prompt=prefix, suffix=self.input_suffix) for r in super().requests()]


def routes(backend: Backend) -> Routes:
    router = Routes()

    def named(model: str) -> str:
        """Without a name, the only model that is loaded, or else the only one that is stored."""
        if model:
            return without_latest(model)
        views = [view for view in backend.models() if not view.embeds]
        names = sorted({view.name for view in [v for v in views if v.loaded] or views})
        if len(names) != 1:
            step = f"Choose from: {', '.join(names)}" if names else "Get one with `potluck pull`"
            raise InvalidRequestError(f"The request names no `model`. {step}.")
        return names[0]

    @router.add("POST /tokenize", cancels=True)
    async def tokenize(body: TokenizeBody) -> Json:
        """A text's token ids, and perhaps their texts."""
        text = body.content.replace(PLAIN_TEXT_MARK, "")
        text = text if body.parse_special else PLAIN_TEXT_MARK + text
        tokens = await backend.tokenize(named(body.model), text, add_special=body.add_special)
        if not body.with_pieces:
            return {"tokens": tokens.ids}
        pieces = dict(zip(tokens.ids, tokens.pieces, strict=True))
        entries = {id: {"id": id, "piece": _text_or_bytes(piece)} for id, piece in pieces.items()}
        return {"tokens": [entries[id] for id in tokens.ids]}

    @router.add("POST /detokenize", cancels=True)
    async def detokenize(body: DetokenizeBody) -> Json:
        """The text of token ids."""
        tokens = await backend.tokenize(named(body.model), body.tokens, add_special=False)
        return {"content": b"".join(tokens.pieces).decode(errors="replace")}

    @router.add("POST /apply-template", cancels=True)
    async def apply_template(body: TemplateBody) -> Json:
        """The prompt that a conversation becomes."""
        body.model = named(body.model)
        return {"prompt": await backend.render(body.request())}

    @router.add("POST /completion", cancels=True, events=True)
    async def completion(body: NativeCompletionBody, stats: RequestStats) -> Response:
        """Continues one prompt as it is."""
        body.model = named(body.model)
        request, *others = body.requests()
        if others or body.n > 1 or body.echo or body.logprobs is not None:
            raise InvalidRequestError(
                "This route gives one plain answer to one prompt. Use /v1/completions for more."
            )

        def encode(event: ChatEvent) -> bytes:
            if isinstance(event, Text):
                return streams.data_event({"index": 0, "content": event.text, "stop": False})
            return streams.data_event(_ending(event, "", stats)) if isinstance(event, Done) else b""

        events = stats.chat(backend, request)
        if not body.stream:
            output = await streams.ResponseBuilder().collect(events)
            return streams.json_response(_ending(output.done, output.text(), stats))
        return streams.StreamResponse(
            streams.encoded(events, encode),
            streams.EVENTS,
            streams.SSE_COMMENT,
            lambda failure: streams.data_event(error_body("openai", failure)),
        )

    @router.add("POST /infill", cancels=True, events=True)
    async def infill(body: InfillBody, stats: RequestStats) -> Response:
        """Writes what belongs between a prefix and a suffix."""
        return await completion(body, stats)

    return router


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)


def _ending(done: Done, content: str, stats: RequestStats) -> Json:
    usage, first_s = done.usage, stats.first_token_s or 0.0
    timings: Json = {"cache_n": usage.cached_tokens}
    for part, count, seconds in (
        ("prompt", usage.prompt_tokens - usage.cached_tokens, first_s - (stats.accepted_s or 0.0)),
        ("predicted", usage.completion_tokens, stats.elapsed_s() - first_s),
    ):
        timings |= {f"{part}_n": count, f"{part}_ms": 1000 * seconds}
        timings[f"{part}_per_second"] = count / max(seconds, 1e-6)
    return {
        "index": 0,
        "content": content,
        "stop": True,
        "model": stats.model,
        "tokens_predicted": usage.completion_tokens,
        "tokens_evaluated": usage.prompt_tokens,
        "tokens_cached": usage.cached_tokens,
        "truncated": False,
        "stop_type": "limit" if done.reason == "length" else "word" if done.stop else "eos",
        "stopping_word": done.stop or "",
        "timings": timings,
    }
