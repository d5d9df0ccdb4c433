"""Every dialect on the split model, through its official client."""

import json

import anthropic
import ollama
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.product.asking import ask, client, say, succeed
from tests.support.random_models import random_model

QUESTION = "List the days of the week."
MESSAGES = [{"role": "user", "content": QUESTION}]
LENGTH = 6
GREEDY = {"temperature": 0, "num_predict": LENGTH}
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
CITIES = ({"city": "Oslo"}, {"city": "Lima"})
WEATHER = [{"role": "user", "content": "Weather in Oslo?"}]
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def expected(split):
    return ask(split.node, split.model, QUESTION, max_tokens=LENGTH)


@pytest.fixture(scope="module")
def text(expected):
    return expected.choices[0].message.content


@pytest.fixture(scope="module")
def claude(split):
    return anthropic.Anthropic(base_url=split.node.url, api_key="unused", max_retries=0)


@pytest.fixture(scope="module")
def llama(split):
    return ollama.Client(split.node.url)


def message(claude, model, stream, **options):
    options = {"model": model, "messages": MESSAGES, "max_tokens": LENGTH} | options
    if not stream:
        return claude.messages.create(**options, extra_body={"temperature": 0})
    with claude.messages.stream(**options, extra_body={"temperature": 0}) as events:
        return events.get_final_message()


def response(split, stream, **options):
    options = {"input": QUESTION, "max_output_tokens": LENGTH, "temperature": 0} | options
    answer = client(split.node).responses.create(model=split.model, stream=stream, **options)
    return list(answer)[-1].response if stream else answer


@streamed_or_not
def test_every_dialect_gives_the_same_answer(split, claude, llama, expected, text, stream):
    tokens = expected.usage.prompt_tokens
    answer = response(split, stream)
    assert (answer.output_text, answer.usage.input_tokens) == (text, tokens)
    answer = message(claude, split.model, stream)
    assert (answer.content[0].text, answer.stop_reason) == (text, "max_tokens")
    assert answer.usage.input_tokens + answer.usage.cache_read_input_tokens == tokens
    assert answer.usage.cache_read_input_tokens > 0
    answer = llama.chat(f"{split.model}:latest", MESSAGES, options=GREEDY, stream=stream)
    lines = list(answer) if stream else [answer]
    assert "".join(line.message.content for line in lines) == text
    assert (lines[-1].done_reason, lines[-1].eval_count) == ("length", LENGTH)
    answer = llama.generate(split.model, QUESTION, options=GREEDY, stream=stream)
    assert "".join(line.response for line in (answer if stream else [answer])) == text


@streamed_or_not
def test_every_client_raises_its_own_errors(split, claude, llama, stream):
    with pytest.raises(openai.BadRequestError, match="the context holds 2,048"):
        response(split, stream, input="word " * 3000)
    with pytest.raises(anthropic.NotFoundError, match="It has: "):
        message(claude, "claude-of-some-kind", stream)
    with pytest.raises(ollama.ResponseError, match=r"potluck pull no/such.*404"):
        list(llama.chat("no/such", MESSAGES, stream=stream))


def test_tokens_are_counted_as_an_answer_counts_them(split, claude, expected):
    counts = (
        claude.messages.count_tokens(model=split.model, messages=MESSAGES),
        client(split.node).responses.input_tokens.count(model=split.model, input=QUESTION),
    )
    assert [count.input_tokens for count in counts] == [expected.usage.prompt_tokens] * 2


