"""Arguments that several commands share."""

import enum
from pathlib import Path
from typing import Annotated

import typer


def _absolute(model: str | None) -> str | None:
    """The node has its own working folder, so a path must be whole before it is sent."""
    if model is None:
        return None
    if not model.strip():
        raise typer.BadParameter("Name a model, such as HuggingFaceTB/SmolLM2-360M-Instruct.")
    base, colon, quant = model.rpartition(":")
    for text, suffix in ((model, ""), (base, colon + quant)):
        try:
            path = Path(text).expanduser()
            if text and (path.exists() or text.startswith((".", "~")) or path.suffix == ".gguf"):
                return f"{path.resolve()}{suffix}"
        except (OSError, RuntimeError):
            pass
    return model


class KvCache(enum.StrEnum):
    f16 = "f16"
    q8_0 = "q8_0"
    q4_0 = "q4_0"


Model = Annotated[
    str,
    typer.Argument(
        callback=_absolute,
        metavar="MODEL",
        help="A GGUF file, a folder of safetensors or org/repo; the last two may end in :QUANT.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one line of JSON.")]
Split = Annotated[
    str | None,
    typer.Option(
        metavar="A,B,C",
        help="Nodes in layer order; the last is the head. Each is NODE[:DEVICE][=LAYERS].",
    ),
]
Replicas = Annotated[int, typer.Option(min=1, help="Separate copies of the model.")]
Context = Annotated[
    int | None,
    typer.Option(
        min=1,
        help="Tokens that all requests share. Default: the last given for this model, "
        "or else the most that fits.",
    ),
]
KvCacheOption = Annotated[
    KvCache, typer.Option(case_sensitive=False, help="Quantise the cache to save memory.")
]
PromptTokens = Annotated[int, typer.Option(min=1, help="The length of a typical prompt.")]
Draft = Annotated[
    str | None,
    typer.Option(
        callback=lambda name: name if name == "none" else _absolute(name),
        metavar="MODEL|none",
        help="A small model that guesses ahead. Default: the family's usual one, if it fits.",
    ),
]


def plan_options(
    split: str | None,
    replicas: int,
    context: int | None,
    kv_cache: KvCache,
    prompt_tokens: int,
    draft: str | None,
) -> dict[str, object]:
    names = None if split is None else [name.strip() for name in split.split(",") if name.strip()]
    return {
        "split": names,
        "replicas": replicas,
        "context": context,
        "kv_cache": kv_cache.value,
        "prompt_tokens": prompt_tokens,
        "draft": draft,
    }
