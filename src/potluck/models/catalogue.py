"""The models that Potluck suggests: to begin with, and as drafts for larger ones."""

import re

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


_MB = 10**6
_GB = 10**9

# The smallest comes first. Each can be split, and none is gated.
CATALOGUE = (
    Suggestion(
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        "SmolLM2 360M",
        "Tiny and quick to fetch. For seeing that a cluster works.",
        "llama",
        385 * _MB,
    ),
    Suggestion(
        "HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_K_M",
        "SmolLM2 1.7B",
        "Simple chat and rewriting on old laptops.",
        "llama",
        1 * _GB,
    ),
    Suggestion(
        "unsloth/Qwen3.5-4B-GGUF:Q4_K_M",
        "Qwen 3.5 4B",
        "Reasoning and tool calls in little memory.",
        "qwen35",
        3 * _GB,
    ),
    Suggestion(
        "ggml-org/gemma-4-12B-it-GGUF:Q4_0",
        "Gemma 4 12B",
        "General chat and writing in many languages.",
        "gemma4",
        7 * _GB,
    ),
    Suggestion(
        "ggml-org/gpt-oss-20b-GGUF",
        "gpt-oss 20B",
        "Reasoning and tool calls. Few weights work on each token, which suits CPUs.",
        "gpt-oss",
        12 * _GB,
    ),
    Suggestion(
        "ggml-org/Qwen3.8-27B-GGUF:Q4_K_M",
        "Qwen 3.8 27B",
        "A dense all-rounder, best on GPUs.",
        "qwen35",
        17 * _GB,
    ),
    Suggestion(
        "unsloth/Qwen3-Coder-30B-A3B-Instruct-GGUF:Q4_K_M",
        "Qwen 3 Coder 30B-A3B",
        "For code and coding agents, with 3B weights at work on each token.",
        "qwen3moe",
        19 * _GB,
    ),
    Suggestion(
        "unsloth/Qwen3.6-35B-A3B-GGUF:UD-Q4_K_XL",
        "Qwen 3.6 35B-A3B",
        "Reasoning, code and agents, with 3B weights at work on each token.",
        "qwen35moe",
        22 * _GB,
    ),
    Suggestion(
        "unsloth/Qwen3-Coder-Next-GGUF:UD-Q4_K_XL",
        "Qwen 3 Coder Next 80B-A3B",
        "For coding agents, with 3B weights at work on each token.",
        "qwen3next",
        49 * _GB,
    ),
    Suggestion(
        "ggml-org/gpt-oss-120b-GGUF",
        "gpt-oss 120B",
        "The large gpt-oss: a reason to pool several machines.",
        "gpt-oss",
        63 * _GB,
    ),
    Suggestion(
        "ggml-org/Nemotron-3-Super-120B-GGUF",
        "Nemotron 3 Super 120B-A12B",
        "Reasoning and agents. Its Mamba layers keep a long context small.",
        "nemotron_h_moe",
        70 * _GB,
    ),
    Suggestion(
        "unsloth/Qwen3.8-Flash-Next-GGUF:UD-Q2_K_XL",
        "Qwen 3.8 Flash Next",
        "A large Qwen with experts and linear attention, at two bits.",
        "qwen4exp",
        79 * _GB,
    ),
    Suggestion(
        "unsloth/DeepSeek-V4-Flash-0731-GGUF:UD-Q2_K_XL",
        "DeepSeek V4 Flash 284B-A13B",
        "Reasoning over long contexts, at two bits. With 155 GB, use :UD-Q4_K_XL.",
        "deepseek4",
        97 * _GB,
    ),
    Suggestion(
        "unsloth/MiniMax-M2.7-GGUF:UD-Q4_K_S",
        "MiniMax M2.7 229B",
        "For code and agents.",
        "minimax-m2",
        131 * _GB,
    ),
    Suggestion(
        "unsloth/GLM-5.2-GGUF:UD-IQ2_M",
        "GLM 5.2 753B-A40B",
        "For code and agents, at two bits. With 467 GB, use :UD-Q4_K_XL.",
        "glm-dsa",
        239 * _GB,
    ),
    Suggestion(
        "unsloth/Kimi-K2.6-GGUF:UD-Q2_K_XL",
        "Kimi K2.6 1T-A32B",
        "A trillion weights at two bits, for several large machines.",
        "deepseek2",
        340 * _GB,
    ),
)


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
