"""The `potluck` command."""

import sys
from itertools import takewhile
from typing import Annotated

import typer

from potluck.cli import (
    alias,
    arguments,
    bench,
    config,
    demo,
    doctor,
    engine,
    invite,
    jobs,
    load,
    models,
    pause,
    run,
    status,
    up,
)
from potluck.cli.help import command_group
from potluck.cli.output import print_error, print_json
from potluck.cli.services import commands as service
from potluck.core.errors import InvalidRequestError, PotluckError
from potluck.node.launch import prepare_process

_FROM_OLLAMA = {
    "serve": "up",
    "list": "models",
    "ls": "models",
    "ps": "status",
    "stop": "unload",
    "create": "alias",
    "show": "alias",
    "cp": "alias",
}

# The help lists the commands in this order.
_CLUSTER = (up.up, invite.invite, run.run, load.load, load.unload, status.status, load.plan)
_MACHINES = (pause.pause, pause.resume, config.config, config.logs)
_STORE = (models.pull, models.models, alias.alias, models.rm, models.prune, models.export)
_OTHERS = (jobs.evolve, jobs.train, bench.bench, doctor.doctor, demo.demo, arguments.completion)

app = command_group(
    "potluck",
    *_CLUSTER,
    *_MACHINES,
    *_STORE,
    *_OTHERS,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.add_typer(engine.app)
app.add_typer(service.app)
app.add_typer(jobs.app)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        from potluck.ggml.location import PACKAGE, PIN

        print(f"potluck {version('potluck')} ({PACKAGE} {PIN})")
        raise typer.Exit


@app.callback()
def _potluck(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Pool the computers you own to run language models too big for any one of them."""


def main() -> None:
    prepare_process()
    if ours := _FROM_OLLAMA.get(word := "".join(sys.argv[1:2])):
        print_error(InvalidRequestError(f"There is no `potluck {word}`. Use `potluck {ours}`."))
        sys.exit(2)
    try:
        app(prog_name="potluck")
    except PotluckError as error:
        print_error(error)
        _print_if_json(error)
        sys.exit(1)
    except SystemExit as ending:
        # Typer has explained wrong usage already, and exits while it handles the error.
        if ending.code == 2 and isinstance(cause := ending.__context__, typer.TyperException):
            _print_if_json(InvalidRequestError(cause.format_message()))
        raise
    except KeyboardInterrupt:
        sys.exit(130)


def _print_if_json(error: PotluckError) -> None:
    """Looks at the raw arguments, since the error may be that they couldn't be parsed."""
    if "--json" in takewhile(lambda word: word != "--", sys.argv[1:]):
        print_json({"error": error.failure()})
