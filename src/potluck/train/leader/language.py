"""A language model and a data file."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import msgspec
import xxhash
from torch import Tensor

from potluck.core.hardware import Links, Machine
from potluck.core.train_settings import TrainSettings
from potluck.core.training import TrainingPlan, Workload
from potluck.core.views import Progress
from potluck.jobs.checkpoints import Checkpoint
from potluck.jobs.out import CHECKPOINTS
from potluck.train.base import BaseModel, open_base
from potluck.train.data import open_dataset
from potluck.train.export import export
from potluck.train.leader import rates, saving
from potluck.train.model import check
from potluck.train.packed_rows import pack_rows
from potluck.train.planner import plan_more, plan_training
from potluck.train.protocol import ModelPlan

_USUAL_EPOCHS = 3
_FEWEST_USUAL_STEPS = 40  # Three passes over a small file would be too few to learn it.
_SHAPING = ("model_type", "num_attention_heads", "num_key_value_heads", "hidden_act")


class LanguageSubject:
    unit = "tokens"

    def __init__(self, settings: TrainSettings, out: Path, report: Callable[[str], None]) -> None:
        """`report` is told the phase often, and may raise to stop the work."""

        def fetching(progress: Progress) -> None:
            share = progress.done_bytes / max(progress.total_bytes, 1)
            report(f"{progress.phase} the model ({share:.0%})")

        assert settings.data
        self._settings, self._out = settings, out
        self._base = base = open_base(
            settings.model,
            from_scratch=settings.from_scratch,
            seed=settings.seed,
            report=fetching,
            tokenizer=settings.tokenizer,
        )
        check(base.config, self._workload(2))
        self._data = data = open_dataset(
            Path(settings.data),
            base.folder,
            length=settings.length,
            max_length=base.config.get("max_position_embeddings") or 2048,
            validation=settings.validation,
            seed=settings.seed,
            scratch=out / CHECKPOINTS / "scratch",
            vocabulary=base.config["vocab_size"],
            report=report,
        )
        self.plan = ModelPlan(base.config, self._workload(data.length), base.shapes())
        self.notes: Sequence[str] = data.notes
        self.identity = {
            "--seed": str(settings.seed),
            "--from-scratch": str(settings.from_scratch),
            "the model": _fingerprint(base),
            "--lora or one of its options": msgspec.json.encode(settings.adapter).decode(),
            "the data, --length or --validation": data.digest,
        }
        self.lr = settings.lr or rates.usual_lr(settings, base.config["hidden_size"])
        self.stride = settings.batch_size
        self.validates = len(data.validation) > 0
        self.steps, self.end = settings.steps, None
        if settings.epochs:
            self.end = math.ceil(settings.epochs * data.rows_per_epoch)
        elif not settings.steps:
            self.end = _USUAL_EPOCHS * data.rows_per_epoch
            if self.end < _FEWEST_USUAL_STEPS * self.stride:
                self.steps, self.end = _FEWEST_USUAL_STEPS, None

    def arrange(
        self, machines: Sequence[Machine], threads: Mapping[str, int], links: Links, *, more: bool
    ) -> TrainingPlan:
        plan = plan_more if more else plan_training
        return plan(
            self.plan.config, self.plan.workload, self._settings.mode, machines, threads, links
        )

    def tensor(self, name: str) -> Tensor:
        return self._base.tensor(name)

    def batch(self, position: int) -> bytes:
        return pack_rows(self._data.rows(position, self.stride))

    def validation(self, groups: int) -> list[bytes]:
        rows = self._data.validation
        return [pack_rows(rows[first::groups]) for first in range(min(groups, len(rows)))]

    def export(self, checkpoint: Checkpoint) -> None:
        keys = saving.results(checkpoint)
        adapter = self._settings.adapter
        export(self._base, adapter, keys, lambda name: checkpoint.tensor(keys[name]), self._out)

    def _workload(self, length: int) -> Workload:
        return Workload(
            length=length,
            batch_rows=self._settings.batch_size,
            lora=self._settings.adapter,
            precision=self._settings.precision,
            seed=self._settings.seed,
        )


def _fingerprint(base: BaseModel) -> str:
    """Of its shape and its first and last layers, so that a model may be moved or fetched anew."""
    shapes = base.shapes()
    facts = [sorted(shapes.items()), [base.config.get(key) for key in _SHAPING]]
    digest = xxhash.xxh3_128(msgspec.json.encode(facts))
    ends = ("model.layers.0.", f"model.layers.{base.config['num_hidden_layers'] - 1}.")
    for name in sorted(name for name in shapes if name.startswith(ends)):
        digest.update(base.tensor(name).float().contiguous().numpy().data)
    return digest.hexdigest()
