"""A seat's part of a language model, built from tensors that the leader sends."""

import torch
from torch import Tensor, nn

from potluck.jobs.channel import Channel
from potluck.jobs.pytorch import unpack
from potluck.train.initial import initial_tensor
from potluck.train.packed_rows import unpack_rows
from potluck.train.pipeline import build_runner
from potluck.train.protocol import BASE, Build, Evaluated, ModelPlan


class LanguageStudent:
    def __init__(self, post: Channel, build: Build, plan: ModelPlan) -> None:
        def fetch(name: str) -> Tensor:
            if build.settings.from_scratch and not build.blank:
                return initial_tensor(plan.config, plan.workload.seed, name)
            if build.blank and plan.workload.lora is None:
                return torch.zeros(plan.shapes[name])
            post.send(post.leader, BASE, name.encode())
            return unpack(post.receive(BASE, post.leader).body)[name]

        self._length = plan.workload.length
        self._part = build_runner(
            plan.config,
            plan.workload,
            build.group,
            build.rank,
            build.addresses,
            post,
            build.topic,
            build.settings.backend,
            fetch,
        )

    def trainable(self) -> dict[str, nn.Parameter]:
        return self._part.trainable()

    def gradient(self, batch: bytes) -> tuple[float, int, int]:
        rows = unpack_rows(batch, self._length)
        return self._part.step(rows) or 0.0, rows.counted, rows.tokens.size

    def evaluate(self, batch: bytes) -> Evaluated:
        return Evaluated(*self._part.evaluate(unpack_rows(batch, self._length)) or ())

    def total(self, value: float) -> float:
        return self._part.total(value)

    def extras(self) -> dict[str, Tensor]:
        return {}
