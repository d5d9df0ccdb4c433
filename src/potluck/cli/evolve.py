import enum
from pathlib import Path
from typing import Annotated, Any

import typer

from potluck.cli import arguments as given
from potluck.cli.following import run_job
from potluck.client.evolution import evolve_spec
from potluck.core.errors import InvalidRequestError
from potluck.core.evolution import read_evolve_settings


class Method(enum.StrEnum):
    es = "es"
    ga = "ga"


def _setting(help: str, metavar: str) -> Any:
    def check(option: typer.CallbackParam, value: float | None) -> float | None:
        try:
            read_evolve_settings({} if value is None else {str(option.name): value})
        except InvalidRequestError as error:
            raise typer.BadParameter(str(error)) from None
        return value

    parser = given.seconds if metavar == "TIME" else None
    return typer.Option(help=help, metavar=metavar, callback=check, parser=parser)


def evolve(
    task: Annotated[
        Path,
        typer.Argument(
            metavar="TASK.py",
            help="Defines build() and fitness(model, seed). Its SETTINGS replace the defaults.",
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="For checkpoints and the result.")],
    generations: Annotated[int | None, _setting("In all. Default: 100.", "N")] = None,
    population: Annotated[
        int | None, _setting("Candidates a generation. Default: 64.", "N")
    ] = None,
    seed: Annotated[int | None, _setting("Decides the whole run. Default: 0.", "N")] = None,
    method: Annotated[
        Method | None,
        typer.Option(
            case_sensitive=False,
            help="Evolution strategies, or the genetic algorithm. Default: es, unless the task "
            "has its own genomes.",
        ),
    ] = None,
    sigma: Annotated[
        float | None, _setting("The size of the noise. Default: 0.1, less for larger models.", "X")
    ] = None,
    lr: Annotated[float | None, _setting("Adam's rate, for es. Default: sigma.", "X")] = None,
    weight_decay: Annotated[float | None, _setting("As AdamW's, for es. Default: 0.", "X")] = None,
    parents: Annotated[
        int | None, _setting("How many breed, for ga. Default: an eighth of the population.", "N")
    ] = None,
    target: Annotated[float | None, _setting("Stop once the fitness reaches this.", "X")] = None,
    timeout: Annotated[
        float | None, _setting("The longest that one candidate may take. Default: 5m.", "TIME")
    ] = None,
    checkpoint_every: Annotated[float | None, _setting("Default: 1m.", "TIME")] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue from the last checkpoint in --out.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace what an earlier job left in --out.")
    ] = False,
    detach: Annotated[
        bool, typer.Option("--detach", help="Return at once. `potluck jobs` follows the job.")
    ] = False,
    json: given.Json = False,
) -> None:
    """Evolve a neural network on this machine, and on members started with --allow-code."""
    options = {
        "generations": generations,
        "population": population,
        "seed": seed,
        "method": method.value if method else None,
        "sigma": sigma,
        "lr": lr,
        "weight_decay": weight_decay,
        "parents": parents,
        "target": target,
        "timeout": timeout,
        "checkpoint_every": checkpoint_every,
    }
    spec = evolve_spec(task, out, options, resume=resume, overwrite=overwrite)
    run_job(spec, as_json=json, detach=detach)
