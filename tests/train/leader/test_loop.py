"""Training jobs from their settings to their results, with faults at chosen commands."""

import json
import pickle
import shutil

import pytest
import torch
from msgspec.structs import replace

from potluck.core.errors import CancelledError, DoesNotFitError, InvalidRequestError, PotluckError
from potluck.jobs import pool
from potluck.jobs.out import checkpoint_folders
from potluck.jobs.protocol import Ended
from potluck.train import protocol
from potluck.train.leader import loop, provisioner
from potluck.train.leader.tasks import FileTask
from potluck.train.protocol import Commit, Exchange, SendState, Step
from tests.support.channels import node_resources
from tests.train.leader import harness
from tests.train.leader.harness import RecordingContext, at, distance, stop, train


@pytest.fixture(autouse=True)
def _short_timers(monkeypatch):
    monkeypatch.setattr(loop, "_DISCOVERY_S", 0)
    monkeypatch.setattr(provisioner, "_POLL_NODES_EVERY_S", 0)
    monkeypatch.setattr(pool, "_MIN_BACKOFF_S", 0.01)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    model, data = harness.write_model(folder / "model"), harness.write_text(folder / "data.txt")
    return {"model": model, "data": data, "length": 32, "batch_size": 4, "precision": "fp32"}


@pytest.fixture
def task(tmp_path):
    def write(more=""):
        (tmp_path / "task.py").write_text(harness.TASK + more)
        return {"model": tmp_path / "task.py", "lr": 0.02}

    return write


def test_averaging_every_step_with_sgd_is_synchronous_training(text, tmp_path):
    (data := tmp_path / "chats.jsonl").write_text(  # Batches then count unequal numbers of tokens.
        "".join(
            json.dumps({"prompt": "x" * (n % 7 + 1), "completion": "soup" * (n % 5 + 1)}) + "\n"
            for n in range(150)
        )
    )
    plain = text | {"data": data, "optimizer": "sgd", "lr": 0.3, "clip": 0, "steps": 6}
    train(RecordingContext("a"), tmp_path / "one", **plain | {"batch_size": 12})
    every_step = {"round_steps": 1, "outer_lr": 1, "outer_momentum": 0, "delta_bits": 32}
    result = train(
        RecordingContext("abc"), tmp_path / "three", **plain, **every_step, mode="average"
    )
    train(RecordingContext("a"), tmp_path / "less", **plain)
    assert (result["nodes"], result["rounds"]) == (3, 6)
    assert distance(tmp_path / "one", tmp_path / "three") < 1e-6
    assert distance(tmp_path / "one", tmp_path / "less") > 1e-3


def test_a_short_job_on_two_nodes_ends_no_worse_than_on_one(text, tmp_path):
    # Rounds as long as such a job's are by default, but counted, so that no clock moves the loss.
    short = text | {"steps": 32, "round_steps": 4, "validation": 0.1, "mode": "average"}
    one = train(RecordingContext("a"), tmp_path / "one", **short)
    two = train(context := RecordingContext("ab"), tmp_path / "two", **short)
    assert two["validation_loss"] < 1.03 * one["validation_loss"] < 0.8 * one["first_loss"]
    status = context.statuses[-1]
    assert status.step == status.steps == 32 and status.rate > 0
    assert status.curves["validation"][-1] == (32, two["validation_loss"])
    assert sum(share.done for share in status.shares) == two["tokens"]


@pytest.mark.parametrize(("nodes", "optimizer"), [("a", "adamw"), ("ab", "adamw"), ("ab", "muon")])
def test_resumed_on_other_nodes_equals_uninterrupted(text, tmp_path, nodes, optimizer, monkeypatch):
    def refuse(*_, **__):
        raise AssertionError("Something was unpickled.")

    settings = text | {"steps": 60, "round_steps": 20, "outer_momentum": 0.5, "mode": "average"}
    settings["optimizer"] = optimizer
    whole = train(RecordingContext(nodes), tmp_path / "whole", **settings)
    for module, name in (
        (pickle, "load"),
        (pickle, "loads"),
        (pickle, "Unpickler"),
        (torch, "load"),
    ):
        monkeypatch.setattr(module, name, refuse)
    with pytest.raises(CancelledError):
        train(RecordingContext(nodes, at(30, Step, "a", stop)), tmp_path / "cut", **settings)
    resumed = train(context := RecordingContext("xy"[: len(nodes)]), tmp_path / "cut", resume=True)
    assert len(context.sent(Step, "x")) == 30
    assert distance(tmp_path / "whole", tmp_path / "cut") == 0
    assert resumed["final_loss"] == pytest.approx(whole["final_loss"])
    kinds = {path.suffix for path in checkpoint_folders(tmp_path / "cut")[0].iterdir()}
    assert kinds == {".json", ".safetensors"}


