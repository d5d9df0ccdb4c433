"""Short names, aliases, num_ctx and keep_alive, on two real nodes."""

import time
from datetime import UTC, datetime
from types import SimpleNamespace

import ollama
import pytest

import potluck
from potluck.core.errors import InvalidRequestError, ModelNotFoundError
from tests.support.nodes import Nodes
from tests.support.random_models import random_model

HI = [{"role": "user", "content": "Hi"}]


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("names")
    path = folder / "Pico-1M-F32.gguf"
    random_model(path, layers=2, context=1 << 20)
    with Nodes(folder / "nodes") as nodes:
        a, b = (nodes.start(name, memory="600M", flags=["--no-standby"]) for name in "ab")
        nodes.wait_ready()
        with potluck.Client(a.url) as client, potluck.Client(b.url) as other:
            client.pull(path)
            until(other.models)
            yield SimpleNamespace(
                nodes=nodes,
                a=a,
                b=b,
                path=str(path),
                client=client,
                other=other,
                ollama=ollama.Client(a.url),
            )
        assert "Traceback" not in a.log() + b.log()


def ask(pair, model="pico-1m", keep_alive=None, **options):
    return pair.ollama.chat(model, HI, keep_alive=keep_alive, options={"num_predict": 4, **options})


def running(pair):
    return [(placement.id, placement.context) for placement in pair.client.status().placements]


def test_a_context_only_grows_and_keep_alive_unloads(pair):
    ask(pair, num_ctx=64)
    assert running(pair)[0][1] >= 2048  # Other clients may need more.
    pair.client.load("pico-1m", context=512)
    ask(pair, num_ctx=1024)
    assert [context for _, context in running(pair)] == [512]
    pair.client.unload("pico-1m")
    assert ask(pair, "PICO-1M:latest", num_ctx=256, keep_alive="1h").model == "PICO-1M:latest"
    assert [context for _, context in running(pair)] == [512]  # It is remembered.
    ask(pair, num_ctx=1024)
    before = running(pair)
    assert [context for _, context in before] == [1024]
    for shorter_or_too_long in (256, 1 << 20):
        ask(pair, num_ctx=shorter_or_too_long)
        assert running(pair) == before

    def hours_left():
        (model,) = ollama.Client(pair.b.url).ps().models
        return (model.expires_at - datetime.now(UTC)).total_seconds() / 3600

    until(lambda: 0.9 < hours_left() <= 1)
    ask(pair, keep_alive=-1)
    until(lambda: hours_left() > 1000)
    for keep_alive in (0, "300ms"):
        assert ask(pair, keep_alive=keep_alive, num_ctx=512).eval_count
        until(lambda: not running(pair))
    assert "1024" not in (pair.a.home / "contexts.json").read_text()


def test_an_alias_gives_its_defaults_on_every_member(pair, tmp_path):
    file = tmp_path / "Modelfile"
    file.write_text("FROM pico-1m\nSYSTEM Be brief.\nPARAMETER temperature 0\n")
    made = pair.a.cli("alias", "Tutor", "--file", file, "--context", "768", "--max-tokens", "6")
    assert made.returncode == 0, made.stderr
    until(pair.other.aliases)
    assert pair.other.load("tutor")[0].context == 768
    plain = pair.other.chat("pico-1m", "Hi", system="Be brief.", temperature=0, max_tokens=6)
    answer = pair.other.chat("tutor", "Hi")
    assert (answer.text, answer.usage.prompt_tokens) == (plain.text, plain.usage.prompt_tokens)
    assert pair.other.chat("tutor", "Hi", temperature=2, seed=1).text != plain.text
    ask(pair, "tutor", keep_alive=0)
    assert pair.ollama.ps().models[0].expires_at.year > 2100  # It was pinned.

    pair.ollama.create("poet", from_="tutor", parameters={"temperature": 1.5, "num_gpu": 99})
    assert pair.ollama.copy("poet", "bard:v2").status == "success"
    shown = pair.ollama.show("bard:v2")
    assert "temperature 1.5\nnum_ctx 768" in shown.parameters and "Be brief." in shown.modelfile
    listed = {model.model for model in pair.ollama.list().models}
    assert listed == {f"{pair.path}:latest", "Tutor:latest", "poet:latest", "bard:v2"}
    assert pair.a.http.get("/v1/models/poet").json()["id"] == "poet"
    with pytest.raises(ollama.ResponseError, match="template"):
        pair.ollama.create("poet", from_="tutor", template="{{ .Prompt }}")
    for name in ("poet", "bard:v2", "tutor"):
        pair.ollama.delete(name)
    assert running(pair) and not pair.client.aliases()
    assert pair.client.unload("pico-1m:f32") == pair.path


def test_a_member_that_was_away_keeps_its_aliases_and_learns_of_changes(pair, tmp_path):
    for name in ("kept", "removed"):
        pair.client.alias(name, "pico-1m")
    until(lambda: len(pair.other.aliases()) == 2)
    until(lambda: "removed" in (pair.b.home / "aliases.json").read_text())
    pair.b.stop()
    pair.client.remove_alias("removed")
    pair.client.alias("new", "pico-1m")
    random_model(tmp_path / "Scanned-F32.gguf", layers=1)
    pair.b.argv += ["--model-dir", str(tmp_path)]
    pair.b.restart()
    pair.nodes.wait_ready()
    until(lambda: [alias.name for alias in pair.other.aliases()] == ["kept", "new"])
    assert pair.client.aliases() == pair.other.aliases()
    until(lambda: len(pair.client.models()) == 2)
    assert pair.client.full_name("SCANNED") == "scanned-f32"


def test_a_name_is_one_model_and_opens_no_new_path(pair, tmp_path):
    path = tmp_path / "pico-1m-q8_0.gguf"
    random_model(path, layers=1)
    with pytest.raises(ModelNotFoundError):
        pair.client.alias("second", path)
    pair.client.pull(path)
    pair.client.alias("second", path)
    with pytest.raises(InvalidRequestError, match=r"several models.*pico-1m-q8_0") as refused:
        pair.client.chat("pico-1m", "Hi")
    assert pair.path in str(refused.value)
    with pytest.raises(ModelNotFoundError, match=r"It has: .*Pico-1M.*second"):
        pair.client.chat("gpt-4o", "Hi")
    with pytest.raises(ModelNotFoundError, match=r"Did you mean second\?"):
        pair.client.chat("secnod", "Hi")
    pair.client.remove("pico-1m:q8_0")
    for opens in (pair.client.load, pair.client.pull, pair.client.plan):
        with pytest.raises(ModelNotFoundError, match="no longer"):
            opens("second")
    with pytest.raises(ModelNotFoundError, match="no longer"):
        pair.client.load("pico-1m", draft="second")
