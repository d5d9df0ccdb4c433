"""A task file, trained by averaging on every machine that has room for its model."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
import xxhash
from torch import Tensor

from potluck.core.errors import DoesNotFitError
from potluck.core.hardware import RAM, Links, Machine
from potluck.core.train_settings import TrainSettings
from potluck.core.training import Rank, Replica, TrainingPlan
from potluck.core.units import MIB, format_size
from potluck.jobs.checkpoints import Checkpoint
from potluck.jobs.out import publishing
from potluck.jobs.pytorch import pack
from potluck.jobs.task import read_task
from potluck.train.leader import saving
from potluck.train.planner.memory import training_devices
from potluck.train.protocol import TaskPlan
from potluck.train.task import TaskRunner

_RESULT = "model.safetensors"
_USUAL_STEPS = 1000
_USUAL_LR = 1e-3
_OPTIMISER_BYTES = 12  # For each trained value: its gradient and AdamW's moments.
_AVERAGING_BYTES = 10
_BATCH_BYTES = 64 * MIB  # A guess: only the task knows its activations.


class TaskSubject:
    unit = "examples"
    stride = 1

    def __init__(self, settings: TrainSettings, out: Path, may_run_code: bool) -> None:
        self._out = out
        self.plan = TaskPlan(read_task(Path(settings.model)))
        task = TaskRunner(self.plan.source, may_run_code, settings.seed, settings.step_timeout)
        state = {n: t for n, t in task.model.state_dict().items() if isinstance(t, Tensor)}
        trained = {n: p.numel() for n, p in task.model.named_parameters() if p.requires_grad}
        self._types = {name: tensor.dtype for name, tensor in state.items()}
        self._own_bytes = sum(tensor.nbytes for tensor in state.values()) + _BATCH_BYTES
        self._own_bytes += _OPTIMISER_BYTES * sum(trained.values())
        self._ram_bytes = _AVERAGING_BYTES * sum(trained.values())
        shapes = [(name, tuple(tensor.shape), name in trained) for name, tensor in state.items()]
        self.identity = {"the model": xxhash.xxh3_128_hexdigest(msgspec.json.encode(shapes))}
        self.notes: Sequence[str] = ()
        self.lr = settings.lr or _USUAL_LR
        self.steps: int | None = settings.steps or _USUAL_STEPS
        self.end: int | None = None
        self.validates = task.code.has("validate")
        task.close()

    def arrange(
        self, machines: Sequence[Machine], threads: Mapping[str, int], links: Links, *, more: bool
    ) -> TrainingPlan:
        groups: list[Replica] = []
        reasons = []
        for place in training_devices(machines, threads, lambda *_: self._ram_bytes):
            memory = {RAM: self._ram_bytes}
            memory[place.device.pool] = memory.get(place.device.pool, 0) + self._own_bytes
            if not place.holds(memory):
                reasons.append(
                    f"{place.name} is left out: it has {format_size(place.free_bytes)} free, and the "
                    f"task needs {format_size(memory[place.device.pool])}."
                )
            elif not (
                place.memory_only and any(g.ranks[0].machine == place.machine.id for g in groups)
            ):
                seat = Rank(
                    machine=place.machine.id,
                    device=place.device.name,
                    layers=(0, 0),
                    memory=memory,
                    threads=place.threads,
                    recompute=False,
                )
                groups.append(Replica(ranks=(seat,), micro_rows=1))
        if not groups and not more:
            raise DoesNotFitError(
                " ".join([*reasons, "Free some memory, or make the model smaller."])
            )
        return TrainingPlan(replicas=tuple(groups), reasons=tuple(reasons))

    def tensor(self, name: str) -> Tensor:
        raise KeyError(name)  # Each worker builds the model itself.

    def batch(self, position: int) -> bytes:
        return str(position).encode()

    def validation(self, groups: int) -> list[bytes]:
        return [b""]

    def export(self, checkpoint: Checkpoint) -> None:
        keys = saving.results(checkpoint)
        state = {name: checkpoint.tensor(keys[name]).to(kind) for name, kind in self._types.items()}
        with publishing(self._out, last=_RESULT) as folder:
            (folder / _RESULT).write_bytes(pack(state))
