import pytest

from potluck.core.requests import Message, Sampling, Tool, ToolCall
from tests.api.scripted import CALLS, CITY, CUT_CALL, HI, WEATHER


def chat(node, stream, **options):
    response = node.ollama.chat("m/m", **({"messages": HI} | options), stream=stream)
    return list(response) if stream else [response]


@pytest.mark.parametrize("stream", [False, True])
def test_thinking_and_parallel_calls_come_back_as_they_went_out(node, stream):
    node.script = CALLS
    lines = chat(node, stream, tools=[{"type": "function", "function": WEATHER}], think="low")
    assert (node.last.tools.offered, node.last.think) == (
        (Tool("weather", "Today's.", CITY),),
        "low",
    )
    assert [line.done for line in lines] == [False] * (len(lines) - 1) + [True]
    last = lines[-1]
    assert (last.done_reason, last.prompt_eval_count, last.eval_count) == ("stop", 10, 7)
    assistant = {
        "role": "assistant",
        "content": "".join(line.message.content for line in lines),
        "thinking": "".join(line.message.thinking or "" for line in lines),
        "tool_calls": [call for line in lines for call in line.message.tool_calls or ()],
    }
    result = {"role": "tool", "tool_name": "weather", "content": "Snow"}
    chat(node, False, messages=[*HI, assistant, result])
    calls = (
        ToolCall("000010000", "weather", '{"city": "Oslo"}'),
        ToolCall("000010001", "weather", '{"city": "Lima"}'),
    )
    assert node.last.messages[1:] == (
        Message("assistant", "Looking.", "Two cities.", calls),
        Message("tool", "Snow", name="weather"),
    )


@pytest.mark.parametrize("stream", [False, True])
def test_half_a_call_is_left_out(node, stream):
    node.script = CUT_CALL
    lines = chat(node, stream)
    assert lines[-1].done_reason == "length"
    assert not any(line.message.tool_calls for line in lines)


def test_generate_keeps_every_option_and_has_ollamas_defaults(node):
    options = {"seed": 3, "num_predict": -1, "stop": ["x"], "min_p": 0.1, "num_ctx": 4096}
    response = node.ollama.generate(
        "hf.co/org/repo:Q8_0", "Hi", system="Be brief.", format=CITY, options=options, logprobs=True
    )
    assert (response.model, response.response) == ("hf.co/org/repo:Q8_0", "Héllo")
    assert [entry.token for entry in response.logprobs] == ["Hé", "llo"]
    request = node.last
    assert (request.model, request.schema, request.stop) == ("hf.co/org/repo:Q8_0", CITY, ("x",))
    assert request.messages == (Message("system", "Be brief."), Message("user", "Hi"))
    assert request.generation.sampling == Sampling(0.8, 40, 0.9, 0.1, seed=3)
    assert request.generation.max_tokens is None
    node.ollama.generate("m/m", "Hi", raw=True, format="json")
    assert (node.last.prompt, node.last.schema) == ("Hi", {"type": "object"})
