"""The families' formats for tool calls."""

from dataclasses import replace

from potluck.chat.formats import harmony, json_calls, tagged
from potluck.chat.formats.format import CallIds, ToolCallFormat

_JSON = json_calls.Json()
_OBJECT_HEAD = '{"name": "{name}", "arguments": '

# Also for a template that has no format, or one that isn't here.
HERMES = ToolCallFormat(
    "Hermes",
    signs=("<tool_call>", '"arguments"'),
    read=json_calls.read_objects,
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
    signs=("<|channel|>analysis", "<|call|>"),
    read=json_calls.read_objects,
    openers=(),  # `harmony.read` reads the whole answer.
    markup=harmony.STARTS + harmony.ENDS,
    notation=_JSON,
    head="<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>",
    between=None,
)
_QWEN_XML = ToolCallFormat(
    "Qwen XML",
    signs=("<tool_call>", "<function=", "<parameter="),
    read=tagged.read_qwen,
    openers=("<function=",),  # Qwen3-Coder at times leaves out <tool_call>.
    markup=("<tool_call>", "</tool_call>", "</function>", "<parameter=", "</parameter>"),
    notation=tagged.Tags("<parameter={key}>\n", tagged.QWEN_ENDS, gap="\n"),
    head="<tool_call>\n<function={name}>\n",
    tail="</function>\n</tool_call>",
    between="\n",
)
_GLM_4_7 = ToolCallFormat(
    "GLM 4.7",
    signs=("<tool_call>", "</arg_key><arg_value>"),
    read=tagged.read_glm,
    openers=("<tool_call>",),
    markup=("</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    notation=tagged.Tags("<arg_key>{key}</arg_key><arg_value>", tagged.GLM_ENDS, gap=""),
    head="<tool_call>{name}",
    tail="</tool_call>",
)
_GLM_4_5 = replace(
    _GLM_4_7,
    name="GLM 4.5",
    signs=("<tool_call>", "</arg_key>\n<arg_value>"),
    notation=tagged.Tags("<arg_key>{key}</arg_key>\n<arg_value>", tagged.GLM_ENDS, gap="\n"),
    head="<tool_call>{name}\n",
    between="\n",
)
_GEMMA_4 = ToolCallFormat(
    "Gemma 4",
    signs=("<|tool_call>call:",),
    read=tagged.read_gemma,
    openers=("<|tool_call>",),
    markup=(tagged.CLOSE, tagged.QUOTE, "<|tool_response>"),
    notation=tagged.Gemma(),
    head="<|tool_call>call:{name}",
    tail=tagged.CLOSE,
)
_LLAMA_3 = ToolCallFormat(
    "Llama 3",
    signs=("<|start_header_id|>", "ipython", '"parameters"'),
    read=json_calls.read_objects,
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
    signs=("[TOOL_CALLS]",),
    read=json_calls.read_mistral,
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
    signs=("[TOOL_CALLS]", "[ARGS]"),
    before="",
    head="[TOOL_CALLS]{name}[ARGS]",
    tail="",
    between="",
    after="",
)
_MISTRAL_WITH_IDS = replace(
    _MISTRAL,
    name="Mistral with ids",
    signs=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    head="[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]",
)
_DEEPSEEK_V3_1 = ToolCallFormat(
    "DeepSeek V3.1",
    signs=("<｜tool▁call▁begin｜>",),
    read=json_calls.read_deepseek,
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
    signs=("<｜tool▁call▁begin｜>", "```json"),
    head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n",
    tail="\n```<｜tool▁call▁end｜>",
    between="\n",
)
_KIMI_K2 = ToolCallFormat(
    "Kimi K2",
    signs=("<|tool_call_begin|>", json_calls.KIMI_SEPARATOR),
    read=json_calls.read_kimi,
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
    signs=("<|start_of_role|>", "<|tool_call|>"),
    read=json_calls.read_objects,
    openers=("<|tool_call|>",),
    markup=(),
    before="<|tool_call|>[",
    ids=None,
)

# Where one's signs include another's, it comes first.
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
    return next((one for one in FORMATS.values() if all(s in template for s in one.signs)), None)
