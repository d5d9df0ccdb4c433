"""The leader's copy of the search, all that it has found so far, and their checkpoints."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import msgspec
import torch
from msgspec import Struct, field
from msgspec.structs import asdict, replace

from potluck.core.errors import InvalidRequestError
from potluck.core.evolution import UNCHANGEABLE, EvolveSettings, read_evolve_settings
from potluck.evolve import noise, search
from potluck.evolve.protocol import CHAMPION, Built, Next
from potluck.evolve.search import WEIGHTS, WORST, Individual, SearchState, open_search, to_bytes
from potluck.jobs.checkpoints import Checkpoint, Checkpoints

HISTORY_VERSION = 1
_BEST = "best"


class Best(Struct, frozen=True):
    """The champion with the highest fitness so far, which will be the result."""

    fitness: float
    generation: int
    genome: str | None
    weights: bytes = b""


class History(Struct, kw_only=True):
    """How far a job has come. Checkpoints store it, so its field names are a stored format.

    Every generation's champion is scored on the same seed, so the best isn't just the luckiest.
    """

    settings: EvolveSettings
    shapes: dict[str, list[int]]  # Of the evolving parameters.
    task_settings: dict[str, Any] = field(name="own", default_factory=dict)  # Its last SETTINGS.
    task_digest: int = field(name="task", default=0)  # Of its text and its frozen weights.
    first: tuple[int, float] | None = None  # The first champion to score: generation and fitness.
    best: Best | None = None
    curves: dict[str, list[tuple[int, float]]] = {}
    failed: int = 0  # How many candidates were ranked last because they failed.

    def change_settings(self, options: Mapping[str, Any]) -> None:
        before = asdict(self.settings)
        for name in UNCHANGEABLE:
            if options.get(name, before[name]) != before[name]:
                raise InvalidRequestError(
                    f"This job began with --{name} {before[name]}, which can't change. "
                    "Go back to that, or start again with --overwrite in place of --resume."
                )
        self.settings = read_evolve_settings(before | dict(options))

    def champion_seed(self, generation: int) -> int:
        """It changes until a champion has scored, in case the task fails on some seeds."""
        first = self.first[0] if self.first else generation
        return noise.derive(self.settings.seed, "check", first)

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
    """A checkpoint's JSON. Its vectors are stored beside it as tensors."""

    version: int
    history: History
    state: SearchState


class Evolution:
    """The leader's search and its history. Evaluators' copies of the search must agree with it."""

    def __init__(self, history: History, state: SearchState, given: Collection[str] = ()) -> None:
        """`given` names the settings that the user has just chosen, which override the task's."""
        self._given = given
        self.history = history
        self.search = open_search(history.settings, state)
        # Earlier generations' digests are kept, to check scores that arrive late.
        self.digests = {state.generation: self.search.digest()}

    @classmethod
    def fresh(cls, built: Built, weights: bytes) -> "Evolution":
        settings = built.settings
        if not weights and settings.method == "es":
            raise InvalidRequestError(
                "Evolution strategies can't use a task's own genomes. Leave out --method, or "
                "remove genome() and mutate() from the task."
            )
        if settings.method is None:
            settings = replace(settings, method="es" if weights else "ga")
        state = SearchState(vectors={WEIGHTS: weights} if weights else {})
        own = built.task_settings
        return cls(History(settings=settings, shapes=built.evolving, task_settings=own), state)

    @classmethod
    def resumed(cls, checkpoint: Checkpoint, options: Mapping[str, Any]) -> "Evolution":
        record = checkpoint.record(_Record)
        if record.version > HISTORY_VERSION:
            raise InvalidRequestError("The checkpoint is from a newer Potluck. Upgrade this one.")
        vectors = {name: to_bytes(checkpoint.tensor(name).numpy()) for name in checkpoint.names()}
        history = record.history
        if history.best:
            history.best = replace(history.best, weights=vectors.pop(_BEST, b""))
        history.change_settings(options)
        return cls(history, replace(record.state, vectors=vectors), set(options))

    def save(self, checkpoints: Checkpoints) -> None:
        history, state = self.history, self.search.state()
        vectors = dict(state.vectors)
        if history.best and history.best.weights:
            vectors[_BEST] = history.best.weights
            history = replace(history, best=replace(history.best, weights=b""))
        with checkpoints.writing(state.generation) as writer:
            for name, data in vectors.items():
                writer.add({name: torch.from_numpy(search.to_vector(data))})
            writer.record(_Record(HISTORY_VERSION, history, replace(state, vectors={})))

    def apply_edits(self, built: Built, text: str) -> list[str]:
        """Follows edits to the task since the checkpoint, and returns notes for the user."""
        history, notes = self.history, []
        edited = {k: v for k, v in built.task_settings.items() if history.task_settings.get(k) != v}
        if edited := {k: v for k, v in edited.items() if k not in self._given}:
            history.change_settings(edited)
            self.search = open_search(history.settings, self.search.state())
        task = search.digest_of(text.encode(), msgspec.json.encode(built.fixed))
        if history.best and task != history.task_digest:
            history.best = None
            notes.append(
                "The task or its frozen weights have changed since the checkpoint, so the result "
                "will be the best from here on."
            )
        history.task_settings, history.task_digest = built.task_settings, task
        return notes

    @property
    def settings(self) -> EvolveSettings:
        return self.history.settings

    @property
    def generation(self) -> int:
        return self.search.generation

    @property
    def reached_target(self) -> bool:
        best, target = self.history.best, self.settings.target
        return best is not None and target is not None and best.fitness >= target

    def record(self, scores: Mapping[int, float], genomes: Mapping[int, str]) -> Next:
        """Adds a generation to the history, and returns what every search needs to advance."""
        genome = genomes.get(CHAMPION)
        champion = self.search.champion() if genome is None else Individual(genome=genome)
        ordered = [scores[index] for index in range(len(scores) - 1)]
        self.history.add(self.generation, champion, scores[CHAMPION], ordered)
        chosen = search.fittest(ordered, self.settings.parent_count) if genomes else []
        champion_seed = self.history.champion_seed(self.generation + 1)
        return Next(ordered, {index: genomes[index] for index in chosen}, champion_seed)

    def advance(self, step: Next) -> None:
        self.search.advance(step.scores, step.genomes)
        self.digests[self.generation] = self.search.digest()
