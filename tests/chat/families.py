"""A small template in the style of each family, and the format that is learnt from it."""

from functools import cache

from potluck.chat.capabilities import capabilities_of
from potluck.chat.protocol import THINK_TAGS, ChatSyntax
from potluck.chat.template import ChatTemplate

NAME, JSON = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
OBJECT = '{"name": "' + NAME + '", "arguments": ' + JSON + "}"
VALUE = "{{ v if v is string else v | tojson }}"
M3 = "]<]minimax[>["


def each(argument):
    return "{% for k, v in c.function.arguments.items() %}" + argument + "{% endfor %}"


def template(call, before="", between="", after="", calls="m.tool_calls"):
    """Jinja drops a line break that follows a block's tag, so those are written as values."""
    parts = (
        "{{ tools | tojson if tools }}{% for m in messages %}<|turn|>{{ m.role }}<|body|>",
        "{{ m.tool_call_id }}{{ m.content }}{% if m.tool_calls %}" + before,
        "{% for c in " + calls + " %}" + call + "{% if not loop.last %}" + between + "{% endif %}",
        "{% endfor %}" + after + "{% endif %}<|done|>{% endfor %}",
        "{{ '<|turn|>assistant<|body|>' if add_generation_prompt }}",
    )
    return "".join(parts).replace("\n", "{{ '\\n' }}")


TEMPLATES = {
    "Hermes": template(f"<tool_call>\n{OBJECT}\n</tool_call>", between="\n"),
    "Qwen XML": template(
        f"<tool_call>\n<function={NAME}>\n"
        + each("<parameter={{ k }}>\n" + VALUE + "\n</parameter>\n")
        + "</function>\n</tool_call>",
        between="\n",
    ),
    "GLM 4.5": template(
        f"<tool_call>{NAME}\n"
        + each("<arg_key>{{ k }}</arg_key>\n<arg_value>" + VALUE + "</arg_value>\n")
        + "</tool_call>",
        between="\n",
    ),
    "GLM 4.7": template(
        f"<tool_call>{NAME}"
        + each("<arg_key>{{ k }}</arg_key><arg_value>" + VALUE + "</arg_value>")
        + "</tool_call>"
    ),
    "Gemma 4": "{# <|tool_call>call: #}",
    "Llama 3": template(OBJECT.replace('"arguments"', '"parameters"'), calls="m.tool_calls[:1]"),
    "Mistral list": template(OBJECT, "[TOOL_CALLS][", ", ", "]"),
    "Mistral": template(f"[TOOL_CALLS]{NAME}[ARGS]{JSON}"),
    "Mistral with ids": template(f"[TOOL_CALLS]{NAME}[CALL_ID]{{{{ c.id }}}}[ARGS]{JSON}"),
    "DeepSeek V3": template(
        f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{NAME}\n```json\n{JSON}\n```"
        "<｜tool▁call▁end｜>",
        *("<｜tool▁calls▁begin｜>", "\n", "<｜tool▁calls▁end｜>"),
    ),
    "DeepSeek V3.1": template(
        f"<｜tool▁call▁begin｜>{NAME}<｜tool▁sep｜>{JSON}<｜tool▁call▁end｜>",
        *("<｜tool▁calls▁begin｜>", "", "<｜tool▁calls▁end｜>"),
    ),
    "DeepSeek V4": template(
        f'<｜DSML｜invoke name="{NAME}">\n'
        + each(
            '<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">'
            f"{VALUE}</｜DSML｜parameter>\n"
        )
        + "</｜DSML｜invoke>",
        *("<｜DSML｜tool_calls>\n", "\n", "\n</｜DSML｜tool_calls>"),
    ),
    "Kimi K2": template(
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>" + JSON + "<|tool_call_end|>",
        *("<|tool_calls_section_begin|>", "", "<|tool_calls_section_end|>"),
    ),
    "MiniMax M3": (
        "{% macro tag(k, v) %}" + M3 + "<{{ k }}>{% if v is mapping %}"
        "{% for a, b in v.items() %}{{ tag(a, b) }}{% endfor %}"
        "{% elif v is sequence and v is not string %}{% for b in v %}{{ tag('item', b) }}"
        "{% endfor %}{% else %}" + VALUE + "{% endif %}" + M3 + "</{{ k }}>{% endmacro %}"
    )
    + template(
        f'{M3}<invoke name="{NAME}">' + each("{{ tag(k, v) }}") + f"{M3}</invoke>\n",
        *(f"{M3}<tool_call>\n", "", f"{M3}</tool_call>"),
    ),
    "LFM": template(
        NAME + "(" + each("{{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}") + ")",
        *("<|tool_call_start|>[", ", ", "]<|tool_call_end|>"),
    ),
    "Granite 3": "{# <|start_of_role|> <|tool_call|> #}",
    "harmony": "{# <|channel|>analysis<|message|> <|call|> #}",
}


@cache
def capabilities(name):
    return capabilities_of(ChatTemplate(TEMPLATES[name], "<s>", "</s>"))


def format_of(name):
    return capabilities(name).format


def syntax_of(name, start="fresh"):
    return ChatSyntax(format_of(name), capabilities(name).tags or THINK_TAGS, start)
