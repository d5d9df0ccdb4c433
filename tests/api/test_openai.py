import openai
import pytest

from potluck.api.openai import responses_request
from potluck.core.requests import CallArguments, CallBegun, Message, Tool, ToolCall, Tools
from tests.api.scripted import CALLS, CITY, CUT_CALL, HI, WEATHER

TOOL = Tool("weather", "Today's.", CITY)
OSLO = ToolCall("one", "weather", '{"city": "Oslo"}')
LIMA = ToolCall("two", "weather", '{"city": "Lima"}')
ASSISTANT = Message("assistant", "Looking.", "Two cities.", (OSLO, LIMA))
FUNCTIONS = [{"type": "function", "function": WEATHER}]
FLAT_FUNCTIONS = [{"type": "function", **WEATHER}]


def chat(node, stream, **options):
    options = {"model": "m/m", "messages": HI} | options
    if not stream:
        return node.openai.chat.completions.create(**options)
    with node.openai.chat.completions.stream(
        **options, stream_options={"include_usage": True}
    ) as chunks:
        return chunks.get_final_completion()


def respond(node, stream, **options):
    options = {"model": "m/m", "input": "Hi"} | options
    if not stream:
        return node.openai.responses.create(**options)
    with node.openai.responses.stream(**options) as events:
        seen = list(events)
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    for index, item in enumerate(seen[-1].response.output):
        deltas = [e.delta for e in seen if e.type.endswith("delta") and e.output_index == index]
        assert "".join(deltas) == (getattr(item, "arguments", None) or item.content[0].text)
    return seen[-1].response


def test_a_chat_request_keeps_every_option(node):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    node.openai.chat.completions.create(
        model="hf.co/org/repo:latest",
        messages=[{"role": "developer", "content": parts}, *HI],
        max_tokens=9,
        max_completion_tokens=5,
        temperature=None,
        logit_bias={"7": -100},
        logprobs=True,
        top_logprobs=3,
        stop="x",
        reasoning_effort="xhigh",
        response_format={"type": "json_schema", "json_schema": {"name": "c", "schema": CITY}},
        tools=FUNCTIONS,
        tool_choice="required",
        parallel_tool_calls=False,
    )
    request, generation = node.last, node.last.generation
    assert (request.model, request.messages[0]) == ("hf.co/org/repo", Message("system", "a\nb"))
    assert (request.stop, request.think, request.schema) == (("x",), "xhigh", CITY)
    assert request.tools == Tools((TOOL,), "required", None, parallel=False)
    assert (generation.max_tokens, generation.logprobs) == (5, 3)
    assert (generation.sampling.logit_bias, generation.sampling.temperature) == (((7, -100),), 1)


def test_other_servers_fields_are_honoured(node):
    for extra in (
        {"json_schema": CITY},
        {"response_format": {"type": "json_object", "schema": CITY}},
    ):
        chat(node, False, extra_body=extra)
        assert node.last.schema == CITY
    chat(node, False, extra_body={"max_tokens": -1, "continue_final_message": True})
    assert node.last.generation.max_tokens is None and node.last.continue_final_message
    node.openai.completions.create(
        model="m/m", prompt="a", max_tokens=-1, extra_body={"json_schema": CITY}
    )
    assert (node.last.generation.max_tokens, node.last.schema) == (None, CITY)


@pytest.mark.parametrize("stream", [False, True])
def test_namespaces_and_custom_tools_work_and_a_servers_tools_are_left_out(node, stream):
    patch = {"type": "custom", "name": "patch"}
    patch["format"] = {"type": "grammar", "syntax": "lark", "definition": "start: DIFF"}
    space = {"type": "namespace", "name": "sky", "description": "", "tools": FLAT_FUNCTIONS}
    options = {"model": "m/m", "tools": [space, patch, {"type": "web_search"}], "store": False}
    calls = (
        ToolCall("one", "sky__weather", OSLO.arguments),
        ToolCall("two", "patch", '{"input": "é\\n"}'),
    )
    begun = [(CallBegun(call.id, call.name), CallArguments(call.arguments)) for call in calls]
    node.script = [CALLS[0], *begun[0], *begun[1], CALLS[-1]]
    response = node.openai.responses.create(input="Hi", stream=stream, **options)
    if stream:
        items = [event.item for event in response if event.type == "response.output_item.done"]
    else:
        items = response.output
    weather, custom = node.last.tools.offered
    assert weather == Tool("sky__weather", "Today's.", CITY) and "start: DIFF" in custom.description
    assert (items[0].type, items[0].namespace, items[0].name) == ("function_call", "sky", "weather")
    assert (items[1].type, items[1].name, items[1].input) == ("custom_tool_call", "patch", "é\n")

    choice = {"type": "function", "name": "weather", "namespace": "sky"}
    node.openai.responses.create(input="Hi", tool_choice=choice, **options)
    assert node.last.tools.only == "sky__weather"

    result = {"type": "custom_tool_call_output", "call_id": "two", "output": "Done."}
    node.openai.responses.create(input=[*HI, *items, result], **options)
    assert node.last.messages[1].tool_calls == calls
    assert node.last.messages[2] == Message("tool", "Done.", tool_call_id="two")


def test_thinking_is_switched_in_either_place(node):
    for extra in (
        {"enable_thinking": False, "chat_template_kwargs": {}},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ):
        chat(node, False, extra_body=extra)
        assert node.last.think is False


