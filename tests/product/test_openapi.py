"""Requests that may reach for the hub or change the store, on a node whose hub is a stand-in."""

import ollama
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from tests.product.asking import load, placements
from tests.support.hub import StandInHub
from tests.support.nodes import Nodes
from tests.support.random_models import random_model

MODEL = "org/tiny"
CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]
ANSWERING = (
    "/v1/chat",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
    "/api/chat",
    "/api/gen",
)
EXAMPLES = 4


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    root = tmp_path_factory.mktemp("openapi")
    (root / "repo").mkdir()
    random_model(root / "repo" / "tiny-F32.gguf", layers=2, context=512)
    with StandInHub() as hub, Nodes(root / "nodes") as nodes:
        hub.publish(MODEL, root / "repo")
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": root / "hf", "HF_HUB_CACHE": root / "hf"}
        node = nodes.start("a", env=env | {"HF_HUB_OFFLINE": None, "HF_TOKEN": None})
        nodes.wait_ready()
        yield node


def test_ollamas_client_pulls_loads_unloads_and_deletes(node):
    client, name = ollama.Client(node.url), f"hf.co/{MODEL}:latest"
    with pytest.raises(ollama.ResponseError, match="potluck pull"):
        client.generate(name)
    assert [line.status for line in client.pull(name, stream=True)][-1] == "success"
    assert client.pull(name).status == "success"
    assert [model.model for model in client.list().models] == [f"{MODEL}:latest"]
    assert client.generate(name).done_reason == "load"
    assert [placement["state"] for placement in placements(node)] == ["ready"]
    for keep_alive in (0, "0s"):
        assert client.chat(name, keep_alive=keep_alive).done_reason == "unload"
        assert not client.ps().models
    assert client.delete(name).status == "success" and not client.list().models
    with pytest.raises(ollama.ResponseError, match="404"):
        client.delete(name)


def tame(body, path):
    """Names no file of this machine, leaves the model loaded, and asks for little."""
    for field in ("model", "name", "draft"):
        if isinstance(body.get(field), str):
            body[field] = MODEL if path.startswith(ANSWERING) else "org/missing"
    for field in ("n", "max_tokens", "max_completion_tokens", "max_output_tokens"):
        if isinstance(body.get(field, 2), int) and path.startswith(ANSWERING):
            body[field] = min(body.get(field, 2), 2)
    if path.startswith("/api/"):
        body.pop("keep_alive", None)
        if isinstance(options := body.setdefault("options", {}), dict):
            options["num_predict"] = 2


def test_generated_requests_get_the_answers_that_are_described(node):
    load(node, MODEL, context=512)
    description = node.http.get("/openapi.json").json()
    del description["paths"]["/v1/cluster/doctor"]  # It takes seconds, and has no input.
    schema = schemathesis.openapi.from_dict(description)
    schema.validate()
    answered = set()
    for result in schema.get_all_operations():
        operation = result.ok()
        modes = schemathesis.GenerationMode if operation.body else ["positive"]
        for mode in modes:

            @settings(
                max_examples=EXAMPLES,
                derandomize=True,
                database=None,
                deadline=None,
                phases=[Phase.generate],
                suppress_health_check=list(HealthCheck),
            )
            @given(operation.as_strategy(generation_mode=schemathesis.GenerationMode(mode)))
            def check(case):
                if isinstance(case.body, dict):
                    tame(case.body, case.path)
                response = case.call_and_validate(base_url=node.url, checks=CHECKS, timeout=120)
                if response.status_code == 200:
                    answered.add(case.path)

            check()
    assert {"/v1/chat/completions", "/v1/messages", "/api/chat", "/v1/cluster"} <= answered
    assert "Traceback" not in node.log()
