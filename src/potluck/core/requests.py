"""The request that every API dialect is converted to, and the events of its response."""

from typing import Any, Literal

from msgspec import Struct

from potluck.core.timing import Trace

FinishReason = Literal["stop", "length"]
Effort = Literal["minimal", "low", "medium", "high", "xhigh", "max"]
# A prompt's text between two of these makes no control token. They are two noncharacters.
PLAIN_TEXT_MARK = "\ufdd0\ufdef"


class Sampling(Struct, frozen=True):
    """How a token is sampled from the logits."""

    temperature: float = 1.0  # 0 is greedy.
    top_k: int = 0  # 0 keeps every token.
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repeat_penalty: float = 1.0
    seed: int = 0
    logit_bias: tuple[tuple[int, float], ...] = ()  # Each pair is a token and its bias.
    repeat_last_n: int = 64  # Tokens that repeat_penalty looks back over, or -1 for all.


class Generation(Struct, frozen=True):
    """How to continue a prompt."""

    sampling: Sampling = Sampling()
    max_tokens: int | None = None
    ignore_eos: bool = False
    cache_prompt: bool = True  # False neither reads the prefix cache nor adds to it.
    trace: bool = False  # Whether to report the timing of every batch.
    logprobs: int | None = None  # This many top logprobs are reported with each token's own.
    grammar: str | None = None  # The output matches this, which is in llguidance's Lark syntax.


class ToolCall(Struct, frozen=True):
    """A call that the assistant made. `arguments` is a JSON object, as text."""

    id: str
    name: str
    arguments: str


class Message(Struct, frozen=True):
    """One turn of a conversation. The role is system, user, assistant or tool."""

    role: str
    content: str
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None  # A tool's message is the result of this call.
    name: str | None = None  # A dialect without ids gives the tool's name instead.


class Tool(Struct, frozen=True):
    """A function that the model may call. `parameters` is a JSON Schema."""

    name: str
    description: str
    parameters: dict[str, Any]
    strict: bool = False  # Whether its calls fit the schema even if none is required.


class Tools(Struct, frozen=True):
    """The tools in a request, and whether the model must call one."""

    offered: tuple[Tool, ...] = ()
    choice: Literal["auto", "none", "required"] = "auto"
    only: str | None = None  # With "required", this is the tool that must be called.
    parallel: bool = True


class ChatRequest(Struct, frozen=True):
    """A conversation to respond to, or a raw prompt to continue."""

    model: str
    messages: tuple[Message, ...]
    generation: Generation
    stop: tuple[str, ...] = ()
    tools: Tools = Tools()
    schema: dict[str, Any] | None = None  # The text must match this JSON Schema.
    think: bool | Effort | None = None  # None leaves it to the model.
    # If this is set, the last message is the assistant's and the output continues it.
    continue_final_message: bool = False
    prompt: str | tuple[int, ...] | None = None  # This replaces the messages and the template.
    template_variables: dict[str, Any] = {}  # They are added to those that Potluck sets.
    pictures: tuple[bytes, ...] = ()  # The files whose `pictures.mark` the messages have.
    suffix: str | None = None  # With `prompt`, the output is what belongs between the two.
    truncate: bool = False  # Whether to drop the oldest turns of a chat that is too long.
    unset: tuple[str, ...] = ()  # The fields of `Sampling` that the client left to their defaults.
    context: int | None = None  # The context that the client wants the model to have.
    keep_alive_s: float | None = None  # How long it then stays loaded. Below 0 is for good.

    @property
    def is_strict_only(self) -> bool:
        """Whether the text is free, and only calls are held to their schemas."""
        free = self.schema is None and self.tools.choice == "auto"
        return free and any(tool.strict for tool in self.tools.offered)


class Usage(Struct, frozen=True):
    """Token counts. The prompt's include the cached ones, and the completion's the reasoning."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int = 0


class Logprob(Struct, frozen=True, array_like=True):
    """A token's bytes and log probability, with those of the likeliest tokens at its position."""

    piece: bytes
    logprob: float
    top_logprobs: tuple["Logprob", ...] = ()


class Begun(Struct, frozen=True):
    """The request was accepted. This is always the first event."""

    prompt_tokens: int


class Text(Struct, frozen=True):
    """More of the text, in whole characters. It is empty only if it carries logprobs."""

    text: str
    logprobs: tuple[Logprob, ...] = ()


class Reasoning(Struct, frozen=True):
    """More of the model's reasoning."""

    text: str


class CallBegun(Struct, frozen=True):
    """A tool call starts, and its arguments follow."""

    id: str
    name: str


class CallArguments(Struct, frozen=True):
    """More of the latest call's arguments. Together they are a JSON object, unless truncated."""

    text: str


class Done(Struct, frozen=True):
    """The output has ended. This is always the last event."""

    reason: FinishReason | Literal["tool_calls"]
    usage: Usage
    trace: Trace | None = None
    stop: str | None = None  # This is the stop string that ended it, if one did.


ChatEvent = Begun | Text | Reasoning | CallBegun | CallArguments | Done


class Tokens(Struct, frozen=True):
    """Token ids, and the bytes of each. A control token's are its name."""

    ids: list[int]
    pieces: list[bytes]


class EmbedRequest(Struct, frozen=True):
    """Texts or lists of token ids to embed."""

    model: str
    inputs: tuple[str | tuple[int, ...], ...]
    truncate: bool = False  # Whether to cut an input that is too long, or refuse it.
    query: str | None = None  # With one, each input's vector is its score as an answer to this.
    keep_alive_s: float | None = None


class Embeddings(Struct, frozen=True):
    """A unit vector for each input, as little-endian float32."""

    vectors: tuple[bytes, ...]
    prompt_tokens: int
