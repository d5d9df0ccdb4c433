"""Ordinary tasks that could leave something behind, or lose something on the way to the result."""

import peft
import pytest
import safetensors.torch
import torch

from potluck.evolve import result
from potluck.jobs.pytorch import seed_everything
from potluck.jobs.task import TaskSource
from potluck.train.task import TaskRunner
from tests.evolve.jobs import LINE, evolve


def test_a_mode_or_gradient_that_fitness_leaves_doesn_t_reach_the_next_candidate(tmp_path):
    task = f"""{LINE}
def fitness(model, seed):
    assert not model[0].training and model[0].weight.grad is None
    model[0].train()
    with torch.enable_grad():
        error(model).backward()
    return -error(model)
"""
    done = evolve(tmp_path, task, generations=2)
    assert not done.failed_candidates and "AssertionError" not in done.notes


@pytest.mark.parametrize("extra", [{}, {"bias": "all"}, {"modules_to_save": ["1"]}])
def test_an_adapter_is_saved_alone_unless_more_has_evolved(extra):
    base = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(3)))
    model = peft.get_peft_model(base, peft.LoraConfig(r=1, target_modules=["0"], **extra))
    assert set(result.files_of(model)) == {result.ADAPTER, result.ADAPTER_CONFIG}
    base[2].weight.requires_grad_(True)
    state = safetensors.torch.load(result.files_of(model)[result.MODEL])
    assert torch.equal(state["base_model.model.2.weight"], base[2].weight)


def test_data_that_a_training_task_draws_at_its_top_is_the_same_for_every_worker():
    text = f"""{LINE}
import numpy, random
DRAWN = torch.rand(1).item(), numpy.random.rand(), random.random()
batches = loss = lambda *_: None
"""

    def drawn(state):
        seed_everything(state)  # As each process begins with its own.
        return TaskRunner(TaskSource("task.py", text), True, 0, 60).code.value("DRAWN")

    assert drawn(1) == drawn(2)
