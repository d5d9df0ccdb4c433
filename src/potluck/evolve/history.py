"""All that a job has found so far, and its checkpoints."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from msgspec import Struct
from msgspec.structs import replace

from potluck.core.errors import InvalidRequestError
from potluck.core.evolution import EvolveSettings
from potluck.evolve import noise
from potluck.evolve.search import WORST, Individual, State, to_bytes, to_vector
from potluck.jobs.checkpoints import Checkpoint, Checkpoints

HISTORY_VERSION = 1
_BEST = "best"


class Best(Struct, frozen=True):
    fitness: float
    generation: int
    genome: str | None
    weights: bytes = b""


class History(Struct, kw_only=True):
    """Champions are compared on one seed, so the best is not just the one that was luckiest."""

    settings: EvolveSettings
    shapes: dict[str, list[int]]  # Of the evolving parameters.
    own: dict[str, Any] = {}  # The task's SETTINGS, as they last were.
    task: int = 0  # A digest of what the scores came from: its text and its frozen weights.
    first: tuple[int, float] | None = None  # The first champion to score: generation and fitness.
    best: Best | None = None
    curves: dict[str, list[tuple[int, float]]] = {}
    failed: int = 0  # Candidates that were ranked last for it.

    def check_seed(self, generation: int) -> int:
        """It changes until a champion has scored, in case the task fails on some seeds."""
        return noise.derive(
            self.settings.seed, "check", self.first[0] if self.first else generation
        )

    def add(
        self, generation: int, champion: Individual, fitness: float, scores: Sequence[float]
    ) -> None:
        """A generation may be added again after resuming, to the same effect."""
        if fitness > WORST:
            self.first = self.first or (generation, fitness)
            self._plot("fitness", generation, fitness)
            if self.best is None or fitness >= self.best.fitness:
                weights = b"" if champion.weights is None else to_bytes(champion.weights)
                self.best = Best(fitness, generation, champion.genome, weights)
        if finite := [score for score in scores if math.isfinite(score)]:
            self._plot("population mean", generation, sum(x / len(finite) for x in finite))
            self._plot("population best", generation, max(finite))

    def _plot(self, name: str, generation: int, value: float) -> None:
        curve = self.curves.setdefault(name, [])
        if curve and curve[-1][0] == generation:
            curve.pop()
        curve.append((generation, value))


class _Record(Struct, frozen=True):
    version: int
    history: History
    state: State


def save(checkpoints: Checkpoints, history: History, state: State) -> None:
    vectors = dict(state.vectors)
    if history.best and history.best.weights:
        vectors[_BEST] = history.best.weights
        history = replace(history, best=replace(history.best, weights=b""))
    with checkpoints.writing(state.generation) as writer:
        for name, data in vectors.items():
            writer.add({name: torch.from_numpy(to_vector(data))})
        writer.record(_Record(HISTORY_VERSION, history, replace(state, vectors={})))


def load(checkpoint: Checkpoint) -> tuple[History, State]:
    record = checkpoint.record(_Record)
    if record.version > HISTORY_VERSION:
        raise InvalidRequestError("The checkpoint is from a newer Potluck. Upgrade this one.")
    vectors = {name: to_bytes(checkpoint.tensor(name).numpy()) for name in checkpoint.names()}
    history = record.history
    if history.best:
        history.best = replace(history.best, weights=vectors.pop(_BEST, b""))
    return history, replace(record.state, vectors=vectors)