def test_a_prefill_is_continued_until_a_stop_sequence(split, claude):
    begun = [*MESSAGES, {"role": "assistant", "content": "Monday, Tuesday,"}]
    answer = message(claude, split.model, True, messages=begun, stop_sequences=["Thursday"])
    assert answer.content[0].text.strip(" ,") == "Wednesday"
    assert (answer.stop_reason, answer.stop_sequence) == ("stop_sequence", "Thursday")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_raw_prompt_is_continued_as_it_is(split, llama):
    create, prompt = client(split.node).completions.create, "1, 2, 3, 4,"
    options = {"model": split.model, "prompt": prompt, "temperature": 0, "max_tokens": LENGTH}
    assert llama.generate(split.model, prompt, raw=True, options=GREEDY).response == " 5, 6,"
    chunks = create(**options, echo=True, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "1, 2, 3, 4, 5, 6,"
    table = create(**options, logprobs=2).choices[0].logprobs
    assert "".join(table.tokens) == " 5, 6,"
    assert table.token_logprobs == [max(rivals.values()) for rivals in table.top_logprobs]
    assert create(**options | {"prompt": [[5, 6, 7], [8]]}).usage.prompt_tokens == 4


def test_choices_differ_and_a_bias_decides(split):
    choices = ask(split.node, split.tiny, n=3, temperature=2, seed=1, max_tokens=6).choices
    assert len({choice.message.content for choice in choices}) == 3
    assert say(split.node, split.model, max_tokens=2, logit_bias={"17": 100}) == "!!"


def test_a_forced_call_is_structured_and_its_result_is_read(split, claude):
    function = {"name": "weather", "parameters": CITY}
    forced = {"tool_choice": "required", "parallel_tool_calls": False}
    tools = [{"type": "function", "function": function}]
    (choice,) = ask(split.node, split.model, WEATHER, tools=tools, max_tokens=60, **forced).choices
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls" and json.loads(call.function.arguments) in CITIES

    tools = [{"name": "weather", "input_schema": CITY}]
    options = {"tools": tools, "tool_choice": {"type": "tool", "name": "weather"}, "max_tokens": 60}
    answer = message(claude, split.model, True, messages=WEATHER, **options)
    assert answer.stop_reason == "tool_use" and answer.content[-1].input in CITIES

    tools = [{"type": "function", **function}]
    first = response(split, True, input=WEATHER, tools=tools, max_output_tokens=60, **forced)
    call = first.output[-1]
    assert (call.name, first.status) == ("weather", "completed")
    result = [{"type": "function_call_output", "call_id": call.call_id, "output": "Snow"}]
    second = response(split, False, input=result, tools=tools, previous_response_id=first.id)
    assert second.usage.input_tokens > first.usage.total_tokens


def test_a_schema_is_enforced_in_every_dialect(split, claude, llama):
    form = {"type": "json_schema", "name": "city", "schema": CITY}
    asked = {"messages": WEATHER, "max_tokens": 30, "output_config": {"format": form}}
    texts = (
        response(
            split, True, input=WEATHER, text={"format": form}, max_output_tokens=30
        ).output_text,
        message(claude, split.model, False, **asked).content[0].text,
        llama.chat(split.model, WEATHER, format=CITY, options={"temperature": 0}).message.content,
    )
    assert all(json.loads(text) in CITIES for text in texts)


def test_every_client_lists_the_models(split, claude, llama):
    assert split.model in [model.id for model in claude.models.list()]
    assert client(split.node).models.retrieve(split.model).id == split.model
    name = f"{split.model}:latest"
    (stored,) = [model for model in llama.list().models if model.model == name]
    assert (stored.details.family, stored.details.quantization_level) == ("llama", "F16")
    assert [m.context_length for m in llama.ps().models if m.model == name] == [2048]
    shown = llama.show(name)
    assert (shown.details.parameter_size, shown.capabilities) == (
        "134.52M",
        ["completion", "tools"],
    )
    assert shown.modelinfo["llama.context_length"] == 8192 and "<|im_start|>" in shown.template


def test_metrics_count_requests_and_describe_the_cluster(split, llama):
    def total(name, **labels):
        families = text_string_to_metric_families(page)
        samples = (s for family in families for s in family.samples if s.name == f"potluck_{name}")
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    def counts():
        return [
            total("requests_total", dialect="ollama", outcome="ok"),
            total("requests_total", dialect="ollama", outcome="model_not_found"),
            total("tokens_total", dialect="ollama", kind="completion"),
            total("first_token_seconds_count", dialect="ollama"),
        ]

    page = split.node.http.get("/metrics").text
    before = counts()
    llama.generate(split.model, QUESTION, options=GREEDY)
    with pytest.raises(ollama.ResponseError):
        llama.show("llama3")
    page = split.node.http.get("/metrics").text
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [1, 1, LENGTH, 1]
    assert (total("nodes"), total("placement_ready", model=split.model)) == (2, 1)
    assert total("device_used_bytes", node="b") > 0


@pytest.mark.parametrize(
    ("extra", "thinks"),
    [
        ("{% if m.thinking %}<muse>{{ m.thinking }}</muse>{% endif %}", True),
        ("{# This model has no reasoning. #}", False),
    ],
)
def test_show_says_thinking_of_a_template_that_renders_it(split, llama, tmp_path, extra, thinks):
    template = (
        "{% for m in messages %}<{{ m.role }}>\n" + extra + "{{ m.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}<assistant>\n{% endif %}"
    )
    random_model(path := tmp_path / "model.gguf", template=template)
    succeed(split.node, "pull", path)
    try:
        assert ("thinking" in llama.show(str(path)).capabilities) == thinks
    finally:
        llama.delete(str(path))
