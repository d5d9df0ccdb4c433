"""What a worker trains: its layers of a language model, or the model of a task file."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from potluck.jobs.channel import Channel
from potluck.jobs.pytorch import seed_everything, torch_device, unpack
from potluck.jobs.task import TaskError, task_errors
from potluck.train import protocol
from potluck.train.protocol import BASE, FIXED, POSITION, Build, Evaluated, ModelSpec, TaskSpec
from potluck.train.task import TaskRunner

_END = object()


class TrainableModel(ABC):
    """What a trainer needs of its rank's model."""

    trainable: dict[str, nn.Parameter]

    @abstractmethod
    def gradient(self, batch: bytes) -> tuple[float, int, int]:
        """Fills each `.grad`. Returns the loss, which is 0 on all ranks but the last, how many
        tokens or examples it is the mean of, and how many were processed."""

    @abstractmethod
    def evaluate(self, batch: bytes) -> Evaluated: ...

    def sum_over_ranks(self, value: float) -> float:
        return value

    def extra_state(self) -> dict[str, Tensor]:
        """Its state besides the trainable tensors, by KIND/NAME, to be read or written in place."""
        return {}


def build_model(channel: Channel, build: Build) -> TrainableModel:
    if isinstance(build.model, TaskSpec):
        return _TaskFileModel(channel, build, build.model)
    return _LanguageModel(channel, build, build.model)


class _LanguageModel(TrainableModel):
    """One rank's layers of a language model, built from tensors that the leader sends."""

    def __init__(self, channel: Channel, build: Build, spec: ModelSpec) -> None:
        # These are imported here so that a task file needn't wait for transformers to load.
        from potluck.train.initial import InitialWeights
        from potluck.train.model.probe import check_loss
        from potluck.train.pipeline import Peers, build_runner

        initial = InitialWeights(spec.config, spec.workload.seed)
        blank = build.blank and spec.workload.lora is None

        def fetch(name: str) -> Tensor:
            if blank and name in initial.parameters:
                return torch.zeros(initial.parameters[name].shape)
            if build.settings.from_scratch:
                return initial.tensor(name)
            channel.send(channel.leader, BASE, name.encode())
            return unpack(channel.receive(BASE, channel.leader).body)[name]

        self._length = spec.workload.length
        peers = Peers(channel, build.topic, build.addresses, build.rank)
        self._runner = build_runner(spec, build.replica, peers, build.settings.backend, fetch)
        self.trainable = self._runner.section.trainable()
        if not blank:
            check_loss(self._runner, spec)

    def gradient(self, batch: bytes) -> tuple[float, int, int]:
        rows = protocol.unpack_rows(batch, self._length)
        return self._runner.step(rows) or 0.0, rows.counted, rows.tokens.size

    def evaluate(self, batch: bytes) -> Evaluated:
        return Evaluated(*self._runner.evaluate(protocol.unpack_rows(batch, self._length)) or ())

    def sum_over_ranks(self, value: float) -> float:
        return self._runner.total(value)


class _TaskFileModel(TrainableModel):
    """A task file's model on one device, with its own stream of batches.

    The stream's seed and the number of batches taken are part of its state, so a resumed job
    opens the same stream and skips ahead.
    """

    def __init__(self, channel: Channel, build: Build, spec: TaskSpec) -> None:
        self._seed = build.settings.seed
        self._device = torch_device(build.replica.ranks[0].device, channel.node)
        timeout_s = build.settings.step_timeout
        self._task = TaskRunner(spec.source, channel.may_run_code, self._seed, timeout_s)
        self._model = self._task.model.to(self._device)
        for parameter in self._model.parameters():
            parameter.data = parameter.data.contiguous()
        self.trainable = {n: p for n, p in self._model.named_parameters() if p.requires_grad}
        self._position = torch.zeros(2, dtype=torch.int64)  # The seed, and the batches taken.
        self._stream: Iterator[Any] | None = None

    def gradient(self, batch: bytes) -> tuple[float, int, int]:
        """`batch` is only a number that is unique to this step, from which its seed comes."""
        seed = int(np.random.SeedSequence([self._seed, int(batch)]).generate_state(1)[0] >> 1)
        return self._task.run(lambda: self._gradient(seed))

    def evaluate(self, batch: bytes) -> Evaluated:
        def validate() -> float:
            seed_everything(self._seed)
            self._model.eval()
            with torch.no_grad(), task_errors(f"validate() in {self._task.code.name}"):
                return float(self._task.code.call("validate", self._model))

        return Evaluated(self._task.run(validate), 1)

    def extra_state(self) -> dict[str, Tensor]:
        state = {n: t for n, t in self._model.state_dict().items() if isinstance(t, Tensor)}
        fixed = {f"{FIXED}/{name}": state[name] for name in state if name not in self.trainable}
        return fixed | {f"{POSITION}/batches": self._position}

    def _gradient(self, seed: int) -> tuple[float, int, int]:
        code = self._task.code
        with task_errors(f"batches() in {code.name}"):
            batch = self._next(seed)
        self._model.train()
        on_device = tree_map_only(Tensor, lambda tensor: tensor.to(self._device), batch)
        loss = code.call("loss", self._model, on_device)
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
            raise TaskError(
                f"loss() in {code.name} must return one number, as a tensor that was computed "
                "from the model's parameters."
            )
        with task_errors(f"The gradient of loss() in {code.name}"):
            torch.autograd.backward(loss)
        examples = _count_examples(batch) or 1
        return loss.item(), examples, examples

    def _next(self, seed: int) -> Any:
        stream_seed, taken = self._position.tolist()
        if self._stream is None and taken:  # The job was resumed.
            self._stream = self._open(stream_seed)
            next(itertools.islice(self._stream, taken, taken), None)
        seed_everything(seed)
        if self._stream is None or (batch := next(self._stream, _END)) is _END:
            self._stream, stream_seed, taken = self._open(seed), seed, 0
            if (batch := next(self._stream, _END)) is _END:
                raise TaskError(f"batches() in {self._task.code.name} gave no batch. Give one.")
        self._position.copy_(torch.tensor([stream_seed, taken + 1]))
        return batch

    def _open(self, seed: int) -> Iterator[Any]:
        seed_everything(seed)
        batches: Iterator[Any] = iter(self._task.code.call("batches", seed))
        return batches


def _count_examples(batch: Any) -> int:
    """Takes the length of the batch's first tensor."""
    if isinstance(batch, Tensor):
        return len(batch) if batch.ndim else 0
    inner = batch.values() if isinstance(batch, Mapping) else batch
    if isinstance(batch, Mapping | list | tuple):
        return next(filter(None, map(_count_examples, inner)), 0)
    return 0
