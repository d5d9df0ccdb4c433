"""Outputs sampled at random under each grammar must parse as what was asked for."""

import json
import random
from typing import Literal

import pytest
from llguidance import LLMatcher, LLTokenizer
from msgspec.structs import replace
from pydantic import BaseModel, ConfigDict, Field

from potluck.chat.grammar import grammar_for
from potluck.chat.protocol import ChatSyntax
from potluck.chat.schemas import branches
from potluck.core.errors import InvalidRequestError
from potluck.core.requests import Tool, Tools
from tests.chat.families import TEMPLATES, format_of, syntax_of
from tests.chat.outputs import CLOCK, TOOLS, WEATHER, process, request

BYTES = LLTokenizer("byte")


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class Stop(Strict):
    hour: int = Field(ge=0, le=23)
    then: "Stop | None" = None


class Trip(Strict):
    city: str = Field(min_length=1, max_length=4)
    code: str = Field(pattern="^[A-Z]{2}/?$", default="NO")
    by: Literal["bus", "ship"] | None
    late: bool = False
    stops: list[Stop] = Field(min_length=1, max_length=2)


TRIP = Tool("trip", "Plans one", Trip.model_json_schema())
OBJECT = {"type": "object"}
every_format = pytest.mark.parametrize("name", TEMPLATES)


def reasoning(name):
    if name == "harmony":
        return "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
    return "<think>\nHm\n</think>\n\n"


