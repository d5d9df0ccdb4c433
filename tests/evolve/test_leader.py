"""What a job gives, and that nothing but its task and settings decides that."""

import json
import runpy

import pytest
import safetensors.torch
import torch

from potluck import DoesNotFitError, InvalidRequestError
from potluck.core.errors import CancelledError
from potluck.core.units import MIB
from potluck.evolve.worker import Watchdog
from tests.evolve.harness import LINE, evolve, resources
from tests.support.channels import node_resources

WIDTHS = f"""{LINE}
def genome(seed):
    return {{"width": 1 + seed % 2, "bias": 0.0}}

def mutate(genome, seed):
    genome["bias"] += (seed % 201 - 100) / 100
    return genome

plain = build

def build(genome):
    model = plain(genome["width"])
    model[1].bias.data.fill_(genome["bias"])
    return model
"""
METHODS = {"es": LINE, "ga": f"{LINE}SETTINGS = {{'method': 'ga', 'parents': 3}}", "own": WIDTHS}
each_method = pytest.mark.parametrize("task", METHODS.values(), ids=METHODS)


@each_method
def test_five_nodes_that_come_and_go_give_one_node_s_result(tmp_path, task):
    def churn(context, status):
        if status.step >= 2 and "b" in [each.machine.id for each in context.nodes]:
            context.lose("b")
            context.nodes.append(node_resources("f", threads=2))

    alone = evolve(tmp_path / "1", task, generations=40)
    five = evolve(tmp_path / "5", task, "abcde", generations=40, on_status=churn)
    assert five.saved == alone.saved and five.status.curves == alone.status.curves
    assert five.best_fitness > five.first_fitness and five.failed_candidates == 0
    assert (alone.nodes, five.node_names) == (1, list("abcdef")) and "b is lost" in five.notes
    assert sum(share.done for share in five.status.shares) == 40 * 11 + 1
    assert evolve(tmp_path / "other", task, generations=40, seed=1).saved != alone.saved


@each_method
def test_resumed_equals_uninterrupted_whether_cancelled_or_finished(tmp_path, task):
    def cancel(context, status):
        context.stopping = status.step >= 2

    whole = evolve(tmp_path / "whole", task, generations=20, seed=5)
    with pytest.raises(CancelledError):
        evolve(tmp_path, task, generations=12, seed=5, on_status=cancel)
    assert "Resuming at" in evolve(tmp_path, task, "ab", resume=True, generations=None).notes
    resumed = evolve(tmp_path, task, resume=True, generations=20, population=None)
    assert "generation 12" in resumed.notes
    assert resumed.saved == whole.saved and resumed.status.curves == whole.status.curves
    assert resumed.first_fitness == whole.first_fitness


def test_resuming_refuses_another_seed_or_model_and_loses_nothing(tmp_path):
    first = evolve(tmp_path)
    with pytest.raises(InvalidRequestError, match="began with --seed 0"):
        evolve(tmp_path, resume=True, seed=1)
    with pytest.raises(InvalidRequestError, match="other parameters"):
        evolve(tmp_path, LINE.replace("width=1", "width=2"), resume=True)
    assert evolve(tmp_path, resume=True).saved == first.saved


def test_resuming_follows_an_edited_task(tmp_path):
    first = evolve(tmp_path, f"{LINE}SETTINGS = {{'generations': 4}}", generations=None)
    edited = f"{LINE}SETTINGS = {{'generations': 8}}".replace("-error(model)", "-error(model) - 99")
    done = evolve(tmp_path, edited, resume=True, generations=None, parents=2)
    assert done.generations == 8 and done.best_fitness < -99 and done.saved != first.saved
    assert "have changed since" in done.notes and "no use for --parents" in done.notes


@each_method
def test_the_result_loads_and_has_the_best_fitness(tmp_path, task):
    done = evolve(tmp_path, task)
    functions = runpy.run_path(str(tmp_path / "task.py"))
    model = functions["build"](*[json.loads(done.saved["genome.json"])] if task == WIDTHS else [])
    model.load_state_dict(safetensors.torch.load(done.saved["model.safetensors"]))
    assert functions["fitness"](model, 0).item() == done.best_fitness


