"""`potluck models`, `pull`, `rm`, `prune` and `export`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from potluck.cli import progress
from potluck.cli.arguments import Json, Model
from potluck.cli.output import print_json, print_outcome, print_table, say
from potluck.client import connection
from potluck.client.options import absolute_name
from potluck.core.administration import PrunedCopy
from potluck.core.aliases import is_short
from potluck.core.errors import InvalidRequestError
from potluck.core.units import format_size
from potluck.core.views import ModelView, Progress
from potluck.node.launch import ensure_engine

_Node = Annotated[str | None, typer.Option(metavar="NAME", help="Only on this member.")]


def models(json: Json = False) -> None:
    """List the models in the members' stores, and their aliases."""
    with connection.connect() as client:
        stored, aliases = client.models(), client.aliases()
    if json:
        print_json({"models": stored} | ({"aliases": aliases} if aliases else {}))
    elif not stored:
        say("No models yet. Try `potluck pull HuggingFaceTB/SmolLM2-360M-Instruct`.")
    else:
        named = [(alias.name, "", "", "", f"alias of {alias.model}") for alias in aliases]
        print_table(("Model", "Quant", "Size", "Held by", ""), [*map(_row, stored), *named])


def _row(model: ModelView) -> tuple[str, ...]:
    held = sorted(model.held_bytes.items())
    shares = ", ".join(f"{node} {size / (model.total_bytes or 1):.0%}" for node, size in held)
    state = "loaded" if model.loaded else "found" * model.found
    return model.name, model.quant, format_size(model.total_bytes), shares, state


def pull(model: Model, json: Json = False) -> None:
    """Fetch a whole model to this node. `load` and `run` fetch only each node's own layers."""
    with connection.connect() as client, progress.shown() as show:
        pulled = client.pull(model, on_progress=show)
    sentence = f"{pulled.name} is in the store: {pulled.quant}, {format_size(pulled.total_bytes)}."
    print_outcome(pulled, sentence, as_json=json)


def rm(model: Model, node: _Node = None, json: Json = False) -> None:
    """Remove a model from every member's store. Your own files are never deleted."""
    with connection.connect() as client:
        body = {"model": absolute_name(model)} | ({} if node is None else {"node": node})
        removed = client.request("POST", "/v1/cluster/remove", body, dict[str, Any])
    where = f" from {node}" if node else ""
    sentence = f"Removed {model}{where}, freeing {format_size(removed['freed_bytes'])}."
    if away := removed.get("pending"):
        sentence += f" Away for now, and will delete it on returning: {', '.join(away)}."
    print_outcome(removed, sentence, as_json=json)


def prune(
    last_copies: Annotated[
        bool, typer.Option("--last-copies", help="Also delete what no other member has.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show, and delete nothing.")] = False,
    json: Json = False,
) -> None:
    """Delete the copies of layers that no plan needs. One copy stays, and so do your own files."""
    with connection.connect() as client:
        pruned = client.prune(last_copies=last_copies, dry_run=dry_run)
    if json:
        print_json(pruned)
        return

    def row(copy: PrunedCopy, outcome: str) -> tuple[str, ...]:
        return (
            copy.model,
            copy.node,
            format_size(copy.size_bytes),
            outcome + ": the last copy" * copy.last,
        )

    rows = [row(copy, "would go" if dry_run else "deleted") for copy in pruned.removed]
    if rows := rows + [row(copy, "kept") for copy in pruned.kept]:
        print_table(("Model", "Node", "Size", ""), rows)
    for name, reason in pruned.skipped.items():
        say(f"{name} is left alone. {reason}")
    freed = f"{'This would free' if dry_run else 'Freed'} {format_size(pruned.freed_bytes)}."
    more = " `potluck rm MODEL` or --last-copies deletes what was kept." * bool(pruned.kept)
    say((freed if pruned.removed else "There is nothing to prune.") + more)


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

    if is_short(model := absolute_name(model)):
        with connection.connect() as client:
            model = client.full_name(model)
    name, file = parse_name(model), file.expanduser().absolute()
    if not is_gguf(file.name):
        raise InvalidRequestError(
            f"{file} doesn't end in .gguf. Name a file that does, and put any :QUANT after MODEL."
        )

    def check_free() -> None:
        if os.path.lexists(file) and not overwrite:
            raise InvalidRequestError(f"{file} exists. Choose another name, or add --overwrite.")

    check_free()
    ensure_engine()
    with progress.shown() as show:

        def report(step: Progress) -> None:
            show({file.name: step})
            if step.done_bytes == step.total_bytes:
                check_free()  # The file may have appeared during the export.

        quant = export_gguf(name, file, quantise, report).quant
    size = file.stat().st_size
    written = {"file": str(file), "quant": quant, "bytes": size}
    print_outcome(written, f"Wrote {file}: {quant}, {format_size(size)}.", as_json=json)
