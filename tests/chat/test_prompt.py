from datetime import datetime

import pytest
from transformers import AutoTokenizer

from bench import templates
from potluck.chat import formats
from potluck.chat.prompt import build_prompt
from potluck.chat.protocol import RenderRequest, Templates
from potluck.core.errors import BadModelError, InvalidRequestError
from potluck.core.requests import Message, Tool, ToolCall, Tools
from tests.chat.families import TEMPLATES
from tests.chat.outputs import CLOCK, TOOLS, Output, process, request
from tests.support import real_models

NOW = datetime(2026, 1, 2)
USER = Message("user", "hi")
CALLS = (ToolCall("x", "weather", '{"city":"Oslo"}'), ToolCall("y", "clock", ""))
HISTORY = (
    USER,
    Message("assistant", "", tool_calls=CALLS),
    Message("tool", "noon", tool_call_id="y"),
    Message("tool", "rain", name="weather"),
)
PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
STRICT = (
    "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('Take turns') }}{% endif %}{% endfor %}"
)


def template(call, calls="m.tool_calls", listing="{{ tools | tojson if tools }}"):
    return (
        listing + "{% for m in messages %}[{{ m.role }} {{ m.tool_call_id }}]{{ m.content }}"
        "{% for c in (" + calls + ") or [] %}" + call + "{% endfor %}{% endfor %}"
    )


HERMES = template("<tool_call>{{ c.function | tojson }}</tool_call>")


def prompt(source, *messages, tool_use=None, **options):
    return build_prompt(
        RenderRequest(
            Templates(source, "<s>", "</s>", tool_use), request(*messages, **options), NOW
        )
    )


def test_templates_render_as_transformers_does():
    tokenizer = AutoTokenizer.from_pretrained(real_models.folder("135M"))
    turns = [("user", "{{ 7 * 7 }} <b>"), ("assistant", "Hm.\n"), ("user", "  and 😀?")]
    chat = [{"role": role, "content": content} for role, content in turns]
    messages, source = [Message(*turn) for turn in turns], tokenizer.chat_template
    expected = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    assert prompt(source, *messages).text == expected
    begun = tokenizer.apply_chat_template(chat[:2], tokenize=False, continue_final_message=True)
    assert prompt(source, *messages[:2], continue_final_message=True).text == begun


def test_templates_get_what_transformers_gives_them():
    source = (
        "{{ bos_token }}{{ strftime_now('%Y') }}{% for m in messages %}{% generation %}"
        "{{ '<é>' | tojson }}{% endgeneration %}{% break %}{% endfor %}{{ eos_token }}"
    )
    assert prompt(source).text == '<s>2026"<é>"</s>'
    assert prompt(None).text == "User: hi\nAssistant:"
    source = "{{ enable_thinking }} {{ reasoning_effort }} {{ messages[0].reasoning_content }}"
    shown = [prompt(source, think=think).text.split() for think in (None, False, "high")]
    assert shown == [[], ["False"], ["True", "high"]]
    assert prompt(source, Message("assistant", "", reasoning="Hm")).text.split() == ["Hm"]


def test_a_template_that_knows_tools_gets_them_and_the_calls():
    assert prompt(HERMES, *HISTORY, tools=Tools((CLOCK,))).text == (
        '[{"type": "function", "function": {"name": "clock", "description": "The time", '
        '"parameters": {"type": "object", "properties": {}}}}][user ]hi[assistant ]'
        '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
        '<tool_call>{"name": "clock", "arguments": {}}</tool_call>[tool y]noon[tool x]rain'
    )
    assert prompt(HERMES, tools=Tools(TOOLS.offered, "none")).text == "[user ]hi"


def test_a_second_template_is_used_for_tools():
    assert prompt(PLAIN, tool_use=HERMES).text == "[user]hi"
    assert prompt(PLAIN, tool_use=HERMES, tools=TOOLS) == prompt(HERMES, tools=TOOLS)


@pytest.mark.parametrize(
    ("name", "ids"),
    [
        ("Mistral with ids", ("call00001", "call00000")),
        ("Kimi K2", ("functions.clock:1", "functions.weather:0")),
        ("Hermes", ("y", "x")),
    ],
)
def test_results_get_ids_in_the_form_that_the_template_writes(name, ids):
    text = prompt(TEMPLATES[name], *HISTORY).text
    assert f"tool<|body|>{ids[0]}noon" in text and f"tool<|body|>{ids[1]}rain" in text


def test_llama_cpps_templates_are_read_back():
    figures = templates.run()
    missed = {"CohereForAI-c4ai-command-r-plus-tool_use", "meetkai-functionary-medium-v3.2"}
    assert set(figures["calls"]["missed"]) == missed and figures["calls"]["of"] > 60
    assert not figures["reasoning"]["missed"] and figures["reasoning"]["of"] > 45


def test_reasoning_tags_and_the_tags_round_the_text_are_learnt():
    source = (
        "{% for m in messages %}<|from|>{{ m.role }}{% if m.reasoning %}<|muse|>{{ m.reasoning }}"
        "<|over|><|from|>assistant{% endif %}<|say|>{{ m.content }}<|stop|>{% endfor %}"
        "{{ '<|from|>assistant' if add_generation_prompt }}"
    )
    text = "<|muse|>A<|over|><|from|>assistant<|say|>B"
    assert process(text, prompt(source).syntax) == Output("B", "A")


def test_a_template_that_shows_one_call_a_turn_gets_a_turn_for_each():
    source = template("<tool_call>{{ c.function | tojson }}", "(m.tool_calls or [])[:1]")
    text = prompt(source, *HISTORY).text
    assert text.index("Oslo") < text.index("rain") < text.index("clock") < text.index("noon")


