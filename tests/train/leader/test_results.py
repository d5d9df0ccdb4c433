"""Which weights a job keeps, checkpoints as models, and the nodes that it uses."""
# ruff: noqa: F811

import json
import shutil
import time

import pytest

from potluck.client.options import absolute_name, evolve_spec, training_spec
from potluck.core.errors import BadModelError, CancelledError, DoesNotFitError, InvalidRequestError
from potluck.jobs.nodes import check_nodes
from potluck.jobs.out import checkpoint_folders
from potluck.models import sources
from potluck.models.names import parse_name
from potluck.train.protocol import SendState, Step
from tests.train.leader.harness import RecordingContext, at, distance, stop, train
from tests.train.leader.test_loop import _short_timers, task, text  # noqa: F401

# The weights pass through the validation's optimum on their way to the training data's.
OVERFITTING = """
def validate(model):
    x, y = next(batches(1))
    return torch.nn.functional.mse_loss(model(x), y / 2)
"""
STEADY = {"lr": 0.003, "schedule": "constant", "warmup": 0, "validate_every": 4, "keep": 1}


def crash(_context):
    raise SystemError("The leader dies here.")


@pytest.mark.parametrize("saving", [{}, {"checkpoint_every": 1e-3}], ids=["seldom", "often"])
def test_the_best_weights_are_the_result_however_the_job_was_interrupted(task, tmp_path, saving):
    settings, out = task(OVERFITTING) | STEADY | saving, tmp_path / "out"
    result = train(context := RecordingContext("a"), tmp_path / "whole", **settings, steps=60)
    curve = dict(context.statuses[-1].curves["validation"])
    step = min(curve, key=curve.get)
    assert 4 < step < 40 and result["best_step"] == step
    assert result["validation_loss"] == curve[step] < curve[60] == result["last_validation_loss"]
    assert "loss is rising" in context.notes and "fewer --epochs" in context.notes
    assert "made the model worse" not in context.notes
    best, last = checkpoint_folders(tmp_path / "whole")
    assert best.name.endswith(f"-{step}") and str(last) in context.notes
    metrics = json.loads((tmp_path / "whole" / "metrics.json").read_text())
    assert {point["step"]: point["loss"] for point in metrics["curves"]["validation"]} == curve
    assert len(metrics["curves"]["loss"]) == 60 and metrics["best_step"] == step

    train(falling := RecordingContext("a"), tmp_path / "short", **settings, steps=step)
    assert "rising" not in falling.notes and distance(tmp_path / "short", tmp_path / "whole") == 0
    train(RecordingContext("a"), tmp_path / "short", resume=True, steps=60)
    assert distance(tmp_path / "short", tmp_path / "whole") == 0

    with pytest.raises(CancelledError):
        train(RecordingContext("a", at(2, Step, "a", stop)), out, **settings, steps=60)
    with pytest.raises(SystemError):
        train(RecordingContext("a", at(45, Step, "a", crash)), out, resume=True)
    # Nothing that it learns from here on is any good.
    assert train(RecordingContext("a"), out, resume=True, lr=1)["best_step"] == step
    assert distance(out, tmp_path / "whole") == 0


@pytest.mark.sweep
def test_validation_is_rarer_where_saving_the_best_is_slow(task, tmp_path):
    slow = at(1, SendState, "a", lambda _: time.sleep(3))
    slow_steps = "import time\nloss = lambda *given, loss=loss: time.sleep(0.3) or loss(*given)"
    settings = task(OVERFITTING + slow_steps) | STEADY | {"validate_every": None, "steps": 20}
    train(context := RecordingContext("a", slow), tmp_path / "out", **settings)
    assert len(context.statuses[-1].curves["validation"]) <= 4


def test_a_damaged_best_is_passed_over(task, tmp_path):
    train(RecordingContext("a"), out := tmp_path / "out", **task(OVERFITTING) | STEADY, steps=60)
    (checkpoint_folders(out)[0] / "00000.safetensors").write_bytes(b"damaged")
    assert train(context := RecordingContext("a"), out, resume=True)["best_step"] == 60
    assert "is damaged" in context.notes


