"""The OpenAI API on a real model, split over three nodes and compared with the whole one."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from transformers import AutoTokenizer

from tests.product.asking import ask, client, endless, eventually, load, placements, say, succeed
from tests.support import real_models
from tests.support.nodes import Nodes
from tests.support.reference import Reference

PROMPTS = [
    "Count from one to ten in words.",
    "What is the capital of France?",
    "Write a Python function that adds two numbers.",
    "List the days of the week.",
]
LENGTH = 14


@pytest.fixture(scope="module")
def model():
    return str(real_models.gguf_path("135M", "F16"))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, model):
    with Nodes(tmp_path_factory.mktemp("nodes")) as nodes:
        started = [nodes.start(name) for name in "abc"]
        nodes.wait_ready()
        load(started[0], model, split=["a=7", "b=14", "c"], context=1024)
        yield started


@pytest.fixture(scope="module")
def node(cluster):
    return cluster[0]


@pytest.fixture(scope="module")
def whole(model):
    """The whole model's greedy answer, in one process, with the hub's template and tokenizer."""
    tokenizer = AutoTokenizer.from_pretrained(real_models.folder("135M"))

    def answer(messages):
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        prompt = tokenizer.encode(text)
        reference.reset()
        tokens = [*reference.greedy(prompt, LENGTH), tokenizer.eos_token_id]
        return tokenizer.decode(tokens[: tokens.index(tokenizer.eos_token_id)]), len(prompt)

    with Reference(model) as reference:
        yield answer


def test_every_node_gives_the_whole_models_answer(cluster, model, whole):
    for node, prompt in zip(cluster, PROMPTS, strict=False):
        completion = ask(node, model, prompt, max_tokens=LENGTH)
        text, prompt_tokens = whole(prompt)
        assert completion.choices[0].message.content == text
        assert completion.usage.prompt_tokens == prompt_tokens
        assert completion.usage.total_tokens == prompt_tokens + completion.usage.completion_tokens


def test_every_node_reports_the_cluster_and_its_models(cluster, model):
    for node in cluster:
        assert node.http.get("/health").status_code == 200
        assert [entry.id for entry in client(node).models.list()] == [model]
        (placement,) = placements(node)
        assert (placement["model"], placement["state"]) == (model, "ready")
        assert [(s["node"], s["device"], s["layers"]) for s in placement["stages"]] == [
            ("a", "cpu", [0, 7]),
            ("b", "cpu", [7, 21]),
            ("c", "cpu", [21, 30]),
        ]


def test_a_stream_has_the_same_text_and_ends_with_its_usage(node, model, whole):
    options = {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": LENGTH}
    *chunks, last = ask(node, model, PROMPTS[2], **options)
    assert chunks[0].choices[0].delta.role == "assistant" and len(chunks) > LENGTH / 2
    assert "".join(c.choices[0].delta.content or "" for c in chunks) == whole(PROMPTS[2])[0]
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage.completion_tokens) == ([], LENGTH)


def test_simultaneous_requests_never_mix(cluster, model, whole):
    def answer(number):
        return say(cluster[number % 3], model, PROMPTS[number % 4], max_tokens=LENGTH)

    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(answer, range(8)))
    assert answers == [whole(prompt)[0] for prompt in PROMPTS] * 2


def test_a_follow_up_pays_only_for_its_new_tokens(node, model, whole):
    messages = [{"role": "user", "content": "Name the largest planet."}]
    first = ask(node, model, messages, max_tokens=40)
    messages += [
        {"role": "assistant", "content": first.choices[0].message.content},
        {"role": "user", "content": "What is the capital of France?"},
    ]
    second = ask(node, model, messages, max_tokens=LENGTH)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1
    assert second.choices[0].message.content == whole(messages)[0]


def test_a_seed_repeats_an_answer_on_any_node(cluster, model):
    def story(node, seed):
        return say(node, model, "Tell me a story.", temperature=1, seed=seed, max_tokens=16)

    assert story(cluster[0], 1) == story(cluster[1], 1) != story(cluster[0], 2)


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0.001}, {"min_p": 1.0}])
def test_each_filter_at_its_narrowest_is_greedy(node, model, whole, narrow):
    answer = say(node, model, PROMPTS[2], temperature=2, max_tokens=LENGTH, extra=narrow)
    assert answer == whole(PROMPTS[2])[0]


@pytest.mark.parametrize(
    "penalty", [{"frequency_penalty": 2}, {"presence_penalty": 2}, {"repeat_penalty": 2}]
)
def test_each_penalty_changes_a_repetitive_answer(node, model, penalty):
    prompt = "Write a short poem about the sea."
    assert say(node, model, prompt, max_tokens=30, extra=penalty) != say(
        node, model, prompt, max_tokens=30
    )


def test_a_stop_string_ends_the_answer_and_is_left_out(node, model, whole):
    text = whole(PROMPTS[2])[0]
    stop = text[14:21]
    (choice,) = ask(node, model, PROMPTS[2], stop=stop, max_tokens=LENGTH).choices
    assert (choice.message.content, choice.finish_reason) == (text.split(stop)[0], "stop")


def test_a_client_that_hangs_up_frees_its_slot(cluster, model):
    node, head = cluster[0], cluster[2]
    stream = endless(node, model)
    eventually(lambda: placements(head)[0]["requests"] == 1)
    stream.close()
    eventually(lambda: placements(head)[0]["requests"] == 0, timeout_s=5)
    body = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True}
    with pytest.raises(httpx.ReadTimeout):
        node.http.post("/v1/chat/completions", json=body, timeout=1.5)
    eventually(lambda: placements(head)[0]["requests"] == 0, timeout_s=5)


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_past_the_context_names_the_command_that_would_fit(node, model, stream):
    with pytest.raises(openai.BadRequestError) as refused:
        ask(node, model, "word " * 1200, stream=stream)
    assert refused.value.code == "context_length_exceeded"
    assert f"potluck load {model} --context 1792" in refused.value.message


def test_an_unknown_model_is_not_downloaded(node):
    with pytest.raises(openai.NotFoundError, match="potluck pull nobody/nothing"):
        ask(node, "nobody/nothing")
    with pytest.raises(openai.NotFoundError, match=r"It has: .*135M"):
        ask(node, "gpt-4o")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (b'{"model": "x", ', "Invalid JSON"),
        (b"\xff\xfe", "Invalid JSON"),
        (b"[" * 100_000, "nested"),
        (b"[]", "JSON object"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "only text"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "Invalid JSON"),
        ({"temperature": float("nan")}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": 129}, "128"),
        ({"tools": [{"type": "function"}]}, "tools.0.function"),
    ],
    ids=range(11),
)
def test_a_malformed_request_is_named_and_the_cluster_serves_on(node, model, change, named):
    good = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    body = change if isinstance(change, bytes) else json.dumps(good | change)
    response = node.http.post("/v1/chat/completions", content=body)
    assert response.status_code == 400 and named in response.json()["error"]["message"]
    assert node.http.post("/v1/chat/completions", json=good).status_code == 200


def test_an_oversized_body_and_a_foreign_web_page_are_refused(node):
    assert node.http.post("/v1/chat/completions", content=b" " * (33 << 20)).status_code == 413
    for header in ({"Origin": "https://example.com"}, {"Host": "example.com"}, {"Origin": "null"}):
        assert node.http.get("/v1/cluster", headers=header).status_code == 403


def test_run_prints_the_answer_alone_and_reads_piped_input(node, model, whole):
    options = ("--temperature", 0, "--max-tokens", LENGTH)
    expected = whole(PROMPTS[1])[0] + "\n"
    assert node.cli("run", model, PROMPTS[1], *options).stdout == expected
    assert node.cli("run", model, *options, input=f"\ufeff{PROMPTS[1]}\r\n").stdout == expected


def test_bench_shows_where_the_time_goes_and_writes_a_timeline(node, model, tmp_path):
    trace = tmp_path / "trace.json"
    report = succeed(
        node, "bench", model, "--max-tokens", 8, "--prompt-tokens", 60, "--trace", trace
    )
    assert report["completion_tokens"] == 8 and len(report["lap_ms"]) == 7
    assert report["lap_ms"]["layers 7-20 on b cpu"] > 0
    assert report["predicted_ms"].keys() == report["lap_ms"].keys()
    spans = [e for e in json.loads(trace.read_text())["traceEvents"] if e["ph"] == "X"]
    assert {span["tid"] for span in spans} == {1, 2, 3}
