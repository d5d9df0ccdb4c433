"""Truncation, filling in the middle, and the settings that a client leaves to the model."""

import pytest

from potluck.core.requests import Sampling
from tests.api.scripted import HI

SAMPLING = set(Sampling.__struct_fields__) - {"logit_bias"}


def test_only_ollamas_routes_truncate_unasked(node):
    node.ollama.chat("m/m", HI)
    node.ollama.generate("m/m", "Hi")
    response = node.openai.responses.create(model="m/m", input="Hi", truncation="auto")
    node.openai.chat.completions.create(model="m/m", messages=HI, extra_body={"truncation": "auto"})
    assert [request.truncate for request in node.requests] == [True] * 4
    assert response.truncation == "auto"
    node.requests.clear()
    node.http.post("/api/chat", json={"model": "m/m", "messages": HI, "truncate": False})
    node.openai.responses.create(model="m/m", input="Hi")
    node.openai.chat.completions.create(model="m/m", messages=HI)
    node.anthropic.messages.create(model="m/m", messages=HI, max_tokens=9)
    assert [request.truncate for request in node.requests] == [False] * 4


def test_a_suffix_asks_for_the_middle_unless_it_is_empty(node):
    node.openai.completions.create(model="m/m", prompt="def f(", suffix="):")
    node.openai.completions.create(model="m/m", prompt="def f(", suffix="")
    node.ollama.generate("m/m", "def f(", suffix="):")
    node.ollama.generate("m/m", "", suffix="):")
    node.ollama.generate("m/m", "def f(", suffix="")
    assert [(request.prompt, request.suffix) for request in node.requests] == [
        ("def f(", "):"),
        ("def f(", None),
        ("def f(", "):"),
        ("", "):"),
        (None, None),
    ]


def test_infill_puts_other_files_before_the_prefix_and_the_prompt_after_it(node):
    body = {"model": "m/m", "input_prefix": "def f(", "input_suffix": ""}
    assert node.http.post("/infill", json=body).json()["content"] == "Héllo"
    assert (node.last.prompt, node.last.suffix) == ("def f(", "")
    extra = [{"filename": "a.py", "text": "A = 1\n"}, {"text": "B = 2"}]
    body |= {"input_extra": extra, "prompt": "x", "input_suffix": "):", "n_predict": 5}
    assert '"stop":true' in node.http.post("/infill", json=body | {"stream": True}).text
    assert (node.last.prompt, node.last.suffix) == ("A = 1\n\nB = 2\n\ndef f(x", "):")
    assert node.last.generation.max_tokens == 5
    for name, value in ("prompt", [1]), ("input_suffix", None):
        assert node.http.post("/infill", json=body | {name: value}).json()["error"]["param"] == name


def test_infill_takes_what_llama_cpps_editor_plugins_send(node):
    body = {"model": "m/m", "input_prefix": "a", "input_suffix": "b", "n_indent": 4, "n_predict": 0}
    body |= {"samplers": ["top_k", "top_p", "infill"], "t_max_predict_ms": 500}
    assert node.http.post("/infill", json=body).is_success


@pytest.mark.parametrize(
    "path",
    [
        *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"),
        *("/api/chat", "/api/generate", "/completion", "/infill"),
    ],
)
def test_sampling_that_is_left_out_is_told_from_a_default_that_is_sent(node, path):
    body = {"model": "m/m", "messages": HI, "input": "Hi", "max_tokens": 9}
    body |= {"input_prefix": "", "input_suffix": ""}
    body |= {} if path == "/v1/responses" else {"prompt": "Hi"}
    given = {"temperature": 1, "top_k": 0, "top_p": None}
    node.http.post(path, json=body)
    node.http.post(path, json=body | ({"options": given} if "/api/" in path else given))
    unset = [set(request.unset) for request in node.requests]
    assert unset == [SAMPLING, SAMPLING - {"temperature", "top_k"}]


def test_another_spelling_counts_as_set_and_choices_keep_their_own_seeds(node):
    create = node.openai.chat.completions.create
    create(model="m/m", messages=HI, n=2, extra_body={"repetition_penalty": 1})
    assert [SAMPLING - set(request.unset) for request in node.requests] == [
        {"repeat_penalty"},
        {"repeat_penalty", "seed"},
    ]


def test_ollamas_context_and_keep_alive_reach_the_node(node):
    node.ollama.chat("m/m", HI, options={"num_ctx": 8192}, keep_alive="5m")
    node.ollama.chat("m/m", HI, options={"num_ctx": -1})
    assert [(r.context, r.keep_alive_s) for r in node.requests] == [(8192, 300), (None, None)]
    node.ollama.generate("m/m", options={"num_ctx": 8192}, keep_alive=9)
    assert node.last == ("m/m", 8192, 9)
