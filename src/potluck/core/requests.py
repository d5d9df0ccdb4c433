"""The one request type that every API dialect becomes, and the events that answer it."""

from typing import Literal

from msgspec import Struct

from potluck.core.timing import Trace

FinishReason = Literal["stop", "length"]


class Sampling(Struct, frozen=True):
    temperature: float = 1.0  # 0 is greedy.
    top_k: int = 0  # 0 keeps every token.
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repeat_penalty: float = 1.0
    seed: int = 0


class Generation(Struct, frozen=True):
    """How to continue a prompt."""

    sampling: Sampling = Sampling()
    max_tokens: int | None = None
    ignore_eos: bool = False
    cache_prompt: bool = True  # False neither reads the prefix cache nor adds to it.
    trace: bool = False  # Whether to report the timing of every batch.


class Message(Struct, frozen=True):
    role: str
    content: str


class ChatRequest(Struct, frozen=True):
    model: str
    messages: tuple[Message, ...]
    generation: Generation
    stop: tuple[str, ...] = ()


class Usage(Struct, frozen=True):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


class Text(Struct, frozen=True):
    """More of the answer. The first is empty, and says that the request was accepted."""

    text: str


class Done(Struct, frozen=True):
    reason: FinishReason
    usage: Usage
    trace: Trace | None = None


ChatEvent = Text | Done
