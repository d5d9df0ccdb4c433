from typing import Any

from potluck.cli import connection
from potluck.cli.arguments import Json, Model
from potluck.cli.output import print_json, say
from potluck.core.units import format_size


def rm(model: Model, json: Json = False) -> None:
    """Remove a model from every member's store. Your own files are never deleted."""
    with connection.running_or_embedded() as client:
        result = client.ask("POST", "/v1/cluster/remove", {"model": model}, dict[str, Any])
    if json:
        print_json(result)
    else:
        say(f"Removed {model}, freeing {format_size(result['freed_bytes'])}.")
