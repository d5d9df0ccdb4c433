"""How three real nodes load their stages, and what they make of each kind of model."""

import hashlib
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import numpy as np
import psutil
import pytest

from potluck.core.shape import EMBEDDING_MATRIX, TINY_TENSOR_BYTES
from tests.engine.chain import Chain, vocabulary_of
from tests.product.asking import ask, endless, eventually, load, placements, refusal, say
from tests.support import real_models
from tests.support.hub import StandInHub
from tests.support.network import Network
from tests.support.nodes import Nodes
from tests.support.random_drafters import random_drafter
from tests.support.random_models import random_model
from tests.support.reference import Reference

ABC = ["a", "b", "c"]


@pytest.fixture(scope="module")
def hub():
    with StandInHub() as started:
        yield started


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, hub):
    env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": tmp_path_factory.mktemp("hub")}
    with Nodes(tmp_path_factory.mktemp("nodes")) as nodes:
        for name in ABC:
            own = env | {"TMPDIR": tmp_path_factory.mktemp("temporary")}
            nodes.start(name, env=own, flags=["--no-standby"])
        yield nodes


@pytest.fixture
def three(cluster):
    """All three are up, and hold no stage."""
    for node in cluster.all:
        if node.process.poll() is not None:
            node.restart()
    cluster.wait_ready()
    for http in (node.http for node in cluster.all):
        eventually(lambda http=http: len(http.get("/v1/cluster").json()["links"]) == 6)
    yield cluster
    unload_all(cluster)


def unload_all(nodes):
    a = nodes.all[0]
    for model in {placement["model"] for placement in placements(a)}:
        a.http.post("/v1/cluster/unload", json={"model": model}).raise_for_status()
    eventually(lambda: not any(node.children() for node in nodes.all))


def publish(hub, folder, repo, variant, **options):
    path = folder / repo / "model-F32.gguf"
    path.parent.mkdir(parents=True)
    random_model(path, variant, **options)
    hub.publish(repo, path.parent)
    return path


def test_a_damaged_stored_tensor_is_fetched_again_during_the_load(three, hub, tmp_path):
    a, b, c = three.all
    publish(hub, tmp_path, "org/damaged", "gemma4", layers=6, tied=False)
    publish(hub, tmp_path, "org/draft", "llama", layers=1)

    def loaded_text():
        """A stage that died of the damage would have come back in another placement."""
        options = {"split": ["a=2", "b=2", "c"], "draft": "org/draft", "context": 256}
        loads_before = a.log().count("is loading on")
        load(a, "org/damaged", **options)
        assert a.log().count("is loading on") == loads_before + 1
        text = say(a, "org/damaged", extra={"ignore_eos": True})
        unload_all(three)
        return text

    def stored(node, tensor):
        (path,) = node.home.rglob(hashlib.sha256(tensor.encode()).hexdigest()[:32])
        return path

    expected = loaded_text()
    tiny = stored(b, "blk.2.layer_output_scale.weight")
    assert tiny.stat().st_size < TINY_TENSOR_BYTES
    drafts = stored(c, "blk.0.ffn_up.weight")
    model = stored(c, "blk.5.ffn_up.weight").parent
    matrix = model / hashlib.sha256(EMBEDDING_MATRIX.encode()).hexdigest()[:32]
    # A stage that finds damage has all of its tensors checked, so each gets one at a time.
    for paths in ([stored(a, "blk.1.ffn_down.weight"), tiny, matrix], [drafts]):
        sound = [path.read_bytes() for path in paths]
        for path, data in zip(paths, sound, strict=True):
            path.write_bytes(b"rot!" + data[4:])
        hub.sent.clear()
        assert loaded_text() == expected
        assert [path.read_bytes() for path in paths] == sound
        assert hub.sent_bytes < sum(map(len, sound))


def written_bytes(nodes):
    """To files and pipes alike. A child that has ended counts with its parent."""
    processes = [p for n in nodes.all for p in (psutil.Process(n.process.pid), *n.children())]
    return sum(process.io_counters().write_chars for process in processes)


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's accounting of writes")
def test_a_load_writes_no_second_copy_and_leaves_no_temporary_file(three, hub, tmp_path):
    path = publish(hub, tmp_path, "org/large", "llama", layers=6, width=256, feed_forward=2048)
    for model, copies in (("org/large", 1), (path, 0)):
        before = written_bytes(three)
        load(three.all[0], model, split=ABC, context=256)
        assert (written_bytes(three) - before) / path.stat().st_size == pytest.approx(
            copies, abs=0.05
        )
        assert not [file for n in three.all for file in Path(n.env["TMPDIR"]).iterdir()]


