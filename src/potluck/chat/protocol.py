"""What a node exchanges with the process that renders prompts, and the limits on rendering."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from potluck.chat.formats import ToolCallFormat
from potluck.core.errors import BadModelError, InvalidRequestError
from potluck.core.requests import ChatRequest
from potluck.core.units import MIB

MAX_TEMPLATE_CHARS = 1 << 18
MAX_PROMPT_CHARS = 1 << 23
# These bound one request's work: compiling the template, rendering it and checking its schemas.
MAX_CPU_S = 5.0
MAX_MEMORY_BYTES = 512 * MIB


class ReasoningTags(Struct, frozen=True):
    """The markers between which a model writes its reasoning."""

    open: str
    close: str
    wrappers: tuple[str, ...] = ()  # Some models also put tags around the text that follows.


THINK_TAGS = ReasoningTags("<think>", "</think>")
_KNOWN_TAGS = (
    ReasoningTags("<|channel|>analysis<|message|>", "<|end|>"),
    ReasoningTags("<|channel>thought", "<channel|>"),
    ReasoningTags("[THINK]", "[/THINK]"),
    ReasoningTags("<think>", "</think>", ("<response>", "</response>")),
    THINK_TAGS,
)


class ChatSyntax(Struct, frozen=True):
    """How to parse the output that follows one prompt."""

    format: ToolCallFormat
    tags: ReasoningTags | None  # This is None if the template has no reasoning.
    # The output starts before any reasoning, inside it, or after it.
    start: Literal["fresh", "reasoning", "text"] = "fresh"


def reasoning_tags_of(template: str) -> ReasoningTags | None:
    """For a template that never renders reasoning, so that its tags can't be learnt."""
    for tags in _KNOWN_TAGS:
        if tags.open in template and all(tag in template for tag in tags.wrappers):
            return tags
    return THINK_TAGS if THINK_TAGS.close in template else None


class Templates(Struct, frozen=True):
    """A model's chat templates, and the special tokens that they refer to."""

    default: str | None
    bos: str = ""
    eos: str = ""
    tool_use: str | None = None  # Some models have a second template, for requests with tools.
    controls: tuple[str, ...] = ()  # How its control tokens are spelt.


class RenderRequest(Struct, frozen=True):
    """Everything that a prompt depends on. Some templates print the date."""

    templates: Templates
    request: ChatRequest
    now: datetime


class Prompt(Struct, frozen=True):
    """A rendered prompt, with how to parse its output and how to constrain it."""

    text: str | tuple[int, ...]
    syntax: ChatSyntax | None  # A raw prompt has none.
    grammar: str | None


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
