from potluck.cli import connection
from potluck.cli.arguments import Json, Model
from potluck.cli.output import print_json, say


def unload(model: Model, json: Json = False) -> None:
    """Free a model's memory on every node. It stays in the store."""
    body = {"model": model}
    result = connection.running().ask("POST", "/v1/cluster/unload", body, dict[str, str])
    if json:
        print_json(result)
    else:
        say(f"Unloaded {result['unloaded']}.")
