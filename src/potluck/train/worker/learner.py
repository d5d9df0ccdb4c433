"""A seat's weights and optimisers: one step of them, and all of their state by name."""

import math
import time
from collections.abc import Collection, Iterator
from typing import Protocol

import torch
from torch import Tensor, nn

from potluck.core.train_settings import TrainSettings
from potluck.train.protocol import LOCAL, MOMENTS, MOMENTUM, WEIGHTS, Evaluated, Step, Stepped
from potluck.train.worker.outer import Outer

_BETAS = (0.9, 0.95)


class Student(Protocol):
    """What is trained: a part of a language model, or a task's model."""

    def trainable(self) -> dict[str, nn.Parameter]: ...

    def gradient(self, batch: bytes) -> tuple[float, int, int]:
        """Fills `.grad`. Gives the loss (0 but on the last seat), what it counts, and all done."""

    def evaluate(self, batch: bytes) -> Evaluated: ...

    def total(self, value: float) -> float:
        """Over the group's seats."""

    def extras(self) -> dict[str, Tensor]:
        """Its other state, by KIND/NAME, to be read or written in place."""


class Learner:
    def __init__(self, student: Student, settings: TrainSettings) -> None:
        self.student = student
        self.parameters = dict(sorted(student.trainable().items()))
        self.outer: Outer | None = None
        self._clip = settings.clip
        self._steps = 0  # Of this optimiser.
        every = self.parameters.values()
        groups = [
            {"params": [p for p in every if p.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [p for p in every if p.ndim <= 1], "weight_decay": 0.0},
        ]
        self._optimiser: torch.optim.Optimizer
        if settings.optimizer == "sgd":
            self._optimiser = torch.optim.SGD(groups)
        else:
            self._optimiser = torch.optim.AdamW(groups, betas=_BETAS, fused=True)

    def step(self, order: Step) -> Stepped:
        """If the loss or the gradient isn't finite, no seat of the group changes anything."""
        started = time.perf_counter()
        loss, counted, done = self.student.gradient(order.batch)
        gradients = [p.grad for p in self.parameters.values() if p.grad is not None]
        own = float(torch.nn.utils.get_total_norm(gradients)) if math.isfinite(loss) else math.nan
        norm = math.sqrt(self.student.total(own * own))
        if sound := math.isfinite(norm):
            if 0 < self._clip < norm:
                for gradient in gradients:
                    gradient.mul_(self._clip / norm)
            self._steps += 1
            for group in self._optimiser.param_groups:
                group["lr"] = order.lr * min(1, self._steps / max(order.warmup, 1))
            self._optimiser.step()
        self._optimiser.zero_grad()
        return Stepped(loss if sound else None, counted, done, time.perf_counter() - started)

    def anchor(self, averaging: bool) -> None:
        self.outer = (self.outer or Outer(self.parameters)) if averaging else None

    def forget(self) -> None:
        self._optimiser.state.clear()
        self._steps = 0

    def state(self, kinds: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        """The shared kinds aren't copies, but stay as they are until the round is committed."""
        for name, parameter in self.parameters.items():
            held = {WEIGHTS: parameter.detach()}
            if "step" in kinds:
                held |= self._optimiser.state.get(parameter, {})
                held.setdefault("step", torch.tensor(float(self._steps)))
            if self.outer:
                held |= {WEIGHTS: self.outer.anchor[name], LOCAL: parameter.detach()}
                if self.outer.momentum:
                    held[MOMENTUM] = self.outer.momentum[name]
            yield from ((f"{kind}/{name}", held[kind]) for kind in kinds if kind in held)
        for key, tensor in self.student.extras().items():
            if key.partition("/")[0] in kinds:
                yield key, tensor.clone()  # It may be tied to another, which safetensors refuses.

    def load(self, key: str, tensor: Tensor) -> None:
        """A tensor's WEIGHTS must come before its LOCAL, and its step after its other MOMENTS."""
        kind, _, name = key.partition("/")
        if kind not in (WEIGHTS, LOCAL, MOMENTUM, *MOMENTS):
            self.student.extras()[key].copy_(tensor)
            return
        parameter = self.parameters[name]
        if kind in (WEIGHTS, LOCAL):
            parameter.detach().copy_(tensor)
        if self.outer and kind == WEIGHTS:
            self.outer.anchor[name].copy_(tensor)
        if self.outer and kind == MOMENTUM:
            self.outer.momentum[name] = tensor.clone()
        if kind == "step":
            self._steps = max(self._steps, int(tensor))
        if kind in MOMENTS and (kind != "step" or parameter in self._optimiser.state):
            self._optimiser.state[parameter][kind] = tensor.to(parameter.device, copy=True)
