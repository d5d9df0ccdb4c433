"""Replicas that divide each batch, and so compute what one of them would alone."""

import json
from collections import deque

import pytest

from potluck.core.errors import CancelledError
from potluck.jobs.protocol import REPORTS
from potluck.train import protocol
from potluck.train.leader import loop
from potluck.train.protocol import Commit, Exchange, Step
from tests.train.leader import harness
from tests.train.leader.harness import RecordingContext, at, distance, stop, train

ROUNDING = 2e-4  # AdamW magnifies it where a gradient is nearly zero.


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Its settings, and the folder and result of one node."""
    folder = tmp_path_factory.mktemp("sync")
    (data := folder / "chats.jsonl").write_text(  # Rows then count unequal numbers of tokens.
        "".join(
            json.dumps({"prompt": "x" * (n % 7 + 1), "completion": "soup" * (n % 5 + 1)}) + "\n"
            for n in range(40)
        )
    )
    settings = {"model": harness.write_model(folder / "model"), "data": data, "epochs": 1}
    settings |= {"batch_size": 4, "precision": "fp32", "optimizer": "adamw"}
    result = train(RecordingContext("a"), folder / "one", **settings)
    return settings | {"mode": "sync"}, folder / "one", result


@pytest.mark.parametrize("nodes", ["ab", "abc"])
def test_the_result_is_one_nodes(job, tmp_path, nodes):
    settings, one, alone = job
    result = train(RecordingContext(nodes), tmp_path / "out", **settings)
    assert result["nodes"] == len(nodes) and distance(one, tmp_path / "out") < ROUNDING
    for key in ("steps", "tokens", "first_loss", "final_loss"):
        assert result[key] == pytest.approx(alone[key], rel=1e-4)


def test_it_is_so_after_resuming_on_other_nodes(job, tmp_path, monkeypatch):
    settings, one, _ = job
    monkeypatch.setattr(loop, "_DISCOVERY_S", 0)
    with pytest.raises(CancelledError):
        train(RecordingContext("ab", at(4, Step, "a", stop)), tmp_path / "out", **settings)
    train(RecordingContext("xyz"), tmp_path / "out", resume=True)
    assert distance(one, tmp_path / "out") < ROUNDING


def test_it_is_so_with_a_replica_that_loads_late(job, tmp_path, monkeypatch):
    class Late(RecordingContext):
        build = None

        def send(self, to, topic, body):
            if to.startswith("b") and not self.build:
                self.build = to, topic, body
                return
            super().send(to, topic, body)
            if (
                to.startswith("a")
                and len(self.sent(Step)) == 1
                and not self.sent(protocol.Build, "b")
            ):
                super().send(*self.build)
                message = self.receive(REPORTS, self.build[0])  # Or the job might end first.
                self._inbox.setdefault(REPORTS, deque()).appendleft(message)

    settings, one, _ = job
    monkeypatch.setattr(loop, "_STRAGGLER_S", 0)
    train(context := Late("ab"), tmp_path / "out", **settings)
    assert "b joined" in context.notes and distance(one, tmp_path / "out") < ROUNDING


@pytest.mark.parametrize("kind", [Step, Exchange, Commit])
def test_a_replica_that_dies_costs_at_most_its_rows_of_one_step(job, tmp_path, kind):
    settings, _, alone = job
    context = RecordingContext("abc", at(3, kind, "b", lambda context: context.lose("b")))
    result = train(context, tmp_path / "out", **settings)
    assert "Lost b" in context.notes and result["steps"] == alone["steps"]
    assert result["final_loss"] == pytest.approx(alone["final_loss"], rel=0.02)
