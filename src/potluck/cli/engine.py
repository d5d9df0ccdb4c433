"""`potluck engine`. Its imports are late, so that commands that only ask a node start quickly."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from potluck.cli.arguments import Json
from potluck.cli.help import command_group
from potluck.cli.output import note, print_json, say

if TYPE_CHECKING:
    from potluck.install.engines import Engine


def install(
    context: typer.Context,
    backend: Annotated[
        Literal["cuda", "vulkan", "rocm", "metal", "cpu"] | None,
        typer.Argument(case_sensitive=False, help="Default: the best that works here."),
    ] = None,
    compile_here: Annotated[
        bool, typer.Option("--compile", help="Take no prebuilt one. CMAKE_ARGS reaches the build.")
    ] = False,
    json: Json = False,
) -> None:
    """Get the best engine for this machine, test it, and use it if it works."""
    from potluck.install.engines import install_engine

    engine, is_new = install_engine(backend, note, prebuilt=not compile_here)
    _show(engine, json or bool(context.parent and context.parent.params["json"]))
    note("A running node uses it once restarted." if is_new else "That one was in use already.")


app = command_group("engine", install)


@app.callback(invoke_without_command=True)
def _engine(context: typer.Context, json: Json = False) -> None:
    """Show and test the build of libllama in use, or install another."""
    if context.invoked_subcommand is None:
        from potluck.install.engines import current_engine
        from potluck.install.gpus import find_gpus

        _show(engine := current_engine(), json)
        if advice := find_gpus().advice(engine.test.backends, engine.test.with_devices):
            note(" ".join(filter(None, (advice, engine.test.load_error))))


def _show(engine: "Engine", as_json: bool) -> None:
    if as_json:
        print_json(engine)
        return
    say(f"Engine {engine.version}, {engine.origin}", "bold")
    say(f"Libraries: {engine.folder}")
    for device in engine.test.devices:
        say(f"  {device.name}: {device.description}. {device.problem or 'Self-test passed.'}")
