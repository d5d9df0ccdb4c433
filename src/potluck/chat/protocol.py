"""What a template and a prompt may take."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from potluck.core.errors import BadModelError, InvalidRequestError
from potluck.core.requests import ChatRequest
from potluck.core.units import MIB

# JOINED: How a model marks its reasoning, and all that is needed to read one answer.


class ReasoningTags(Struct, frozen=True):
    open: str
    close: str
    wrappers: tuple[str, ...] = ()  # Tags around the text that follows.


THINK_TAGS = ReasoningTags("<think>", "</think>")
_KINDS = (
    ReasoningTags("<|channel|>analysis<|message|>", "<|end|>"),
    ReasoningTags("<|channel>thought", "<channel|>"),
    ReasoningTags("[THINK]", "[/THINK]"),
    ReasoningTags("<think>", "</think>", ("<response>", "</response>")),
    THINK_TAGS,
)


class ChatSyntax(Struct, frozen=True):
    format: str  # A key of `formats.FORMATS`.
    thinking: ReasoningTags | None  # None if the template knows of no reasoning.
    # Where the prompt leaves the model: before any reasoning, inside it, or past it.
    start: Literal["fresh", "reasoning", "text"] = "fresh"


def reasoning_tags_of(template: str) -> ReasoningTags | None:
    for kind in _KINDS:
        if kind.open in template and all(tag in template for tag in kind.wrappers):
            return kind
    return THINK_TAGS if THINK_TAGS.close in template else None


# JOINED: What `prompt.compose` takes and gives. A node sends these to the process that runs it.


class Templates(Struct, frozen=True):
    default: str | None
    bos: str = ""
    eos: str = ""
    tool_use: str | None = None  # Some models have a second template, for requests with tools.


class RenderRequest(Struct, frozen=True):
    templates: Templates
    request: ChatRequest
    now: datetime


class Prompt(Struct, frozen=True):
    text: str | tuple[int, ...]
    syntax: ChatSyntax | None  # None for a raw prompt.
    grammar: str | None


MAX_TEMPLATE_CHARS = 1 << 18
MAX_PROMPT_CHARS = 1 << 23
# For one request: compiling the template, rendering it and checking its schemas.
MAX_CPU_S = 5.0
MAX_MEMORY_BYTES = 512 * MIB


def check_template(length: int) -> None:
    if length > MAX_TEMPLATE_CHARS:
        raise BadModelError(
            f"The model's chat template is over {MAX_TEMPLATE_CHARS:,} characters long. "
            "Use another copy of the model."
        )


def check_prompt(length: int) -> None:
    if length > MAX_PROMPT_CHARS:
        raise InvalidRequestError(
            f"The prompt is over {MAX_PROMPT_CHARS:,} characters long. Shorten it."
        )
