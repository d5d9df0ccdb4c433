"""What the leader needs to know of whatever is trained."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from torch import Tensor

from potluck.core.hardware import Links, Machine
from potluck.core.training import TrainingPlan
from potluck.jobs.checkpoints import Checkpoint
from potluck.train.protocol import ModelPlan, TaskPlan


class Subject(Protocol):
    unit: str
    notes: Sequence[str]
    identity: dict[str, str]  # By the words for what a resumed job may not change.
    lr: float
    stride: int  # A batch moves the data's position on by this much.
    steps: int | None  # The job ends after these,
    end: int | None  # or at this position.
    validates: bool

    @property
    def plan(self) -> ModelPlan | TaskPlan: ...

    def arrange(
        self, machines: Sequence[Machine], threads: Mapping[str, int], links: Links, *, more: bool
    ) -> TrainingPlan:
        """Raises DoesNotFitError, unless it is asked for `more` groups beside some that run."""

    def tensor(self, name: str) -> Tensor:
        """Of the base model, for a worker that asks."""

    def batch(self, position: int) -> bytes: ...

    def validation(self, groups: int) -> list[bytes]:
        """For at most so many groups, one each."""

    def export(self, checkpoint: Checkpoint) -> None: ...
