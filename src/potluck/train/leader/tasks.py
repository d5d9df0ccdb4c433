"""What the leader needs to know of whatever is trained: a language model, or a task file."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import xxhash
from torch import Tensor

from potluck.core.errors import DoesNotFitError
from potluck.core.hardware import RAM
from potluck.core.train_settings import TrainSettings
from potluck.core.training import Rank, Replica, TrainingPlan, Workload
from potluck.core.units import MIB, format_size
from potluck.core.views import Progress, Report
from potluck.jobs.checkpoints import Checkpoint
from potluck.jobs.out import CHECKPOINTS, publishing
from potluck.jobs.pytorch import pack
from potluck.jobs.task import read_task
from potluck.train.leader.state import model_keys
from potluck.train.planner import Budget, plan_more, plan_training
from potluck.train.planner.memory import TrainingCluster, training_devices
from potluck.train.protocol import ModelSpec, TaskSpec, pack_rows
from potluck.train.task import TaskRunner

if TYPE_CHECKING:
    from potluck.train.base import BaseModel

_DATA = "the data, --length or --validation"
_DEFAULT_EPOCHS = 3
_SAMPLE_ROWS = 16  # The model is probed with rows like these.
_INDIVISIBLE = "This model's layers share more than hidden states, so it is never cut into stages."
_MIN_DEFAULT_STEPS = 40  # Three passes over a small file would be too few to learn it.
# These settings change what a model computes without changing its tensors' shapes.
_FINGERPRINT_KEYS = ("model_type", "num_attention_heads", "num_key_value_heads", "hidden_act")

_TASK_RESULT = "model.safetensors"
_TASK_STEPS = 1000
_TASK_LR = 1e-3
_OPTIMISER_BYTES = 12  # For each trained value: its gradient and AdamW's two moments.
_AVERAGING_BYTES = 10  # For each trained value: its anchor, momentum and quantised deltas.
_BATCH_BYTES = 64 * MIB  # An estimate, since only the task knows its activations.


class TrainingTask(ABC):
    """A model and its data. The job ends after `steps`, or when the data's position is `end`."""

    unit: str
    spec: ModelSpec | TaskSpec
    notes: Sequence[str] = ()
    files: Mapping[str, bytes] = {}  # The result and each checkpoint get these, by name.
    identity: dict[str, str]  # What a resumed job may not change. Checkpoints store the keys too.
    lr: float
    stride = 1  # A batch moves the data's position on by this much.
    steps: int | None
    end: int | None = None
    validates: bool
    tensor: Callable[[str], Tensor]  # It reads the base model, if any, for a worker that asks.

    @abstractmethod
    def plan(self, cluster: TrainingCluster, *, more: bool) -> TrainingPlan:
        """Raises DoesNotFitError, unless it is asked for `more` replicas beside some that run."""

    @abstractmethod
    def batch(self, position: int) -> bytes: ...

    @abstractmethod
    def validation(self, replicas: int) -> list[bytes]:
        """Divides the held-out data into at most one batch for each replica."""

    @abstractmethod
    def export(self, checkpoint: Checkpoint, more: Mapping[str, bytes]) -> None:
        """Writes the result, with `more` files by name."""


