"""What real nodes let callers do, changing their secret, and stopping them."""

import os
import re
import shutil
import signal

import pytest

from tests.product.asking import endless, eventually, load, refusal, say, succeed


def names(node):
    return {member["name"] for member in node.http.get("/v1/cluster").json()["nodes"]}


def told(node, route, model, **options):
    """The answer, without the name that it quotes."""
    response = node.http.post(route, json={"model": str(model), **options})
    return response.status_code, response.text.replace(str(model), "MODEL")


def test_without_a_key_only_potlucks_own_routes_open_a_new_path(split, tmp_path):
    there, absent = shutil.copy(split.tiny, tmp_path / "a.gguf"), tmp_path / "b.gguf"
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    for route, options, status in [
        ("/v1/chat/completions", chat, 404),
        ("/v1/messages/count_tokens", chat, 404),
        ("/v1/embeddings", {"input": "Hi"}, 404),
        ("/api/show", {}, 404),
        ("/api/pull", {"stream": False}, 403),
    ]:
        answer = told(split.node, route, there, **options)
        assert answer == told(split.node, route, absent, **options) and answer[0] == status
    assert told(split.node, "/v1/cluster/plan", there)[0] == 200


def test_a_key_opens_the_allowed_folders_and_the_owner_any(nodes, tiny, tmp_path):
    folder = tmp_path / "my, models"
    folder.mkdir()
    inside = shutil.copy(tiny, folder / "tiny.gguf")
    node = nodes.start("a", env={"POTLUCK_API_KEY": "key", "POTLUCK_MODEL_DIR": folder})
    node.http.headers["x-api-key"] = "key"
    nodes.wait_ready()
    for route in "/v1/cluster/plan", "/v1/cluster/load", "/v1/cluster/pull":
        answer = told(node, route, tiny)
        assert answer == told(node, route, tmp_path / "absent.gguf") and answer[0] == 403
    assert told(node, "/v1/cluster/load", inside, draft=tiny)[0] == 403
    (folder / "link.gguf").symlink_to(tiny)
    for ending in ("", ":latest", ":latest:LATEST", ":latest :latest"):
        assert told(node, "/v1/cluster/plan", f"{folder}/link.gguf{ending}")[0] == 403
    assert told(node, "/v1/cluster/plan", inside)[0] == 200
    assert node.http.post("/v1/cluster/rotate", json={"keep": []}).status_code == 403
    succeed(node, "load", tiny, "--context", 256)
    assert say(node, tiny, max_tokens=4) and told(node, "/v1/cluster/plan", tiny)[0] == 200


@pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGTERM to catch")
def test_a_rotation_shuts_one_out_and_sigterm_drains(nodes, tiny):
    a, b, out = (nodes.start(name, flags=["--drain", 600]) for name in ("a", "b", "out"))
    nodes.wait_ready()
    load(a, tiny, split=["a", "b"])
    before = say(a, tiny)
    assert "nothing was changed" in refusal(a, "invite", "--rotate", "--without", "owt")
    report = succeed(a, "invite", "--rotate", "--without", "out")
    assert (report["moved"], report["shut_out"], report["failed"]) == (["b"], ["out"], {})
    eventually(lambda: names(a) == names(b) == {"a", "b"} and names(out) == {"out"})
    assert not re.search(r"is ready on .*\bout\b", a.log() + b.log())
    assert say(b, tiny) == before and report["code"] not in nodes.logs()

    b.restart()  # With the old secret still in POTLUCK_SECRET.
    nodes.wait_ready([a, b])
    assert "keeps the newer one" in b.log()

    with endless(a, tiny) as stream:
        a.process.send_signal(signal.SIGTERM)
        eventually(lambda: a.http.get("/health").status_code == 503)
        assert next(stream).choices and a.process.poll() is None
        a.process.send_signal(signal.SIGTERM)
        assert a.process.wait(60) == 0
    assert "Traceback" not in nodes.logs()