@pytest.mark.parametrize("method", ["es", "ga"])
def test_the_defaults_improve_a_small_network_clearly(tmp_path, method):
    task = LINE.replace("width=1", "width=16").replace("time.sleep(0.001)", "")
    done = evolve(tmp_path, task, method=method, generations=25, population=None)
    assert done.best_fitness > done.first_fitness / 10


def test_the_target_ends_the_job(tmp_path):
    curve = evolve(tmp_path / "whole").status.curves["fitness"]
    done = evolve(tmp_path, target=curve[3][1], generations=1000)
    assert (done.generations, done.best_fitness) == curve[3]


def test_frozen_tied_and_half_precision_weights_and_buffers(tmp_path):
    task = f"""{LINE}
plain = build

def build():
    model = plain()
    model[0].requires_grad_(False)
    model[0].tied = model[1].weight
    model[0].extra = torch.nn.Parameter(torch.zeros(3, dtype=torch.bfloat16))
    model.register_buffer("calls", torch.zeros(()))
    return model

def fitness(model, seed):
    model.calls += 1
    assert model.calls == 1 and not model.training
    return -error(model) + model[0].extra.sum()
"""
    done = evolve(tmp_path, task, "ab")
    before = runpy.run_path(str(tmp_path / "task.py"))["build"]().state_dict()
    after = safetensors.torch.load(done.saved["model.safetensors"])
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"0.tied", "0.extra", "1.weight", "1.bias"} and not done.failed_candidates
    assert after["0.extra"].dtype == torch.bfloat16


def test_a_node_that_builds_other_weights_is_given_the_submitter_s(tmp_path):
    task = f"""{LINE}
plain = build

def build():
    model = plain()
    model[0].requires_grad_(False)
    model.register_buffer("shift", torch.zeros(()))
    for tensor in model.state_dict().values():
        tensor += node == "b"
    return model

def fitness(model, seed):
    return model.shift - error(model)
"""
    pair = evolve(tmp_path / "2", task, "ab")
    assert pair.saved == evolve(tmp_path / "1", task).saved and pair.nodes == 2
    assert "b built other weights" in pair.notes and "drifted" not in pair.notes


@pytest.mark.parametrize("method", ["es", "ga"])
def test_bytes_a_generation_do_not_grow_with_the_model(tmp_path, method):
    def sent(width, generations):
        task = LINE.replace("width=1", f"width={width}")
        done = evolve(tmp_path, task, "ab", method=method, generations=generations)
        return done.sent_bytes

    assert (sent(20_000, 22) - sent(20_000, 2)) / 20 < 2000  # Its weights take 320,000.


def test_each_core_gets_an_evaluator_as_far_as_memory_goes(tmp_path, monkeypatch):
    monkeypatch.setattr(Watchdog, "_ram", lambda _: 100 * MIB)
    monkeypatch.setattr(Watchdog, "task_ram", lambda _, sample: 80 * MIB)
    nodes = [
        *resources("a", threads=3),
        node_resources("b", 350 * MIB, threads=8),
        node_resources("c", 50 * MIB),
    ]
    done = evolve(
        tmp_path, nodes=[*nodes, node_resources("d", refusal="Start it with --allow-code.")]
    )
    roles = {share.node: share.role for share in done.status.shares}
    assert roles == {"a": "3 evaluators", "b": "2 evaluators"}
    for note in ("b has memory for 2 of its 8", "100 MiB on c", "d is left out: Start it"):
        assert note in done.notes
    with pytest.raises(DoesNotFitError, match="100 MiB on a"):
        evolve(tmp_path, nodes=resources("a", memory=50 * MIB))


def test_only_the_named_nodes_score(tmp_path):
    assert evolve(tmp_path, LINE, "abc", only="B,c").node_names == ["b", "c"]
    with pytest.raises(InvalidRequestError, match="Give --nodes"):
        evolve(tmp_path, f"{LINE}SETTINGS = {{'nodes': 'a'}}")
