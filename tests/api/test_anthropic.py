import pytest

from potluck.core.requests import Done, Message, Tool, ToolCall, Tools
from tests.api.scripted import CALLS, CITY, CUT_CALL, HELLO, HI, USAGE


def send(node, stream, **options):
    options = {"model": "m/m", "messages": HI, "max_tokens": 7} | options
    if not stream:
        return node.anthropic.messages.create(**options)
    with node.anthropic.messages.stream(**options) as events:
        return events.get_final_message()


@pytest.mark.parametrize("stream", [False, True])
def test_thinking_and_parallel_calls_come_back_as_they_went_out(node, stream):
    node.script = CALLS
    message = send(node, stream, thinking={"type": "enabled", "budget_tokens": 1024})
    assert (node.last.think, message.stop_reason) == ("low", "tool_use")
    usage = message.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (6, 4, 7)
    results = [
        {"type": "tool_result", "tool_use_id": "one", "content": "Snow"},
        {"type": "tool_result", "tool_use_id": "two", "content": "No data", "is_error": True},
        {"type": "text", "text": "Thanks."},
    ]
    assistant = {"role": "assistant", "content": message.content}
    send(node, False, messages=[*HI, assistant, {"role": "user", "content": results}])
    calls = (
        ToolCall("one", "weather", '{"city": "Oslo"}'),
        ToolCall("two", "weather", '{"city": "Lima"}'),
    )
    assert node.last.messages[1:] == (
        Message("assistant", "Looking.", "Two cities.", calls),
        Message("tool", "Snow", tool_call_id="one"),
        Message("tool", "Error: No data", tool_call_id="two"),
        Message("user", "Thanks."),
    )
    assert (node.last.think, node.last.continue_final_message) == (False, False)


@pytest.mark.parametrize("stream", [False, True])
def test_each_way_of_ending_has_its_stop_reason(node, stream):
    def ending(script, **options):
        node.script = script
        message = send(node, stream, **options)
        return message.stop_reason, message.stop_sequence

    assert ending(HELLO) == ("end_turn", None)
    assert ending([*HELLO[:-1], Done("stop", USAGE, stop="!")]) == ("stop_sequence", "!")
    assert ending(CUT_CALL) == ("max_tokens", None)
    assert ending(CUT_CALL, max_tokens=99) == ("model_context_window_exceeded", None)


def test_a_coding_agents_request_is_understood(node):
    cached = {"cache_control": {"type": "ephemeral"}}
    body = {
        "model": "m/m",
        "max_tokens": 32_000,
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: cc_version=1; cch=12345;"},
            {"type": "text", "text": "You write code.", **cached},
            {"type": "text", "text": "Be brief."},
        ],
        "messages": [*HI, {"role": "system", "content": "It is Monday."}],
        "tools": [{"name": "weather", "input_schema": CITY, **cached}],
        "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "max", "format": {"type": "json_schema", "schema": CITY}},
        "metadata": {"user_id": "someone"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }
    assert node.http.post("/v1/messages?beta=true", json=body).status_code == 200
    assert node.last.messages == (
        Message("system", "You write code.\n\nBe brief."),
        Message("user", "Hi"),
        Message("system", "It is Monday."),
    )
    assert node.last.tools == Tools((Tool("weather", "", CITY),), "required", None, parallel=False)
    assert (node.last.think, node.last.schema) == ("max", CITY)