def test_tool_choice_narrows_the_tools(node):
    tools = [*FUNCTIONS, {"type": "function", "function": {"name": "time"}}]
    named = {"type": "function", "function": {"name": "weather"}}
    chat(node, False, tools=tools, tool_choice=named)
    assert (len(node.last.tools.offered), node.last.tools.only) == (2, "weather")
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named] * 3}}
    chat(node, False, tools=tools, tool_choice=allowed)
    assert node.last.tools == Tools((TOOL,))
    with pytest.raises(openai.BadRequestError, match="names 'weather'"):
        chat(node, False, tools=tools[1:], tool_choice=named)


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_and_parallel_calls_come_back_as_they_went_out(node, stream):
    node.script = CALLS
    completion = chat(node, stream)
    (choice,) = completion.choices
    assert choice.finish_reason == "tool_calls"
    assert completion.usage.completion_tokens_details.reasoning_tokens == 2
    result = {"role": "tool", "tool_call_id": "one", "content": "Snow"}
    chat(node, False, messages=[*HI, choice.message.to_dict(), result])
    assert node.last.messages[1:] == (ASSISTANT, Message("tool", "Snow", tool_call_id="one"))


@pytest.mark.parametrize("stream", [False, True])
def test_each_choice_has_its_own_seed_and_logprobs(node, stream):
    completion = chat(node, stream, n=20, seed=1, logprobs=True)
    assert [(c.index, c.message.content) for c in completion.choices] == [
        (index, "Héllo") for index in range(20)
    ]
    assert len({request.generation.sampling.seed for request in node.requests}) == 20
    assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (10, 140)
    first, second = completion.choices[19].logprobs.content
    assert (first.token, first.logprob, second.token) == ("Hé", -0.5, "llo")
    assert (first.top_logprobs[0].bytes, first.top_logprobs[0].logprob) == ([0xC3], -9999)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions_take_lists_and_tokens(node):
    create = node.openai.completions.create
    completion = create(model="m/m", prompt=["a", "b"], n=2, echo=True)
    assert [c.text for c in completion.choices] == ["aHéllo", "aHéllo", "bHéllo", "bHéllo"]
    assert (completion.usage.prompt_tokens, node.last.generation.max_tokens) == (20, 16)
    for prompt in ([1, 2], [[1, 2]]):
        create(model="m/m", prompt=prompt)
        assert (node.last.prompt, node.last.messages) == ((1, 2), ())
    table = create(model="m/m", prompt="abc", logprobs=0).choices[0].logprobs
    assert (table.tokens, table.text_offset) == (["Hé", "llo"], [3, 5])
    assert table.top_logprobs[1] == {"llo": -0.25}


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_is_built_on_by_id_by_reference_or_by_its_items(node, stream):
    node.script = CALLS
    first = respond(node, stream, instructions="Be brief.", tools=FLAT_FUNCTIONS)
    assert node.last.messages[0] == Message("system", "Be brief.")
    assert (node.last.tools.offered, first.tools[0].parameters) == ((TOOL,), CITY)
    assert (first.status, first.output_text) == ("completed", "Looking.")
    assert node.openai.responses.retrieve(first.id).usage == first.usage
    with pytest.raises(openai.BadRequestError, match="can't be streamed"):
        node.openai.responses.retrieve(first.id, stream=True)
    result = {"type": "function_call_output", "call_id": "one", "output": "Snow"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    for options in (
        {"input": [result], "previous_response_id": first.id},
        {"input": [*HI, *references, result]},
        {"input": [*HI, *({"id": item.id} for item in first.output), result]},
        {"input": [*HI, *(item.to_dict() for item in first.output), result]},
    ):
        respond(node, False, **options)
        expected = (Message("user", "Hi"), ASSISTANT, Message("tool", "Snow", tool_call_id="one"))
        assert node.last.messages == expected


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_that_is_cut_short_says_so(node, stream):
    node.script = CUT_CALL
    form = {"format": {"type": "json_schema", "name": "city", "schema": CITY}}
    response = respond(node, stream, max_output_tokens=7, text=form, reasoning={"effort": "none"})
    assert (node.last.schema, node.last.think, node.last.generation.max_tokens) == (CITY, False, 7)
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert [item.status for item in response.output] == ["completed", "completed", "incomplete"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_repeats_the_sampling_that_applied(node, stream):
    response = respond(node, stream, top_p=1)
    assert (response.temperature, response.top_p) == (0.6, 1)


@pytest.mark.parametrize(("limit", "value"), [("MAX_RESPONSES", 2), ("MAX_BYTES", 25_000)])
def test_the_store_forgets_what_was_used_longest_ago(node, monkeypatch, limit, value):
    monkeypatch.setattr(responses_request, limit, value)
    retrieve = node.openai.responses.retrieve
    first, second = (respond(node, False, input="x" * 10_000).id for _ in range(2))
    retrieve(first)
    third = respond(node, False, input="x" * 10_000).id
    node.openai.responses.delete(third)
    assert retrieve(first).output_text == "Héllo"
    for gone in (second, third, respond(node, False, store=False).id):
        with pytest.raises(openai.NotFoundError, match="whole conversation"):
            respond(node, False, previous_response_id=gone)
