"""The models that Potluck suggests: to begin with, and as drafts for larger ones."""

import re
from pathlib import Path

import msgspec
from msgspec import Struct

from potluck.core.errors import InvalidRequestError
from potluck.models.gguf.header import Header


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
_TOKENS = "tokenizer.ggml.tokens"
_MIN_SHARED_TOKENS = 0.98  # One family's models differ in padding and a few control tokens.


def default_draft(name: str) -> str | None:
    matches = (
        draft for key, draft in _DEFAULT_DRAFTS.items() if re.search(key, name, re.IGNORECASE)
    )
    return next(matches, None)


def check_draft(target: Header, draft: Header, name: str) -> None:
    theirs, ours = draft.get_list(_TOKENS), target.get_list(_TOKENS)
    shared = sum(a == b for a, b in zip(theirs, ours, strict=False))
    if shared < _MIN_SHARED_TOKENS * max(len(theirs), len(ours)):
        raise InvalidRequestError(
            f"{name} has another vocabulary, so it can't draft for this model. Choose a small "
            "model of the same family, or --draft none."
        )
