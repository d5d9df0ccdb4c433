"""Real nodes on a real GPU, with random weights, so that nothing has to be downloaded."""

from contextlib import closing

import numpy as np
import pytest

import potluck
from potluck.engine import devices
from tests.engine.chain import vocabulary_of
from tests.engine.child import in_child
from tests.product.asking import ask, client, eventually, load, placements, succeed
from tests.product.test_evolution import TASK
from tests.product.test_recovery import stage_of, stages_of
from tests.support.embedding_models import encoder_of, random_embedder
from tests.support.nodes import Nodes
from tests.support.random_models import random_model
from tests.support.reference import Reference

pytestmark = pytest.mark.gpu

SIZES = {"layers": 8, "width": 256, "feed_forward": 512, "vocabulary": 4000, "quant": "F16"}
PROMPT = "the quick brown fox jumps over the lazy dog " * 20
ROUNDING = 0.1  # In logits, between a GPU's kernels and the CPU's.


def gpu_names():
    return [device.name for device in devices.detect_devices().devices[1:]]


@pytest.fixture(scope="module")
def gpu():
    return next(iter(in_child(gpu_names)), None) or pytest.skip("libllama sees no GPU")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, gpu):
    with Nodes(tmp_path_factory.mktemp("nodes")) as nodes:
        for name in "abc":
            nodes.start(name, flags=["--no-standby"], env={"NODE": name, "HF_HUB_OFFLINE": 1})
        nodes.wait_ready(timeout_s=300)
        yield nodes


@pytest.fixture
def a(cluster):
    yield (node := cluster.all[0])
    for model in {placement["model"] for placement in placements(node)}:
        succeed(node, "unload", model)
    eventually(lambda: not any(map(stages_of, cluster.all)))


def shortfalls(node, path, count, fault=None):
    """How far below the best logit of the whole model on the CPU each sampled token's lies."""
    vocabulary = vocabulary_of(path)
    names = {vocabulary.piece(token): token for token in range(4, vocabulary.size)}
    text = f"<|im_start|>user\n{PROMPT}<|im_end|>\n<|im_start|>assistant\n"
    prompt = vocabulary.tokenize(text, False)
    # A byte's token can't be told from a letter's by its text, so bytes are kept out.
    bias = dict.fromkeys(map(str, range(260)), -100)
    options = {"max_tokens": count, "logprobs": True, "logit_bias": bias, "stream": True}
    tokens = []
    for chunk in ask(node, str(path), PROMPT, **options):
        if logprobs := chunk.choices[0].logprobs:
            tokens += [names[bytes(each.bytes)] for each in logprobs.content]
        if fault and tokens:
            fault = fault()
    assert len(tokens) == count
    found = []
    with Reference(path, context=2048) as reference:
        logits = reference.logits(prompt)
        for position, token in enumerate(tokens, len(prompt)):
            found.append(logits[260:].max() - logits[token])
            logits = reference.logits([token], position)
    return found


def test_the_doctor_checks_the_gpu(a, gpu):
    done = a.cli("doctor")
    assert done.returncode == 0, done.stdout + done.stderr
    assert gpu in done.stdout and "supports every GPU here" in " ".join(done.stdout.split())


@pytest.mark.parametrize("variant", ["llama", "gemma3", "qwen35"])
def test_gpus_and_a_cpu_in_one_ring_sample_the_whole_models_tokens(a, gpu, tmp_path, variant):
    random_model(path := tmp_path / "model.gguf", variant, **SIZES)
    load(a, path, split=[f"a:{gpu}=3", "b:cpu=2", f"c:{gpu}"], context=2048)
    assert max(shortfalls(a, path, 64)) < ROUNDING


def test_the_gpu_drafts_for_a_cpu(a, gpu, tmp_path):
    random_model(path := tmp_path / "model.gguf", **SIZES | {"width": 1024, "heads": 8})
    options = {"split": ["b:cpu", "a:cpu"], "context": 2048, "prompt_tokens": 8}
    (placement,) = load(a, path, draft=str(path), **options)
    assert placement["stages"][-1]["draft_device"] == gpu
    assert max(shortfalls(a, path, 64)) < ROUNDING
    assert placements(a)[0]["draft"], "The drafter failed."


def test_an_answer_outlives_a_gpu_stage(a, cluster, gpu, tmp_path):
    random_model(path := tmp_path / "model.gguf", **SIZES)
    (before,) = load(a, path, split=[f"b:{gpu}", f"c:{gpu}"], context=2048)
    victim = stage_of(cluster.all[1])
    assert max(shortfalls(a, path, 1000, victim.kill)) < ROUNDING
    assert before["id"] not in [placement["id"] for placement in placements(a)]


