"""One rank's layers of a transformers model, on one device.

This module builds the model without weights, and checks that it can be trained. `weights.py` gives
a rank's layers their memory and values, and `section.py` runs them.
"""

import copy
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from potluck.core.errors import BadModelError, InvalidRequestError
from potluck.core.training import ARCHITECTURES, Workload

MOST_LAYERS = 512


def skeleton(config: dict[str, Any]) -> Any:
    """The whole causal model on the meta device, where its weights take no memory."""
    kind = config.get("model_type")
    if kind not in ARCHITECTURES:
        raise BadModelError(
            f"Potluck can't train a model of type {kind!r}. "
            f"Choose one whose model_type in config.json is one of {', '.join(ARCHITECTURES)}."
        )
    if config.get("quantization_config"):
        raise BadModelError(
            "This model's weights are already quantised, so they can't be trained. "
            "Name the original model. To save memory, add --lora and --four-bit."
        )
    if isinstance(layers := config.get("num_hidden_layers"), int) and layers > MOST_LAYERS:
        raise _unusable(f"it has more than {MOST_LAYERS} layers")
    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
                AutoConfig.for_model(**copy.deepcopy(config)),
                attn_implementation="sdpa",
                dtype=torch.float32,
                trust_remote_code=False,
            )
    except Exception as error:  # transformers raises every kind for a bad value.
        raise _unusable(f"{type(error).__name__}: {' '.join(str(error).split())}") from error
    heads, shared = model.config.num_attention_heads, model.config.num_key_value_heads
    if shared < 1 or heads % shared:
        raise _unusable(f"{heads} attention heads can't share {shared} key-value heads equally")
    if not model.model.layers:
        raise _unusable("it has no layers")
    return model


def check(config: dict[str, Any], workload: Workload) -> None:
    """Refuses what no worker could build, whatever its device."""
    layer = skeleton(config).model.layers[0]
    if workload.lora is None:
        return
    linear = (name for name, module in layer.named_modules() if isinstance(module, nn.Linear))
    known = [name.rpartition(".")[2] for name in linear]
    unknown = [target for target in workload.lora.targets if target not in known]
    if unknown or not workload.lora.targets:
        fault = f"This model's layers have no {unknown[0]!r}" if unknown else "No target is named"
        raise InvalidRequestError(f"{fault} for LoRA. Choose among {', '.join(known)}.")


def _unusable(reason: str) -> BadModelError:
    return BadModelError(
        f"The model's config.json can't be used ({reason}). Correct it, or download it again."
    )
