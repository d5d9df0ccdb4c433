"""Ordinary tasks that could leave something behind, or lose something on the way to the result."""

import peft
import pytest
import safetensors.torch
import torch

from potluck.evolve.model import result_files
from potluck.evolve.protocol import ADAPTER, ADAPTER_CONFIG, MODEL
from tests.evolve.harness import LINE, evolve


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
    assert set(result_files(model)) == {ADAPTER, ADAPTER_CONFIG}
    base[2].weight.requires_grad_(True)
    state = safetensors.torch.load(result_files(model)[MODEL])
    assert torch.equal(state["base_model.model.2.weight"], base[2].weight)