class LanguageModelTask(TrainingTask):
    """A language model and a data file.

    It imports transformers only once it is used, so that a task file needn't wait for that.
    """

    unit = "tokens"
    spec: ModelSpec

    def __init__(
        self,
        settings: TrainSettings,
        out: Path,
        report: Callable[[str], None],
        resumed: Mapping[str, str] = {},
    ) -> None:
        """`report` is called often with the phase, and may raise to stop the work.

        `resumed` is the identity in the job's checkpoint, if it has one.
        """
        from potluck.train.data import dataset_for
        from potluck.train.model import resolve_targets
        from potluck.train.model.probe import trace
        from potluck.train.servable import serving_notes

        def fetching(progress: Progress) -> None:
            share = progress.done_bytes / max(progress.total_bytes, 1)
            report(f"{progress.phase} the model ({share:.0%})")

        self._settings, self._out = settings, out
        self._base = base = open_model(settings, fetching)
        lora = settings.adapter and resolve_targets(base.model, settings.adapter)
        scratch, digest = out / CHECKPOINTS / "scratch", resumed.get(_DATA)
        self._data = data = dataset_for(settings, base.folder, base.config, scratch, report, digest)
        self.files = data.files
        workload = Workload(
            length=data.length,
            batch_rows=settings.batch_size,
            lora=lora,
            precision=settings.precision,
            seed=settings.seed,
        )
        report("tracing the model")
        self._report, self._sample = report, data.rows(0, _SAMPLE_ROWS)
        anatomy, self._sizes = trace(base.config, self._sample)
        self.spec = ModelSpec(base.config, workload, anatomy)
        self.notes, self.tensor = (*data.notes, *serving_notes(base, lora)), base.tensor
        if not anatomy.divisible:
            self.notes = (*self.notes, _INDIVISIBLE)
        self.identity = {
            "--seed": str(settings.seed),
            "--from-scratch": str(settings.from_scratch),
            "the model": fingerprint(base),
            "--lora or one of its options": msgspec.json.encode(lora).decode(),
            _DATA: data.digest,
        }
        self.lr = settings.lr or _default_lr(settings, self._sizes.width)
        self.stride = settings.batch_size
        self.validates = len(data.validation) > 0
        self.steps = settings.steps
        if settings.epochs:
            self.end = math.ceil(settings.epochs * data.rows_per_epoch)
        elif not settings.steps:
            self.end = _DEFAULT_EPOCHS * data.rows_per_epoch
            if self.end < _MIN_DEFAULT_STEPS * self.stride:
                self.steps, self.end = _MIN_DEFAULT_STEPS, None

    def plan(self, cluster: TrainingCluster, *, more: bool) -> TrainingPlan:
        plan = plan_more if more else plan_training
        settings, batches = self._settings, (self.end or math.inf) / self.stride
        rounds = bool(settings.round_steps or settings.round_time)
        budget = Budget(min(self.steps or math.inf, batches), self.end is not None, rounds)
        found = plan(self._sizes, self.spec.workload, settings.mode, cluster, budget)
        if not self.spec.anatomy.sample:  # This reads every weight, so it waits until they fit.
            self.spec = self._verified()
        return found

    def _verified(self) -> ModelSpec:
        from potluck.train.model.probe import verify

        def read(name: str) -> Tensor:
            self._report("checking the model")
            return self.tensor(name)

        return verify(self.spec, self._sample, read)

    def batch(self, position: int) -> bytes:
        return pack_rows(self._data.rows(position, self.stride))

    def validation(self, replicas: int) -> list[bytes]:
        rows = self._data.validation
        return [pack_rows(rows[first::replicas]) for first in range(min(replicas, len(rows)))]

    def export(self, checkpoint: Checkpoint, more: Mapping[str, bytes]) -> None:
        export_model(self._base, self._settings, checkpoint, self._out, {**more, **self.files})


