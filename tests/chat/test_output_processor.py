import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from potluck.chat.output_processor import OutputProcessor
from potluck.chat.protocol import THINK_TAGS, ChatSyntax, reasoning_tags_of
from potluck.core.requests import CallArguments, CallBegun, Tools
from tests.chat.families import M3, TEMPLATES, format_of, syntax_of
from tests.chat.outputs import TOOLS, Output, process, request, split

QUICK = settings(max_examples=12, deadline=None, derandomize=True, database=None)
CUTS = st.lists(st.integers(0, 1000), max_size=60)
PLAIN = ChatSyntax(format_of("Hermes"), None)
THINKS = ChatSyntax(format_of("Hermes"), THINK_TAGS)
HARMONY = syntax_of("harmony")

OSLO = ("weather", {"city": "Oslo", "days": 2})
CLOCK = ("clock", {})
ARGUMENTS = '{"city": "Oslo", "days": 2}'
# Written from each family's own description, not by the code under test.
SAMPLES = {
    "Hermes": f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>\n'
    '<tool_call>{"arguments": {}, "name": "clock"}</tool_call>',
    "Qwen XML": "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>\n<function=clock>\n</function>",
    "GLM 4.5": "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n"
    "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>\n"
    "<tool_call>clock\n</tool_call>",
    "GLM 4.7": "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value>"
    "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call><tool_call>clock</tool_call>",
    "Gemma 4": '<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>'
    "<|tool_call>call:clock{}<tool_call|>",
    "Llama 3": f'<|python_tag|>{{"type": "function", "name": "weather", "parameters": {ARGUMENTS}}}'
    '; {"name": "clock", "parameters": {}}',
    "Mistral list": f'[TOOL_CALLS] [{{"name": "weather", "arguments": {ARGUMENTS}, '
    '"id": "a1b2c3d4e"}, {"name": "clock", "arguments": {}}]',
    "Mistral": f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}[TOOL_CALLS]clock{{}}",
    "Mistral with ids": f"[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{ARGUMENTS}"
    "[TOOL_CALLS]clock[ARGS]{}",
    "DeepSeek V3": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n"
    f"```json\n{ARGUMENTS}\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>"
    "clock\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "DeepSeek V3.1": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{ARGUMENTS}"
    "<｜tool▁call▁end｜><｜tool▁call▁begin｜>clock<｜tool▁sep｜>{}<｜tool▁call▁end｜>"
    "<｜tool▁calls▁end｜>",
    "Kimi K2": "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0"
    f"<|tool_call_argument_begin|>{ARGUMENTS}<|tool_call_end|><|tool_call_begin|>functions.clock:1"
    "<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
    "DeepSeek V4": '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="weather">\n<｜DSML｜parameter '
    'name="city" string="true">Oslo</｜DSML｜parameter>\n<｜DSML｜parameter name="days" '
    'string="false">2</｜DSML｜parameter>\n</｜DSML｜invoke>\n<｜DSML｜invoke name="clock">\n\n'
    "</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
    "MiniMax M3": f'{M3}<tool_call>\n{M3}<invoke name="weather">{M3}<city>Oslo{M3}</city>'
    f'{M3}<days>2{M3}</days>{M3}</invoke>\n{M3}<invoke name="clock">{M3}</invoke>\n'
    f"{M3}</tool_call>",
    "LFM": "<|tool_call_start|>[weather(city='Oslo', days=2), clock()]<|tool_call_end|>",
    "Granite 3": f'<|tool_call|>[{{"name": "weather", "arguments": {ARGUMENTS}}}, '
    '{"name": "clock", "arguments": {}}]',
    "harmony": "<|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json"
    f"<|message|>{ARGUMENTS}<|end|><|start|>assistant to=functions.clock<|channel|>commentary json"
    "<|message|>{}",
}


def preamble(name):
    """A syntax, and reasoning and text to go before calls."""
    if name == "harmony":
        return HARMONY, (
            "<|channel|>analysis<|message|>Hm, é.<|end|>"
            "<|start|>assistant<|channel|>commentary<|message|>One 😀.<|end|>"
        )
    return ChatSyntax(format_of(name), THINK_TAGS), "<think>\nHm, é.\n</think>\n\nOne 😀.\n"


