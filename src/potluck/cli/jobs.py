"""`potluck train`, `evolve` and `jobs`."""

import contextlib
import time
from pathlib import Path, PurePath
from typing import Annotated, Any

import typer

from potluck.cli.arguments import Json
from potluck.cli.flags import with_flags
from potluck.cli.help import command_group
from potluck.cli.output import note, print_json, print_outcome, print_table, say
from potluck.cli.progress import latest, pace, shown_for_job, steps
from potluck.client import connection
from potluck.client.client import Client, succeeded
from potluck.client.options import absolute_name, evolve_spec, training_spec
from potluck.core.aliases import is_short
from potluck.core.errors import InvalidRequestError, UnavailableError
from potluck.core.evolution import EvolveSettings, read_evolve_settings
from potluck.core.jobs import JobSpec, JobView, no_such_job
from potluck.core.options import options_of
from potluck.core.train_settings import TrainSettings, read_settings
from potluck.jobhost.store import JobRecord, JobStore
from potluck.node.home import Home

_RECONNECT_S = 30.0  # How long a job's follower waits for its node to come back.
_MODEL_HELP = "A folder of safetensors, org/repo, a config.json, or a task's .py file."
_TASK_HELP = "Defines build() and fitness(model, seed). Its SETTINGS replace the defaults."

_Id = Annotated[str, typer.Argument(metavar="ID", help="As `potluck jobs` lists it.")]
_Out = Annotated[
    Path, typer.Option(metavar="DIR", help="The folder for checkpoints and the result.")
]
_Resume = Annotated[
    bool, typer.Option("--resume", help="Continue from the last checkpoint in --out.")
]
_Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace what an earlier job left in --out.")
]
_Detach = Annotated[
    bool, typer.Option("--detach", help="Return at once. `potluck jobs` follows the job.")
]


def _without_out(context: typer.Context, preview: bool) -> bool:
    """A preview writes nothing, so it needs no --out."""
    if preview:
        context.default_map = {"out": "."}
    return preview


_Preview = Annotated[
    bool,
    typer.Option(
        "--preview",
        help="Only show how the data would be read. It needs no node, weights or --out.",
        callback=_without_out,
        is_eager=True,
    ),
]


@with_flags(options_of(TrainSettings))
def train(
    out: _Out,
    model: Annotated[str | None, typer.Argument(metavar="MODEL", help=_MODEL_HELP)] = None,
    *,
    preview: _Preview = False,
    resume: _Resume = False,
    overwrite: _Overwrite = False,
    detach: _Detach = False,
    json: Json = False,
    **settings: Any,
) -> None:
    """Fine-tune a model on the cluster, or train a new one.

    A job that resumes keeps the settings that it had, apart from those given again.
    """
    if model is None and not resume:
        raise typer.BadParameter("Name a model, or add --resume.", param_hint="MODEL")
    if model and is_short(absolute_name(model)):
        with connection.connect() as client:
            model = client.full_name(model)
    spec = training_spec(out, {"model": model, **settings}, resume=resume, overwrite=overwrite)
    if preview:
        _print_preview(read_settings(spec.settings), as_json=json)
    else:
        run_job(spec, as_json=json, detach=detach)


def _print_preview(settings: TrainSettings, *, as_json: bool) -> None:
    from potluck.engine.installation import has_extra, without_extra

    if not has_extra():
        raise without_extra("This machine")
    from potluck.train.data.preview import preview

    data = preview(settings)
    facts = {"notes": data.notes, "example": data.example}
    print_outcome(facts, "\n".join(data.notes), as_json=as_json)


@with_flags(options_of(EvolveSettings))
def evolve(
    task: Annotated[Path, typer.Argument(metavar="TASK.py", help=_TASK_HELP)],
    out: _Out,
    *,
    resume: _Resume = False,
    overwrite: _Overwrite = False,
    detach: _Detach = False,
    json: Json = False,
    **options: Any,
) -> None:
    """Evolve a neural network on this machine, and on members started with --allow-code."""
    try:
        read_evolve_settings(options)
    except InvalidRequestError as error:
        raise typer.BadParameter(str(error)) from None
    spec = evolve_spec(task, out, options, resume=resume, overwrite=overwrite)
    run_job(spec, as_json=json, detach=detach)


