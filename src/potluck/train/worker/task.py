"""A task's model on one device, with its own stream of batches."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from potluck.jobs.channel import Channel
from potluck.jobs.pytorch import seed_everything, torch_device
from potluck.jobs.task import TaskError, blaming
from potluck.train.protocol import FIXED, PLACE, Build, Evaluated, TaskPlan
from potluck.train.task import TaskRunner

_END = object()


class TaskStudent:
    def __init__(self, post: Channel, build: Build, plan: TaskPlan) -> None:
        self._seed = build.settings.seed
        self._device = torch_device(build.group.ranks[0].device, post.node)
        self._task = TaskRunner(
            plan.source, post.may_run_code, self._seed, build.settings.step_timeout
        )
        self._model = self._task.model.to(self._device)
        for parameter in self._model.parameters():
            parameter.data = parameter.data.contiguous()
        self._place = torch.zeros(2, dtype=torch.int64)  # The stream's seed, and batches taken.
        self._stream: Iterator[Any] | None = None

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self._model.named_parameters() if p.requires_grad}

    def gradient(self, batch: bytes) -> tuple[float, int, int]:
        """`batch` is only a number that no other step has."""
        seed = int(np.random.SeedSequence([self._seed, int(batch)]).generate_state(1)[0] >> 1)
        return self._task.run(lambda: self._gradient(seed))

    def evaluate(self, batch: bytes) -> Evaluated:
        def validate() -> float:
            seed_everything(self._seed)
            self._model.eval()
            with torch.no_grad(), blaming(f"validate() in {self._task.code.name}"):
                return float(self._task.code.call("validate", self._model))

        return Evaluated(self._task.run(validate), 1)

    def total(self, value: float) -> float:
        return value

    def extras(self) -> dict[str, Tensor]:
        trained = self.trainable()
        state = {n: t for n, t in self._model.state_dict().items() if isinstance(t, Tensor)}
        fixed = {f"{FIXED}/{name}": state[name] for name in state if name not in trained}
        return fixed | {f"{PLACE}/batches": self._place}

    def _gradient(self, seed: int) -> tuple[float, int, int]:
        code = self._task.code
        with blaming(f"batches() in {code.name}"):
            batch = self._next(seed)
        self._model.train()
        loss = code.call("loss", self._model, _moved(batch, self._device))
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
            raise TaskError(
                f"loss() in {code.name} must return one number, as a tensor that was computed "
                "from the model's parameters."
            )
        with blaming(f"The gradient of loss() in {code.name}"):
            torch.autograd.backward(loss)
        examples = _examples(batch) or 1
        return loss.item(), examples, examples

    def _next(self, seed: int) -> Any:
        stream_seed, taken = self._place.tolist()
        if self._stream is None and taken:  # It was resumed.
            self._stream = self._open(stream_seed)
            next(itertools.islice(self._stream, taken, taken), None)
        seed_everything(seed)
        if self._stream is None or (batch := next(self._stream, _END)) is _END:
            self._stream, stream_seed, taken = self._open(seed), seed, 0
            if (batch := next(self._stream, _END)) is _END:
                raise TaskError(f"batches() in {self._task.code.name} gave no batch. Give one.")
        self._place.copy_(torch.tensor([stream_seed, taken + 1]))
        return batch

    def _open(self, seed: int) -> Iterator[Any]:
        seed_everything(seed)
        batches: Iterable[Any] = self._task.code.call("batches", seed)
        return iter(batches)


def _moved(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, Tensor):
        return batch.to(device)
    if type(batch) is dict:
        return {key: _moved(value, device) for key, value in batch.items()}
    if type(batch) in (list, tuple):
        return type(batch)(_moved(value, device) for value in batch)
    return batch


def _examples(batch: Any) -> int:
    """The length of its first tensor."""
    if isinstance(batch, Tensor):
        return len(batch) if batch.ndim else 0
    inner = batch.values() if isinstance(batch, Mapping) else batch
    if isinstance(batch, Mapping | list | tuple):
        return next(filter(None, map(_examples, inner)), 0)
    return 0
