"""The `potluck` command."""

import io
import os
import signal
import sys
from itertools import takewhile
from typing import Annotated, Any

import typer

from potluck.cli import arguments, bench, demo, doctor, invite, jobs, load, models, run, status, up
from potluck.cli.examples import epilog
from potluck.cli.output import complain, print_json
from potluck.cli.services import commands
from potluck.core.errors import InvalidRequestError, PotluckError

_FROM_OLLAMA = {"serve": "up", "list": "models", "ls": "models", "ps": "status", "stop": "unload"}


class _Commands(typer.core.TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _show_switches_bare(self, ctx)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except typer.BadParameter as error:
            error.message = error.message.removeprefix("Value error, ")  # Pydantic's own words.
            raise


def _show_switches_bare(command: Any, ctx: Any) -> None:
    """Typer's help puts <bool> after each, as if it took a value."""
    for option in command.get_params(ctx):
        if isinstance(option, typer.core.TyperOption) and option.is_flag:
            option.metavar = ""
    for inner in getattr(command, "commands", {}).values():
        _show_switches_bare(inner, ctx)


app = typer.Typer(
    cls=_Commands, no_args_is_help=True, pretty_exceptions_enable=False, epilog=epilog("potluck")
)
for command in (
    up.up,
    invite.invite,
    run.run,
    load.load,
    load.unload,
    status.status,
    load.plan,
    models.pull,
    models.models,
    models.rm,
    models.export,
    jobs.evolve,
    jobs.train,
    bench.bench,
    doctor.doctor,
    demo.demo,
    arguments.completion,
):
    app.command(epilog=epilog(command.__name__))(command)
app.add_typer(commands.app)
app.add_typer(jobs.app, name="jobs")


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"potluck {version('potluck')} (llama-cpp-python {version('llama-cpp-python')})")
        raise typer.Exit


@app.callback()
def _potluck(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Pool the computers you own to run language models too big for any one of them."""


def prepare_process() -> None:
    # Idle BLAS threads would only take memory: the kernels are libllama's.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A script's `&` starts us without.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")


def main() -> None:
    prepare_process()
    try:
        _point_the_way()
        app(prog_name="potluck")
    except PotluckError as error:
        complain(error)
        _tell_script(error)
        sys.exit(1)
    except SystemExit as ending:
        # Typer has explained wrong usage already, and exits while it handles the error.
        if ending.code == 2 and isinstance(cause := ending.__context__, typer.TyperException):
            _tell_script(InvalidRequestError(cause.format_message()))
        raise
    except KeyboardInterrupt:
        sys.exit(130)


def _point_the_way() -> None:
    if ours := _FROM_OLLAMA.get(word := "".join(sys.argv[1:2])):
        complain(InvalidRequestError(f"There is no `potluck {word}`. Use `potluck {ours}`."))
        sys.exit(2)


def _tell_script(error: PotluckError) -> None:
    """From the words themselves, since they may be what couldn't be parsed."""
    if "--json" in takewhile(lambda word: word != "--", sys.argv[1:]):
        print_json({"error": error.failure()})