every_format = pytest.mark.parametrize("name", TEMPLATES)


@every_format
@QUICK
@given(cuts=CUTS)
def test_each_family_is_parsed_however_the_tokens_fall(name, cuts):
    syntax, opening = preamble(name)
    output = process(split(opening + SAMPLES[name], cuts), syntax, tools=TOOLS)
    assert (output.reasoning, output.text, output.calls) == ("Hm, é.", "One 😀.", [OSLO, CLOCK])
    assert output.done.reason == "tool_calls"


AWKWARD = st.lists(
    st.sampled_from([*'"\\\n {}[],:<`é😀7', "null", "<think>", "</tool_call>", "[TOOL_CALLS]"]),
    max_size=6,
).map("".join)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | AWKWARD,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(AWKWARD, inner, max_size=2),
    max_leaves=4,
)


@every_format
@QUICK
@given(city=AWKWARD, exact=st.booleans(), more=VALUES, cuts=CUTS)
def test_any_arguments_come_back_as_they_were_written(name, city, exact, more, cuts):
    calls = [("weather", {"city": city, "exact": exact, "more": {"x": more}, "note": "12"})]
    output = process(split(format_of(name).write(calls), cuts), preamble(name)[0], tools=TOOLS)
    assert (output.text, output.calls) == ("", calls)


@every_format
@QUICK
@given(data=st.data(), cuts=CUTS, reason=st.sampled_from(["stop", "length"]))
def test_a_mangled_output_parses_the_same_however_the_tokens_fall(name, data, cuts, reason):
    syntax, opening = preamble(name)
    good = opening + SAMPLES[name]
    places = st.integers(0, len(good))
    spans = data.draw(st.lists(st.tuples(places, places).map(sorted), min_size=1, max_size=3))
    text = "".join(good[start:end] for start, end in spans)
    whole = process([text.encode()], syntax, reason, tools=TOOLS)
    assert process(split(text, cuts), syntax, reason, tools=TOOLS) == whole
    assert process(text, syntax, reason, tools=TOOLS) == whole


@every_format
def test_a_call_cut_off_anywhere_keeps_its_arguments_and_shows_no_markup(name):
    sample = SAMPLES[name]
    for length in range(len(sample)):
        output = process([sample[:length].encode()], preamble(name)[0], "length", tools=TOOLS)
        assert output.done.reason == "length" and not {*"<>|｜`"} & {*output.text}, sample[:length]
        if "Osl" in sample[:length] and name != "LFM":
            assert ARGUMENTS.startswith(output.raw_calls[0][1]) and "Osl" in output.raw_calls[0][1]


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name != "LFM"])
def test_arguments_are_passed_on_as_they_come(name):
    processor = OutputProcessor(request(tools=TOOLS), preamble(name)[0], lambda: "id")
    begun, arguments = processor.feed(SAMPLES[name].split("lo", 1)[0].encode(), False, None)
    assert (begun, arguments) == (CallBegun("id", "weather"), CallArguments('{"city": "Os'))
    assert processor.feed(b"lo", False, None) == [CallArguments("lo")]


@pytest.mark.parametrize(
    ("body", "text", "calls"),
    [
        ('{"name": "weather", "arguments": {"a": [1', "", [("weather", {"a": [1]})]),
        ('{"name": "weather", "arguments": {"a": "x\ny"}}', "", [("weather", {"a": "x\ny"})]),
        (f'{{"name": "weather", "arguments": {json.dumps(ARGUMENTS)}}}', "", [OSLO]),
        ('{"name": "weather", "city": "Oslo", "days": 2}', "", [OSLO]),
        ('{"name": "clock", "arguments": null}', "", [CLOCK]),
        ('{"name": "invented"}', "", [("invented", {})]),
        ('{"name": "clock", "arguments": {}, "why": 1}', '"why": 1', [CLOCK]),
        ('{"tool": "clock"}', '{"tool": "clock"}', []),
        ("weather(city='Oslo')", "weather(city='Oslo')", []),
    ],
)
def test_a_malformed_call_loses_nothing(body, text, calls):
    output = process(f"<tool_call>{body}</tool_call>", PLAIN, tools=TOOLS)
    assert (output.text, output.calls) == (text, calls)


