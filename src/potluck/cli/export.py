import os
from pathlib import Path
from typing import Annotated

import typer

from potluck.cli import progress
from potluck.cli.arguments import Json, Model
from potluck.cli.output import print_json, say
from potluck.client.defaults import whole_name
from potluck.core.errors import InvalidRequestError
from potluck.core.units import format_size
from potluck.core.views import Progress


def export(
    model: Model,
    file: Annotated[Path, typer.Argument(metavar="FILE.gguf", help="The file to write.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file.")] = False,
    json: Json = False,
) -> None:
    """Write a model as one GGUF file, for llama.cpp and other programs. An adapter is merged in."""
    # Imported here, so that commands that only ask a node start quickly.
    from potluck.engine.quantise import quantise
    from potluck.models.export import export_gguf
    from potluck.models.names import is_gguf, parse_name

    name, file = parse_name(whole_name(model)), file.expanduser().absolute()
    if not is_gguf(file.name):
        raise InvalidRequestError(
            f"{file} doesn't end in .gguf. Name a file that does, and put any :QUANT after MODEL."
        )

    def check_free() -> None:
        if os.path.lexists(file) and not overwrite:
            raise InvalidRequestError(f"{file} exists. Choose another name, or add --overwrite.")

    check_free()
    with progress.shown() as show:

        def report(step: Progress) -> None:
            show({file.name: step})
            if step.done_bytes == step.total_bytes:
                check_free()  # That took long enough for someone to have made one.

        quant = export_gguf(name, file, quantise, report).quant
    size = file.stat().st_size
    if json:
        print_json({"file": str(file), "quant": quant, "bytes": size})
    else:
        say(f"Wrote {file}: {quant}, {format_size(size)}.")
