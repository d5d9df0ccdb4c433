"""Which of libllama's tokenizers splits text as a tokenizer.json says to.

libllama knows splitting rules only by name, and the wrong one degrades answers silently. So a
definition must equal one listed here, each of which is tested against the tokenizers library.
"""

from msgspec import Struct

from potluck.core.errors import BadModelError
from potluck.models.convert.documents import USE_GGUF

Step = dict[str, object]

_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN2 = _LLAMA3.replace(r"\p{N}{1,3}", r"\p{N}")
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class Definition(Struct, frozen=True):
    normalizers: list[Step]
    pre_tokenizers: list[Step]
    ignore_merges: bool = False  # A word that is in the vocabulary is taken whole.


class Style(Struct, frozen=True):
    model: str  # "gpt2" is byte-level BPE, "llama" is SentencePiece, and "bert" is WordPiece.
    pre: str
    space_prefix: bool = False


def sentencepiece_style(space_prefix: bool) -> Style:
    return Style("llama", "default", space_prefix)


def _bytes(use_regex: bool) -> Step:
    return {"type": "ByteLevel", "add_prefix_space": False, "use_regex": use_regex}


def _regex(pattern: str) -> list[Step]:
    split: Step = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}
    return [split | {"invert": False}, _bytes(use_regex=False)]


def _metaspace(scheme: str) -> list[Step]:
    return [{"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}]


_DIGITS: Step = {"type": "Digits", "individual_digits": True}
_MARK_START: Step = {"type": "Prepend", "prepend": "▁"}
_MARK_SPACES: Step = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}

_KNOWN = (
    (Definition([], [_bytes(use_regex=True)]), Style("gpt2", "gpt-2")),
    (Definition([], [_DIGITS, _bytes(use_regex=True)]), Style("gpt2", "smollm")),
    (Definition([], _regex(_LLAMA3), ignore_merges=True), Style("gpt2", "llama-bpe")),
    (Definition([], _regex(_LLAMA3)), Style("gpt2", "dbrx")),
    (Definition([{"type": "NFC"}], _regex(_QWEN2)), Style("gpt2", "qwen2")),
    (Definition([], _regex(_TEKKEN), ignore_merges=True), Style("gpt2", "tekken")),
    (Definition([_MARK_START, _MARK_SPACES], []), sentencepiece_style(True)),
    (Definition([_MARK_SPACES], []), sentencepiece_style(False)),
    (Definition([], _metaspace("first")), sentencepiece_style(True)),
    (Definition([], _metaspace("always")), sentencepiece_style(True)),
    (Definition([], _metaspace("never")), sentencepiece_style(False)),
)


def recognise(normalizer: Step | None, pre_tokenizer: Step | None, ignore_merges: bool) -> Style:
    definition = Definition(
        _steps(normalizer, "normalizers"), _steps(pre_tokenizer, "pretokenizers"), ignore_merges
    )
    for known, style in _KNOWN:
        if definition == known:
            return style
    raise BadModelError(
        "tokenizer.json's normalizer and pre_tokenizer are not ones that libllama is known to "
        f"reproduce. {USE_GGUF}"
    )


def _steps(step: Step | None, list_key: str) -> list[Step]:
    if step is None:
        return []
    inner = step.get(list_key)
    if isinstance(inner, list) and all(isinstance(item, dict) for item in inner):
        return [_essentials(item) for item in inner]
    return [_essentials(step)]


def _essentials(step: Step) -> Step:
    """Offsets don't affect ids, and old files leave use_regex out."""
    if step.get("type") != "ByteLevel":
        return step
    return {"use_regex": True} | {k: v for k, v in step.items() if k != "trim_offsets"}
