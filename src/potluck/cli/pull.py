from potluck.cli import connection, progress
from potluck.cli.arguments import Json, Model
from potluck.cli.output import print_json, say
from potluck.core.units import format_size


def pull(model: Model, json: Json = False) -> None:
    """Fetch a whole model to this node. `load` and `run` fetch only each node's own layers."""
    with connection.running_or_embedded() as client, progress.shown() as show:
        pulled = client.pull(model, on_progress=show)
    if json:
        print_json(pulled)
    else:
        say(f"{pulled.name} is in the store: {pulled.quant}, {format_size(pulled.total_bytes)}.")
