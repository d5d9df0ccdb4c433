"""What a user asks of evolution."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from potluck.core.errors import InvalidRequestError
from potluck.core.jobs import NODES, node_names
from potluck.core.options import Flag

Algorithm = Literal["es", "ga"]
MAX_POPULATION = 65536
UNCHANGEABLE = ("seed", "method")  # When a job resumes.

_Positive = Annotated[float, Meta(gt=0, le=1e9)]
_Fitness = Annotated[float, Meta(ge=-1e300, le=1e300)]


class EvolveSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The flags of `potluck evolve`. None stands for a default that depends on the task."""

    generations: Annotated[int, Meta(ge=1, le=10**9), Flag("In all, resumed ones too.")] = 100
    population: Annotated[int, Meta(ge=2, le=MAX_POPULATION), Flag("Candidates a generation.")] = 64
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1), Flag("Decides all that is random.")] = 0
    method: Annotated[
        Algorithm | None,
        Flag(
            "Evolution strategies, or the genetic algorithm.",
            default="es, unless the task has its own genomes",
        ),
    ] = None
    sigma: Annotated[
        _Positive | None,
        Flag("The noise's standard deviation.", default="0.1, less for larger models"),
    ] = None
    lr: Annotated[_Positive | None, Flag("Adam's rate, for es.", default="sigma")] = None
    weight_decay: Annotated[float, Meta(ge=0, le=1), Flag("As AdamW's, for es.")] = 0.0
    parents: Annotated[
        Annotated[int, Meta(ge=1, le=MAX_POPULATION)] | None,
        Flag("How many breed, for ga.", default="an eighth of the population"),
    ] = None
    target: Annotated[_Fitness | None, Flag("Stop once the fitness reaches this.")] = None
    timeout: Annotated[_Positive, Flag("The longest that one candidate may take.", "TIME")] = 300.0
    checkpoint_every: Annotated[
        float, Meta(ge=0, le=1e9), Flag("The time between checkpoints.", "TIME")
    ] = 60.0
    nodes: Annotated[tuple[str, ...], NODES] = ()

    @property
    def setup_timeout(self) -> float:
        """For importing the task and its first `build()`, which may download a model."""
        return 10 * self.timeout

    @property
    def parent_count(self) -> int:
        return min(self.population, self.parents or max(1, self.population // 8))

    def sigma_for(self, weights: int) -> float:
        """The more weights move at once, the less each should. Square roots round alike on every
        machine, which powers don't."""
        return self.sigma or min(0.1, 0.2 / math.sqrt(math.sqrt(weights)))


class EvolveSpec(Struct, frozen=True):
    """A `JobSpec`'s settings."""

    task: str  # The file's absolute path.
    options: dict[str, Any] = {}  # Those settings that the user gave. They outrank the task's.


def read_evolve_settings(options: Mapping[str, Any], where: str = "The options") -> EvolveSettings:
    names = EvolveSettings.__struct_fields__
    if unknown := [name for name in options if name not in names]:
        raise InvalidRequestError(
            f"{where} can't have {unknown[0]!r}. The settings are {', '.join(names)}."
        )
    options = {**options, "nodes": node_names(options.get("nodes", ()))}
    for name, value in options.items():
        try:
            msgspec.convert({name: value}, EvolveSettings)
        except msgspec.ValidationError as error:
            reason = str(error).partition(" - at ")[0].replace("`", "").replace(" | null", "")
            raise InvalidRequestError(f"{where} can't have {name}={value!r}. {reason}.") from None
    return msgspec.convert(options, EvolveSettings)