def test_granite_3_1s_own_spelling_is_a_call():
    text = f'<tool_call>[{{"arguments": {ARGUMENTS}, "name": "weather"}}]'
    output = process(text, syntax_of("Granite 3"), tools=TOOLS)
    assert (output.text, output.calls) == ("", [OSLO])


BEGIN, SEP, END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("DeepSeek V3", f"{BEGIN}function{SEP}weather\n```\n{ARGUMENTS}\n```{END}"),
        ("DeepSeek V3", f"{BEGIN}weather{SEP}{ARGUMENTS}{END}"),
        ("DeepSeek V3.1", f"{BEGIN}function{SEP}weather\n```json\n{ARGUMENTS}\n```{END}"),
        ("Mistral", f'[TOOL_CALLS][\n {{"name": "weather", "arguments": {ARGUMENTS}}}]'),
        ("Mistral", f"[TOOL_CALLS]weather[CALL_ID]abc[ARGS]{ARGUMENTS}"),
        ("Mistral list", f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}"),
        ("GLM 4.7", f'<tool_call>{{"name": "weather", "arguments": {ARGUMENTS}}}</tool_call>'),
        ("LFM", '<|tool_call_start|>[weather("Oslo", days = 2,),]<|tool_call_end|>'),
    ],
)
def test_a_call_in_a_siblings_form_is_a_call(name, text):
    output = process(f"{text}Done.", syntax_of(name), tools=TOOLS)
    assert (output.text, output.calls) == ("Done.", [OSLO])


@pytest.mark.parametrize("value", ["+14155550123", "12 # Main St", "0x1F", "0000", "1, 2"])
def test_text_that_only_python_takes_for_a_number_stays_text(value):
    text = f"<function=weather>\n<parameter=x>\n{value}\n</parameter>\n</function>"
    assert process(text, syntax_of("Qwen XML"), tools=TOOLS).calls == [("weather", {"x": value})]


def test_an_arguments_tags_in_prose_stay_text():
    text = "Write <parameter=x> and </parameter>."
    assert process(text, syntax_of("Qwen XML"), tools=TOOLS) == Output(text)


def test_nested_tags_are_lists_and_objects():
    def tag(key, *inside):
        return f"{M3}<{key}>{''.join(inside)}{M3}</{key}>"

    more = tag("more", tag("a", tag("item", "1"), tag("item", tag("b", "x"))), tag("c", "true"))
    text = f'{M3}<invoke name="weather">{tag("city", "7")}{more}{M3}</invoke>'
    expected = {"city": "7", "more": {"a": [1, {"b": "x"}], "c": True}}
    assert process(text, syntax_of("MiniMax M3"), tools=TOOLS).calls == [("weather", expected)]
    endless = f'{M3}<invoke name="weather">' + f"{M3}<more>" * 5000
    assert process([endless.encode()], syntax_of("MiniMax M3"), tools=TOOLS).calls


def test_tagged_values_take_their_types_from_the_schema():
    values = {"city": "7", "days": "7", "exact": "True", "note": "None", "other": "[1]", "x": "a"}
    tags = "".join(f"<parameter={key}>\n{value}\n" for key, value in values.items())
    output = process(
        f"<function=weather>\n{tags}</function>",
        ChatSyntax(format_of("Qwen XML"), None),
        tools=TOOLS,
    )
    typed = {"city": "7", "days": 7, "exact": True, "note": None, "other": [1], "x": "a"}
    assert (output.text, output.calls) == ("", [("weather", typed)])


@pytest.mark.parametrize("name", ["Llama 3", "Hermes"])
def test_bare_json_is_a_call_only_if_it_names_a_tool(name):
    syntax = ChatSyntax(format_of(name), None)
    call = f'{{"name": "weather", "parameters": {ARGUMENTS}}}'
    assert process(f"{call}; {call}", syntax, tools=TOOLS).calls == [OSLO, OSLO]
    for text in ['{"name": "Ada", "parameters": {}}', ' {"a": 1}\n', '{"name": "clock", "a": 1}']:
        assert process(text, syntax, tools=TOOLS) == Output(text)
    assert process(call, syntax) == Output(call)


