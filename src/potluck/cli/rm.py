from potluck.cli import connection
from potluck.cli.arguments import Json, Model
from potluck.cli.output import print_json, say
from potluck.client.defaults import whole_name
from potluck.core.units import format_size


def rm(model: Model, json: Json = False) -> None:
    """Remove a model from every member's store. Your own files are never deleted."""
    with connection.running_or_embedded() as client:
        freed = client.remove(model)
    if json:
        print_json({"removed": whole_name(model), "freed_bytes": freed})
    else:
        say(f"Removed {model}, freeing {format_size(freed)}.")
