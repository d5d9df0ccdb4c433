"""The examples as they are written, but for shorter runs of the slow ones."""

import json
import runpy
from pathlib import Path

import pytest
import safetensors.torch
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from tests.evolve.harness import evolve
from tests.train.leader.harness import RecordingContext, train, weights

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_cartpole_is_solved(tmp_path):
    done = evolve(tmp_path, EXAMPLES / "evolve_cartpole.py")
    task = runpy.run_path(str(EXAMPLES / "evolve_cartpole.py"))
    model = task["build"]()
    model.load_state_dict(safetensors.torch.load(done.saved["model.safetensors"]))
    with torch.no_grad():
        assert sum(task["episode"](model, seed) for seed in range(100)) / 100 >= 475


def test_an_architecture_grows_and_is_saved_with_its_trained_weights(tmp_path):
    done = evolve(tmp_path, EXAMPLES / "evolve_architecture.py", generations=6, population=8)
    task = runpy.run_path(str(EXAMPLES / "evolve_architecture.py"))
    model = task["build"](json.loads(done.saved["genome.json"]))
    model.load_state_dict(safetensors.torch.load(done.saved["model.safetensors"]))
    points, arms = task["spirals"](4000, torch.Generator().manual_seed(1))
    accuracy = (model(points).argmax(1) == arms).float().mean().item()
    assert accuracy == pytest.approx(done.best_fitness, abs=0.05)
    assert done.best_fitness > done.first_fitness + 0.05


def test_the_spirals_are_learnt(tmp_path):
    # One worker, since threads would share the generator that build() draws from.
    done = train(RecordingContext("a"), tmp_path / "out", model=EXAMPLES / "train_spirals.py")
    task = runpy.run_path(str(EXAMPLES / "train_spirals.py"))
    model = task["build"]()
    model.load_state_dict(weights(tmp_path / "out"))
    assert task["validate"](model) < done["first_loss"] / 2


def test_an_adapter_s_reward_rises_and_peft_loads_it(tmp_path):
    done = evolve(
        tmp_path, EXAMPLES / "evolve_adapter.py", method="ga", generations=1, population=6
    )
    task = runpy.run_path(str(EXAMPLES / "evolve_adapter.py"))
    base = AutoModelForCausalLM.from_pretrained(task["MODEL"], dtype=torch.float32)
    with torch.no_grad():
        reward = task["fitness"](PeftModel.from_pretrained(base, done.folder), 0).item()
    assert reward == pytest.approx(done.best_fitness, abs=1e-4) and reward > done.first_fitness
    assert done.files[:2] == ["adapter_config.json", "adapter_model.safetensors"]