def test_tool_choice_limits_the_calls():
    sample = SAMPLES["Hermes"]
    assert process(sample, PLAIN, tools=Tools(TOOLS.offered, parallel=False)).calls == [OSLO]
    output = process(sample, PLAIN, tools=Tools(TOOLS.offered, "none"))
    assert not output.calls and "Oslo" in output.text and "tool_call" not in output.text
    assert process(sample, PLAIN) == Output(sample)


@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        (THINKS, "\n<think>\nA\n\nB\n</think>\n\nC"),
        (PLAIN, "<think>A\n\nB</think>C"),
        (ChatSyntax(format_of("Hermes"), THINK_TAGS, "reasoning"), "A\n\nB\n</think>\n\nC"),
        (
            ChatSyntax(format_of("Hermes"), THINK_TAGS, "reasoning"),
            "<think>A\n\nB</think>C</think>",
        ),
        (ChatSyntax(format_of("Mistral"), reasoning_tags_of("[THINK]")), "[THINK]A\n\nB[/THINK]C"),
        (
            ChatSyntax(format_of("Gemma 4"), reasoning_tags_of("<|channel>thought")),
            "<|channel>thought\nA\n\nB<channel|>C",
        ),
        (
            ChatSyntax(format_of("Granite 3"), reasoning_tags_of("<think><response></response>")),
            "<think>A\n\nB</think><response>C</response>",
        ),
        (
            HARMONY,
            "<|channel|>analysis<|message|>A\n\nB<|end|><|start|>assistant<|channel|>final"
            "<|message|>C",
        ),
    ],
)
def test_reasoning_is_kept_apart(syntax, text):
    assert process(text, syntax) == Output("C", "A\n\nB")


def test_tokens_are_counted_and_their_logprobs_follow_the_text():
    pieces = [b"<think>", b"a", b"b", b"</think>", b"\n\n", b"c", b"\xc3", b"\xa9", b" S", b"TOP"]
    output = process(pieces, THINKS, stop=("STOP", "a"))
    assert (output.reasoning, output.text) == ("ab", "cé ")
    assert output.logprobs == [b"c", b"\xc3", b"\xa9", b" S"]
    usage = output.done.usage
    assert (output.done.stop, usage.completion_tokens, usage.reasoning_tokens) == ("STOP", 10, 4)
    assert process(pieces[:3], THINKS, "length").done.usage.reasoning_tokens == 3


def test_a_stop_string_does_not_cut_a_call():
    output = process("It is O" + SAMPLES["Hermes"], PLAIN, tools=TOOLS, stop=("Oslo",))
    assert (output.text, output.calls) == ("It is O", [OSLO, CLOCK])


def test_control_tokens_that_mean_nothing_are_not_text():
    pieces = [b"a", b"<pad>", b"b", b"[TOOL_CALLS]", b"clock", b"[ARGS]", b"{}"]
    controls = pieces[1::2]
    output = process(pieces, ChatSyntax(format_of("Mistral"), None), controls=controls, tools=TOOLS)
    assert (output.text, output.calls) == ("ab", [CLOCK])
    raw = process(pieces[:4], None, controls=controls)
    assert (raw.text, raw.logprobs) == ("ab", pieces[:4])


def test_json_under_a_grammar_may_hold_any_marker():
    text = '{"name": "clock", "a": "<think><tool_call></think>"}'
    assert process(f"<think>A</think>\n{text}", THINKS, tools=TOOLS, grammar="") == Output(
        text, "A"
    )


@settings(QUICK, max_examples=150)
@given(st.text("ab \né😀", max_size=20), st.lists(st.text("ab😀", min_size=1), max_size=2), CUTS)
def test_plain_text_comes_through_up_to_the_first_stop_string(text, stops, cuts):
    ends = [text[:n] for n in range(len(text) + 1) if text[:n].endswith(tuple(stops))]
    stop = max((s for s in stops if ends and ends[0].endswith(s)), key=len, default=None)
    pieces = split(text, cuts)
    for syntax in (None, PLAIN, THINKS):
        output = process(pieces, syntax, stop=tuple(stops))
        assert (output.text, output.done.stop) == (
            ends[0].removesuffix(stop) if stop else text,
            stop,
        )
        assert stop or output.logprobs == pieces
