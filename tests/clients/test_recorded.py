"""The requests of real clients, as run.py recorded them, get answers."""

import json
from pathlib import Path

import pytest

from tests.api.scripted import serving
from tests.chat.test_prompt import HERMES, prompt

RECORDED = sorted(Path(__file__).with_name("recorded").glob("*.json"))


def test_each_client_has_both_of_its_requests():
    assert len(RECORDED) == 8


@pytest.mark.parametrize("file", RECORDED, ids=lambda file: file.stem)
def test_a_real_request_is_answered_with_its_tools_and_results(file):
    sent = json.loads(file.read_text())
    with serving() as node:
        response = node.http.post(sent["path"], json=sent["body"])
    assert response.status_code == 200 and "llo" in response.text, response.text
    request = node.last
    text = prompt(HERMES, *request.messages, tools=request.tools).text
    assert request.tools.offered and all(tool.name in text for tool in request.tools.offered)
    if file.stem.endswith("turn"):
        calls = [call.id for message in request.messages for call in message.tool_calls]
        results = [m.tool_call_id for m in request.messages if m.role == "tool"]
        assert calls == results != []
