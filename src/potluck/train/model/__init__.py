"""Any causal language model of transformers, run by its own forward pass.

This module builds the model without weights, and finds its parts. Nothing here knows a family.

    probe.py    runs it once without weights and once with them, to learn how it may be trained
    section.py  runs one rank's layers
    weights.py  gives those layers their memory, values and adapters
    head.py     computes the loss
"""

from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.pytorch_utils import Conv1D

from potluck.core.errors import BadModelError, InvalidRequestError
from potluck.core.training import ALL_LINEAR, Lora
from potluck.jobs.task import refuse_hub_code

MOST_LAYERS = 512

Shapes = dict[str, tuple[int, ...]]


def skeleton(config: dict[str, Any]) -> Any:
    """The whole model on the meta device, where its weights take no memory. Dropout is off."""
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise BadModelError(
            f"transformers has no causal language model of type {kind!r:.80}, and a model's own "
            "code is never run. Upgrade transformers, or choose another model."
        )
    for part in (config, config.get("text_config")):
        layers = part.get("num_hidden_layers") if isinstance(part, dict) else None
        if isinstance(layers, int) and layers > MOST_LAYERS:
            raise unusable(f"it has more than {MOST_LAYERS} layers")
    refuse_hub_code()
    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
                AutoConfig.for_model(**PreTrainedConfig._decode_special_floats(config)),
                attn_implementation=None,  # The file might name a kernel on the hub.
                experts_implementation=None,
                dtype=torch.float32,
                trust_remote_code=False,
            )
    except Exception as error:  # transformers raises every kind for a bad value.
        raise unusable(error) from error
    layers_path(model)
    return model.eval()


def layers_path(model: Any) -> str:
    """The decoder's largest list of modules, which its `base_model_pp_plan` names if it has one."""
    inside = set(model.get_decoder().modules())
    lists = [(path, m) for path, m in model.named_modules() if isinstance(m, nn.ModuleList) and m]
    if not lists:
        raise unusable("it has no layers")
    path: str = max(lists, key=lambda one: (one[1] in inside, count_params(one[1])))[0]
    return path


def count_params(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def tensor_shapes(model: nn.Module) -> Shapes:
    """The weights and saved buffers, under their names in memory. A tied weight appears once."""
    once = {name for name, _ in (*model.named_parameters(), *model.named_buffers())}
    return {name: tuple(each.shape) for name, each in model.state_dict().items() if name in once}


def hollow(model: Any, device: torch.device) -> None:
    """Makes a skeleton runnable. Its buffers are computed, and its weights are `blank`."""
    swap(model, {each: torch.zeros_like(each, device="cpu") for each in model.buffers()})
    model.initialize_weights()
    swap(model, {each: each.to(device) for each in model.buffers()})
    swap(model, {each: blank(each, device) for each in model.parameters()})


def blank(like: Tensor, device: torch.device) -> nn.Parameter:
    """Frozen zeros that take no memory."""
    return nn.Parameter(like.new_zeros((), device=device).expand(like.shape), requires_grad=False)


def swap(model: nn.Module, new: dict[Any, Any]) -> None:
    """Replaces weights or buffers in every module that has them, so that tied ones stay tied."""
    for module in model.modules():
        for key, old in (*module._parameters.items(), *module._buffers.items()):
            if old in new:
                setattr(module, key, new[old])


def projections(model: nn.Module) -> dict[str, tuple[int, int]]:
    """The layers' linear modules, by path: how many values each gives, and how many it takes."""
    path = layers_path(model)
    return {
        name: (module.nf, module.nx)
        if isinstance(module, Conv1D)
        else (module.out_features, module.in_features)
        for name, module in model.get_submodule(path).named_modules(prefix=path)
        # A subclass with settings of its own is a router or the like. One row has no lower rank.
        if type(module).__init__ in (nn.Linear.__init__, Conv1D.__init__)
        and min(module.weight.shape) > 1
    }


def resolve_targets(model: nn.Module, lora: Lora) -> Lora:
    """Checks the targets' names, and spells out all-linear."""
    known = dict.fromkeys(path.rpartition(".")[2] for path in projections(model))
    unknown = [target for target in lora.targets if target not in (*known, ALL_LINEAR)]
    targets = known if ALL_LINEAR in lora.targets else lora.targets
    if unknown or not targets:
        fault = f"This model's layers have no {unknown[0]!r}" if unknown else "No target is named"
        raise InvalidRequestError(
            f"{fault} for LoRA. Choose among {', '.join(known)}, or give {ALL_LINEAR}."
        )
    return replace(lora, targets=tuple(sorted(targets)))


def factor_names(module: str) -> tuple[str, str]:
    """As in PEFT's files."""
    return f"base_model.model.{module}.lora_A.weight", f"base_model.model.{module}.lora_B.weight"


def factor_shapes(model: nn.Module, lora: Lora) -> Shapes:
    shapes: Shapes = {}
    for path, (rows, columns) in projections(model).items():
        if path.rpartition(".")[2] in lora.targets:
            a, b = factor_names(path)
            shapes |= {a: (lora.rank, columns), b: (rows, lora.rank)}
    return shapes


def unusable(reason: str | Exception) -> BadModelError:
    if isinstance(reason, Exception):
        reason = f"{type(reason).__name__}: {' '.join(str(reason).split()):.400}"
    return BadModelError(
        f"The model's config.json can't be used ({reason}). Correct it, or download it again. If "
        "transformers runs the model as it is, Potluck can't train this family."
    )