def test_a_job_resumes_with_another_optimiser(task, tmp_path):
    train(RecordingContext("a"), tmp_path / "out", **task(), steps=10, optimizer="muon")
    for steps, other in ((20, "adamw"), (80, "muon")):
        result = train(
            RecordingContext("a"), tmp_path / "out", resume=True, steps=steps, optimizer=other
        )
    assert result["validation_loss"] < 0.1


def test_epochs_use_each_row_once_across_a_change_of_nodes(text, tmp_path):
    settings = text | {"epochs": 1, "mode": "average", "batch_size": 8}
    train(whole := RecordingContext("a"), tmp_path / "whole", **settings)
    with pytest.raises(CancelledError):
        train(first := RecordingContext("ab", at(5, Step, "a", stop)), tmp_path / "cut", **settings)
    train(second := RecordingContext("xyz"), tmp_path / "cut", resume=True)
    batches = [step.batch for step in first.sent(Step) + second.sent(Step)]
    assert batches == [step.batch for step in whole.sent(Step)]


def test_an_adapter_resumes_exactly_but_not_on_other_data_or_another_model(text, tmp_path):
    train(RecordingContext("a"), tmp_path / "base", **text, steps=2)
    train(RecordingContext("a"), tmp_path / "other", **text, steps=3)
    settings = text | {"model": tmp_path / "base", "lora": 2, "steps": 8}
    train(RecordingContext("a"), tmp_path / "whole", **settings)
    with pytest.raises(CancelledError):
        train(RecordingContext("a", at(3, Step, "a", stop)), tmp_path / "cut", **settings)
    for change, named in [
        ({"model": tmp_path / "other"}, "the model"),
        ({"data": harness.write_text(tmp_path / "more.txt", 401)}, "the data"),
        ({"lora": 4}, "--lora"),
    ]:
        with pytest.raises(InvalidRequestError, match=f"Can't resume: {named}"):
            train(RecordingContext("a"), tmp_path / "cut", resume=True, **change)
    train(
        RecordingContext("a"),
        tmp_path / "cut",
        resume=True,
        data=shutil.copy(text["data"], tmp_path),
    )
    assert distance(tmp_path / "whole", tmp_path / "cut") == 0


@pytest.mark.parametrize(
    ("count", "kind"),
    [(1, protocol.Build), (2, Step), (17, Step), (3, SendState), (2, protocol.Evaluate)],
)
def test_a_lone_worker_killed_at_any_moment_changes_nothing(task, tmp_path, count, kind):
    settings = task() | {"steps": 30, "checkpoint_every": 1e-3}
    train(RecordingContext("a"), tmp_path / "whole", **settings)
    kill = at(count, kind, "a", lambda context: context.stop_worker(context.worker("a"), "Killed."))
    train(context := RecordingContext("a", kill), tmp_path / "cut", **settings)
    assert "Lost a" in context.notes and distance(tmp_path / "whole", tmp_path / "cut") == 0


def test_a_lone_worker_killed_during_the_last_checkpoint_is_replaced(task, tmp_path):
    def kill(context, node, command):
        assert len(context.sent(SendState)) < 3, "It keeps asking a worker that is gone."
        if isinstance(command, SendState) and len(context.sent(SendState)) == 1:
            context.stop_worker(context.worker("a"), "Killed.")

    context = RecordingContext("a", kill)
    assert train(context, tmp_path / "out", **task(), steps=5)["steps"] == 5
    assert "Lost a" in context.notes


