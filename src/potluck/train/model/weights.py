"""Gives a skeleton its weights and LoRA adapters, one tensor at a time.

Trained weights are held in fp32, and frozen matrices in fp32, bf16 or 4 bits. Either kind may be
multiplied in another type than it is held in.
"""

import importlib
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from potluck.core.errors import BadModelError
from potluck.core.training import Lora, Workload
from potluck.jobs.task import refuse_hub_code

Fetch = Callable[[str], Tensor]  # It gets a tensor of the base model by name.

_BLOCK = 64  # So many 4-bit weights share a scale.
_FORMAT = {"blocksize": _BLOCK, "quant_type": "nf4"}
_QUANTISE_VALUES = 2**18  # So many are quantised at a time.


def load_weights(
    model: nn.Module, workload: Workload, device: torch.device, dtype: torch.dtype, fetch: Fetch
) -> None:
    """Allocates every weight and then fills it. `dtype` is the type of matrix products.

    All are allocated before the first is fetched. Allocating by turns with the fetched copies would
    leave a hole in the heap beside each weight.
    """
    shapes = {path: empty.shape for path, empty in model.named_parameters()}
    for path in dict.fromkeys(path.rpartition(".")[0] for path in shapes):
        module = model.get_submodule(path)
        model.set_submodule(path, _allocate(path, module, workload, device, dtype))
    for path, shape in shapes.items():
        name = stored_name(path)
        found = _initial_factor(name, shape, workload.seed) if _is_adapter(path) else fetch(name)
        if found.shape != shape:
            raise BadModelError(
                f"The model's {name} has shape {list(found.shape)}, but its config.json implies "
                f"{list(shape)}. Correct the config, or download the model again."
            )
        owner, _, key = path.rpartition(".")
        if isinstance(module := model.get_submodule(owner), _FourBitProjection) and key == "weight":
            module.load(found)
        else:
            model.get_parameter(path).data.copy_(found)
        del found  # This frees it before the next one arrives.


def _allocate(
    path: str, module: nn.Module, workload: Workload, device: torch.device, dtype: torch.dtype
) -> nn.Module:
    """The module with memory for its own weights, or a projection to take its place."""
    lora = workload.lora
    trained = lora is None or _is_adapter(path)
    # This type doesn't depend on the device, so that the planner knows the weights' size.
    frozen = torch.float32 if workload.precision == "fp32" else torch.bfloat16
    is_base = ".layers." in path and not _is_adapter(path)
    four_bit = is_base and lora is not None and lora.four_bit
    for key, empty in list(module.named_parameters(recurse=False)):
        if not (four_bit and empty.dim() == 2):
            held = torch.float32 if trained or empty.dim() == 1 else frozen
            storage = torch.empty(empty.shape, dtype=held, device=device)
            setattr(module, key, nn.Parameter(storage, requires_grad=trained))
    if not (is_base and isinstance(module, nn.Linear)):
        return module
    if four_bit:
        return _FourBitProjection(module.weight.shape, module.bias, device, dtype)
    converts = module.weight.dtype != dtype
    return _Projection(module.weight, module.bias, dtype) if converts else module


def add_adapters(model: nn.Module, lora: Lora) -> None:
    """Adds LoRA's factors through peft, and leaves them on the meta device."""
    peft = import_peft()
    config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=list(lora.targets))
    peft.inject_adapter_in_model(config, model, low_cpu_mem_usage=True)
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.cast_input_dtype_enabled = False  # Autocast would only cast it back.


def _is_adapter(path: str) -> bool:
    return ".lora_" in path


def stored_name(path: str) -> str:
    """A parameter's name in the base's checkpoint, or in PEFT's file for an adapter."""
    if _is_adapter(path):
        return f"base_model.model.{path.replace('.default.', '.')}"
    return path.replace(".base_layer.", ".")


def _initial_factor(name: str, shape: torch.Size, seed: int) -> Tensor:
    """A factor from peft's own distribution, which neither the plan nor the device changes."""
    if ".lora_B." in name:
        return torch.zeros(shape)
    generator = np.random.default_rng(xxhash.xxh64_intdigest(f"{seed} {name}".encode()))
    bound = shape[1] ** -0.5
    return torch.from_numpy(generator.uniform(-bound, bound, shape).astype(np.float32))


class _Projection(nn.Module):
    """A linear layer whose matrix is held in one type and multiplied in another.

    The matrix is converted for each product, forward and backward. Autocast would keep the
    converted copy between the two, once for every micro-batch in flight.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.bias, self.dtype = weight, bias, dtype

    def matrix(self) -> Tensor:
        return self.weight.to(self.dtype)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = _Product.apply(x.to(self.dtype), self.weight, self)  # type: ignore[no-untyped-call]
        return y if self.bias is None else y + self.bias.to(self.dtype)


class _FourBitProjection(_Projection):
    """A frozen linear layer, held in bitsandbytes' NF4."""

    def __init__(
        self, shape: torch.Size, bias: Tensor | None, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._library = import_bitsandbytes().functional
        packed = torch.empty(-(-shape.numel() // 2), 1, dtype=torch.uint8, device=device)
        scales = torch.empty(-(-shape.numel() // _BLOCK), device=device)
        self._state = self._library.QuantState(scales, shape, dtype=dtype, **_FORMAT)
        super().__init__(nn.Parameter(packed, requires_grad=False), bias, dtype)

    def load(self, matrix: Tensor) -> None:
        """Quantises in parts, because that takes several times the memory of its input."""
        for part, packed, scales in zip(
            torch.split(matrix.flatten(), _QUANTISE_VALUES),
            torch.split(self.weight.data, _QUANTISE_VALUES // 2),
            torch.split(self._state.absmax, _QUANTISE_VALUES // _BLOCK),
            strict=True,
        ):
            values, state = self._library.quantize_4bit(part.to(packed.device), **_FORMAT)
            packed.copy_(values)
            scales.copy_(state.absmax)

    def matrix(self) -> Tensor:
        unpacked: Tensor = self._library.dequantize_4bit(self.weight, self._state)
        return unpacked


class _Product(torch.autograd.Function):
    """A projection's product, which converts the matrix again for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, projection: _Projection) -> Tensor:
        ctx.projection = projection
        ctx.save_for_backward(x if weight.requires_grad else None)
        return nn.functional.linear(x, projection.matrix())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (gradient,), (x,) = gradients, ctx.saved_tensors
        x_gradient = gradient @ ctx.projection.matrix() if ctx.needs_input_grad[0] else None
        weight_gradient = None if x is None else gradient.flatten(0, -2).T @ x.flatten(0, -2)
        return x_gradient, weight_gradient, None


def import_bitsandbytes() -> Any:
    """It and peft are imported late, since full training needn't wait for them."""
    refuse_hub_code()
    # Its warnings would advise installing `kernels`, which runs code from the hub.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    return importlib.import_module("bitsandbytes")


def import_peft() -> Any:
    import_bitsandbytes()  # Otherwise peft would import it without the precautions above.
    return importlib.import_module("peft")
