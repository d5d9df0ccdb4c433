"""Gives a hollow model some of its weights, and LoRA adapters, one tensor at a time.

Trained weights are held in fp32, and frozen matrices in fp32, bf16 or 4 bits. Either kind may be
multiplied in another type than it is held in.
"""

import importlib
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from potluck.core.errors import BadModelError
from potluck.core.training import Lora, Workload
from potluck.jobs.task import refuse_hub_code
from potluck.train.model import factor_names, layers_path, projections, swap

Fetch = Callable[[str], Tensor]  # It gets a tensor of the base model by name.

_BLOCK = 64  # So many 4-bit weights share a scale.
_FORMAT = {"blocksize": _BLOCK, "quant_type": "nf4"}
_QUANTISE_VALUES = 2**18  # So many are quantised at a time.


def matrices(model: nn.Module) -> set[str]:
    """The weights that are held in fewer bits when frozen: projections, and stacks of experts."""
    path = layers_path(model)
    stacks = {
        name
        for name, weight in model.get_submodule(path).named_parameters(path)
        if weight.dim() == 3 and min(weight.shape) > 1  # A depthwise convolution is no stack.
    }
    return stacks | {f"{module}.weight" for module in projections(model)}


def load_weights(
    model: Any,
    names: Sequence[str],
    workload: Workload,
    device: torch.device,
    dtype: torch.dtype,
    fetch: Fetch,
) -> dict[str, nn.Parameter]:
    """Allocates these weights, fills them, and returns those that are trained.

    `dtype` is the type of matrix products. All are allocated before the first is fetched, since
    allocating by turns with the fetched copies would leave a hole in the heap beside each weight.
    """
    lora, blanks, packed = workload.lora, model.state_dict(keep_vars=True), matrices(model)
    ends = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    # This type doesn't depend on the device, so that the planner knows the weights' size.
    frozen = torch.bfloat16 if lora and workload.precision != "fp32" else torch.float32
    held: dict[str, Any] = {}
    for name in names:
        if not isinstance(empty := blanks[name], nn.Parameter):
            held[name] = empty
        elif lora and lora.four_bit and name in packed:
            held[name] = _FourBits(empty.shape, device, dtype)
        else:
            kind = frozen if name in packed or empty in ends else torch.float32
            storage = torch.empty(empty.shape, dtype=kind, device=device)
            held[name] = nn.Parameter(storage, requires_grad=lora is None)
    for name, weight in held.items():
        if (found := fetch(name)).shape != weight.shape:
            raise BadModelError(
                f"The model's {name} has shape {list(found.shape)}, but its config.json implies "
                f"{list(weight.shape)}. Correct the config, or download the model again."
            )
        with torch.no_grad():
            weight.copy_(found)
        del found  # This frees it before the next one arrives.
    swap(model, {blanks[name]: each for name, each in held.items() if isinstance(each, Tensor)})
    by_module: dict[str, dict[str, Any]] = {}
    for name in packed & held.keys():
        path, _, key = name.rpartition(".")
        by_module.setdefault(path, {})[key] = held[name]
    for path, weights in by_module.items():
        if type(module := model.get_submodule(path)) is nn.Linear:
            model.set_submodule(path, _Projection(weights["weight"], module.bias, dtype))
        elif lora:
            unpacking = partial(_run_unpacked, module, module.forward, weights, dtype)
            module.forward = partial(checkpoint, unpacking, use_reentrant=False)
    return {} if lora else {name: each for name, each in held.items() if each.requires_grad}


