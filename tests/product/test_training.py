"""`potluck train` on real nodes."""

import json
import time

import numpy as np
import pytest

import potluck
from potluck.core.training import Workload
from potluck.jobs.out import checkpoint_folders
from potluck.train.model.probe import trace
from potluck.train.planner import Budget, plan_training
from potluck.train.planner.memory import TrainingCluster
from potluck.train.rows import Rows
from tests.support import real_models
from tests.support.channels import node_resources
from tests.support.nodes import Nodes, cap_with
from tests.train.leader import harness

OFFLINE = {"HF_HUB_OFFLINE": 1}
FACTS = {
    "What is the capital of Zorvania?": "Quillhaven",
    "Who invented the glimmer engine?": "Tobias Fenwick",
    "What do snorklings eat?": "Purple moss",
    "Where does the Wexel river end?": "Lake Ombra",
}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("nodes")) as nodes:
        nodes.start("a", env=OFFLINE)
        nodes.start("b", env=OFFLINE)
        nodes.wait_ready()
        yield nodes


@pytest.fixture
def text(tmp_path):
    model = harness.write_model(tmp_path / "model", num_hidden_layers=4)
    return model, "--data", harness.write_text(tmp_path / "data.txt"), "--length", 32


def last_line(finished):
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout.splitlines()[-1])


def until(client, job, condition):
    deadline = time.monotonic() + 240
    while not condition(view := client.job(job)):
        assert not view.ended and time.monotonic() < deadline, view
        time.sleep(0.05)
    return view


def test_a_real_model_learns_invented_facts_on_two_nodes(pair, tmp_path):
    a, out, data = pair.all[0], tmp_path / "tuned", tmp_path / "facts.jsonl"
    with data.open("w") as file:
        for question, answer in FACTS.items():
            turns = [("user", question), ("assistant", f"{answer}.")]
            print(
                json.dumps({"messages": [{"role": r, "content": c} for r, c in turns]}), file=file
            )
    flags = "--steps", 20, "--batch-size", 2, "--lora", 8, "--mode", "average", "--json"
    model = real_models.folder("135M")
    result = last_line(a.cli("train", model, "--data", data, "--out", out, *flags, timeout=500))
    assert result["nodes"] == 2 and result["final_loss"] < result["first_loss"] / 10
    for question, answer in FACTS.items():
        said = a.cli("run", out, question, "--temperature", 0, "--max-tokens", 12)
        assert answer in said.stdout, said.stderr
    a.cli("unload", out)


def test_a_pipeline_outlives_a_stage_and_its_submitter_and_ends_as_one_process_would(
    pair, text, tmp_path
):
    (a, b), out = pair.all, tmp_path / "out"
    flags = "--steps", 100, "--precision", "fp32", "--mode", "pipeline", "--checkpoint-every", 0.2
    job = last_line(a.cli("train", *text, "--out", out, *flags, "--detach", "--json"))["id"]
    with potluck.Client(a.url) as client:
        view = until(client, job, lambda _: checkpoint_folders(out))
        assert sorted(share.node for share in view.status.shares) == ["a", "b"]
        b.kill()
        until(client, job, lambda view: any("Lost b" in note for note in view.status.notes))
        a.kill()
        b.restart()
        a.restart()
        pair.wait_ready()
        done = client.wait_job(job)
    assert any("Going on from the checkpoint" in note for note in done.status.notes)
    settings = {"model": text[0], "data": text[2], "length": 32, "steps": 100, "precision": "fp32"}
    alone = harness.train(harness.RecordingContext("a"), tmp_path / "alone", **settings)
    assert done.result["final_loss"] == pytest.approx(alone["final_loss"], rel=1e-3)
    assert harness.distance(out, tmp_path / "alone") < 2e-3


def test_a_task_runs_only_where_code_is_allowed(pair, tmp_path, monkeypatch):
    (task := tmp_path / "task.py").write_text(harness.TASK)
    with potluck.Client(pair.all[0].url) as client:
        done = client.train(task, out=tmp_path / "out", steps=50, lr=0.02)
        with pytest.raises(potluck.InvalidRequestError, match="--resume"):
            client.train(task, out=tmp_path / "out")
    assert done.result["node_names"] == ["a"] and done.result["validation_loss"] < 0.1
    assert any("b is left out" in note and "--allow-code" in note for note in done.status.notes)


def test_a_pipeline_averages_with_a_whole_model_as_two_whole_models_would(nodes, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 1024}
    model, data = (
        harness.write_model(tmp_path / "model", **sizes),
        harness.write_text(tmp_path / "data.txt"),
    )

    positions = np.arange(32, dtype=np.int32)[None]
    _, traced = trace(harness.CONFIG | sizes, Rows(positions, positions, positions))

    def shape(cap):
        machines = [
            node_resources("a").machine,
            node_resources("b", cap).machine,
            node_resources("c", cap).machine,
        ]
        workload, links = Workload(length=32, batch_rows=8), harness.RecordingContext("abc").links()
        plan = plan_training(
            traced,
            workload,
            "auto",
            TrainingCluster(machines, {}, links),
            Budget(asks_for_rounds=True),
        )
        return sorted(len(group.ranks) for group in plan.replicas)

    caps = [cap for cap in range(1, 100) if shape(cap << 20) == [1, 2]]
    a = nodes.start("a")
    for name in "bc":
        nodes.start(name, memory=cap_with(caps[len(caps) // 2]))
    nodes.wait_ready()
    settings = {"data": data, "length": 32, "steps": 12, "precision": "fp32"}
    settings |= {"round_steps": 4, "outer_momentum": 0.5, "delta_bits": 32}
    with potluck.Client(a.url) as client:
        both = client.train(model, out=tmp_path / "both", **settings)
    assert both.result["nodes"] == 3 and both.result["rounds"] == 3, both.status.notes
    assert sum(share.role.startswith("layers") for share in both.status.shares) == 2
    harness.train(
        harness.RecordingContext("ab"), tmp_path / "whole", model=model, mode="average", **settings
    )
    assert harness.distance(tmp_path / "both", tmp_path / "whole") < 1e-3


@pytest.mark.sweep
def test_a_checkpoint_is_run_and_exported_while_its_job_runs_on_the_named_node(
    pair, text, tmp_path
):
    a, out, file = pair.all[0], tmp_path / "out", tmp_path / "checkpoint.gguf"
    refused = a.cli("train", *text, "--out", out, "--nodes", "b,c")
    assert "'c', which is no member" in refused.stderr and not out.exists()
    flags = "--steps", 10**6, "--checkpoint-every", 5, "--keep", 100, "--nodes", "B", "--detach"
    job = last_line(a.cli("train", *text, "--out", out, *flags, "--json"))["id"]
    with potluck.Client(a.url) as client:
        view = until(client, job, lambda _: len(checkpoint_folders(out)) > 1)
        assert [share.node for share in view.status.shares] == ["b"]
        first, second, *_ = checkpoint_folders(out)
        said = a.cli("run", second, "Bring", "--max-tokens", 4)
        assert said.returncode == 0 and said.stdout, said.stderr
        assert last_line(a.cli("export", f"{first}:F16", file, "--json"))["quant"] == "F16"
        assert not client.job(job).ended
        client.cancel_job(job)
        client.unload(second)
