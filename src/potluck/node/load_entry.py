"""An entry of `up --load`: a model's name, then options such as `replicas=2`."""

import re
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from potluck.core.errors import InvalidRequestError
from potluck.core.plan import TYPICAL_PROMPT_TOKENS, Activations, Constraints, LoadOptions
from potluck.core.shape import KvType
from potluck.models.names import canonical_name

_Count = Annotated[int, Meta(ge=1, le=1 << 24)]


class _Options(Struct, frozen=True, rename="kebab", forbid_unknown_fields=True):
    replicas: Annotated[int, Meta(ge=1, le=1024)] = 1
    context: _Count | None = None
    kv_cache: KvType = "f16"
    split: str | None = None
    prompt_tokens: _Count = TYPICAL_PROMPT_TOKENS
    draft: str | None = None
    speculation: bool = True
    activations: Activations = "f32"


def parse_entry(entry: str) -> tuple[str, LoadOptions]:
    # Split only before an option, since a path may hold spaces.
    model, *words = re.split(r"\s(?=[A-Za-z_-]+=)", entry.strip())
    pairs = (word.strip().partition("=") for word in words)
    values = {key.lower().replace("_", "-"): value for key, _, value in pairs}
    try:
        given = msgspec.convert(values, _Options, strict=False)
        if given.draft is not None and given.draft.lower() != "none":
            canonical_name(given.draft)
        if given.split is not None and given.replicas > 1:
            raise InvalidRequestError("A split places one copy, so leave out split or replicas.")
        model = canonical_name(model)
    except (msgspec.ValidationError, InvalidRequestError) as error:
        problem = str(error).replace(" - at `$.", " for `").rstrip(".")
        raise InvalidRequestError(
            f"--load {entry[:200]!r}: {problem}. Options follow the model, as in 'org/repo "
            f"replicas=2'. They are {', '.join(_Options.__struct_encode_fields__)}."
        ) from None
    split = None if given.split is None else tuple(given.split.split("+"))
    constraints = Constraints(
        given.context, given.kv_cache, split, given.replicas, given.prompt_tokens
    )
    return model, LoadOptions(constraints, given.draft, given.speculation, given.activations)
