"""The models that Potluck suggests: to begin with, and as drafts for larger ones."""

import re
from pathlib import Path

import msgspec
from msgspec import Struct

from potluck.core.shape import ModelShape


class Suggestion(Struct, frozen=True):
    """A model that the dashboard offers to a new user."""

    name: str
    title: str
    about: str
    architecture: str
    rough_bytes: int  # This is shown until the model's own header has been read.


_LISTED = msgspec.toml.decode(Path(__file__).with_suffix(".toml").read_bytes())["model"]
CATALOGUE = msgspec.convert(_LISTED, tuple[Suggestion, ...])

# The keys match the large model's name. Each draft is under a tenth of its size, and isn't gated.
_DEFAULT_DRAFTS = {
    r"SmolLM2-1\.7B-Instruct": "HuggingFaceTB/SmolLM2-135M-Instruct",
    r"Qwen2\.5-(7|14|32|72)B-Instruct": "Qwen/Qwen2.5-0.5B-Instruct",
    r"Qwen2\.5-Coder-(7|14|32)B-Instruct": "Qwen/Qwen2.5-Coder-0.5B-Instruct",
    r"Qwen3-(8B|14B|32B)": "Qwen/Qwen3-0.6B",
}
# For any other model. It drafts through the text, and is tried where it is as much smaller.
_ANY_MODELS_DRAFT, _LEAST_TARGET_PARAMS = "HuggingFaceTB/SmolLM2-135M-Instruct", 2e9


def default_draft(name: str, shape: ModelShape) -> str | None:
    for pattern, draft in _DEFAULT_DRAFTS.items():
        if re.search(pattern, name, re.IGNORECASE):
            return draft
    is_large = sum(layer.active_params for layer in shape.layers) >= _LEAST_TARGET_PARAMS
    return _ANY_MODELS_DRAFT if is_large and shape.speculates else None
