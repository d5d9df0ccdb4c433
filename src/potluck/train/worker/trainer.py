"""A rank's weights and its optimisers: an inner one for each step, an outer one for each round."""

import math
import time
from collections.abc import Collection, Iterator, Mapping

import torch
import xxhash
from torch import Tensor, nn

from potluck.core.train_settings import TrainSettings
from potluck.train.protocol import (
    LOCAL,
    MOMENTS,
    MOMENTUM,
    VELOCITY,
    WEIGHTS,
    Commit,
    Digest,
    Step,
    Stepped,
)
from potluck.train.worker.exchange import AllReduce, Chunk
from potluck.train.worker.models import TrainableModel
from potluck.train.worker.muon import ADAMW_BETAS, Muon

_BETAS = (0.9, 0.95)


class Trainer:
    """Makes one rank's optimiser steps, and reads and writes all of its state by name."""

    def __init__(self, model: TrainableModel, settings: TrainSettings, vocabulary: int) -> None:
        self.model = model
        self.parameters = dict(sorted(model.trainable.items()))
        self.outer: OuterOptimiser | None = None  # Only a replica that averages has one.
        self._clip = settings.clip
        self._held: Step | None = None  # A synchronous step, whose gradient waits for the mean.
        self._steps = 0  # Counts from the inner optimiser's last reset.
        trained = self.parameters.values()
        groups = [
            {"params": [p for p in trained if p.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
        ]
        self._optimiser: torch.optim.Optimizer
        if settings.optimizer == "sgd":
            self._optimiser = torch.optim.SGD(groups)
        else:
            betas = ADAMW_BETAS if settings.optimizer == "muon" else _BETAS
            self._optimiser = torch.optim.AdamW(groups, betas=betas, fused=True)
        matrices = trained if settings.optimizer == "muon" else ()
        self._muon = Muon(matrices, vocabulary, settings.weight_decay, settings.precision)

    def step(self, command: Step) -> Stepped:
        """If the loss or the gradient isn't finite, no rank of the replica changes anything."""
        started = time.perf_counter()
        loss, counted, done = self.model.gradient(command.batch)
        finite = math.isfinite(loss)
        if command.sync:
            self._held = command
        else:
            finite = self._update(command, finite)
        return Stepped(loss if finite else None, counted, done, time.perf_counter() - started)

    def _update(self, command: Step, finite: bool) -> bool:
        gradients = [p.grad for p in self.parameters.values() if p.grad is not None]
        own = float(torch.nn.utils.get_total_norm(gradients)) if finite else math.nan
        norm = math.sqrt(self.model.sum_over_ranks(own * own))
        if finite := math.isfinite(norm):
            if 0 < self._clip < norm:
                for gradient in gradients:
                    gradient.mul_(self._clip / norm)
            self._steps += 1
            lr = command.lr * min(1, self._steps / max(command.warmup, 1))
            for group in self._optimiser.param_groups:
                group["lr"] = lr
            self._muon.step(lr)
            self._optimiser.step()
        self._optimiser.zero_grad()
        return finite

    def contribution(self, chunk: Chunk) -> Tensor:
        """What it gives to the replicas' mean: its round's delta, or else its step's gradient."""
        return self.outer.delta(chunk) if self.outer else self._gradient(chunk).float().cpu()

    def _gradient(self, chunk: Chunk) -> Tensor:
        parameter = self.parameters[chunk.name]
        if parameter.grad is None:  # Other replicas' rows may use what this one's didn't.
            parameter.grad = torch.zeros_like(parameter)
        return parameter.grad.view(-1)[chunk.span]

    def set_averaging(self, averaging: bool) -> None:
        self.outer = (self.outer or OuterOptimiser(self.parameters)) if averaging else None

    def commit(self, reduced: AllReduce | None, command: Commit) -> None:
        if not self.outer:
            held, self._held = self._held, None
            for chunk, mean, _ in reduced.results() if reduced else ():
                self._gradient(chunk).copy_(mean)
            if held:  # A job that is stopping may end a round before its step.
                self._update(held, finite=reduced is not None)
            return
        self.outer.commit(reduced, command)
        if command.non_finite:
            self._optimiser.state.clear()
            for velocity in self._muon.velocity.values():
                velocity.zero_()
            self._steps = 0

    def digest(self) -> Digest:
        return Digest(self.outer.digest() if self.outer else 0)

    def state(self, kinds: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        """The shared kinds aren't copied, but they don't change until the round is committed."""
        for name, parameter in self.parameters.items():
            tensors = {WEIGHTS: parameter.detach()}
            if "step" in kinds:
                tensors |= self._optimiser.state.get(parameter, {})
                if parameter in self._muon.velocity:
                    tensors[VELOCITY] = self._muon.velocity[parameter]
                tensors.setdefault("step", torch.tensor(float(self._steps)))
            if self.outer:
                tensors |= {WEIGHTS: self.outer.anchor[name], LOCAL: parameter.detach()}
                if self.outer.momentum:
                    tensors[MOMENTUM] = self.outer.momentum[name]
            yield from ((f"{kind}/{name}", tensors[kind]) for kind in kinds if kind in tensors)
        for key, tensor in self.model.extra_state().items():
            if key.partition("/")[0] in kinds:
                yield key, tensor.clone()  # It may be tied to another, which safetensors refuses.

    def load(self, key: str, tensor: Tensor) -> None:
        """A tensor's WEIGHTS must come before its LOCAL, and its step after its other MOMENTS."""
        kind, _, name = key.partition("/")
        if kind not in (WEIGHTS, LOCAL, MOMENTUM, *MOMENTS):
            self.model.extra_state()[key].copy_(tensor)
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
        if kind == VELOCITY:
            if parameter in self._muon.velocity:  # A job may be resumed with another optimiser.
                self._muon.velocity[parameter].copy_(tensor)
        elif kind in MOMENTS and (kind != "step" or parameter in self._optimiser.state):
            self._optimiser.state[parameter][kind] = tensor.to(parameter.device, copy=True)


class OuterOptimiser:
    """DiLoCo's outer optimiser (arXiv 2311.08105): Nesterov momentum on the replicas' mean delta.

    - The anchor is the shared weights at the start of a round. It and its momentum are the same in
      every replica, bit for bit. They are kept on the CPU and changed only by single
      multiplications and additions, which round alike everywhere.
    - What quantising left out of a delta stays in the replica's own weights, and so in its next
      delta. That is error feedback without a buffer of its own.
    """

    def __init__(self, parameters: Mapping[str, nn.Parameter]) -> None:
        self._local = {name: tensor.detach().view(-1) for name, tensor in parameters.items()}
        copies = (each.detach().to("cpu", torch.float32, copy=True) for each in parameters.values())
        self.anchor = dict(zip(parameters, copies, strict=True))
        self.momentum: dict[str, Tensor] = {}  # Empty while rounds are plain averages.

    def delta(self, chunk: Chunk) -> Tensor:
        local = self._local[chunk.name][chunk.span].to("cpu", torch.float32)
        return local - self.anchor[chunk.name].view(-1)[chunk.span]

    def commit(self, reduced: AllReduce | None, command: Commit) -> None:
        """`reduced` is None if no replica had a usable delta. Then all go back to the anchor."""
        if reduced is None:
            for name, local in self._local.items():
                local.copy_(self.anchor[name].view(-1))
            return
        if not command.momentum:
            self.momentum = {}
        elif not self.momentum:
            self.momentum = {name: torch.zeros_like(value) for name, value in self.anchor.items()}
        for chunk, mean, sent in reduced.results():
            unsent = None if sent is None or command.last else self.delta(chunk).sub_(sent)
            if command.momentum:
                momentum = self.momentum[chunk.name].view(-1)[chunk.span]
                mean.add_(momentum.mul_(command.momentum).add_(mean) * command.momentum)
            anchor = self.anchor[chunk.name].view(-1)[chunk.span].add_(mean.mul_(command.lr))
            self._local[chunk.name][chunk.span] = anchor if unsent is None else unsent.add_(anchor)

    def digest(self) -> int:
        hashes = (xxhash.xxh3_64_intdigest(t.view(-1).numpy().data) for t in self.anchor.values())
        return sum(hashes) % (1 << 64)
