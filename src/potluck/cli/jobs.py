"""`potluck jobs`. With no node running, it goes by what this machine's last one left."""

import contextlib
import enum
import time
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal

import typer

from potluck.cli import arguments as given
from potluck.cli import connection
from potluck.cli.arguments import Json
from potluck.cli.examples import epilog
from potluck.cli.output import note, print_json, print_table, say
from potluck.cli.progress import latest, pace, shown_for_job, steps
from potluck.client.client import Client, succeeded
from potluck.client.options import evolve_spec, training_spec
from potluck.core.errors import InvalidRequestError, UnavailableError
from potluck.core.evolution import read_evolve_settings
from potluck.core.jobs import JobSpec, JobView, no_such_job
from potluck.core.train_settings import Optimizer, Schedule
from potluck.core.training import Backend, Mode, Precision
from potluck.jobhost.store import JobRecord, JobStore
from potluck.node.home import Home


def _option(panel: str, help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, show_default=False, **more)


def _time(panel: str, help: str) -> Any:
    return _option(panel, help, parser=given.seconds, metavar="TIME")


_LENGTH, _DATA, _LEARNING = "How long", "Data", "Learning"
_LORA, _CLUSTER, _SAFETY = "LoRA", "Cluster", "Checkpoints"


def train(
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="The folder for checkpoints and the result.")
    ],
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="MODEL",
            help="A folder of safetensors, org/repo, a config.json, or a task's .py file.",
        ),
    ] = None,
    data: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Text, JSON Lines, JSON, CSV or Parquet.")
    ] = None,
    from_scratch: Annotated[
        bool | None, typer.Option("--from-scratch", help="Start from random weights.")
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="MODEL", help="From scratch, take this model's tokenizer.")
    ] = None,
    steps: Annotated[
        int | None, _option(_LENGTH, "Optimiser steps of the fastest group.", min=1)
    ] = None,
    epochs: Annotated[
        float | None, _option(_LENGTH, "Passes over the data. Default: 3, or at least 40 steps.")
    ] = None,
    time_limit: Annotated[
        float | None, _time(_LENGTH, "Stop after training so long, and write the result.")
    ] = None,
    batch_size: Annotated[
        int | None, _option(_DATA, "Rows in a step of one group. Default: 8.", min=1)
    ] = None,
    length: Annotated[
        int | None, _option(_DATA, "Tokens in a row. Default: to suit the data.", min=2)
    ] = None,
    validation: Annotated[
        float | None, _option(_DATA, "The share held out. Default: 0.05, or none of a small file.")
    ] = None,
    validate_every: Annotated[
        int | None, _option(_DATA, "Steps between validations. Default: a tenth of them.", min=1)
    ] = None,
    seed: Annotated[
        int | None, _option(_DATA, "For the order of rows and new weights. Default: 0.", min=0)
    ] = None,
    lr: Annotated[
        float | None, _option(_LEARNING, "The peak learning rate. Default: to suit the model.")
    ] = None,
    schedule: Annotated[
        Schedule | None, _option(_LEARNING, "How the rate falls. Default: cosine.")
    ] = None,
    warmup: Annotated[
        int | None, _option(_LEARNING, "Steps in which it rises. Default: a twentieth.", min=0)
    ] = None,
    optimizer: Annotated[Optimizer | None, _option(_LEARNING, "Default: adamw.")] = None,
    weight_decay: Annotated[float | None, _option(_LEARNING, "Default: 0.01.", min=0)] = None,
    clip: Annotated[
        float | None, _option(_LEARNING, "The largest gradient norm, or 0. Default: 1.", min=0)
    ] = None,
    precision: Annotated[
        Precision | None, _option(_LEARNING, "Default: auto, which is bf16 where it is faster.")
    ] = None,
    lora: Annotated[
        int | None, _option(_LORA, "Train an adapter of this rank.", min=1, metavar="RANK")
    ] = None,
    lora_alpha: Annotated[float | None, _option(_LORA, "Default: twice the rank.")] = None,
    lora_targets: Annotated[
        str | None, _option(_LORA, "Such as q_proj,v_proj. Default: all.", metavar="A,B")
    ] = None,
    four_bit: Annotated[
        bool | None, _option(_LORA, "Hold the frozen model in 4 bits.", "--four-bit")
    ] = None,
    mode: Annotated[
        Mode | None, _option(_CLUSTER, "Default: auto, which chooses and says why.")
    ] = None,
    backend: Annotated[
        Backend | None,
        _option(_CLUSTER, "For a pipeline's tensors. Only mesh, the default, is encrypted."),
    ] = None,
    round_steps: Annotated[
        int | None,
        _option(_CLUSTER, "Average after so many steps of every group: reproducible.", min=1),
    ] = None,
    round_time: Annotated[
        float | None, _time(_CLUSTER, "Average this often. Default: to suit the job and the links.")
    ] = None,
    outer_lr: Annotated[
        float | None, _option(_CLUSTER, "The rate for the mean delta. Default: 0.7 to 1.")
    ] = None,
    outer_momentum: Annotated[
        float | None, _option(_CLUSTER, "For a job's middle rounds. Default: up to 0.9.")
    ] = None,
    delta_bits: Annotated[
        Literal[4, 8, 32] | None, _option(_CLUSTER, "Bits for each value of a delta. Default: 4.")
    ] = None,
    step_timeout: Annotated[
        float | None, _time(_CLUSTER, "The longest that a task's call may take. Default: 10m.")
    ] = None,
    checkpoint_every: Annotated[float | None, _time(_SAFETY, "Default: 10m.")] = None,
    keep: Annotated[int | None, _option(_SAFETY, "How many to keep. Default: 3.", min=1)] = None,
    resume: Annotated[
        bool, _option(_SAFETY, "Continue the job in --out, with its settings.", "--resume")
    ] = False,
    overwrite: Annotated[
        bool, _option(_SAFETY, "Replace an earlier job in --out.", "--overwrite")
    ] = False,
    detach: Annotated[
        bool, typer.Option("--detach", help="Return at once. `potluck jobs` follows it.")
    ] = False,
    json: given.Json = False,
) -> None:
    """Fine-tune a model on the cluster, or train a new one."""
    settings = dict(locals())
    for name in ("out", "resume", "overwrite", "detach", "json"):
        del settings[name]
    if model is None and not resume:
        raise typer.BadParameter("Name a model, or add --resume.", param_hint="MODEL")
    spec = training_spec(out, settings, resume=resume, overwrite=overwrite)
    run_job(spec, as_json=json, detach=detach)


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


