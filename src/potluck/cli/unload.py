from potluck.cli import connection
from potluck.cli.arguments import Json, LoadedModel
from potluck.cli.output import print_json, say


def unload(model: LoadedModel, json: Json = False) -> None:
    """Free a model's memory on every node. It stays in the store."""
    name = connection.running().unload(model)
    if json:
        print_json({"unloaded": name})
    else:
        say(f"Unloaded {name}.")
