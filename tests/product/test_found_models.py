"""Models that a member already has, and Ollama's registry, on real nodes."""

import ollama

from tests.product.asking import eventually, refusal, say
from tests.support.ollama import StandInRegistry, add_to_ollama
from tests.support.random_models import random_model


def test_a_cluster_serves_found_models_and_pulls_from_the_registry(nodes, tmp_path):
    file, theirs = tmp_path / "model.gguf", tmp_path / "ollama"
    random_model(file)
    blobs = add_to_ollama(theirs, "library/kept/1b", model=file)
    folders = {"HOME": tmp_path, "OLLAMA_MODELS": theirs, "HF_HUB_CACHE": tmp_path / "none"}
    with StandInRegistry(tmp_path / "registry") as registry:
        add_to_ollama(registry.root, "library/tiny/latest", model=file)
        a = nodes.start("a", env={"POTLUCK_OLLAMA_REGISTRY": registry.url, "HF_HUB_OFFLINE": None})
        b = nodes.start("b", env=folders | {"POTLUCK_NO_SCAN": "0"})
        nodes.wait_ready()

        def listed(node):
            return {m["name"]: m for m in node.http.get("/v1/cluster/models").json()["models"]}

        assert eventually(lambda: listed(a).get("kept:1b"))["found"]
        assert "deletes nothing" in refusal(a, "rm", "kept:1b")
        assert ollama.Client(a.url).pull("tiny").status == "success"
        eventually(lambda: "tiny" in listed(b))
        assert say(a, "kept:1b") == say(b, "tiny")
        for action in ("unload", "remove"):
            assert a.http.post(f"/v1/cluster/{action}", json={"model": "kept:1b"}).is_success
        assert blobs["model"].exists() and "kept:1b" in listed(b)
