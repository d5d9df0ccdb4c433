"""Reads a vocabulary from tokenizer.json, or from SentencePiece's own tokenizer.model.

libllama knows the rules for splitting text only by name, and the wrong one degrades answers
silently. So a tokenizer.json's pipeline must equal one that is listed here, each of which is tested
against the tokenizers library.
"""

import re
import struct
from collections.abc import Iterator
from typing import cast

from gguf.constants import GGUFValueType, TokenType
from msgspec import Raw, Struct, field

from potluck.core.errors import BadModelError
from potluck.core.units import MIB
from potluck.models.convert.safetensors import (
    FETCH_AGAIN,
    USE_GGUF,
    parse_json,
    read_file,
    read_json,
)
from potluck.models.files import Files
from potluck.models.gguf.header import Array

TOKENIZER_JSON = "tokenizer.json"
MAX_TOKENIZER_BYTES = 64 * MIB
TOKENIZER_MODEL = "tokenizer.model"
MAX_MODEL_BYTES = 16 * MIB
BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))


class TokenizerKind(Struct, frozen=True):
    """One of libllama's tokenizers, by its names in GGUF."""

    model: str  # "gpt2" is byte-level BPE, "llama" is SentencePiece, and "bert" is WordPiece.
    pre: str
    space_prefix: bool = False


class AddedToken(Struct, frozen=True):
    """A token that was added to a trained vocabulary."""

    content: str
    special: bool = False
    id: int = -1
    rstrip: bool = False


class TokenList(Struct):
    """A vocabulary by token id, whichever file it came from.

    Its lists have an item for each row of the embedding matrix, which often has unused rows.
    """

    kind: TokenizerKind
    texts: list[str]
    types: list[TokenType]
    scores: list[float] | None = None  # Only SentencePiece has them.
    merges: Array | None = None  # Only byte-level BPE has them.
    leading_id: int | None = None  # What the file itself says to put before a text.
    strips: bool = False  # Some added token swallows the white space after it.

    @classmethod
    def empty(cls, kind: TokenizerKind, rows: int) -> "TokenList":
        return cls(kind, [""] * rows, [TokenType.UNUSED] * rows)

    def put(self, token_id: int, text: str, token_type: TokenType) -> None:
        if not 0 <= token_id < len(self.texts):
            raise BadModelError(
                f"the tokenizer has a token {token_id}, but the model has only "
                f"{len(self.texts)}. Use the tokenizer that the model was trained with."
            )
        self.texts[token_id], self.types[token_id] = text, token_type

    def add(self, token_id: int, token: AddedToken) -> None:
        # Fine-tunes often add a padding token without giving it a row; it can never be used.
        if token_id >= len(self.texts):
            return
        text = token.content
        self.strips |= token.rstrip
        if not token.special and self.kind.model == "llama":
            text = text.replace("▁", " ")  # libllama matches and prints these as they stand.
        self.put(token_id, text, TokenType.CONTROL if token.special else TokenType.USER_DEFINED)

    def arrays(self) -> dict[str, Array]:
        return {
            "tokens": Array.of(GGUFValueType.STRING, self.texts),
            "token_type": Array.of(GGUFValueType.INT32, self.types),
        }

    def finish(self) -> None:
        """Names the unused rows, and refuses what would make libllama abort."""
        for token_id, text in enumerate(self.texts):
            if not text:
                self.put(token_id, f"[PAD{token_id}]", TokenType.UNUSED)
        distinct = set(self.texts)
        if len(distinct) != len(self.texts):
            raise BadModelError(f"the tokenizer gives one token two ids. {FETCH_AGAIN}")
        newline = "Ċ"  # Byte-level vocabularies spell it so.
        needed = {"llama": BYTE_TOKENS, "gpt2": {newline}}.get(self.kind.model, ())
        if not distinct.issuperset(needed):
            raise BadModelError(f"the tokenizer lacks tokens for single bytes. {USE_GGUF}")


PipelineStep = dict[str, object]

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
_QWEN35 = _QWEN2.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
_O200K = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class Pipeline(Struct, frozen=True):
    """How a tokenizer.json normalises and splits text."""

    normalizers: list[PipelineStep]
    pre_tokenizers: list[PipelineStep]
    ignore_merges: bool = False  # A word that is in the vocabulary is taken whole.