@pytest.mark.parametrize("others", ["", "c"])
def test_a_node_that_is_stopped_gracefully_costs_no_step(task, tmp_path, others):
    def replace_b(context):
        context.nodes[1] = node_resources("d")

    context = RecordingContext(f"ab{others}", at(9, Step, "b", replace_b))
    context.nodes[0] = node_resources("a", 1, is_submitter=True)
    result = train(context, tmp_path / "out", **task(), steps=400)
    assert "b left at step" in context.notes and "Lost" not in context.notes
    batches = [step.batch for step in context.sent(Step)]
    assert len(set(batches)) == len(batches) and result["examples"] == 16 * len(batches)
    if others:
        last_two = [type(command) for node, command in context.commands if node == "b"][-2:]
        assert last_two == [Exchange, Commit]


def test_with_no_node_that_fits_a_new_job_fails_and_a_started_one_waits(task, tmp_path):
    class Returning(RecordingContext):
        def publish(self, status, *, waiting=False):
            super().publish(status, waiting=waiting)
            if waiting:
                self.nodes = [node_resources("a", 1, is_submitter=True), node_resources("c")]

    small = RecordingContext("a")
    small.nodes = [
        node_resources("a", 1, is_submitter=True),
        node_resources("z", refusal="It lacks torch."),
    ]
    with pytest.raises(DoesNotFitError, match="a is left out"):
        train(small, tmp_path / "none", **task())
    assert "z is left out: It lacks torch." in small.notes
    context = Returning("ab", at(9, Step, "b", lambda context: context.lose("b")))
    context.nodes[0] = node_resources("a", 1, is_submitter=True)
    result = train(context, tmp_path / "out", **task(), steps=20, checkpoint_every=1e-3)
    assert "Waiting for nodes" in context.notes and result["node_names"] == ["b", "c"]


@pytest.mark.parametrize("kind", [Step, Exchange, Commit])
@pytest.mark.parametrize("nodes", ["ab", "abcd"])
def test_a_member_that_dies_costs_its_share_of_one_round(task, tmp_path, nodes, kind):
    context = RecordingContext(nodes, at(3, kind, "b", lambda context: context.lose("b")))
    result = train(context, tmp_path / "out", **task(), steps=100, round_steps=5)
    assert len(context.sent(Step, "a")) == 100 and result["validation_loss"] < 0.1
    assert "Lost b" in context.notes and "drifted" not in context.notes


def test_of_two_members_that_cannot_reach_each_other_one_goes_on(task, tmp_path):
    def cut(context):
        a, b = context.worker("a"), context.worker("b")
        for ours, theirs in ((a, b), (b, a)):
            context.router.channels[ours].deliver(Ended(theirs, ours, "Out of reach."))

    context = RecordingContext("ab", at(2, Exchange, "a", cut))
    result = train(context, tmp_path / "out", **task(), steps=100, round_steps=5)
    assert "couldn't reach it" in context.notes and result["validation_loss"] < 0.1


def test_nodes_that_join_take_the_weights_and_the_momentum(task, tmp_path):
    def before(context, node, command):
        if isinstance(command, Step) and node == context.nodes[-1].machine.name:
            if node != "c":
                context.nodes.append(node_resources({"a": "b", "b": "c"}[node]))
            context.stopping = len(context.sent(Step, "c")) == 20

    settings = task() | {"steps": 10**6, "round_steps": 4, "warmup": 0}
    with pytest.raises(CancelledError):
        train(context := RecordingContext("a", before), tmp_path / "out", **settings)
    assert "b joined" in context.notes and "c joined" in context.notes
    assert len(context.sent(Commit, "c")) >= 4 and "drifted" not in context.notes


def test_a_replica_with_no_room_to_average_saves_and_plans_again_for_a_new_node(
    task, tmp_path, monkeypatch
):
    def cramped(*arguments, original=FileTask.plan, **more):
        plan = original(*arguments, **more)
        return replace(plan, averaging=len(plan.replicas) > 1)

    def before(context, node, command):
        if isinstance(command, Step):
            context.nodes = harness.resources("ab")
            context.stopping = node == "b"

    monkeypatch.setattr(FileTask, "plan", cramped)
    context = RecordingContext("a", before)
    with pytest.raises(CancelledError):
        train(context, tmp_path / "out", **task(), steps=10**8, round_steps=4)
    assert "Planning again" in context.notes
    batches = [int(step.batch) for step in context.sent(Step)]
    assert batches == list(range(len(batches)))


