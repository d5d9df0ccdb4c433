"""`potluck jobs`. With no node running, it goes by what this machine's last one left."""

from pathlib import PurePath
from typing import Annotated

import typer

from potluck.cli import connection
from potluck.cli.arguments import Json
from potluck.cli.examples import epilog
from potluck.cli.following import follow, print_result
from potluck.cli.job_progress import latest, pace, steps
from potluck.cli.output import note, print_json, print_table, say
from potluck.core.jobs import JobView, no_such_job
from potluck.jobhost.store import JobRecord, JobStore
from potluck.node.home import Home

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
