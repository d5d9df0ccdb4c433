"""`potluck.Client`, against the shared cluster."""

import json
import re
import socket
from pathlib import Path

import pytest

import potluck
from potluck.node.home import Home
from tests.product.asking import eventually, say
from tests.support.hub import StandInHub
from tests.support.random_models import random_model

MANUAL = Path(__file__).parents[2] / "docs" / "python.md"
QUESTION = "What is the capital of France?"
GREEDY = {"temperature": 0, "max_tokens": 12}


@pytest.fixture(autouse=True)
def nowhere(monkeypatch, tmp_path):
    """Defaults lead to a port that is ours, and where nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        for name in ("POTLUCK_URL", "POTLUCK_API_KEY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("POTLUCK_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("POTLUCK_PORT", str(held.getsockname()[1]))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture
def client(split):
    with potluck.Client(split.node.url) as made:
        yield made


@pytest.fixture
def spare(client, tmp_path):
    """A model of the test's own, which leaves the cluster with it."""
    path = tmp_path / "spare.gguf"
    random_model(path, seed=71)
    yield path
    client.remove(path)


def test_the_manuals_example_runs(split, spare, monkeypatch, capsys):
    (example,) = re.findall(r"```python\n(.*?)```", MANUAL.read_text(encoding="utf-8"), re.DOTALL)
    monkeypatch.setenv("POTLUCK_URL", split.node.url)
    exec(example.replace('"HuggingFaceTB/SmolLM2-360M-Instruct"', repr(str(spare))), {})
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("['a', 'b']", " cpu (0, ", "Finished by", "2,048"))


def test_a_model_is_planned_loaded_and_unloaded_by_a_relative_path(client, spare, monkeypatch):
    monkeypatch.chdir(spare.parent)
    options, seen = {"split": ["b", "a"], "context": 256}, []
    (planned,) = client.plan("spare.gguf", **options).placements
    (placement,) = client.load("spare.gguf", on_progress=seen.append, **options)
    assert [s.node for s in placement.stages] == [s.node for s in planned.stages] == ["b", "a"]
    assert (placement.model, placement.state, placement.context) == (str(spare), "ready", 256)
    assert {type(part) for parts in seen for part in parts.values()} == {potluck.Progress}
    assert client.prepare(spare)[0].id == placement.id
    assert client.pull(spare).name in [model.name for model in client.models()]
    assert client.unload(spare) == str(spare)
    assert str(spare) not in [each.model for each in client.status().placements]


def test_whole_and_streamed_answers_are_the_official_clients(client, split):
    answer = client.chat(split.model, QUESTION, **GREEDY)
    assert "Paris" in answer.text and str(answer) == say(split.node, split.model, QUESTION)
    stream = client.stream(split.model, [potluck.Message("user", QUESTION)], **GREEDY)
    pieces = list(stream)
    assert len(pieces) > 3 and "".join(pieces) == stream.answer().text == answer.text
    assert 0 < stream.answer().usage.cached_tokens <= answer.usage.prompt_tokens
    assert answer.first_token_s > 0 and answer.tokens_per_s > 0


def test_a_tool_call_is_joined_and_can_be_answered(client, split):
    city = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
    parameters = city | {"additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": parameters}}]
    choice = {"type": "function", "function": {"name": "weather"}}
    asked = potluck.Message("user", "Is it warm?")
    answer = client.chat(
        split.model, [asked], tools=tools, tool_choice=choice, temperature=0, max_tokens=60
    )
    call = answer.tool_calls[0]
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Paris"})
    result = potluck.Message("tool", "It is 25 degrees.", tool_call_id=call.id)
    after = client.chat(split.model, [asked, answer.message, result], tools=tools, max_tokens=1)
    assert after.usage.prompt_tokens > answer.usage.prompt_tokens + len(call.arguments.split())


def test_leaving_a_stream_stops_its_answer(client, split):
    def requests():
        return sum(placement.requests for placement in client.status().placements)

    with client.stream(split.model, "Hi", ignore_eos=True) as stream:
        next(stream)
        eventually(requests)
    eventually(lambda: not requests())
    with pytest.raises(ValueError, match="closed"):
        stream.answer()


def test_errors_have_types(client, split, tmp_path):
    (tmp_path / "page.gguf").write_text("<html></html>")
    for kind, attempt in (
        (potluck.ModelNotFoundError, lambda: client.chat("nobody/nothing", "Hi")),
        (potluck.BadModelError, lambda: client.load(tmp_path / "page.gguf")),
        (potluck.InvalidRequestError, lambda: client.chat(split.tiny, "Hi", temperature=-1)),
        (potluck.InvalidRequestError, lambda: client.chat(split.tiny, "\ud800")),
        (potluck.InvalidRequestError, lambda: client.plan(split.tiny, cluster=tmp_path / "no")),
        (TypeError, lambda: client.chat(split.tiny, "Hi", temprature=0)),
        (TypeError, lambda: client.load(split.tiny, contxt=512)),
    ):
        with pytest.raises(kind):
            attempt()


def test_the_default_is_this_homes_node_unless_its_record_is_stale(split, nowhere, monkeypatch):
    with potluck.Client() as lost, pytest.raises(potluck.UnavailableError, match="potluck up"):
        lost.status()
    Home.default().url.write(split.head.url)
    assert potluck.Client().status().node == "b"
    Home.default().url.write(nowhere)
    monkeypatch.setenv("POTLUCK_PORT", str(split.node.port))
    assert potluck.Client().status().node == "a"
    monkeypatch.setenv("POTLUCK_URL", f"127.0.0.1:{split.head.port}/v1/")
    assert potluck.Client().status().node == "b"


@pytest.mark.parametrize("url", ["ftp://attic", "http://", "attic:port", "attic:99999", "a..b"])
def test_a_wrong_url_is_named(url):
    with pytest.raises(potluck.InvalidRequestError, match="isn't a node's URL"):
        potluck.Client(url)


def test_a_server_that_is_no_node_is_named():
    with StandInHub() as other, potluck.Client(other.url) as client:
        assert not client.is_up()
        with pytest.raises(potluck.UnavailableError, match="isn't a node"):
            client.status()


def test_plan_sets_the_cluster_beside_itself_with_more_machines(split):
    file = Path(__file__).parents[2] / "examples" / "clusters" / "purchase.toml"
    shown = split.node.cli("plan", split.model, "--add", file).stdout
    assert re.search(r"\nNow +[ab].*\nWith purchase.toml +new-mac .*\nThat is", shown), shown
    with potluck.Client(split.node.url) as client:
        (plan,) = client.plan(split.model, add=file, split=["a", "new-mac"]).placements
        assert [stage.node for stage in plan.stages] == ["a", "new-mac"]
        with pytest.raises(potluck.InvalidRequestError, match="Give one"):
            client.plan(split.model, add=file, cluster=file)
