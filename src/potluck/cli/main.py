"""The `potluck` command."""

import io
import os
import signal
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from potluck.cli import (
    bench,
    demo,
    doctor,
    invite,
    load,
    models,
    plan,
    pull,
    rm,
    run,
    status,
    unload,
    up,
)
from potluck.cli.output import complain
from potluck.core.errors import PotluckError

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, add_completion=False)
for command in (
    up.up,
    invite.invite,
    run.run,
    load.load,
    unload.unload,
    status.status,
    plan.plan,
    pull.pull,
    models.models,
    rm.rm,
    bench.bench,
    doctor.doctor,
    demo.demo,
):
    app.command()(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"potluck {version('potluck')} (llama-cpp-python {version('llama-cpp-python')})")
        raise typer.Exit


@app.callback()
def _potluck(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Pool the computers you own to run language models too big for any one of them."""


def main() -> None:
    # Idle BLAS threads would only take memory: the kernels are libllama's.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A script's `&` starts us without.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")
    try:
        app(prog_name="potluck")
    except PotluckError as error:
        complain(error)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
