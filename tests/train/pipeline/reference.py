"""Tiny models, packed rows, and what plain transformers and peft make of them."""

import importlib
import itertools
from dataclasses import dataclass, field

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from potluck.core.training import Lora, Rank, Replica, Workload
from potluck.train.model import resolve_targets, skeleton, tensor_shapes
from potluck.train.model.probe import trace, verify
from potluck.train.model.weights import import_bitsandbytes
from potluck.train.protocol import ModelSpec
from potluck.train.rows import IGNORED, Rows

import_bitsandbytes()  # Otherwise peft would import it, and let it ask the hub for code.
peft = importlib.import_module("peft")

LENGTH, VOCABULARY = 24, 97
_ANATOMIES = {}
TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
LORA = Lora(rank=4, alpha=8, targets=TARGETS)
ALL_LINEAR = Lora(rank=4, alpha=8, targets=("all-linear",))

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
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "qwen3_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "norm_topk_prob": True,
    },
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "head_dim": 32,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "gemma3_text": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "head_dim": 8,
        "sliding_window": 5,
        "final_logit_softcapping": 1.0,
    },
    "gpt_oss": _EXPERTS | {"head_dim": 8, "sliding_window": 5},
    "phi3": {"pad_token_id": 3},
    "granitemoehybrid": _EXPERTS
    | {
        "layer_types": ["mamba", "attention"] * 2,
        "mamba_n_heads": 4,
        "mamba_d_state": 8,
        "mamba_chunk_size": 8,
        "shared_intermediate_size": 32,
        "embedding_multiplier": 3,
        "residual_multiplier": 0.6,
        "logits_scaling": 4,
    },
    "gpt2": {},
    "bloom": {},  # It ignores positions, and its layers return tuples.
    "phi": {},  # Its output matrix has a bias.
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
        return _SIZES | (FEATURES | FAMILIES).get(self.kind, {}) | named | self.changes

    @property
    def workload(self):
        lora = self.lora and resolve_targets(skeleton(self.config), self.lora)
        return Workload(
            length=LENGTH, batch_rows=4, lora=lora, precision=self.precision, seed=self.seed
        )

    @property
    def spec(self):
        """As the leader makes it."""
        if (key := repr(self.config)) not in _ANATOMIES:
            rows = packed_rows(1)
            spec = ModelSpec(self.config, self.workload, trace(self.config, rows)[0])
            _ANATOMIES[key] = verify(spec, rows, base_weights(self).__getitem__).anatomy
        return ModelSpec(self.config, self.workload, _ANATOMIES[key])

    @property
    def replica(self):
        same = {"device": "cpu", "memory": {}, "threads": 1, "recompute": self.recompute}
        ranks = (Rank(machine="m", layers=run, **same) for run in itertools.pairwise(self.cuts))
        return Replica(ranks=tuple(ranks), micro_rows=self.micro_rows)


def sampled(name, shape):
    """A weight that depends on its name alone. None is zero, so every gradient counts."""
    values = np.random.default_rng(list(name.encode())).normal(
        "norm" in name.lower() or "scalar" in name, 0.1, shape
    )
    return torch.from_numpy(values).float()


def base_weights(case):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**case.config))
    return {name: sampled(name, shape) for name, shape in tensor_shapes(model).items()}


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
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.load_state_dict(weights or base_weights(case), strict=False)
    if lora := case.workload.lora:
        settings = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=lora.targets)
        model = peft.get_peft_model(model, settings)
        saved = peft.get_peft_model_state_dict(model)
        peft.set_peft_model_state_dict(model, {k: sampled(k, v.shape) for k, v in saved.items()})
    loss = 0
    for tokens, targets, positions in zip(rows.tokens, rows.targets, rows.positions, strict=True):
        for start, end in itertools.pairwise([*np.flatnonzero(positions == 0), LENGTH]):
            logits = model(torch.tensor(tokens[None, start:end]).long(), use_cache=False).logits[0]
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
    """Within `tolerance` of the largest gradient."""
    assert found.keys() == wanted.keys()
    largest = max(gradient.abs().max().item() for gradient in wanted.values())
    assert 1e-3 < largest < 100
    for name, gradient in wanted.items():
        np.testing.assert_allclose(found[name], gradient, 0, tolerance * largest, err_msg=name)
