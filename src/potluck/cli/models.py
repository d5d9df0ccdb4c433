from potluck.cli import connection
from potluck.cli.arguments import Json
from potluck.cli.output import print_json, print_table, say
from potluck.core.units import format_size
from potluck.core.views import ModelView


def models(json: Json = False) -> None:
    """List the models in the members' stores."""
    with connection.running_or_embedded() as client:
        stored = client.models()
    if json:
        print_json({"models": stored})
    elif not stored:
        say("No models yet. Try `potluck pull HuggingFaceTB/SmolLM2-360M-Instruct`.")
    else:
        print_table(("Model", "Quant", "Size", "Held by", ""), map(_row, stored))


def _row(model: ModelView) -> tuple[str, ...]:
    held = sorted(model.held_bytes.items())
    shares = ", ".join(f"{node} {size / (model.total_bytes or 1):.0%}" for node, size in held)
    return model.name, model.quant, format_size(model.total_bytes), shares, "loaded" * model.loaded
