"""The learning rates that a job's steps are given."""

import pytest
import torch
from transformers import get_scheduler

from potluck.train import protocol
from tests.train.leader.harness import TASK, RecordingContext, train


@pytest.mark.parametrize("schedule", ["cosine", "linear"])
def test_the_rate_falls_from_the_end_of_the_warmup_as_in_transformers(schedule, tmp_path):
    (task := tmp_path / "task.py").write_text(TASK)
    context, steps, warmup = RecordingContext("a"), 12, 4
    settings = {"steps": steps, "warmup": warmup, "lr": 0.01, "schedule": schedule}
    train(context, tmp_path / "out", model=task, **settings)
    optimiser = torch.optim.SGD([torch.zeros(1)], 0.01)
    (share,) = get_scheduler(schedule, optimiser, warmup, steps).lr_lambdas
    wanted = [0.01 * share(max(step, warmup)) for step in range(steps)]  # A worker warms up itself.
    assert [step.lr for step in context.sent(protocol.Step)] == pytest.approx(wanted)
