"""A task's model inside an evaluator: building it, giving it a candidate, and scoring that."""

import json
import math
import numbers
import reprlib
from typing import Any

import numpy as np
import torch
from torch import nn

from potluck.evolve import noise
from potluck.evolve.search import Individual, digest_of
from potluck.jobs.pytorch import seed_everything
from potluck.jobs.task import TaskError, TaskFile, blaming

_MOST_GENOME_CHARS = 1 << 20
_FITNESS = "fitness(model, seed)"


class Subject:
    """A score depends on the individual and the seed alone, not on what was scored before."""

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
        self.model = self._build().eval()
        for name, parameter in self.model.named_parameters():
            (self.evolving if parameter.requires_grad else self.fixed)[name] = parameter
        self.fixed |= dict(self.model.named_buffers())
        self._buffers = {name: each.clone() for name, each in self.model.named_buffers()}
        self._modules = dict(self.model.named_modules())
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

    def become(self, individual: Individual) -> str | None:
        """Gives the genome, where the task has its own."""
        if individual.weights is None:
            genome = self._genome(individual)
            self.model = self._build(json.loads(genome))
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
            self.model.eval()
        return None

    def score(self, seed: int) -> float:
        seed_everything(seed, self._device)
        # A model made from a genome is the task's to train, if it likes.
        with torch.set_grad_enabled(not self.evolving):
            value = self._task.call("fitness", self.model, seed)
        with blaming(f"fitness() in {self._task.name}"):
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
        model = self._task.call("build", *genome)
        if not isinstance(model, nn.Module):
            raise TaskError(
                f"build() in {self._task.name} returned {type(model).__name__}. "
                "It must return a torch.nn.Module."
            )
        with blaming(f"Moving the model of {self._task.name} to {self._device}"):
            return model.to(self._device)

    def _genome(self, individual: Individual) -> str:
        if individual.seed is None:
            assert individual.genome is not None
            return individual.genome
        seed_everything(individual.seed, self._device)
        parent = [] if individual.genome is None else [json.loads(individual.genome)]
        function = "mutate" if parent else "genome"
        genome = self._task.call(function, *parent, individual.seed)
        culprit = f"{function}() in {self._task.name}"
        if genome is None:
            raise TaskError(f"{culprit} returned None. It must return the new genome.")
        try:
            text = json.dumps(genome, allow_nan=False, default=_plain)
        except (TypeError, ValueError, RecursionError) as error:
            raise TaskError(
                f"{culprit} returned what JSON can't hold ({error}). "
                "Make a genome of lists, dicts, strings and finite numbers."
            ) from None
        if len(text) > _MOST_GENOME_CHARS:
            raise TaskError(f"{culprit} returned over 1 MiB of JSON. Keep seeds, not weights.")
        return text


def _plain(value: object) -> Any:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__}")


def _digest(tensor: torch.Tensor) -> int:
    dense = tensor.detach().cpu().to_dense().contiguous()
    return digest_of(dense.flatten().view(torch.uint8).numpy())
