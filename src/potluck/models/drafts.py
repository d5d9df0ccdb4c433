"""Small models that can draft for large ones."""

import re

from potluck.core.errors import InvalidRequestError
from potluck.models.gguf.header import Header
from potluck.models.shape import shape_of

DRAFT_CONTEXT = 4096  # Past this length only the request's own text drafts.

# By the large model's name. Each draft is under a tenth of its size, and isn't gated.
_USUAL = {
    r"SmolLM2-1\.7B-Instruct": "HuggingFaceTB/SmolLM2-135M-Instruct",
    r"Qwen2\.5-(7|14|32|72)B-Instruct": "Qwen/Qwen2.5-0.5B-Instruct",
    r"Qwen2\.5-Coder-(7|14|32)B-Instruct": "Qwen/Qwen2.5-Coder-0.5B-Instruct",
    r"Qwen3-(8B|14B|32B)": "Qwen/Qwen3-0.6B",
}
_TOKENS = "tokenizer.ggml.tokens"
_LEAST_SHARED = 0.98  # One family's models differ in their padding and a few control tokens.


def usual_draft(name: str) -> str | None:
    matches = (draft for key, draft in _USUAL.items() if re.search(key, name, re.IGNORECASE))
    return next(matches, None)


def check_draft(target: Header, draft: Header, name: str) -> None:
    theirs, ours = draft.get_list(_TOKENS), target.get_list(_TOKENS)
    shared = sum(a == b for a, b in zip(theirs, ours, strict=False))
    if shared < _LEAST_SHARED * max(len(theirs), len(ours)):
        raise InvalidRequestError(
            f"{name} has another vocabulary, so it can't draft for this model. Choose a small "
            "model of the same family, or --draft none."
        )
    if shape_of(target).recurrent or shape_of(draft).recurrent:
        raise InvalidRequestError(
            "Recurrent layers can't take back a wrong guess, so such a model can neither draft "
            "nor have a draft. Use --draft none."
        )
