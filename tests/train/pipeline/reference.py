"""Tiny models, packed rows, and what plain transformers and peft make of them."""

import itertools
from dataclasses import dataclass, field

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from potluck.core.training import Lora, Rank, Replica, Workload
from potluck.train.model.weights import import_peft
from potluck.train.rows import IGNORED, Rows

peft = import_peft()

LENGTH, VOCABULARY = 24, 97
TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
LORA = Lora(rank=4, alpha=8, targets=TARGETS)

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
_ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 16}
_FREQUENCIES = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
FEATURES = {
    "llama": {
        "attention_bias": True,
        "mlp_bias": True,
        "pad_token_id": 3,
        "rope_scaling": {"rope_type": "llama3", **_ORIGINAL, **_FREQUENCIES},
    },
    "mistral": {"sliding_window": 5},
    "qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 2},
    "qwen3": {"head_dim": 16, "rope_scaling": {"rope_type": "yarn", **_ORIGINAL}},
}


@dataclass
class Case:
    kind: str = "llama"
    tied: bool = True
    lora: Lora | None = None
    cuts: tuple = (0, 4)
    micro_rows: int = 1
    recompute: bool = False
    precision: str = "fp32"
    backend: str = "mesh"
    seed: int = 0
    changes: dict = field(default_factory=dict)

    @property
    def config(self):
        named = {"model_type": self.kind, "tie_word_embeddings": self.tied}
        return _SIZES | FEATURES[self.kind] | named | self.changes

    @property
    def workload(self):
        return Workload(
            length=LENGTH, batch_rows=4, lora=self.lora, precision=self.precision, seed=self.seed
        )

    @property
    def replica(self):
        same = {"device": "cpu", "memory": {}, "threads": 1, "recompute": self.recompute}
        ranks = (Rank(machine="m", layers=run, **same) for run in itertools.pairwise(self.cuts))
        return Replica(ranks=tuple(ranks), micro_rows=self.micro_rows)


def sampled(name, shape):
    """A weight that depends on its name alone. None is zero, so every gradient counts."""
    values = np.random.default_rng(list(name.encode())).normal("norm" in name, 0.1, shape)
    return torch.from_numpy(values).float()


def base_weights(case):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**case.config))
    return {name: sampled(name, weight.shape) for name, weight in model.named_parameters()}


@torch.no_grad()
def randomise_adapters(runner):
    for name, weight in runner.section.trainable().items():
        if "lora_" in name:
            weight.copy_(sampled(name, weight.shape))


def packed_rows(count, seed=0):
    """The first row is one example, and the others hold three."""
    rng = np.random.default_rng(seed)
    tokens, targets = rng.integers(0, VOCABULARY, (2, count, LENGTH), dtype=np.int32)
    tokens[:, 1] = FEATURES["llama"]["pad_token_id"]
    targets[rng.random(targets.shape) < rng.random((count, 1))] = IGNORED
    positions = np.tile(np.arange(LENGTH, dtype=np.int32), (count, 1))
    for row in positions[1:]:
        for start in sorted(rng.choice(range(1, LENGTH), 2, replace=False)):
            row[start:] = range(LENGTH - start)
    return Rows(tokens, targets, positions)


def expected(case, rows, weights=None):
    """The mean loss and its gradients, with each example run on its own."""
    config = AutoConfig.for_model(**case.config)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.load_state_dict(weights or base_weights(case), strict=False)
    if lora := case.lora:
        settings = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=lora.targets)
        model = peft.get_peft_model(model, settings)
        saved = peft.get_peft_model_state_dict(model)
        peft.set_peft_model_state_dict(model, {k: sampled(k, v.shape) for k, v in saved.items()})
    loss = 0
    for tokens, targets, positions in zip(rows.tokens, rows.targets, rows.positions, strict=True):
        for start, end in itertools.pairwise([*np.flatnonzero(positions == 0), LENGTH]):
            logits = model(torch.tensor(tokens[None, start:end]).long()).logits[0]
            wanted = torch.tensor(targets[start:end]).long()
            loss += torch.nn.functional.cross_entropy(logits, wanted, reduction="sum")
    loss /= rows.counted
    loss.backward()
    gradients = {k: v.grad for k, v in model.named_parameters() if v.requires_grad}
    if case.lora:
        gradients = peft.get_peft_model_state_dict(model, gradients)
    return loss.item(), gradients


def gradients_of(runner):
    return {name: weight.grad.numpy().copy() for name, weight in runner.section.trainable().items()}


def assert_same(found, wanted, tolerance=1e-5):
    """Within `tolerance` of the largest gradient, which is below 1."""
    assert found.keys() == wanted.keys()
    largest = max(gradient.abs().max().item() for gradient in wanted.values())
    assert 1e-3 < largest < 1
    for name, gradient in wanted.items():
        np.testing.assert_allclose(found[name], gradient, 0, tolerance * largest, err_msg=name)