@pytest.mark.parametrize("variant", ["gemma3", "qwen35", "gpt-oss"])
def test_sliding_and_recurrent_models_are_split_batched_and_cached(three, tmp_path, variant):
    a, path = three.all[0], str(tmp_path / "model.gguf")
    random_model(path, variant, layers=8)
    start = "The quick brown fox jumps over the lazy dog. " * 3
    prompts = [start + ending for ending in ("Why?", "And then what happened?", "Where to?")]
    options = {"max_tokens": 16, "extra": {"ignore_eos": True}}
    load(a, path, split=["a"], speculate=False)
    uncached = {"max_tokens": 16, "extra": {"ignore_eos": True, "cache_prompt": False}}
    expected = [say(a, path, prompt, **uncached) for prompt in prompts]
    assert len(set(expected)) > 1

    load(a, path, split=["a", "b"])
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda prompt: say(a, path, prompt, **options), prompts)) == expected
    say(a, path, prompts[0], **options)  # Three at once leave a recurrent model no checkpoints.
    again = ask(a, path, prompts[0], **options)
    assert again.choices[0].message.content == expected[0]
    assert again.usage.prompt_tokens_details.cached_tokens >= again.usage.prompt_tokens - 8


@pytest.mark.parametrize("draft", ["itself", "small", "foreign", "mtp", "eagle3", "dspark"])
def test_every_kind_of_drafter_leaves_the_text_as_it_was(three, tmp_path, draft):
    a, path = three.all[0], str(tmp_path / "model.gguf")
    sizes = {"layers": 6, "width": 256, "feed_forward": 1024}
    random_model(path, "qwen35", **sizes)
    small = path if draft == "itself" else str(tmp_path / "draft.gguf")
    if draft in ("small", "foreign"):
        random_model(small, "qwen35", vocabulary=384 if draft == "small" else 600)
    elif draft != "itself":
        random_drafter(tmp_path / "draft.gguf", draft, "qwen35", **sizes)
    # Among so few letters, any drafter is often right, and often wrong.
    options = {"max_tokens": 150, "logit_bias": {"261": 100, "262": 100}, "seed": 1}
    load(a, path, split=ABC, speculate=False)
    expected = say(a, path, temperature=2, **options)
    assert len(set(expected)) == 2
    if draft == "small":
        assert f"Draftmodel:{small}" in "".join(
            a.cli("plan", path, "--draft", small).stdout.split()
        )
    (placement,) = load(a, path, split=ABC, draft=small)
    assert placement["draft"] == small
    response = ask(a, path, temperature=2, extra={"trace": True}, **options)
    assert response.choices[0].message.content == expected
    trace = response.trace
    assert 0 < trace["guesses_accepted"] < trace["guesses_sent"] and trace["drafting_s"] > 0
    assert placements(a)[0]["draft"] == small, "The drafter failed."


def test_a_drafter_is_found_beside_its_model_and_fits_no_other(three, hub, tmp_path, tiny):
    a, folder = three.all[0], tmp_path / "repo"
    folder.mkdir()
    random_model(folder / "Chat-F32.gguf", "qwen3", layers=6, width=512, feed_forward=4096)
    random_drafter(folder / "eagle3-Chat-F32.gguf", "eagle3", width=512)
    hub.publish("org/beside", folder)
    local = str(folder / "eagle3-Chat-F32.gguf")
    for model, draft in (
        ("org/beside", "org/beside:EAGLE3-CHAT-F32"),
        (folder / "Chat-F32.gguf", local),
    ):
        assert load(a, model, split=ABC, context=512)[0]["draft"] == draft
        assert say(a, str(model), extra={"ignore_eos": True}) is not None
        assert placements(a)[0]["draft"] == draft, "The drafter failed."
        unload_all(three)
    assert "only drafts tokens" in refusal(a, "load", local)
    assert "for another model" in refusal(a, "load", tiny, "--draft", local)
    random_model(other := tmp_path / "other.gguf", "qwen2", layers=6, width=512)
    assert "doesn't give a qwen2 model's hidden states" in refusal(
        a, "load", other, "--draft", local
    )

    # A drafter that libllama refuses stops only a load that names it.
    random_drafter(
        folder / "eagle3-Chat-F32.gguf", "eagle3", width=512, keys={"feed_forward_length": 7}
    )
    assert "can't load" in refusal(a, "load", folder / "Chat-F32.gguf", "--draft", local)
    load(a, folder / "Chat-F32.gguf", split=ABC, context=512)
    say(a, str(folder / "Chat-F32.gguf"))
    eventually(lambda: placements(a)[0]["draft"] is None)


def test_tokens_pass_a_node_by_on_a_fast_link(three, tiny):
    a, b, _ = three.all
    load(a, tiny, split=["b", "a"], speculate=False)
    stream, node = endless(a, tiny), psutil.Process(b.process.pid)
    (stage,) = (child for child in b.children() if child.cmdline()[-1] == "potluck.stage")
    eventually(lambda: [each.status for each in stage.net_connections()] == ["ESTABLISHED"] * 2)
    node.suspend()
    try:
        before_s = stage.cpu_times().user
        eventually(lambda: stage.cpu_times().user > before_s + 0.05, timeout_s=3)
    finally:
        node.resume()
        stream.close()


