"""Refusals, stalls and late faults, as each official client sees them."""

import logging

import anthropic
import ollama
import openai
import pytest

from potluck.api import streams
from potluck.core.errors import BusyError, ContextExceededError, UnavailableError
from tests.api.scripted import HELLO, HI, STALL
from tests.product.asking import eventually

LOST = UnavailableError("b was lost.")
PATHS = ("/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat")
BODY = {"model": "m/m", "messages": HI, "input": "Hi", "max_tokens": 9, "stream": True}


def openai_chat(node):
    chunks = node.openai.chat.completions.create(model="m/m", messages=HI, stream=True)
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def openai_response(node):
    with node.openai.responses.stream(model="m/m", input="Hi") as events:
        return events.get_final_response().output_text


def anthropic_message(node):
    with node.anthropic.messages.stream(model="m/m", messages=HI, max_tokens=9) as events:
        return events.get_final_text()


def ollama_chat(node):
    return "".join(line.message.content for line in node.ollama.chat("m/m", HI, stream=True))


def ollama_generate(node):
    return "".join(line.response for line in node.ollama.generate("m/m", "Hi", stream=True))


every_client = pytest.mark.parametrize(
    "send", [openai_chat, openai_response, anthropic_message, ollama_chat, ollama_generate]
)
REFUSALS = (openai.APIError, anthropic.APIError, ollama.ResponseError)


def message_of(response):
    """Checks that an error has its dialect's form."""
    path, body = response.request.url.path, response.json()
    if path.startswith("/api/"):
        assert list(body) == ["error"]
        return body["error"]
    if path.startswith("/v1/messages"):
        return anthropic.types.ErrorResponse.model_validate(body).error.message
    return openai.types.ErrorObject.model_validate(body["error"]).message


@every_client
def test_keep_alives_change_nothing_and_a_late_fault_is_raised(node, monkeypatch, send):
    monkeypatch.setattr(streams, "KEEP_ALIVE_S", 0.02)
    node.script = [STALL, *HELLO[:2], STALL, *HELLO[2:]]
    assert send(node) == "Héllo"
    for node.script in ([STALL, LOST], [*HELLO[:2], LOST]):
        with pytest.raises(REFUSALS, match="b was lost"):
            send(node)


@every_client
def test_a_bug_in_mid_stream_is_an_error_event_and_a_traceback_in_the_log(node, caplog, send):
    node.script = [*HELLO[:2], ZeroDivisionError("A bug.")]
    with pytest.raises(REFUSALS, match="failed unexpectedly"):
        send(node)
    assert "ZeroDivisionError: A bug." in caplog.text


@pytest.mark.parametrize("path", PATHS)
def test_a_stalled_stream_keeps_sending_and_stops_its_work_on_a_hang_up(node, monkeypatch, path):
    monkeypatch.setattr(streams, "KEEP_ALIVE_S", 0.02)
    node.script = [STALL] * 1000
    with node.http.stream("POST", path, json=BODY | {"n": 12}) as response:
        lines = filter(None, response.iter_lines())
        assert len([next(lines) for _ in range(4)]) == 4 and node.open
    eventually(lambda: node.open == 0)


@pytest.mark.parametrize("path", PATHS)
def test_every_refusal_has_its_dialects_form(node, path):
    node.script = [LOST]
    wrong_key = {"authorization": "Bearer wrong", "x-api-key": "wrong"}
    responses = {
        400: node.http.post(path, content=b"{"),
        401: node.http.post(path, json=BODY, headers=wrong_key),
        404: node.http.post(f"{path}/no/such", json=BODY),
        405: node.http.put(path),
        503: node.http.post(path, json=BODY),
    }
    node.script = [BusyError("64 requests are already waiting.")]
    responses[429] = node.http.post(path, json=BODY)
    node.script = [ZeroDivisionError("A bug.")]
    responses[500] = node.http.post(path, json=BODY, headers={"connection": "close"})
    for status, response in responses.items():
        assert response.status_code == status and message_of(response).endswith(".")
    assert responses[405].headers["allow"] == "POST"
    assert [responses[status].headers["retry-after"] for status in (429, 503)] == ["2", "5"]


def test_anthropics_agents_recognise_a_full_context(node):
    node.script = [ContextExceededError("The prompt has 9 tokens.")]
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        anthropic_message(node)


def message_with(*content):
    return {"messages": [{"role": "user", "content": list(content)}]}


IMAGE = {"type": "image", "source": {"type": "file", "file_id": "f"}}
FUNCTION = {"type": "function", "function": {"name": "f"}}


@pytest.mark.parametrize(
    ("path", "change", "named"),
    [
        (
            "/v1/chat/completions",
            message_with({"type": "input_audio"}),
            "`input_audio` isn't supported",
        ),
        ("/v1/chat/completions", {"modalities": ["audio"]}, "modalities"),
        ("/v1/chat/completions", {"web_search_options": {}}, "web_search_options"),
        ("/v1/chat/completions", {"functions": [{"name": "f"}]}, "Use `tools`"),
        ("/v1/chat/completions", {"tools": [{"type": "custom"}]}, "`custom` isn't supported"),
        ("/v1/chat/completions", {"tool_choice": "required"}, "Give `tools`"),
        ("/v1/chat/completions", {"tools": [FUNCTION] * 513}, "at most 512"),
        ("/v1/chat/completions", {"messages": HI * 10_001}, "at most 10000"),
        ("/v1/chat/completions", {"logit_bias": dict.fromkeys(range(999))}, "999 wrong values"),
        ("/v1/completions", {"prompt": [1], "suffix": "b"}, "suffix"),
        ("/v1/completions", {"prompt": "a", "echo": True, "logprobs": 1}, "logprobs"),
        ("/v1/completions", {"prompt": ["a"] * 65, "n": 2}, "over 128"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "at most 2048"),
        (
            "/v1/responses",
            {"input": message_with({"type": "input_image", "file_id": "f"})["messages"]},
            "Use `image_url`",
        ),
        ("/v1/chat/completions", {"grammar": "root ::= 'a'"}, "Use `json_schema`"),
        ("/v1/responses", {"background": True}, "background"),
        ("/v1/messages", message_with(IMAGE), "`file` isn't supported"),
        (
            "/v1/messages",
            message_with({"type": "tool_result", "tool_use_id": "1", "content": [IMAGE]}),
            "`file` isn't supported",
        ),
        ("/v1/messages", {"tools": [{"type": "bash_20250124"}]}, "`bash_20250124`"),
        ("/api/generate", {"prompt": "a", "suffix": "b", "raw": True}, "`raw` can't go"),
        ("/api/chat", {"format": {"title": "x" * (1 << 20)}}, "1 MiB"),
        ("/api/generate", {"prompt": "a", "context": [1]}, "/api/chat"),
    ],
    ids=range(22),
)
def test_what_is_unsupported_or_past_a_limit_is_refused_by_name(node, path, change, named):
    response = node.http.post(path, json=BODY | change)
    assert response.status_code == 400 and named in message_of(response)
    assert not node.requests


def test_a_request_is_logged_in_one_line_without_its_text(node, caplog):
    caplog.set_level(logging.INFO, "potluck.api")
    node.ollama.generate("m/m\nforged", "A secret.")
    (record,) = eventually(lambda: [r for r in caplog.records if "forged" in r.getMessage()])
    assert "\n" not in record.getMessage() and "secret" not in str(vars(record))
    assert (record.dialect, record.outcome, record.completion_tokens) == ("ollama", "ok", 7)