def test_a_member_whose_weights_drift_takes_the_others(task, tmp_path):
    other_step = at(2, Commit, "b", lambda _: Commit(0.123, 0.0, non_finite=False, last=False))
    context = RecordingContext("abc", other_step)
    train(context, tmp_path / "out", **task(), steps=30, round_steps=3)
    assert "on b had drifted" in context.notes and len(context.sent(protocol.LoadState)) == 1


@pytest.mark.parametrize("poisoned", [[7], [10], range(1, 1000)], ids=["once", "last", "always"])
def test_a_member_that_turns_nan_poisons_nobody(task, tmp_path, poisoned):
    def before(context, node, command):
        if node == "b" and isinstance(command, Step) and len(context.sent(Step, "b")) in poisoned:
            return replace(command, lr=float("inf"))
        return None

    context = RecordingContext("abc", before)
    result = train(context, tmp_path / "out", **task(), steps=100, round_steps=5)
    assert result["validation_loss"] < 0.1 and "The loss on b wasn't finite" in context.notes
    always = len(poisoned) > 1
    assert ("b is left out" in context.notes) == always
    assert always or all(context.sent(Exchange)[-1].shares)


@pytest.mark.parametrize("nodes", ["a", "ab"])
def test_a_job_that_diverges_says_so_and_writes_no_result(task, tmp_path, nodes):
    with pytest.raises(PotluckError, match="Lower --lr"):
        train(
            RecordingContext(nodes),
            tmp_path / "out",
            **task() | {"lr": 1e9},
            optimizer="sgd",
            clip=0,
        )
    assert not list((tmp_path / "out").glob("*.safetensors"))


def test_the_time_limit_leaves_a_result_and_resume_has_it_again(task, tmp_path):
    first = train(
        context := RecordingContext("ab"), tmp_path / "out", **task(), steps=10**8, time_limit=0.2
    )
    assert "The time limit came" in context.notes and harness.weights(tmp_path / "out")
    second = train(RecordingContext("a"), tmp_path / "out", resume=True)
    assert second["steps"] > first["steps"] and second["seconds"] >= first["seconds"] + 0.19


def test_a_finished_job_resumes_to_its_result_or_to_more_steps(task, tmp_path):
    settings = task() | {"schedule": "constant", "warmup": 2, "validate_every": 10}
    train(RecordingContext("a"), tmp_path / "whole", **settings, steps=20)
    first = train(RecordingContext("a"), tmp_path / "cut", **settings, steps=10)
    idle = RecordingContext("a")
    assert train(idle, tmp_path / "cut", resume=True) == first and not idle.commands
    train(RecordingContext("a"), tmp_path / "cut", resume=True, steps=20)
    assert distance(tmp_path / "whole", tmp_path / "cut") == 0


@pytest.mark.parametrize("nodes", ["a", "ab"])
def test_a_tasks_result_has_its_buffers_and_its_frozen_and_tied_parameters(task, tmp_path, nodes):
    more = """
plain = build
def build():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(8), plain())
    model[1][0].bias.requires_grad = False
    model[0].bias = model[0].weight
    return model
"""
    result = train(RecordingContext(nodes), tmp_path / "out", **task(more), steps=9, round_steps=3)
    state, code = harness.weights(tmp_path / "out"), {}
    exec(harness.TASK + more, code)
    assert torch.equal(state["1.0.bias"], code["build"]()[1][0].bias)
    assert torch.equal(state["0.bias"], state["0.weight"])
    assert state["0.num_batches_tracked"] == result["best_step"] > 0
    code["build"]().load_state_dict(state)


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ("def loss(model, batch):\n    return 1 / 0", r"(?s)failed on [ab]: .*return 1 / 0"),
        ("def loss(model, batch):\n    time.sleep(5)", r"(?s)no progress.*time.sleep\(5\)"),
        ("def loss(model, batch):\n    return 1.0", "must return one number"),
        ("def batches(seed):\n    return []\ndel validate", "gave no batch"),
        ("def build():\n    return 3", "must return a torch.nn.Module"),
        ("del loss", r"lacks loss\(model, batch\)"),
    ],
)
def test_a_faulty_task_is_reported(task, tmp_path, more, said):
    with pytest.raises(InvalidRequestError, match=said):
        train(RecordingContext("ab"), tmp_path / "out", **task(more), step_timeout=2)