class FileTask(TrainingTask):
    """A task file, trained by averaging on every device that has room for its whole model.

    Each worker makes its own batches, so a batch here is only its number.
    """

    unit = "examples"

    def __init__(self, settings: TrainSettings, out: Path, may_run_code: bool) -> None:
        self._out = out
        self.spec = spec = TaskSpec(read_task(Path(settings.model)))
        task = TaskRunner(spec.source, may_run_code, settings.seed, settings.step_timeout)
        state = {n: t for n, t in task.model.state_dict().items() if isinstance(t, Tensor)}
        trained = {n: p.numel() for n, p in task.model.named_parameters() if p.requires_grad}
        self._types = {name: tensor.dtype for name, tensor in state.items()}
        # Between rounds, only the trained name of a tied parameter has the shared weights.
        names = {id(p): name for name, p in task.model.named_parameters()}
        every = task.model.named_parameters(remove_duplicate=False)
        self._tied = {name: names[id(p)] for name, p in every}
        self._device_bytes = sum(tensor.nbytes for tensor in state.values()) + _BATCH_BYTES
        self._device_bytes += _OPTIMISER_BYTES * sum(trained.values())
        self._ram_bytes = _AVERAGING_BYTES * sum(trained.values())
        shapes = [(name, tuple(tensor.shape), name in trained) for name, tensor in state.items()]
        self.identity = {"the model": xxhash.xxh3_128_hexdigest(msgspec.json.encode(shapes))}
        self.lr = settings.lr or _TASK_LR
        self.steps = settings.steps or _TASK_STEPS
        self.validates = task.code.has("validate")
        task.close()

    def plan(self, cluster: TrainingCluster, *, more: bool) -> TrainingPlan:
        replicas: list[Replica] = []
        reasons = []
        for place in training_devices(cluster, lambda *_: self._ram_bytes):
            memory = {RAM: self._ram_bytes}
            memory[place.device.pool] = memory.get(place.device.pool, 0) + self._device_bytes
            has_replica = any(each.ranks[0].machine == place.machine.id for each in replicas)
            if not place.holds(memory):
                reasons.append(
                    f"{place.name} is left out: it has {format_size(place.free_bytes)} free, and "
                    f"the task needs {format_size(memory[place.device.pool])}."
                )
            elif not (place.memory_only and has_replica):
                rank = Rank(
                    machine=place.machine.id,
                    device=place.device.name,
                    layers=(0, 0),
                    memory=memory,
                    threads=place.threads,
                    recompute=False,
                )
                replicas.append(Replica(ranks=(rank,), micro_rows=1))
        if not replicas and not more:
            reasons.append("Free some memory, or make the model smaller.")
            raise DoesNotFitError(" ".join(reasons))
        return TrainingPlan(replicas=tuple(replicas), reasons=tuple(reasons))

    def batch(self, position: int) -> bytes:
        return str(position).encode()

    def validation(self, replicas: int) -> list[bytes]:
        return [b""]

    def export(self, checkpoint: Checkpoint, more: Mapping[str, bytes]) -> None:
        keys = model_keys(checkpoint)
        keys |= {name: keys[first] for name, first in self._tied.items() if first in keys}
        state = {name: checkpoint.tensor(keys[name]).to(kind) for name, kind in self._types.items()}
        with publishing(self._out, last=_TASK_RESULT) as folder:
            for file, data in {_TASK_RESULT: pack(state), **more}.items():
                (folder / file).write_bytes(data)


def open_model(settings: TrainSettings, report: Report) -> "BaseModel":
    """A checkpoint that is run also gets its base model here, without the job's data."""
    from potluck.train.base import open_base

    return open_base(
        settings.model,
        from_scratch=settings.from_scratch,
        seed=settings.seed,
        report=report,
        tokenizer=settings.tokenizer,
    )


def export_model(
    base: "BaseModel",
    settings: TrainSettings,
    checkpoint: Checkpoint,
    out: Path,
    more: Mapping[str, bytes],
) -> None:
    from potluck.train.export import export
    from potluck.train.model import resolve_targets

    keys = model_keys(checkpoint)
    lora = settings.adapter and resolve_targets(base.model, settings.adapter)
    export(base, lora, keys, lambda name: checkpoint.tensor(keys[name]), out, more)


def fingerprint(base: "BaseModel") -> str:
    """Hashes the shapes and the first and last layers, so a model may be moved or fetched anew."""
    shapes = base.shapes()
    facts = [sorted(shapes.items()), [base.config.get(key) for key in _FINGERPRINT_KEYS]]
    digest = xxhash.xxh3_128(msgspec.json.encode(facts))
    for name in sorted(name for name in shapes if name.startswith(base.end_layers)):
        digest.update(base.tensor(name).float().contiguous().numpy().data)
    return digest.hexdigest()


def _default_lr(settings: TrainSettings, width: int) -> float:
    """Wider models take smaller steps. These give the customary rates at a width of 4,096."""
    if settings.lora:
        return min(0.8 / width, 3e-3)
    return min(0.6 / width, 3e-3) if settings.from_scratch else min(0.1 / width, 1e-3)
