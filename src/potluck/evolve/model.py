"""A task's model inside an evaluator: building it, scoring candidates with it, and saving it."""

import json
import math
import numbers
import reprlib
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import nn

from potluck.evolve import noise
from potluck.evolve.protocol import ADAPTER, ADAPTER_CONFIG, MODEL
from potluck.evolve.search import Individual, digest_of
from potluck.jobs.pytorch import build_module, seed_everything
from potluck.jobs.task import TaskError, TaskFile, task_errors

_MAX_GENOME_CHARS = 1 << 20
_FITNESS = "fitness(model, seed)"


class TaskModel:
    """The task's model, into which each candidate is loaded in turn.

    `evolving` has the parameters that require gradients, and `fixed` the others and the buffers.
    Both are empty if the task has its own genomes, since each genome is built anew. A score depends
    only on the individual and the seed, because `load` undoes what the last `fitness()` left.
    """

    def __init__(self, task: TaskFile, seed: int, device: torch.device) -> None:
        self.evolving: dict[str, torch.Tensor] = {}
        self.fixed: dict[str, torch.Tensor] = {}
        self._task = task
        self._build_seed = noise.derive(seed, "build")
        self._device = device
        if task.has("genome") or task.has("mutate"):
            task.require("genome(seed)", "mutate(genome, seed)", "build(genome)", _FITNESS)
            return
        task.require("build()", _FITNESS)
        self.module = self._build().eval()
        for name, parameter in self.module.named_parameters():
            (self.evolving if parameter.requires_grad else self.fixed)[name] = parameter
        self.fixed |= dict(self.module.named_buffers())
        self._buffers = {name: each.clone() for name, each in self.module.named_buffers()}
        self._modules = dict(self.module.named_modules())
        if not sum(each.numel() for each in self.evolving.values()):
            raise TaskError(
                f"The model of {task.name} has no parameter that requires gradients, so there is "
                "nothing to evolve. Set requires_grad on those that should change."
            )
        if any(each.is_complex() for each in self.evolving.values()):
            raise TaskError(f"The model of {task.name} has complex parameters. Use real ones.")

    def weights(self) -> noise.Vector:
        parts = [each.detach().cpu().float().flatten() for each in self.evolving.values()]
        return torch.cat(parts).numpy() if parts else np.empty(0, np.float32)

    def fixed_digests(self) -> dict[str, tuple[list[int], int]]:
        return {name: (list(each.shape), _digest(each)) for name, each in self.fixed.items()}

    def fixed_tensor(self, name: str) -> torch.Tensor:
        return self._buffers.get(name, self.fixed[name])

    def replace_fixed(self, tensors: dict[str, torch.Tensor]) -> None:
        with torch.no_grad():
            for name, tensor in tensors.items():
                self.fixed_tensor(name).copy_(tensor)

    def load(self, individual: Individual) -> str | None:
        """Returns the genome, where the task has its own."""
        if individual.weights is None:
            genome = self._genome(individual)
            self.module = self._build(json.loads(genome))
            return genome
        sizes = [each.numel() for each in self.evolving.values()]
        parts = torch.from_numpy(individual.weights).to(self._device).split_with_sizes(sizes)
        with torch.no_grad():
            for parameter, part in zip(self.evolving.values(), parts, strict=True):
                parameter.copy_(part.view(parameter.shape))
                parameter.grad = None
            for name, first in self._buffers.items():
                owner, _, attribute = name.rpartition(".")
                setattr(self._modules[owner], attribute, first.clone())
        if any(module.training for module in self._modules.values()):
            self.module.eval()
        return None

    def score(self, seed: int) -> float:
        seed_everything(seed, self._device)
        # A model made from a genome is the task's to train, if it likes.
        with torch.set_grad_enabled(not self.evolving):
            value = self._task.call("fitness", self.module, seed)
        with task_errors(f"fitness() in {self._task.name}"):
            if isinstance(value, torch.Tensor | np.ndarray | np.generic):
                value = value.item() if math.prod(value.shape) == 1 else value
            if isinstance(value, numbers.Real) and (score := float(value)) < math.inf:
                return score
            shown = "NaN" if isinstance(value, float) and math.isnan(value) else reprlib.repr(value)
        raise TaskError(
            f"fitness() in {self._task.name} returned {shown}. It must return one finite number."
        )

    def _build(self, *genome: Any) -> nn.Module:
        seed_everything(self._build_seed, self._device)
        model = build_module(self._task, *genome)
        with task_errors(f"Moving the model of {self._task.name} to {self._device}"):
            return model.to(self._device)

    def _genome(self, individual: Individual) -> str:
        if individual.seed is None:
            assert individual.genome is not None
            return individual.genome
        seed_everything(individual.seed, self._device)
        parent = [] if individual.genome is None else [json.loads(individual.genome)]
        function = "mutate" if parent else "genome"
        genome = self._task.call(function, *parent, individual.seed)
        caller = f"{function}() in {self._task.name}"
        if genome is None:
            raise TaskError(f"{caller} returned None. It must return the new genome.")
        try:
            text = json.dumps(genome, allow_nan=False, default=_to_json)
        except (TypeError, ValueError, RecursionError) as error:
            raise TaskError(
                f"{caller} returned what JSON can't hold ({error}). "
                "Make a genome of lists, dicts, strings and finite numbers."
            ) from None
        if len(text) > _MAX_GENOME_CHARS:
            raise TaskError(f"{caller} returned over 1 MiB of JSON. Keep seeds, not weights.")
        return text


def result_files(model: nn.Module) -> dict[str, bytes]:
    """Saves a PEFT adapter if that holds all that has changed, or else the whole state."""
    peft = sys.modules.get("peft")
    if peft is None or not isinstance(model, peft.PeftModel) or _evolves_more(peft, model):
        return {MODEL: pack_state(model.state_dict())}
    with tempfile.TemporaryDirectory() as folder:
        name = model.active_adapter
        model.save_pretrained(folder, selected_adapters=[name])
        saved = Path(folder, "" if name == "default" else name)
        return {file: (saved / file).read_bytes() for file in (ADAPTER_CONFIG, ADAPTER)}


def _evolves_more(peft: ModuleType, model: nn.Module) -> bool:
    """Whether the task has unfrozen parameters besides the adapter's."""
    name = model.active_adapter
    state = peft.get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    kept = {tensor.data_ptr() for tensor in state.values()}
    return any(
        # A prompt's encoder is saved as the prompt that it makes.
        each.requires_grad and each.data_ptr() not in kept and name not in path.split(".")
        for path, each in model.named_parameters()
    )


def pack_state(state: Mapping[str, object]) -> bytes:
    """It copies each tensor, since safetensors refuses those that share memory, as tied ones do."""
    tensors = {
        name: value.detach().cpu().to_dense().clone(memory_format=torch.contiguous_format)
        for name, value in state.items()
        if isinstance(value, torch.Tensor)
    }
    return safetensors.torch.save(tensors, metadata={"format": "pt"})


def _to_json(value: object) -> Any:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__}")


def _digest(tensor: torch.Tensor) -> int:
    dense = tensor.detach().cpu().to_dense().contiguous()
    return digest_of(dense.flatten().view(torch.uint8).numpy())