def add_adapters(
    model: nn.Module,
    shapes: Mapping[str, tuple[int, int]],
    lora: Lora,
    seed: int,
    device: torch.device,
) -> dict[str, nn.Parameter]:
    """Adapts the targets among these projections, and returns the factors.

    They start from peft's distribution, and neither the plan nor the device changes them.
    """
    factors: dict[str, nn.Parameter] = {}
    for path, (rows, columns) in shapes.items():
        if path.rpartition(".")[2] in lora.targets:
            a, b = factor_names(path)
            generator = np.random.default_rng(xxhash.xxh64_intdigest(f"{seed} {a}".encode()))
            values = generator.uniform(-(columns**-0.5), columns**-0.5, (lora.rank, columns))
            factors[a] = nn.Parameter(torch.from_numpy(values).float().to(device))
            factors[b] = nn.Parameter(torch.zeros(rows, lora.rank, device=device))
            adapt = partial(_adapt, factors[a], factors[b], lora.alpha / lora.rank)
            model.get_submodule(path).register_forward_hook(adapt)
    return factors


def _adapt(a: Tensor, b: Tensor, scale: float, _: Any, inputs: Any, output: Tensor) -> Tensor:
    x: Tensor = inputs[0]
    return output + x @ a.T @ b.T * scale


class _FourBits:
    """A frozen weight in bitsandbytes' NF4, which is filled and converted as a tensor is."""

    def __init__(self, shape: torch.Size, device: torch.device, dtype: torch.dtype) -> None:
        self.shape, self._library = shape, import_bitsandbytes().functional
        self._packed = torch.empty(-(-shape.numel() // 2), 1, dtype=torch.uint8, device=device)
        scales = torch.empty(-(-shape.numel() // _BLOCK), device=device)
        rows = torch.Size([shape[:-1].numel(), shape[-1]])
        self._state = self._library.QuantState(scales, rows, dtype=dtype, **_FORMAT)

    def copy_(self, weight: Tensor) -> None:
        """Quantises in parts, because that takes several times the memory of its input."""
        for part, packed, scales in zip(
            torch.split(weight.flatten(), _QUANTISE_VALUES),
            torch.split(self._packed, _QUANTISE_VALUES // 2),
            torch.split(self._state.absmax, _QUANTISE_VALUES // _BLOCK),
            strict=True,
        ):
            values, state = self._library.quantize_4bit(part.to(packed.device), **_FORMAT)
            packed.copy_(values)
            scales.copy_(state.absmax)

    def to(self, dtype: torch.dtype) -> Tensor:
        unpacked: Tensor = self._library.dequantize_4bit(self._packed, self._state)
        return unpacked.view(self.shape).to(dtype)


def _run_unpacked(
    module: nn.Module,
    forward: Callable[..., Any],
    weights: dict[str, Any],
    dtype: torch.dtype,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Runs a module, such as a layer's experts, with its frozen weights converted meanwhile."""
    own = dict(module._parameters)
    module._parameters |= {key: weight.to(dtype) for key, weight in weights.items()}
    try:
        return forward(*args, **kwargs)
    finally:
        module._parameters |= own


class _Projection(nn.Module):
    """A linear layer whose matrix may be held in one type and multiplied in another."""

    def __init__(self, held: Any, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.held, self.bias, self.dtype = held, bias, dtype

    @property
    def weight(self) -> Any:
        """Some layers multiply by it themselves."""
        return self.held.to(self.dtype)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = _Product.apply(x.to(self.dtype), self.held)  # type: ignore[no-untyped-call]
        return y if self.bias is None else y + self.bias.to(self.dtype)


class _Product(torch.autograd.Function):
    """A linear layer's product, in the type of its input.

    The matrix is converted for each product, forward and backward. Autocast would keep the
    converted copy between the two, once for every micro-batch in flight. The matrix's gradient is
    added where it is kept, which saves each micro-batch from writing and reading a copy of it.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None)
        return nn.functional.linear(x, weight.to(x.dtype))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, None]:
        (gradient,), (x,) = gradients, ctx.saved_tensors
        if x is not None:
            add_product(ctx.weight.grad, gradient.flatten(0, -2).T, x.flatten(0, -2))
        return gradient @ ctx.weight.to(gradient.dtype) if ctx.needs_input_grad[0] else None, None


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right


def import_bitsandbytes() -> Any:
    """It is imported late, since only --four-bit needs it."""
    refuse_hub_code()
    # Its warnings would advise installing `kernels`, which runs code from the hub.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    return importlib.import_module("bitsandbytes")