_Id = Annotated[str, typer.Argument(metavar="ID", help="As `potluck jobs` lists it.")]

app = typer.Typer(epilog=epilog("jobs"))


@app.callback(invoke_without_command=True)
def jobs(context: typer.Context, json: Json = False) -> None:
    """List the cluster's training and evolution jobs."""
    context.obj = json
    if context.invoked_subcommand:
        return
    client = connection.find()
    views = (
        client.jobs() if client else [each.view for each in JobStore(Home.default().path).read()]
    )
    if json:
        print_json({"jobs": views})
    elif not views:
        say("There are no jobs. `potluck train` and `potluck evolve` start one.")
    else:
        print_table(("ID", "State", "Job", "Node", "Step", "Latest", "Out"), map(_row, views))
        if not client and not all(view.ended for view in views):
            note("No node is running. `potluck up` or `potluck jobs watch ID` resumes paused jobs.")


@app.command(epilog=epilog("jobs cancel"))
def cancel(context: typer.Context, id: _Id, json: Json = False) -> None:
    """End a job. It saves a checkpoint first, from which --resume continues."""
    client = connection.find()
    if client and (found := client.job(id)).status.step and not found.ended:
        note("Waiting for its checkpoint. Cancel it again to end it without one.")
    view = client.cancel_job(id) if client else JobStore(Home.default().path).cancel(_stored(id))
    if json or context.obj:
        print_json(view)
    elif view.state == "cancelled":
        say(f"Cancelled job {id}. The command that started it continues it with --resume.")
    else:
        say(f"Job {id} had ended already: {view.state}.")


@app.command(epilog=epilog("jobs watch"))
def watch(context: typer.Context, id: _Id, json: Json = False) -> None:
    """Show a job's progress until it ends, and then its result."""
    as_json = json or context.obj
    if connection.find() is None and (view := _stored(id).view).ended:
        print_result(view, as_json=as_json)
    else:
        client = connection.running_or_background()
        follow(client, client.job(id), as_json=as_json)


def _stored(id: str) -> JobRecord:
    for stored in JobStore(Home.default().path).read():
        if stored.view.id == id:
            return stored
    raise no_such_job(id)


def _row(view: JobView) -> tuple[str, ...]:
    state = "paused" if not view.ended and view.status.phase == "paused" else view.state
    news = ", ".join(latest(view.status)[:1] + pace(view))
    if view.error:
        news = view.error.message.partition("\n")[0][:100]
    job = f"{view.kind} {PurePath(view.name).name}"
    return view.id, state, job, view.submitter, steps(view.status), news, view.out


# JOINED: Running a job from a terminal: submitting it, showing its progress, and printing its result.

_NODE_RETURNS_S = 30.0


def run_job(spec: JobSpec, *, as_json: bool, detach: bool) -> None:
    client = connection.running_or_background(spec)
    view = client.submit(spec)
    if not detach:
        note(f"Job {view.id}. It goes on if you press Ctrl-C or close this terminal.")
        follow(client, view, as_json=as_json)
    elif as_json:
        print_json(view)
    else:
        say(_goes_on(view))


def follow(client: Client, view: JobView, *, as_json: bool) -> None:
    with _detaching(view), shown_for_job() as show:
        show(view)
        while not view.ended:
            try:
                view = client.wait_job(view.id, on_status=show)
            except UnavailableError:
                client, view = _found_again(view)
    print_result(view, as_json=as_json)


def print_result(view: JobView, *, as_json: bool) -> None:
    result = succeeded(view).result or {}
    if as_json:
        print_json(result)
        return
    say(f"Done. The result is in {view.out}", "bold")
    for name, value in result.items():
        if isinstance(value, list) and all(isinstance(each, str) for each in value):
            value = ", ".join(value)
        if name != "out" and isinstance(value, int | float | str) and value != "":
            say(f"  {name.replace('_', ' ')}: {f'{value:.6g}' if type(value) is float else value}")


@contextlib.contextmanager
def _detaching(view: JobView) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        note(_goes_on(view))
        raise


def _goes_on(view: JobView) -> str:
    return (
        f"Job {view.id} goes on in the background. `potluck jobs watch {view.id}` follows it, and "
        f"`potluck jobs cancel {view.id}` ends it."
    )


def _found_again(view: JobView) -> tuple[Client, JobView]:
    """A node may be restarting, or handing over to `potluck up`. Or it is the job that failed."""
    deadline = time.monotonic() + _NODE_RETURNS_S
    while time.monotonic() < deadline:
        with contextlib.suppress(UnavailableError):
            client = connection.running()
            return client, client.job(view.id)
        time.sleep(0.5)
    raise UnavailableError(
        f"The node stopped. Job {view.id} resumes from its last checkpoint when {view.submitter} "
        f"starts again: run `potluck up` or `potluck jobs watch {view.id}` there."
    )
