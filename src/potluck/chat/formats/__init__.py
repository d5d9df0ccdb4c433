"""Each model family's format for tool calls, and how a template's format is recognised."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

from potluck.chat.formats import json_calls, tagged
from potluck.chat.lark import LarkBuilder
from potluck.chat.scanner import ParseState, Parsing
from potluck.chat.schemas import Schema

# gpt-oss writes in the harmony format: messages, each with a header that names its channel.
HARMONY_MESSAGE = "<|message|>"
HARMONY_NEXT = "<|start|>assistant"
HARMONY_FINAL = "<|channel|>final<|message|>"
HARMONY_STARTS = ("<|start|>", "<|channel|>", "<|constrain|>", HARMONY_MESSAGE)
HARMONY_ENDS = ("<|end|>", "<|call|>", "<|return|>")


class Notation(Protocol):
    """How a call's arguments are written."""

    def write(self, arguments: dict[str, Any]) -> str: ...

    def rule(self, lark: LarkBuilder, schema: Schema) -> str: ...


@dataclass(frozen=True)
class CallIds:
    """The form of a call's id, for a family whose template requires its own."""

    pattern: str  # It matches what the model writes in place of {id}.
    convert: Callable[[str, int], str]  # It takes a tool's name and the call's number in the chat.


@dataclass(frozen=True)
class ToolCallFormat:
    """One model family's way to write tool calls. Prompts, grammars and parsing all come from it.

    Calls are written as `before`, then `head`, the arguments and `tail` for each, then `after`.
    """

    name: str
    cues: tuple[str, ...]  # A template that has all of these uses this format.
    openers: tuple[str, ...]  # Each of these markers begins a call.
    # It parses what follows an opener, and returns False if that is no call.
    parse: Callable[[ParseState], Parsing[bool]]
    markup: tuple[str, ...]  # These other markers are never text.
    notation: Notation
    head: str  # It holds {name}, and perhaps {id}.
    tail: str = ""
    before: str = ""
    between: str | None = ""  # None means that an output can hold only one call.
    after: str = ""
    bare: bool = False  # Whether the model also writes calls with no opener.
    ids: CallIds | None = None

    def write(self, calls: list[tuple[str, dict[str, Any]]]) -> str:
        written = (
            self.head.replace("{id}", self._label(name, number)).replace("{name}", name)
            + self.notation.write(arguments)
            + self.tail
            for number, (name, arguments) in enumerate(calls)
        )
        return self.before + (self.between or "").join(written) + self.after

    def _label(self, name: str, number: int) -> str:
        """The part of an id that the model writes in place of {id}."""
        return self.ids.convert(name, number).rpartition(":")[2] if self.ids else ""


_JSON = json_calls.JsonNotation()
_OBJECT_HEAD = '{"name": "{name}", "arguments": '