def test_a_template_that_shows_calls_but_no_tools_gets_them_described_in_its_format():
    call = "<｜tool▁call▁begin｜>{{ c.function.name + '<｜tool▁sep｜>' + c.function.arguments }}"
    source = template(call, "m.content is none and m.tool_calls", "")
    text = prompt(source.replace("m.content }}", "m.content or '' }}"), *HISTORY, tools=TOOLS).text
    assert "The forecast" in text and "<｜tool▁call▁begin｜>tool_name<｜tool▁sep｜>{" in text
    assert 'weather<｜tool▁sep｜>{"city":"Oslo"}' in text


@pytest.mark.parametrize("source", [PLAIN, STRICT + PLAIN], ids=["any roles", "two roles"])
def test_a_template_that_knows_no_tools_gets_it_all_as_text(source):
    built = prompt(source, Message("system", "Be brief."), *HISTORY, USER, tools=TOOLS)
    assert (
        built.syntax.format == formats.HERMES
        and "Be brief.\n\nYou can use these tools" in built.text
    )
    assert "The forecast" in built.text
    assert built.text.endswith(
        'hi[assistant]<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
        '\n<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>[user]<tool_response>\nnoon'
        "\n</tool_response>\n\n<tool_response>\nrain\n</tool_response>\n\nhi"
    )


def test_a_schema_that_trips_the_template_is_described_instead():
    listing = "{% for t in tools or [] %}{{ t.function.description + t.function.parameters.type }}"
    source = template("<tool_call>{{ c.function | tojson }}", listing=listing + "{% endfor %}")
    assert prompt(source, tools=TOOLS).text.startswith("The forecastobject")
    untyped = Tools((Tool("odd", "", {"properties": {}}),))
    assert "You can use these tools" in prompt(source, tools=untyped).text


def test_a_call_that_was_cut_short_stays_in_the_history():
    cut = Message("assistant", "", tool_calls=(ToolCall("x", "weather", '{"city": "Os'),))
    assert '\\"Os' in prompt(HERMES, USER, cut).text


def test_system_messages_are_folded_only_where_the_template_needs_it():
    turns = [("system", "a"), ("system", "b"), ("user", "c"), ("system", "d")]
    messages = [Message(*turn) for turn in turns]
    first_only = PLAIN.replace(" %}", " if m.role != 'system' or m == messages[0] %}", 1)
    assert prompt(PLAIN, *messages).text == "[system]a[system]b[user]c[system]d"
    assert prompt(first_only, *messages).text == "[system]a\n\nb[user]c\n\nd"
    assert prompt(STRICT + PLAIN, *messages).text == "[user]a\n\nb\n\nc\n\nd"


def test_the_prompts_end_says_whether_reasoning_has_begun():
    switched = PLAIN + "<think>{{ '</think>' if enable_thinking is false }}"
    assert prompt(switched).syntax.start == "reasoning"
    assert prompt(switched, think=False).syntax.start == "text"
    assert prompt("<think></think>" + PLAIN).syntax.start == "fresh"
    closed = prompt(PLAIN + "<think>", think=False)
    assert (closed.text, closed.syntax.start) == ("[user]hi<think></think>\n\n", "text")
    for begun, start in [("<think>So", "reasoning"), ("So", "text")]:
        built = prompt(
            "{# <think> #}" + PLAIN + "!",
            USER,
            Message("assistant", begun),
            continue_final_message=True,
        )
        assert (built.text, built.syntax.start) == (f"[user]hi[assistant]{begun}", start)


def test_requests_that_cannot_be_met_are_the_callers_error():
    with pytest.raises(InvalidRequestError, match="Take turns"):
        prompt(STRICT, USER, USER)
    with pytest.raises(InvalidRequestError, match="already begun"):
        prompt(PLAIN, USER, Message("assistant", "{"), continue_final_message=True, schema={})
    with pytest.raises(InvalidRequestError, match="no tool is named 'other'"):
        prompt(PLAIN, tools=Tools(TOOLS.offered, "required", "other"))


@pytest.mark.parametrize(
    "source",
    [
        "{% if %}",
        "{{ messages.__class__.__mro__ }}",
        "{{ 1 / 0 }}",
        "{% include 'other' %}",
        "{{ " + "(" * 5000 + " }}",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    ],
    ids=["syntax", "sandbox", "arithmetic", "file", "nesting", "recursion"],
)
def test_a_broken_template_is_the_models_error(source):
    with pytest.raises(BadModelError, match="chat template"):
        prompt(source)


@pytest.mark.parametrize(
    ("asked", "given"),
    [
        ("minimal", "low"),
        ("medium", "medium"),
        ("high", "xhigh"),
        ("xhigh", "xhigh"),
        ("max", "xhigh"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(asked, given):
    picky = (
        "{% if reasoning_effort and reasoning_effort not in ['low', 'medium', 'xhigh'] %}"
        "{{ raise_exception('No such effort') }}{% endif %}{{ reasoning_effort }}"
    )
    assert prompt(picky, USER, think=asked).text == given
    assert prompt("{{ reasoning_effort }}", USER, think=asked).text in ("low", "medium", "high")


def test_a_requests_variables_reach_the_template_and_replace_no_message():
    variables = {"mood": "calm", "messages": [], "now": 1, "self": 2}
    assert prompt("{{ mood }}" + PLAIN, USER, template_variables=variables).text == "calm[user]hi"
