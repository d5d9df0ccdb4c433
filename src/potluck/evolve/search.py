"""The search methods: evolution strategies, and the genetic algorithm on seeds or on genomes.

The leader and every evaluator each keep a `Search`. Its candidates follow from its state and the
job's seed, and its next state from their scores, so nothing else has to travel. Weights are one
vector of float32, changed only by operations that IEEE 754 rounds alike everywhere.
"""

import itertools
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import xxhash
from msgspec import Struct

from potluck.core.evolution import EvolveSettings
from potluck.evolve import noise
from potluck.evolve.noise import Vector

WORST = -math.inf  # The score of a candidate that failed.
WEIGHTS = "weights"

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-8
_MAX_CORRECTED_UPDATES = 40_000  # By then, 1 - beta ** updates has rounded to 1.
_F = np.float32

Lineage = list[tuple[int, float]]  # Seeds, each with its sigma, which may change on resuming.


@dataclass(frozen=True)
class Individual:
    """One model. It has weights, or else the task makes it from the genome, the seed or both."""

    weights: Vector | None = None
    genome: str | None = None  # JSON.
    seed: int | None = None


class SearchState(Struct, frozen=True, kw_only=True):
    """All that is needed to open a search again. Checkpoints store it."""

    generation: int = 0
    vectors: dict[str, bytes] = {}  # There are none where the task has genomes of its own.
    updates: int = 0  # How many steps Adam has made.
    parents: list[str] = []  # Genomes as JSON, the best first.


class Search(ABC):
    """A method that proposes a generation's candidates, and learns from their scores."""

    def __init__(self, settings: EvolveSettings, state: SearchState) -> None:
        self.generation, self._settings = state.generation, settings

    @abstractmethod
    def candidate(self, index: int) -> Individual: ...

    def champion(self) -> Individual:
        """The individual that would be the result if the search ended now."""
        return self.candidate(0)

    @abstractmethod
    def advance(self, scores: Sequence[float], genomes: Mapping[int, str]) -> None:
        """`genomes` has those of the `fittest` candidates, where the task makes them."""

    @abstractmethod
    def digest(self) -> int: ...

    @abstractmethod
    def state(self) -> SearchState: ...

    def _seed(self, purpose: str, index: int) -> int:
        return noise.derive(self._settings.seed, purpose, self.generation, index)


def open_search(settings: EvolveSettings, state: SearchState) -> Search:
    if not state.vectors:
        return GenomeGenetics(settings, state)
    return (SeedGenetics if settings.method == "ga" else EvolutionStrategies)(settings, state)


class EvolutionStrategies(Search):
    """Evolution strategies (Salimans et al., arXiv 1703.03864).

    Candidates come in mirrored pairs, the weights plus and minus one seed's noise. The differences
    between their ranks weight that noise into a gradient, which AdamW climbs.
    """

    def __init__(self, settings: EvolveSettings, state: SearchState) -> None:
        super().__init__(settings, state)
        self._updates = state.updates
        self._weights = to_vector(state.vectors[WEIGHTS])
        self._mean, self._square = (
            to_vector(state.vectors[name]) if state.updates else np.zeros_like(self._weights)
            for name in ("mean", "square")
        )
        self._sigma = settings.sigma_for(len(self._weights))

    def candidate(self, index: int) -> Individual:
        pair, mirrored = divmod(index, 2)
        sigma = -self._sigma if mirrored else self._sigma
        return Individual(noise.perturbed(self._weights, self._seed("pair", pair), sigma))

    def champion(self) -> Individual:
        return Individual(self._weights)

    def advance(self, scores: Sequence[float], genomes: Mapping[int, str]) -> None:
        ranks = [*centred_ranks(scores), 0.0]  # An odd candidate out has no mirror image.
        differences = [(ranks[i] - ranks[i + 1]) / len(scores) for i in range(0, len(scores), 2)]
        if any(differences):  # Ties give no gradient, and momentum shouldn't run on through them.
            seeds = [self._seed("pair", pair) for pair in range(len(differences))]
            self._adam_step(noise.mixed(seeds, differences, len(self._weights)))
        self.generation += 1

    def digest(self) -> int:
        return digest_of(self._weights, self._mean, self._square)

    def state(self) -> SearchState:
        moments = {"mean": self._mean, "square": self._square} if self._updates else {}
        vectors = {k: to_bytes(v) for k, v in {WEIGHTS: self._weights, **moments}.items()}
        return SearchState(generation=self.generation, vectors=vectors, updates=self._updates)

    def _adam_step(self, gradient: Vector) -> None:
        self._updates += 1
        rate = self._settings.lr or self._sigma
        self._mean = _F(_BETA_1) * self._mean + _F(1 - _BETA_1) * gradient
        self._square = _F(_BETA_2) * self._square + _F(1 - _BETA_2) * (gradient * gradient)
        deviation = np.sqrt(self._square / _F(self._bias_correction(_BETA_2))) + _F(_EPSILON)
        decayed = _F(1 - rate * self._settings.weight_decay) * self._weights
        step = _F(rate / self._bias_correction(_BETA_1))
        self._weights = decayed + step * (self._mean / deviation)

    def _bias_correction(self, beta: float) -> float:
        """Computes 1 - beta ** updates without `pow`, whose last bit varies between machines."""
        return 1 - math.prod(itertools.repeat(beta, min(self._updates, _MAX_CORRECTED_UPDATES)))