def accepts(grammar, text):
    matcher = LLMatcher(BYTES, grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def sample(grammar, opening, seed):
    matcher, rng = LLMatcher(BYTES, grammar), random.Random(seed)
    text = bytearray(opening.encode())
    assert matcher.consume_tokens(list(text)), matcher.get_error()
    while not matcher.is_stopped() and not (matcher.is_accepting() and rng.random() < 0.6):
        allowed = matcher.compute_logit_bias()
        text.append(rng.choice([byte for byte in range(255) if allowed[byte]]))
        assert matcher.consume_token(text[-1]), matcher.get_error()
    return text.decode()


@every_format
def test_a_forced_call_fits_its_schema(name):
    tools, syntax = Tools((TRIP, CLOCK), "required"), syntax_of(name)
    grammar = grammar_for(request(tools=tools), syntax)
    names = set()
    for seed in range(8):
        output = process(
            sample(grammar, reasoning(name), seed), syntax, tools=tools, grammar=grammar
        )
        assert (output.reasoning, output.text, output.done.reason) == ("Hm", "", "tool_calls")
        for called, arguments in output.raw_calls:
            (Trip if called == "trip" else Strict).model_validate_json(arguments)
            names.add(called)
    assert names == {"trip", "clock"}


@every_format
def test_the_grammar_allows_the_familys_own_form_and_only_the_chosen_calls(name):
    def allows(calls, **choice):
        grammar = grammar_for(request(tools=Tools(TOOLS.offered, "required", **choice)), syntax)
        return accepts(grammar, format_of(name).write(calls))

    syntax, clock = syntax_of(name), ("clock", {})
    weather = ("weather", {"city": 'a\n"b"', "days": 1, "more": {"k": [1, "x"]}, "note": None})
    assert allows([weather]) and allows([clock], only="clock")
    assert allows([weather, clock]) == (format_of(name).between is not None)
    assert not allows([weather, clock], parallel=False)
    assert not allows([weather], only="clock")
    assert not allows([("weather", {"days": 1})])


@every_format
def test_with_a_schema_and_tools_the_output_is_either(name):
    syntax, tools = syntax_of(name), Tools((CLOCK,), parallel=False)
    grammar = grammar_for(request(tools=tools, schema=Trip.model_json_schema()), syntax)
    kinds = set()
    for seed in range(10):
        output = process(
            sample(grammar, reasoning(name), seed), syntax, tools=tools, grammar=grammar
        )
        assert output.calls == [("clock", {})] if not output.text else not output.calls
        kinds.add(type(output.text and Trip.model_validate_json(output.text)))
    assert Trip in kinds
    opener = "<|python_tag|>" if name == "Llama 3" else ""
    assert accepts(grammar, opener + format_of(name).write([("clock", {})]))


@every_format
def test_under_auto_text_is_free_and_a_strict_tools_calls_fit_its_schema(name):
    odd = Tool("odd", "", {"type": "object", "properties": {"a": {"type": "thing"}}})
    tools, syntax = Tools((replace(WEATHER, strict=True), odd)), syntax_of(name)
    grammar, write = grammar_for(request(tools=tools), syntax), format_of(name).write
    assert grammar_for(request(tools=TOOLS), syntax) is None
    for text in ('No need: {"a": "<b>"}', '{"name": "Ada", "id": 1}'):
        assert accepts(grammar, reasoning(name) + text)
    call = ("weather", {"city": "Oslo", "days": 2})
    assert accepts(grammar, text := reasoning(name) + write([call]))
    assert process(text, syntax, tools=tools, grammar=grammar).calls == [call]
    for wrong in (("weather", {"days": 2}), ("weather", {"city": "", "days": "x"})):
        assert not accepts(grammar, reasoning(name) + write([wrong]))
    if name not in ("Llama 3", "harmony"):  # Their calls don't follow text.
        text = "Looking. " + write([call, call])
        assert accepts(grammar, text)
        output = process(text, syntax, tools=tools, grammar=grammar)
        assert (output.text, output.calls) == ("Looking.", [call, call])


def test_reasoning_comes_first_only_where_the_prompt_leaves_room():
    def allowed(syntax, **options):
        grammar = grammar_for(request(schema=OBJECT, **options), syntax)
        return [accepts(grammar, text) for text in ("{}", "<think>a</think>{}", "a</think>\n{}")]

    assert allowed(syntax_of("Hermes")) == [True, True, False]
    assert allowed(syntax_of("Hermes", "reasoning")) == [False, True, True]
    for syntax in (syntax_of("Hermes", "text"), ChatSyntax(format_of("Hermes"), None), None):
        assert allowed(syntax) == [True, False, False]
    assert allowed(syntax_of("Hermes"), think=False) == [True, False, False]


def test_a_model_can_neither_pad_nor_invent_keys():
    schema = {"properties": {"a": {}}, "x-guidance": {"whitespace_flexible": True}}
    grammar = grammar_for(request(schema=schema), None)
    assert accepts(grammar, '{"a": [1, 2]}') and accepts(grammar, '{"a":[1,2]}')
    assert not accepts(grammar, '{"a":  1}') and not accepts(grammar, '{"a": 1, "b": 2}')
    combined = {"allOf": [{"properties": {"a": {}}}, {"required": ["b"]}]}
    assert accepts(grammar_for(request(schema=combined), None), '{"a": 1, "b": 2}')


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"type": "thing"}, "thing"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"type": "string", "pattern": "(?=a)b"}, "look-around"),
        ({"properties": 7}, "properties"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_the_reason(schema, reason):
    with pytest.raises(InvalidRequestError, match=f"JSON Schema can't be enforced: .*{reason}"):
        grammar_for(request(schema=schema), None)


@every_format
def test_a_tools_schema_may_have_keywords_that_are_not_enforced(name):
    def grammar(**properties):
        tool = Tool("t", "", {"type": "object", "properties": properties})
        return grammar_for(request(tools=Tools((tool,), "required")), syntax_of(name))

    lenient = grammar(
        a={"type": "array", "uniqueItems": True},
        b={"type": "string", "format": "colour", "pattern": "^(?!x).*$"},
        c={"$ref": "#/properties/a"},
    )
    assert accepts(lenient, format_of(name).write([("t", {"a": [1], "b": "red", "c": []})]))
    with pytest.raises(InvalidRequestError, match="schema of the tool 't'"):
        grammar(a={"type": "thing"})


def test_references_that_multiply_allow_anything():
    schema = json.loads('{"anyOf": [{"$ref": "#"}, {"$ref": "#"}]}')
    assert branches(schema, schema) == branches({}, {})


def test_alternatives_that_each_repeat_a_long_list_allow_anything():
    schema = {"anyOf": [{}] * 500, "enum": list(range(1000))}
    assert branches(schema, schema) == branches({}, {})
    assert len(branches({"enum": schema["enum"] * 100}, {})) == 100_000


def test_a_reference_may_lead_into_a_list():
    root = {"anyOf": [{"type": "null"}, {"type": "string"}]}
    assert branches({"$ref": "#/anyOf/1"}, root) == [{"type": "string"}]
    for step in "2", "x", "9" * 5000:
        assert branches({"$ref": f"#/anyOf/{step}"}, root) == branches({}, {})