def test_a_large_model_goes_to_the_gpu_unasked_and_keeps_to_its_plan(a, cluster, gpu, tmp_path):
    sizes = {"layers": 16, "width": 2048, "heads": 16, "kv_heads": 8, "feed_forward": 8192}
    random_model(path := tmp_path / "model.gguf", quant="Q8_0", vocabulary=150_000, **sizes)
    (placement,) = load(a, path, context=4096)
    (stage,) = placement["stages"]
    assert stage["device"] == gpu
    ask(a, str(path), PROMPT * 4, max_tokens=64, extra={"ignore_eos": True})
    holder = next(node for node in cluster.all if node.name == stage["node"])
    (view,) = (n for n in a.http.get("/v1/cluster").json()["nodes"] if n["name"] == holder.name)
    planned = {device["pool"]: device["planned_bytes"] for device in view["devices"]}
    assert stage_of(holder).memory_info().rss <= planned["ram"]
    path.unlink()


def test_embeddings_equal_the_cpus(a, gpu, tmp_path):
    random_embedder(path := tmp_path / "model.gguf", "qwen3", 3, **SIZES | {"quant": "F32"})
    load(a, path, split=[f"a:{gpu}"], context=1024)
    (found,) = client(a).embeddings.create(model=str(path), input=PROMPT).data
    with closing(encoder_of(path, 1024)) as encoder:
        (expected,) = encoder.embed([encoder.vocabulary.tokenize(PROMPT, True)])
    assert np.linalg.norm(found.embedding - expected) < 0.02


@pytest.fixture(scope="module")
def torch_gpu(gpu):
    torch = pytest.importorskip("torch")
    return gpu if torch.accelerator.is_available() else pytest.skip("PyTorch sees no GPU")


@pytest.fixture(scope="module")
def harness(torch_gpu):
    """It imports PyTorch, which the tests above do without."""
    return pytest.importorskip("tests.train.leader.harness")


@pytest.fixture(scope="module")
def trainers(tmp_path_factory, torch_gpu):
    """Two nodes that offer only the GPU."""
    with Nodes(tmp_path_factory.mktemp("nodes")) as nodes:
        for name in "ab":
            flags = ["--device", torch_gpu, "--allow-code"]
            nodes.start(name, flags=flags, env={"NODE": name, "HF_HUB_OFFLINE": 1})
        nodes.wait_ready(timeout_s=300)
        with potluck.Client(nodes.all[0].url) as started:
            yield started


@pytest.mark.parametrize(
    ("mode", "precision", "tolerance"),
    [("pipeline", "fp32", 0.001), ("pipeline", "bf16", 0.1), ("average", "fp32", 0.001)],
)
def test_training_ends_as_it_does_on_cpus(
    trainers, harness, gpu, tmp_path, mode, precision, tolerance
):
    settings = {
        "model": harness.write_model(tmp_path / "model", num_hidden_layers=4),
        "data": harness.write_text(tmp_path / "data.txt"),
        "mode": mode,
        "length": 32,
        "steps": 24,
    } | ({"round_steps": 4, "delta_bits": 32} if mode == "average" else {})
    done = trainers.train(out=tmp_path / "gpus", precision=precision, **settings)
    assert [share.device for share in done.status.shares] == [gpu, gpu]
    context = harness.RecordingContext("ab")
    expected = harness.train(context, tmp_path / "cpus", precision="fp32", **settings)
    assert done.result["final_loss"] == pytest.approx(expected["final_loss"], rel=tolerance)


def test_an_adapter_and_a_task_train(trainers, harness, tmp_path):
    model = harness.write_model(tmp_path / "model")
    text = {"data": harness.write_text(tmp_path / "data.txt"), "length": 32}
    trainers.train(model, out=tmp_path / "base", steps=2, **text)
    tuned = trainers.train(tmp_path / "base", out=tmp_path / "lora", lora=8, lr=0.01, **text)
    assert tuned.result["final_loss"] < tuned.result["first_loss"] - 0.1
    (task := tmp_path / "task.py").write_text(harness.TASK)
    done = trainers.train(task, out=tmp_path / "task", steps=50, lr=0.02)
    assert done.result["validation_loss"] < 0.1


def test_evolution_scores_on_the_gpu(trainers, gpu, tmp_path):
    moved = TASK.replace(
        "    return -(model", "    x = x.to(model[0].weight.device)\n    return -(model"
    )
    (task := tmp_path / "task.py").write_text(moved)
    done = trainers.evolve(task, out=tmp_path / "out", generations=30, population=16, seed=3)
    assert {share.device for share in done.status.shares} == {gpu}
    assert done.result["best_fitness"] > done.result["first_fitness"] / 5
