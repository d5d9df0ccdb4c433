"""The vocabulary in a tokenizer.json."""

import re
from collections.abc import Iterator

from gguf.constants import GGUFValueType, TokenType
from msgspec import Raw, Struct, field

from potluck.core.errors import BadModelError
from potluck.core.units import MIB
from potluck.models.convert.documents import FETCH_AGAIN, USE_GGUF, parse_json, read_json
from potluck.models.convert.pieces import BYTE_TOKENS, AddedToken, Pieces
from potluck.models.convert.splitting import Step, recognise
from potluck.models.files import Files
from potluck.models.gguf.header import Array

NAME = "tokenizer.json"
MAX_TOKENIZER_BYTES = 64 * MIB

_STRING = rb'"[^"\\]*(?:\\.[^"\\]*)*"'
_MERGE = rb"(?:%b|\[\s*%b\s*,\s*%b\s*\])" % (_STRING, _STRING, _STRING)
_SOME_MERGES = re.compile(rb"[\[,]\s*(%b(?:\s*,\s*%b){0,1023})\s*" % (_MERGE, _MERGE))
_LIST_END = re.compile(rb"(?:\[\s*)?\]")
_NEVER_MERGED = -1e9


class _Model(Struct):
    vocab: Raw
    merges: Raw = Raw(b"[]")
    type: str = "BPE"
    unk_token: str | None = None
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None
    byte_fallback: bool = False
    ignore_merges: bool = False


class _Named(Struct):
    id: str


class _TemplateItem(Struct):
    special: _Named | None = field(default=None, name="SpecialToken")


class _Ids(Struct):
    ids: list[int]


class _PostProcessor(Struct):
    processors: "list[_PostProcessor]" = field(default_factory=list)
    single: list[_TemplateItem] = field(default_factory=list)
    special_tokens: dict[str, _Ids] = field(default_factory=dict)


class _File(Struct):
    model: _Model
    added_tokens: list[AddedToken] = field(default_factory=list)
    normalizer: Step | None = None
    pre_tokenizer: Step | None = None
    post_processor: _PostProcessor | None = None


def read_tokenizer_json(files: Files, rows: int) -> Pieces:
    file = read_json(files, NAME, _File, MAX_TOKENIZER_BYTES)
    model = file.model
    if model.type != "BPE" or model.continuing_subword_prefix or model.end_of_word_suffix:
        raise BadModelError(f"{NAME} holds a {model.type} model that is not plain BPE. {USE_GGUF}")
    style = recognise(file.normalizer, file.pre_tokenizer, model.ignore_merges)
    sentencepiece = style.model == "llama"
    if sentencepiece and not model.byte_fallback:
        raise BadModelError(f"{NAME} has no byte fallback, which libllama needs. {USE_GGUF}")

    pieces = Pieces.empty(style, rows)
    for text, token_id in parse_json(model.vocab, NAME, dict[str, int]).items():
        is_byte = sentencepiece and text in BYTE_TOKENS
        pieces.put(token_id, text, TokenType.BYTE if is_byte else TokenType.NORMAL)
    if sentencepiece:
        pieces.scores = _scores(pieces.texts, model.merges)
    else:
        pieces.merges = _merge_array(model.merges)
    for token in file.added_tokens:
        pieces.add(token.id, token)
    if sentencepiece and model.unk_token and model.unk_token in pieces.texts:
        pieces.types[pieces.texts.index(model.unk_token)] = TokenType.UNKNOWN
    pieces.leading_id = _leading_id(file.post_processor or _PostProcessor())
    return pieces


def _merge_batches(merges: Raw) -> Iterator[list[str]]:
    """Each merge as "left right". Decoded at once, Llama 3's would be 800,000 objects."""
    text = memoryview(merges)
    position = 0
    while found := _SOME_MERGES.match(text, position):
        batch = parse_json(b"[%b]" % found[1], NAME, list[str | tuple[str, str]])
        yield [merge if isinstance(merge, str) else " ".join(merge) for merge in batch]
        position = found.end()
    if not _LIST_END.fullmatch(text, position):
        raise BadModelError(f"the merges in {NAME} are not pairs of tokens. {FETCH_AGAIN}")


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
        raise BadModelError(f"{NAME} starts every text with several tokens. {USE_GGUF}")
    return ids[0] if ids else None