def centred_ranks(scores: Sequence[float]) -> list[float]:
    """Ranks from -0.5 for the worst to 0.5 for the best. Equals share the mean of their ranks."""
    ordered = np.sort(scores)
    twice = np.searchsorted(ordered, scores, "left") + np.searchsorted(ordered, scores, "right") - 1
    return [rank / (2 * (len(scores) - 1)) - 0.5 for rank in twice.tolist()]


class SeedGenetics(Search):
    """The genetic algorithm (Such et al., arXiv 1712.06567): truncation, mutation and one elite.

    Candidate 0 is the best parent, unchanged. Each of the others is a mutation of a random parent.
    An individual is the first weights plus the noise of each seed in its lineage. The parents'
    weights are kept, so a child costs one seed's noise however long its lineage is.
    """

    def __init__(self, settings: EvolveSettings, state: SearchState) -> None:
        super().__init__(settings, state)
        self._origin = to_vector(state.vectors[WEIGHTS])
        self._sigma = settings.sigma_for(len(self._origin))
        self._lineages: list[Lineage] = [
            [(seed, sigma) for seed, sigma in json.loads(text)] for text in state.parents or ["[]"]
        ]
        # Parents have all but their last few ancestors in common.
        columns = zip(*self._lineages, strict=False)
        shortest = min(map(len, self._lineages))
        shared = next((i for i, each in enumerate(columns) if len(set(each)) > 1), shortest)
        ancestor = mutated(self._origin, self._lineages[0][:shared])
        self._parents = [mutated(ancestor, lineage[shared:]) for lineage in self._lineages]

    def candidate(self, index: int) -> Individual:
        parent, mutations = self._child(index)
        return Individual(mutated(self._parents[parent], mutations))

    def champion(self) -> Individual:
        return Individual(self._parents[0], json.dumps(self._lineages[0]))

    def advance(self, scores: Sequence[float], genomes: Mapping[int, str]) -> None:
        if children := [self._child(i) for i in fittest(scores, self._settings.parent_count)]:
            self._parents = [mutated(self._parents[parent], more) for parent, more in children]
            self._lineages = [self._lineages[parent] + more for parent, more in children]
        self.generation += 1

    def digest(self) -> int:
        return digest_of(*self._parents)

    def state(self) -> SearchState:
        parents = [json.dumps(lineage) for lineage in self._lineages]
        vectors = {WEIGHTS: to_bytes(self._origin)}
        return SearchState(generation=self.generation, vectors=vectors, parents=parents)

    def _child(self, index: int) -> tuple[int, Lineage]:
        """A candidate's parent and its mutation. The elite has none."""
        if index == 0:
            return 0, []
        parent = self._seed("parent", index) % len(self._parents)
        return parent, [(self._seed("mutation", index), self._sigma)]


class GenomeGenetics(Search):
    """The same genetic algorithm on genomes: any JSON values, which the task makes and mutates."""

    def __init__(self, settings: EvolveSettings, state: SearchState) -> None:
        super().__init__(settings, state)
        self._parents = state.parents

    def candidate(self, index: int) -> Individual:
        if not self._parents:
            return Individual(seed=self._seed("founder", index))
        if index == 0:
            return Individual(genome=self._parents[0])
        parent = self._parents[self._seed("parent", index) % len(self._parents)]
        return Individual(genome=parent, seed=self._seed("mutation", index))

    def advance(self, scores: Sequence[float], genomes: Mapping[int, str]) -> None:
        chosen = fittest(scores, self._settings.parent_count)
        self._parents = [genomes[index] for index in chosen] or self._parents
        self.generation += 1

    def digest(self) -> int:
        return digest_of("\n".join(self._parents).encode())

    def state(self) -> SearchState:
        return SearchState(generation=self.generation, parents=self._parents)


def mutated(weights: Vector, lineage: Lineage) -> Vector:
    for seed, sigma in lineage:
        weights = noise.perturbed(weights, seed, sigma)
    return weights


def fittest(scores: Sequence[float], count: int) -> list[int]:
    """Lists the best candidates first. The earlier of equals wins, and failures are left out."""
    scored = (index for index, score in enumerate(scores) if score > WORST)
    return sorted(scored, key=lambda index: -scores[index])[:count]


def to_bytes(vector: Vector) -> bytes:
    return vector.astype("<f4", copy=False).tobytes()


def to_vector(data: bytes) -> Vector:
    return np.frombuffer(data, "<f4").astype(np.float32)


def digest_of(*parts: Vector | bytes) -> int:
    hasher = xxhash.xxh3_64()
    for part in parts:
        hasher.update(part if isinstance(part, bytes) else part.data)
    return hasher.intdigest()
