"""How a model marks its reasoning, and all that is needed to read one answer."""

from typing import Literal

from msgspec import Struct


class Thinking(Struct, frozen=True):
    open: str
    close: str
    wrappers: tuple[str, ...] = ()  # Tags around the text that follows.


THINK_TAGS = Thinking("<think>", "</think>")
_KINDS = (
    Thinking("<|channel|>analysis<|message|>", "<|end|>"),
    Thinking("<|channel>thought", "<channel|>"),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<think>", "</think>", ("<response>", "</response>")),
    THINK_TAGS,
)


class Style(Struct, frozen=True):
    format: str  # A key of `formats.FORMATS`.
    thinking: Thinking | None  # None if the template knows of no reasoning.
    # Where the prompt leaves the model: before any reasoning, inside it, or past it.
    start: Literal["fresh", "reasoning", "text"] = "fresh"


def thinking_of(template: str) -> Thinking | None:
    for kind in _KINDS:
        if kind.open in template and all(tag in template for tag in kind.wrappers):
            return kind
    return THINK_TAGS if THINK_TAGS.close in template else None