def _sentencepiece_kind(space_prefix: bool) -> TokenizerKind:
    return TokenizerKind("llama", "default", space_prefix)


def _byte_level(use_regex: bool) -> PipelineStep:
    return {"type": "ByteLevel", "add_prefix_space": False, "use_regex": use_regex}


def _regex(pattern: str) -> list[PipelineStep]:
    split: PipelineStep = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}
    return [split | {"invert": False}, _byte_level(use_regex=False)]


def _metaspace(scheme: str) -> list[PipelineStep]:
    return [{"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}]


_DIGITS: PipelineStep = {"type": "Digits", "individual_digits": True}
_MARK_START: PipelineStep = {"type": "Prepend", "prepend": "▁"}
_MARK_SPACES: PipelineStep = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
# Gemma has this after _MARK_SPACES, which leaves it no space to split at.
_SPLIT_AT_SPACES: PipelineStep = {
    "type": "Split",
    "pattern": {"String": " "},
    "behavior": "MergedWithPrevious",
    "invert": False,
}

_KNOWN = (
    (Pipeline([], [_byte_level(use_regex=True)]), TokenizerKind("gpt2", "gpt-2")),
    (Pipeline([], [_DIGITS, _byte_level(use_regex=True)]), TokenizerKind("gpt2", "smollm")),
    (Pipeline([], _regex(_LLAMA3), ignore_merges=True), TokenizerKind("gpt2", "llama-bpe")),
    (Pipeline([], _regex(_LLAMA3)), TokenizerKind("gpt2", "dbrx")),
    (Pipeline([{"type": "NFC"}], _regex(_QWEN2)), TokenizerKind("gpt2", "qwen2")),
    (Pipeline([], _regex(_TEKKEN), ignore_merges=True), TokenizerKind("gpt2", "tekken")),
    (Pipeline([{"type": "NFC"}], _regex(_QWEN35)), TokenizerKind("gpt2", "qwen35")),
    (Pipeline([], _regex(_O200K), ignore_merges=True), TokenizerKind("gpt2", "gpt-4o")),
    (Pipeline([], _regex(_O200K)), TokenizerKind("gpt2", "gpt-4o")),
    (Pipeline([_MARK_SPACES], [_SPLIT_AT_SPACES]), _sentencepiece_kind(False)),
    (Pipeline([_MARK_START, _MARK_SPACES], []), _sentencepiece_kind(True)),
    (Pipeline([_MARK_SPACES], []), _sentencepiece_kind(False)),
    (Pipeline([], _metaspace("first")), _sentencepiece_kind(True)),
    (Pipeline([], _metaspace("always")), _sentencepiece_kind(True)),
    (Pipeline([], _metaspace("never")), _sentencepiece_kind(False)),
)


def _recognise(
    normalizer: PipelineStep | None, pre_tokenizer: PipelineStep | None, ignore_merges: bool
) -> TokenizerKind:
    pipeline = Pipeline(
        _steps(normalizer, "normalizers"), _steps(pre_tokenizer, "pretokenizers"), ignore_merges
    )
    for known, kind in _KNOWN:
        if pipeline == known:
            return kind
    raise BadModelError(
        "tokenizer.json's normalizer and pre_tokenizer are not ones that libllama is known to "
        f"reproduce. {USE_GGUF}"
    )


def _steps(step: PipelineStep | None, list_key: str) -> list[PipelineStep]:
    if step is None:
        return []
    inner = step.get(list_key)
    if isinstance(inner, list) and all(isinstance(item, dict) for item in inner):
        return [_essentials(item) for item in inner]
    return [_essentials(step)]


def _essentials(step: PipelineStep) -> PipelineStep:
    """Offsets don't affect ids, and old files leave use_regex out."""
    # The known patterns match every character, so keeping only the matches removes nothing.
    if (step.get("behavior"), step.get("invert")) == ("Removed", True):
        return step | {"behavior": "Isolated", "invert": False}
    if step.get("type") != "ByteLevel":
        return step
    return {"use_regex": True} | {k: v for k, v in step.items() if k != "trim_offsets"}


_STRING = rb'"[^"\\]*(?:\\.[^"\\]*)*"'
_MERGE = rb"(?:%b|\[\s*%b\s*,\s*%b\s*\])" % (_STRING, _STRING, _STRING)
_SOME_MERGES = re.compile(rb"[\[,]\s*(%b(?:\s*,\s*%b){0,1023})\s*" % (_MERGE, _MERGE))
_LIST_END = re.compile(rb"(?:\[\s*)?\]")
_NEVER_MERGED = -1e9


class _Bpe(Struct):
    """The `model` in tokenizer.json."""

    vocab: Raw
    merges: Raw = Raw(b"[]")
    type: str = "BPE"
    unk_token: str | None = None
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None
    byte_fallback: bool = False
    ignore_merges: bool = False


class _Named(Struct):
    """A special token that a post-processor's template names."""

    id: str


class _TemplateItem(Struct):
    """One item of a post-processor's template: a special token, or else the text."""

    special: _Named | None = field(default=None, name="SpecialToken")


class _Ids(Struct):
    """The ids that a template's special token stands for."""

    ids: list[int]


class _PostProcessor(Struct):
    """The `post_processor` in tokenizer.json, which may put a token before every text."""

    processors: "list[_PostProcessor]" = field(default_factory=list)
    single: list[_TemplateItem] = field(default_factory=list)
    special_tokens: dict[str, _Ids] = field(default_factory=dict)


class _TokenizerFile(Struct):
    """tokenizer.json."""

    model: _Bpe
    added_tokens: list[AddedToken] = field(default_factory=list)
    normalizer: PipelineStep | None = None
    pre_tokenizer: PipelineStep | None = None
    post_processor: _PostProcessor | None = None


def read_tokenizer_json(files: Files, rows: int) -> TokenList:
    file = read_json(files, TOKENIZER_JSON, _TokenizerFile, MAX_TOKENIZER_BYTES)
    model = file.model
    if model.type != "BPE" or model.continuing_subword_prefix or model.end_of_word_suffix:
        raise BadModelError(
            f"{TOKENIZER_JSON} holds a {model.type} model that is not plain BPE. {USE_GGUF}"
        )
    kind = _recognise(file.normalizer, file.pre_tokenizer, model.ignore_merges)
    sentencepiece = kind.model == "llama"
    if sentencepiece and not model.byte_fallback:
        raise BadModelError(
            f"{TOKENIZER_JSON} has no byte fallback, which libllama needs. {USE_GGUF}"
        )

    tokens = TokenList.empty(kind, rows)
    for text, token_id in parse_json(model.vocab, TOKENIZER_JSON, dict[str, int]).items():
        is_byte = sentencepiece and text in BYTE_TOKENS
        tokens.put(token_id, text, TokenType.BYTE if is_byte else TokenType.NORMAL)
    if sentencepiece:
        tokens.scores = _scores(tokens.texts, model.merges)
    else:
        tokens.merges = _merge_array(model.merges)
    for token in file.added_tokens:
        tokens.add(token.id, token)
    if sentencepiece and model.unk_token and model.unk_token in tokens.texts:
        tokens.types[tokens.texts.index(model.unk_token)] = TokenType.UNKNOWN
    tokens.leading_id = _leading_id(file.post_processor or _PostProcessor())
    return tokens


def _merge_batches(merges: Raw) -> Iterator[list[str]]:
    """Each merge as "left right". Decoded at once, Llama 3's would be 800,000 objects."""
    text = memoryview(merges)
    position = 0
    while found := _SOME_MERGES.match(text, position):
        batch = parse_json(b"[%b]" % found[1], TOKENIZER_JSON, list[str | tuple[str, str]])
        yield [merge if isinstance(merge, str) else " ".join(merge) for merge in batch]
        position = found.end()
    if not _LIST_END.fullmatch(text, position):
        raise BadModelError(
            f"the merges in {TOKENIZER_JSON} are not pairs of tokens. {FETCH_AGAIN}"
        )


def _merge_array(merges: Raw) -> Array:
    string = GGUFValueType.STRING.value
    parts = [Array.of(string, batch) for batch in _merge_batches(merges)]
    return Array(string, sum(part.count for part in parts), b"".join(part.data for part in parts))


def _scores(texts: list[str], merges: Raw) -> list[float]:
    """SentencePiece joins the pair whose result scores best, so an earlier merge scores higher."""
    ranks: dict[str, int] = {}
    for batch in _merge_batches(merges):
        for merge in batch:
            ranks.setdefault(merge.replace(" ", ""), len(ranks))
    return [float(-ranks[text]) if text in ranks else _NEVER_MERGED for text in texts]


def _leading_id(processor: _PostProcessor) -> int | None:
    ids: list[int] = []
    for template in (processor, *processor.processors):
        for item in template.single:
            if item.special is None:
                break
            ids += template.special_tokens.get(item.special.id, _Ids([])).ids
    if len(ids) > 1:
        raise BadModelError(f"{TOKENIZER_JSON} starts every text with several tokens. {USE_GGUF}")
    return ids[0] if ids else None


# tokenizer.model is one protocol buffer, of which a few fields matter. Their numbers and defaults
# are those of ModelProto in SentencePiece's sentencepiece_model.proto.
_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _KIND = 1, 2, 3
_ALGORITHM, _SPACE_AS_SUFFIX, _BYTE_FALLBACK = 3, 24, 35
_CHARACTER_MAP, _SPACE_PREFIX, _SQUEEZE_SPACES, _ESCAPE_SPACES = 2, 3, 4, 5
_BPE = 2
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def read_tokenizer_model(files: Files, rows: int) -> TokenList:
    data = bytes(read_file(files, TOKENIZER_MODEL, MAX_MODEL_BYTES))
    try:
        return _parse_sentencepiece(data, rows)
    except (ValueError, LookupError, struct.error) as error:
        raise BadModelError(
            f"{TOKENIZER_MODEL} is not a whole SentencePiece model. {FETCH_AGAIN}"
        ) from error


def _parse_sentencepiece(data: bytes, rows: int) -> TokenList:
    specs = {number: value for number, value in _fields(data) if number in (_TRAINER, _NORMALIZER)}
    trainer, normalizer = dict(_fields(specs[_TRAINER])), dict(_fields(specs[_NORMALIZER]))
    if (
        trainer.get(_ALGORITHM) != _BPE
        or not trainer.get(_BYTE_FALLBACK)
        or trainer.get(_SPACE_AS_SUFFIX)
        or normalizer.get(_CHARACTER_MAP)
        or normalizer.get(_SQUEEZE_SPACES, True)
        or not normalizer.get(_ESCAPE_SPACES, True)
    ):
        raise BadModelError(
            f"{TOKENIZER_MODEL} is not BPE with byte fallback on unnormalised text, which is the "
            f"kind that libllama reproduces. {USE_GGUF}"
        )
    tokens = TokenList.empty(_sentencepiece_kind(bool(normalizer.get(_SPACE_PREFIX, True))), rows)
    tokens.scores = [0.0] * rows
    entries = (dict(_fields(value)) for number, value in _fields(data) if number == _PIECE)
    for token_id, entry in enumerate(entries):
        text = _as_bytes(entry[_TEXT]).decode()
        kind = TokenType(cast(int, entry.get(_KIND, TokenType.NORMAL)))  # GGUF numbers them alike.
        if kind == TokenType.USER_DEFINED:
            text = text.replace("▁", " ")
        tokens.put(token_id, text, kind)
        (tokens.scores[token_id],) = struct.unpack("<f", _as_bytes(entry.get(_SCORE, bytes(4))))
        if kind == TokenType.CONTROL and text == "<s>":
            tokens.leading_id = token_id
    return tokens


def _fields(message: int | bytes) -> Iterator[tuple[int, int | bytes]]:
    data, position = _as_bytes(message), 0
    while position < len(data):
        key, position = _varint(data, position)
        number, encoding = divmod(key, 8)
        if encoding == _VARINT:
            value, position = _varint(data, position)
            yield number, value
            continue
        if encoding == _DELIMITED:
            length, position = _varint(data, position)
        else:
            length = _FIXED_BYTES[encoding]
        if position + length > len(data):
            raise ValueError("a field runs past the end")
        yield number, data[position : position + length]
        position += length


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        byte = data[position + index]
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise ValueError("a number has more than 64 bits")


def _as_bytes(value: int | bytes) -> bytes:
    if isinstance(value, int):
        raise ValueError("a number stands where bytes belong")
    return value