def jobs(context: typer.Context, json: Json = False) -> None:
    """List the cluster's training and evolution jobs."""
    context.obj = json
    if context.invoked_subcommand:
        return
    client = connection.find()
    views = client.jobs() if client else [record.view for record in _store().read()]
    if json:
        print_json({"jobs": views})
    elif not views:
        say("There are no jobs. `potluck train` and `potluck evolve` start one.")
    else:
        print_table(("ID", "State", "Job", "Node", "Step", "Latest", "Out"), map(_row, views))
        if not client and not all(view.ended for view in views):
            note("No node is running. `potluck up` or `potluck jobs watch ID` resumes paused jobs.")


def cancel(context: typer.Context, id: _Id, json: Json = False) -> None:
    """End a job. It saves a checkpoint first, from which --resume continues."""
    client = connection.find()
    if client and (found := client.job(id)).status.step and not found.ended:
        note("Waiting for its checkpoint. Cancel it again to end it without one.")
    view = client.cancel_job(id) if client else _store().cancel(_stored(id))
    sentence = f"Job {id} had ended already: {view.state}."
    if view.state == "cancelled":
        sentence = f"Cancelled job {id}. The command that started it continues it with --resume."
    print_outcome(view, sentence, as_json=json or context.obj)


def watch(context: typer.Context, id: _Id, json: Json = False) -> None:
    """Show a job's progress until it ends, and then its result."""
    as_json = json or context.obj
    if connection.find() is None and (view := _stored(id).view).ended:
        print_result(view, as_json=as_json)
    else:
        client = connection.running_or_background()
        follow(client, client.job(id), as_json=as_json)


app = command_group("jobs", cancel, watch, callback=jobs, invoke_without_command=True)


def _store() -> JobStore:
    """What this machine's last node left, for when no node is running."""
    return JobStore(Home.default().path)


def _stored(id: str) -> JobRecord:
    for record in _store().read():
        if record.view.id == id:
            return record
    raise no_such_job(id)


def _row(view: JobView) -> tuple[str, ...]:
    state = "paused" if not view.ended and view.status.phase == "paused" else view.state
    summary = ", ".join(latest(view.status)[:1] + pace(view))
    if view.error:
        summary = view.error.message.partition("\n")[0][:100]
    job = f"{view.kind} {PurePath(view.name).name}"
    return view.id, state, job, view.submitter, steps(view.status), summary, view.out


def run_job(spec: JobSpec, *, as_json: bool, detach: bool) -> None:
    client = connection.running_or_background(spec)
    view = client.submit(spec)
    if detach:
        print_outcome(view, _how_to_follow(view), as_json=as_json)
    else:
        note(f"Job {view.id}. It goes on if you press Ctrl-C or close this terminal.")
        follow(client, view, as_json=as_json)


def follow(client: Client, view: JobView, *, as_json: bool) -> None:
    try:
        with shown_for_job() as show:
            show(view)
            while not view.ended:
                try:
                    view = client.wait_job(view.id, on_status=show)
                except UnavailableError:
                    client, view = _reconnect(view)
    except KeyboardInterrupt:
        note(_how_to_follow(view))
        raise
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


def _how_to_follow(view: JobView) -> str:
    return (
        f"Job {view.id} goes on in the background. `potluck jobs watch {view.id}` follows it, and "
        f"`potluck jobs cancel {view.id}` ends it."
    )


def _reconnect(view: JobView) -> tuple[Client, JobView]:
    """The node may be restarting or handing over to `potluck up`, or the job may have failed."""
    deadline = time.monotonic() + _RECONNECT_S
    while time.monotonic() < deadline:
        with contextlib.suppress(UnavailableError):
            client = connection.running()
            return client, client.job(view.id)
        time.sleep(0.5)
    raise UnavailableError(
        f"The node stopped. Job {view.id} resumes from its last checkpoint when {view.submitter} "
        f"starts again: run `potluck up` or `potluck jobs watch {view.id}` there."
    )
