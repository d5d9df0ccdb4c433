"""A job whose GPU is paused and resumed. The CPU stands in for that GPU."""

import pytest
from msgspec.structs import replace

from potluck.core.errors import CancelledError
from potluck.core.hardware import Device, Speed
from potluck.jobs import pytorch
from potluck.train.leader import loop, provisioner
from potluck.train.protocol import Build, Step
from tests.train.leader import harness


def test_a_job_leaves_a_paused_gpu_and_returns_to_it_without_losing_a_step(tmp_path, monkeypatch):
    monkeypatch.setitem(pytorch._DEVICE_TYPES, "CUDA", "cpu")
    monkeypatch.setattr(loop, "_DISCOVERY_S", 0)
    monkeypatch.setattr(provisioner, "_POLL_NODES_EVERY_S", 0)
    monkeypatch.setattr(provisioner, "_PLAN_EVERY_S", 0)

    def before(context, _, command):
        if isinstance(command, Step):
            builds = len(context.sent(Build))
            context.nodes, context.stopping = [paused if builds == 1 else whole], builds == 3

    context = harness.RecordingContext("a", before)
    (paused,) = context.nodes
    gpu = Device("CUDA0", "gpu", "A GPU", "CUDA0", {"f16": Speed(*[1e13] * 4)})
    devices, memory = (*paused.machine.devices, gpu), paused.machine.memory | {"CUDA0": 8 << 30}
    whole = replace(paused, machine=replace(paused.machine, devices=devices, memory=memory))
    context.nodes = [whole]
    (task := tmp_path / "task.py").write_text(harness.TASK)
    with pytest.raises(CancelledError):
        harness.train(context, tmp_path / "out", model=task, lr=0.02, steps=10**8)
    used = [rank.device for build in context.sent(Build) for rank in build.replica.ranks]
    assert used == ["CUDA0", "cpu", "CUDA0"]
    batches = [int(step.batch) for step in context.sent(Step)]
    assert batches == list(range(len(batches)))
