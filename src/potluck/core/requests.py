"""The one request type that every API dialect becomes, and the events that answer it."""

from typing import Any, Literal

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
    logit_bias: tuple[tuple[int, float], ...] = ()  # Tokens, and what is added to their logits.


class Generation(Struct, frozen=True):
    """How to continue a prompt."""

    sampling: Sampling = Sampling()
    max_tokens: int | None = None
    ignore_eos: bool = False
    cache_prompt: bool = True  # False neither reads the prefix cache nor adds to it.
    trace: bool = False  # Whether to report the timing of every batch.
    logprobs: int | None = None  # How many rivals to report with each token's own.
    grammar: str | None = None  # In llguidance's Lark syntax. The answer will match it.


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: str  # A JSON object, as text.


class Message(Struct, frozen=True):
    role: str  # system, user, assistant or tool.
    content: str
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None  # The call that a tool's message answers.
    name: str | None = None  # That tool's name, where a dialect has no ids.


class Tool(Struct, frozen=True):
    name: str
    description: str
    parameters: dict[str, Any]  # A JSON Schema.


class Tools(Struct, frozen=True):
    offered: tuple[Tool, ...] = ()
    choice: Literal["auto", "none", "required"] = "auto"
    only: str | None = None  # With "required", the one that must be called.
    parallel: bool = True


class ChatRequest(Struct, frozen=True):
    model: str
    messages: tuple[Message, ...]
    generation: Generation
    stop: tuple[str, ...] = ()
    tools: Tools = Tools()
    schema: dict[str, Any] | None = None  # A JSON Schema for the text. JSON mode is any object.
    think: bool | Literal["low", "medium", "high"] | None = None  # None leaves it to the model.
    # The last message is the assistant's, and the answer continues it.
    continue_final_message: bool = False
    prompt: str | tuple[int, ...] | None = None  # Continued as it is, in place of messages.


class Usage(Struct, frozen=True):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int = 0  # Part of completion_tokens.


class Logprob(Struct, frozen=True, array_like=True):
    piece: bytes
    logprob: float
    top_logprobs: tuple[
        "Logprob", ...
    ] = ()  # The likeliest tokens, this one too if it is among them.


class Begun(Struct, frozen=True):
    """Always first: the request was accepted."""

    prompt_tokens: int


class Text(Struct, frozen=True):
    text: str  # Whole characters. Empty only to carry logprobs.
    logprobs: tuple[Logprob, ...] = ()


class Reasoning(Struct, frozen=True):
    text: str


class CallBegun(Struct, frozen=True):
    id: str
    name: str


class CallArguments(Struct, frozen=True):
    """More of the latest call's arguments. Together they are a JSON object, unless cut short."""

    text: str


class Done(Struct, frozen=True):
    """Always last."""

    reason: FinishReason | Literal["tool_calls"]
    usage: Usage
    trace: Trace | None = None
    stop: str | None = None  # The stop string that ended it.


ChatEvent = Begun | Text | Reasoning | CallBegun | CallArguments | Done


class EmbedRequest(Struct, frozen=True):
    model: str
    inputs: tuple[str | tuple[int, ...], ...]
    truncate: bool = False  # Whether to cut an input that is too long, or refuse it.


class Embeddings(Struct, frozen=True):
    vectors: tuple[bytes, ...]  # Little-endian float32, each of length 1.
    prompt_tokens: int