def test_a_replica_that_is_lost_while_the_best_is_saved_leaves_it_to_another(task, tmp_path):
    lose = at(1, SendState, "a", lambda context: context.lose("a"))
    moved = "def validate(model):\n    return (model[0].weight - build()[0].weight).norm()"
    settings = task(moved) | STEADY | {"steps": 60, "round_steps": 4, "validate_every": 20}
    result = train(context := RecordingContext("ab", lose), tmp_path / "out", **settings)
    assert "Lost a" in context.notes and result["best_step"] == 20
    assert "made the model worse" in context.notes


@pytest.mark.parametrize("lora", [None, 2])
def test_a_checkpoint_is_the_model_that_a_job_ending_there_writes(text, tmp_path, lora):
    train(RecordingContext("a"), base := tmp_path / "base", **text, steps=1)
    settings = text | {"model": base, "lora": lora, "schedule": "constant", "warmup": 0}
    train(RecordingContext("a"), short := tmp_path / "short", **settings, steps=3, validation=0)
    with pytest.raises(CancelledError):
        context = RecordingContext("a", at(3, Step, "a", stop))
        train(context, out := tmp_path / "out", **settings, steps=5, validation=0)
    (folder,) = checkpoint_folders(out)
    copy, damaged, late = (shutil.copytree(folder, tmp_path / name / "x") for name in "cdl")
    with pytest.raises(BadModelError, match="potluck pull"):
        sources.examine(parse_name(str(folder)))
    for each in (folder, copy):
        assert sources.examine(parse_name(absolute_name(f"{each}:F32"))).variant.quant == "F32"
        for file in (path for path in short.glob("[!.]*.*") if path.name != "metrics.json"):
            assert (each / file.name).read_bytes() == file.read_bytes()
    assert train(RecordingContext("a"), out, resume=True)["steps"] == 5

    (damaged / "00000.safetensors").write_bytes(b"damaged")
    with pytest.raises(BadModelError, match="damaged"):
        absolute_name(damaged)
    train(RecordingContext("a"), base, resume=True, steps=4)
    with pytest.raises(BadModelError, match="has changed"):
        absolute_name(late)


def test_a_tasks_checkpoint_is_no_model(task, tmp_path):
    train(RecordingContext("a"), tmp_path / "out", **task(), steps=1)
    with pytest.raises(BadModelError, match="isn't a language model's"):
        absolute_name(checkpoint_folders(tmp_path / "out")[-1])


def test_a_job_keeps_to_its_nodes_until_it_is_given_others(task, tmp_path):
    out, settings = tmp_path / "out", task() | {"steps": 8, "round_steps": 2}
    first = train(context := RecordingContext("abc"), out, **settings, nodes="B, c,away")
    assert first["node_names"] == ["b", "c"] and "away, which --nodes names" in context.notes
    train(context := RecordingContext("abc"), out, resume=True, steps=12)
    assert {node for node, _ in context.commands} == {"b", "c"}
    assert train(RecordingContext("abc"), out, resume=True, steps=16, nodes="all")["nodes"] == 3
    with pytest.raises(DoesNotFitError, match=r"--nodes names can train\. b is away"):
        train(RecordingContext("a"), tmp_path / "none", **settings, nodes=["b"])


@pytest.mark.parametrize("nodes", ["a,typo", ["a", "typo"]])
def test_an_unknown_node_is_refused(task, tmp_path, nodes):
    how = {"resume": False, "overwrite": False}
    for spec in (
        training_spec(tmp_path, task() | {"nodes": nodes}, **how),
        evolve_spec(task()["model"], tmp_path, {"nodes": nodes}, **how),
    ):
        check_nodes(spec, ["A", "typo"])
        with pytest.raises(InvalidRequestError, match=r"'typo'.*Choose from a, b"):
            check_nodes(spec, ["b", "a"])
