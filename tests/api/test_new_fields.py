"""What clients add is passed over if it changes nothing, and otherwise honoured or refused."""

import logging
import sys

import httpx
import pytest

from potluck.api import auth
from tests.api.scripted import CITY, HI, KEY, WEATHER, serving

NEW = {"type": "next_months_marker", "id": "1"}
NEW_TEXT = {"type": "next_months_text", "text": "there"}


def send(node, path, **body):
    return node.http.post(path, json={"model": "m/m", "max_tokens": 9, "messages": HI} | body)


def turns(*content):
    return [{"role": "user", "content": [{"type": "text", "text": "Hi"}, *content]}]


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
def test_an_unknown_block_is_passed_over_read_or_refused_by_what_it_holds(node, path):
    def post(*content):
        return send(node, path, messages=turns(*content), input=[*turns(*content), NEW])

    results = {"type": "web_search_tool_result", "content": [{"url": "x"}]}
    assert post(NEW, results, NEW_TEXT).is_success
    assert [message.content.split() for message in node.last.messages] == [["Hi", "there"]]
    resource = {"type": "resource", "resource": {"text": "A file."}}
    for block in (NEW | {"content": "A summary."}, {"type": "input_video"}, resource):
        refused = post(block)
        assert refused.status_code == 400 and block["type"] in refused.text


@pytest.mark.parametrize(
    ("path", "tool"),
    [
        ("/v1/chat/completions", {"type": "function", "function": WEATHER}),
        ("/api/chat", {"type": "function", "function": WEATHER}),
        ("/v1/messages", {"name": "weather", "input_schema": CITY}),
    ],
)
def test_a_servers_tool_is_left_out_unless_it_is_all_that_is_asked_for(node, caplog, path, tool):
    caplog.set_level(logging.INFO, "potluck.api")
    search = {"type": "web_search_20270101", "name": "web_search"}
    assert send(node, path, tools=[search, tool]).is_success
    assert [tool.name for tool in node.last.tools.offered] == [
        "weather"
    ] and "left out" in caplog.text
    assert "web_search_20270101" in send(node, path, tools=[search]).text


@pytest.mark.parametrize(
    ("name", "off", "on"),
    [
        ("typical_p", 1.0, 0.9),
        ("mirostat", 0, 2),
        ("top_n_sigma", -1, 1),
        ("guided_choice", [], ["a"]),
    ],
)
def test_another_servers_option_is_refused_unless_it_is_off(node, name, off, on):
    for value, status in ((off, 200), (None, 200), (on, 400)):
        for response in (
            send(node, "/v1/chat/completions", **{name: value}),
            send(node, "/api/chat", options={name: value}),
        ):
            assert response.status_code == status and (status == 200 or name in response.text)


def test_other_servers_spellings_are_honoured(node):
    options = {"reasoning": {"effort": "high"}, "chat_template_kwargs": {"mood": "calm"}}
    body = {"model": "m/m", "messages": HI, "n_predict": 5, "repeat_last_n": 0} | options
    node.http.post("/v1/chat/completions", json=body).raise_for_status()
    generation = node.last.generation
    assert (generation.max_tokens, generation.sampling.repeat_last_n) == (5, 0)
    assert node.last.think == "high" and node.last.template_variables["mood"] == "calm"
    send(
        node, "/v1/completions", prompt="a", response_format={"type": "json_object", "schema": CITY}
    )
    assert node.last.schema == CITY


@pytest.mark.parametrize(
    ("given", "think"),
    [
        ({"reasoning": False}, False),
        ({"think": "high"}, "high"),
        ({"thinking": {"type": "disabled"}}, False),
        ({"thinking": {"type": "enabled"}}, True),
        ({"reasoning": {"max_tokens": 500}}, "low"),
        ({"reasoning": {}}, None),
    ],
)
def test_each_way_to_set_reasoning_is_honoured(node, given, think):
    assert send(node, "/v1/chat/completions", **given).is_success and node.last.think == think


def test_a_field_of_another_route_or_of_the_template_itself_is_refused(node):
    for path in ("/v1/responses", "/v1/messages"):
        assert "`logit_bias`" in send(node, path, input="Hi", logit_bias={"1": 1}).text
    forged = send(node, "/v1/chat/completions", chat_template_kwargs={"eos_token": "ST]"})
    assert forged.status_code == 400 and "eos_token" in forged.text
    send(node, "/v1/chat/completions", logit_bias=[[1, 2.0]])
    assert node.last.generation.sampling.logit_bias == ((1, 2.0),)


def test_tools_that_come_as_an_item_are_offered(node):
    added = {"type": "additional_tools", "tools": [{"type": "function", **WEATHER}]}
    assert send(node, "/v1/responses", input=[added, *HI]).is_success
    assert [tool.name for tool in node.last.tools.offered] == ["weather"]


def test_wrong_keys_slow_their_own_address_alone(monkeypatch):
    waits = []

    async def sleep(seconds):
        waits.append(seconds)

    monkeypatch.setattr(auth, "asyncio", type("NoWait", (), {"sleep": sleep}))
    monkeypatch.setattr(auth, "time", type("Stopped", (), {"monotonic": lambda: 1000.0}))
    with serving() as node:

        def status(key, address="127.0.0.1"):
            with httpx.Client(transport=httpx.HTTPTransport(local_address=address)) as http:
                url = node.http.base_url.join("/v1/cluster/catalogue")
                return http.get(url, headers={"x-api-key": key}).status_code

        assert {status("stale") for _ in range(30)} == {401} and waits == [1] * 29
        waits.clear()
        assert [status(f"guess {n}") for n in range(11)] == [401] * 11 and waits == [1]
        assert status(KEY) == 200 and waits == [1, 2]
        assert [status(f"more {n}") for n in range(5)] == [401] * 4 + [429]
        assert status(KEY) == 429, "Or the answer would tell a right key from a wrong one."
        if sys.platform != "darwin":  # It has only one loopback address.
            assert status(KEY, "127.0.0.2") == 200