# This is also the default, for a template whose format isn't recognised.
HERMES = ToolCallFormat(
    "Hermes",
    cues=("<tool_call>", '"arguments"'),
    parse=json_calls.parse_objects,
    openers=("<tool_call>",),
    markup=("</tool_call>",),
    notation=_JSON,
    head="<tool_call>\n" + _OBJECT_HEAD,
    tail="}\n</tool_call>",
    between="\n",
    bare=True,
)
HARMONY = ToolCallFormat(
    "harmony",
    cues=("<|channel|>analysis", "<|call|>"),
    parse=json_calls.parse_objects,
    openers=(),  # A message's header begins a call, and `_Parser` reads those itself.
    markup=HARMONY_STARTS + HARMONY_ENDS,
    notation=_JSON,
    head="<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>",
    between=None,
)
_QWEN_XML = ToolCallFormat(
    "Qwen XML",
    cues=("<tool_call>", "<function=", "<parameter="),
    parse=tagged.parse_qwen,
    openers=("<function=",),  # Qwen3-Coder at times leaves out <tool_call>.
    markup=("<tool_call>", "</tool_call>", "</function>", "<parameter=", "</parameter>"),
    notation=tagged.TagNotation("<parameter={key}>\n", tagged.QWEN_ENDS, gap="\n"),
    head="<tool_call>\n<function={name}>\n",
    tail="</function>\n</tool_call>",
    between="\n",
)
_GLM_4_7 = ToolCallFormat(
    "GLM 4.7",
    cues=("<tool_call>", "</arg_key><arg_value>"),
    parse=tagged.parse_glm,
    openers=("<tool_call>",),
    markup=("</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    notation=tagged.TagNotation("<arg_key>{key}</arg_key><arg_value>", tagged.GLM_ENDS, gap=""),
    head="<tool_call>{name}",
    tail="</tool_call>",
)
_GLM_4_5 = replace(
    _GLM_4_7,
    name="GLM 4.5",
    cues=("<tool_call>", "</arg_key>\n<arg_value>"),
    notation=tagged.TagNotation("<arg_key>{key}</arg_key>\n<arg_value>", tagged.GLM_ENDS, gap="\n"),
    head="<tool_call>{name}\n",
    between="\n",
)
_GEMMA_4 = ToolCallFormat(
    "Gemma 4",
    cues=("<|tool_call>call:",),
    parse=tagged.parse_gemma,
    openers=("<|tool_call>",),
    markup=(tagged.GEMMA_CLOSE, tagged.GEMMA_QUOTE, "<|tool_response>"),
    notation=tagged.GemmaNotation(),
    head="<|tool_call>call:{name}",
    tail=tagged.GEMMA_CLOSE,
)
_LLAMA_3 = ToolCallFormat(
    "Llama 3",
    cues=("<|start_header_id|>", "ipython", '"parameters"'),
    parse=json_calls.parse_objects,
    openers=("<|python_tag|>",),
    markup=(),
    notation=_JSON,
    head='{"name": "{name}", "parameters": ',
    tail="}",
    between=None,
    bare=True,
)
_MISTRAL_LIST = ToolCallFormat(
    "Mistral list",
    cues=("[TOOL_CALLS]",),
    parse=json_calls.parse_mistral,
    openers=("[TOOL_CALLS]",),
    markup=("[CALL_ID]", "[ARGS]"),
    notation=_JSON,
    before="[TOOL_CALLS][",
    head=_OBJECT_HEAD,
    tail="}",
    between=", ",
    after="]",
    ids=CallIds("[A-Za-z0-9]{9}", lambda _, number: f"call{number:05}"),
)
_MISTRAL = replace(
    _MISTRAL_LIST,
    name="Mistral",
    cues=("[TOOL_CALLS]", "[ARGS]"),
    before="",
    head="[TOOL_CALLS]{name}[ARGS]",
    tail="",
    between="",
    after="",
)
_MISTRAL_WITH_IDS = replace(
    _MISTRAL,
    name="Mistral with ids",
    cues=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    head="[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]",
)
_DEEPSEEK_V3_1 = ToolCallFormat(
    "DeepSeek V3.1",
    cues=("<｜tool▁call▁begin｜>",),
    parse=json_calls.parse_deepseek,
    openers=("<｜tool▁call▁begin｜>",),
    markup=(
        "<｜tool▁calls▁begin｜>",
        json_calls.DEEPSEEK_SEPARATOR,
        "<｜tool▁call▁end｜>",
        "<｜tool▁calls▁end｜>",
    ),
    notation=_JSON,
    before="<｜tool▁calls▁begin｜>",
    head="<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>",
    tail="<｜tool▁call▁end｜>",
    after="<｜tool▁calls▁end｜>",
)
_DEEPSEEK_V3 = replace(
    _DEEPSEEK_V3_1,
    name="DeepSeek V3",
    cues=("<｜tool▁call▁begin｜>", "```json"),
    head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n",
    tail="\n```<｜tool▁call▁end｜>",
    between="\n",
)
_KIMI_K2 = ToolCallFormat(
    "Kimi K2",
    cues=("<|tool_call_begin|>", json_calls.KIMI_SEPARATOR),
    parse=json_calls.parse_kimi,
    openers=("<|tool_call_begin|>",),
    markup=(
        "<|tool_calls_section_begin|>",
        json_calls.KIMI_SEPARATOR,
        "<|tool_call_end|>",
        "<|tool_calls_section_end|>",
    ),
    notation=_JSON,
    before="<|tool_calls_section_begin|>",
    head="<|tool_call_begin|>functions.{name}:{id}" + json_calls.KIMI_SEPARATOR,
    tail="<|tool_call_end|>",
    after="<|tool_calls_section_end|>",
    ids=CallIds("[0-9]{1,9}", lambda name, number: f"functions.{name}:{number}"),
)
_GRANITE_3 = replace(
    _MISTRAL_LIST,
    name="Granite 3",
    cues=("<|start_of_role|>", "<|tool_call|>"),
    parse=json_calls.parse_objects,
    openers=("<|tool_call|>",),
    markup=(),
    before="<|tool_call|>[",
    ids=None,
)

# The first match wins, so a format comes before any whose cues are a subset of its own.
FORMATS = {
    format.name: format
    for format in (
        HARMONY,
        _GEMMA_4,
        _QWEN_XML,
        _GLM_4_7,
        _GLM_4_5,
        _MISTRAL_WITH_IDS,
        _MISTRAL,
        _MISTRAL_LIST,
        _DEEPSEEK_V3,
        _DEEPSEEK_V3_1,
        _KIMI_K2,
        _GRANITE_3,
        HERMES,
        _LLAMA_3,
    )
}


def format_of(template: str) -> ToolCallFormat | None:
    return next((one for one in FORMATS.values() if all(s in template for s in one.cues)), None)