def test_a_hybrid_models_streams_outlive_a_node_and_are_cached_after(three, tmp_path):
    (a, b, _), path = three.all, str(tmp_path / "model.gguf")
    random_model(path, "qwen35", layers=6, width=512, feed_forward=2048)
    # Among these few letters, each token of the three responses wins by 0.02 logits or more.
    letters = {str(token): 100 for token in range(261, 265)}
    prompts = ["Who is it?", "And then what happened?", "How many?"]
    options = {"max_tokens": 40, "logit_bias": letters}
    (before,) = load(a, path, split=ABC, context=512)
    expected = [say(a, path, each, extra={"cache_prompt": False}, **options) for each in prompts]
    assert len(set(expected)) == 3
    all_decoding = Barrier(3, action=b.kill, timeout=120)

    def interrupted(prompt):
        parts, streaming = [], {"stream": True, "stream_options": {"include_usage": True}}
        for chunk in ask(a, path, prompt, extra={"trace": True}, **streaming, **options):
            parts.append("".join(choice.delta.content or "" for choice in chunk.choices))
            if len(parts) == 3:
                all_decoding.wait()
        assert chunk.trace["placement"] != before["id"], "The stream was over before the fault."
        return "".join(parts)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(interrupted, prompts)) == expected
    say(a, path, prompts[1], **options)
    again = ask(a, path, prompts[1], **options)
    assert again.choices[0].message.content == expected[1]
    assert again.usage.prompt_tokens_details.cached_tokens >= again.usage.prompt_tokens - 8


def test_several_tensors_cross_a_cut_exactly_in_f32_and_closely_in_bf16(three, tmp_path):
    a, path, prompt = three.all[0], tmp_path / "model.gguf", [5, 60, 300, 7]
    random_model(path, "gemma4-small", layers=9)
    with Chain(path, (2,)) as chain, Reference(path, threads=1) as whole:
        rows = [chain.model.embedded(prompt)]
        assert len(chain.stages[0].forward([0] * 4, range(4), prompt, [], rows)) > 1
        logits = whole.logits(prompt).astype(float)

    def logprob(split, activations):
        load(a, path, split=split, activations=activations, context=256)
        return complete(a, path, prompt, max_tokens=1, logprobs=1)["logprobs"]["token_logprobs"][0]

    alone = logprob(["a"], "f32")
    assert alone == pytest.approx(logits.max() - np.logaddexp.reduce(logits), abs=1e-3)
    assert logprob(["a=2", "b=2", "c"], "f32") == alone
    assert 0 < abs(logprob(["a=2", "b=2", "c"], "bf16") - alone) < 0.1


def complete(node, model, prompt, **options):
    body = {"model": str(model), "prompt": prompt, "temperature": 0, **options}
    (choice,) = node.http.post("/v1/completions", json=body).raise_for_status().json()["choices"]
    return choice


@pytest.mark.parametrize("repository", [real_models.GRANITE_MOE, real_models.GRANITE_4])
def test_real_weights_on_three_nodes_give_the_whole_models_text(three, repository):
    a, path = three.all[0], real_models.gguf_path(repository, "Q8_0")
    vocabulary = vocabulary_of(path)
    prompt = vocabulary.tokenize("The capital of France is", True)
    with Reference(path, threads=1) as whole:
        logits = np.array(list(whole.greedy_logits(prompt, 12)), float)
    expected = b"".join(map(vocabulary.piece, logits.argmax(1).tolist())).decode()
    (placement,) = load(a, path, split=ABC, context=256, speculate=False)
    assert [stage["node"] for stage in placement["stages"]] == ABC
    choice = complete(a, path, prompt, max_tokens=12, logprobs=1)
    assert choice["text"] == expected and "Paris" in expected
    logprobs = logits.max(1) - np.logaddexp.reduce(logits, axis=1)
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(logprobs, abs=1e-4)


@pytest.mark.netns
@pytest.mark.skipif(not Network.available(), reason="Needs root on Linux.")
def test_runner_ups_on_long_links_leave_the_text_as_it_was(tmp_path):
    path, small = str(tmp_path / "model.gguf"), str(tmp_path / "draft.gguf")
    random_model(path, layers=6, width=256, feed_forward=1024)
    random_model(small)
    letters = dict.fromkeys(map(str, range(261, 267)), 100)
    options = {"max_tokens": 120, "logit_bias": letters, "seed": 1, "temperature": 1}
    with Network(2) as net, Nodes(tmp_path / "nodes") as nodes:
        a, _ = (nodes.start(name, host=host) for name, host in zip("ab", net.hosts, strict=True))
        nodes.wait_ready()
        load(a, path, split=["a", "b"], speculate=False)
        expected = say(a, path, **options)
        load(a, path, split=["a", "b"], draft=small)
        net.set_delay(30)
        response = ask(a, path, extra={"trace": True}, **options)
    assert response.choices[0].message.content == expected
    assert response.trace["runner_ups_accepted"] > 2
