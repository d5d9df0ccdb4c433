"""BERT's WordPiece tokenizer as GGUF metadata."""

from gguf.constants import GGUFValueType as Type
from gguf.constants import TokenType
from msgspec import Raw, Struct, field

from potluck.core.errors import BadModelError
from potluck.models.convert.documents import (
    FETCH_AGAIN,
    USE_GGUF,
    parse_json,
    read_json,
    read_optional_json,
)
from potluck.models.convert.pieces import AddedToken, Pieces
from potluck.models.convert.splitting import Style
from potluck.models.convert.tokenizer_json import MAX_TOKENIZER_BYTES, NAME
from potluck.models.files import Files
from potluck.models.gguf.header import Array, Single, Value

_CONTINUES = "##"


class _Model(Struct):
    vocab: Raw
    type: str = "WordPiece"
    continuing_subword_prefix: str | None = _CONTINUES


class _Step(Struct):
    type: str = ""
    clean_text: bool = True
    handle_chinese_chars: bool = True
    lowercase: bool = True
    strip_accents: bool | None = None


class _File(Struct):
    model: _Model
    added_tokens: list[AddedToken] = field(default_factory=list)
    normalizer: _Step | None = None
    pre_tokenizer: _Step | None = None


class _Settings(Struct):
    """tokenizer_config.json, which transformers lets overrule tokenizer.json."""

    cls_token: str | AddedToken = "[CLS]"
    sep_token: str | AddedToken = "[SEP]"
    unk_token: str | AddedToken = "[UNK]"
    do_lower_case: bool | None = None
    strip_accents: bool | None = None
    tokenize_chinese_chars: bool = True


def wordpiece_metadata(files: Files, rows: int, *, lowercase_first: bool) -> dict[str, Value]:
    """`lowercase_first` is for texts that are lowercased before the tokenizer sees them."""
    file = read_json(files, NAME, _File, MAX_TOKENIZER_BYTES)
    settings = read_optional_json(files, "tokenizer_config.json", _Settings)
    normalizer = _check(file, settings)
    pieces = Pieces.empty(Style("bert", "default"), rows)
    vocabulary = parse_json(file.model.vocab, NAME, dict[str, int])
    for text, token_id in vocabulary.items():
        # libllama marks the pieces that begin a word, and WordPiece those that don't.
        marked = text.removeprefix(_CONTINUES) if text.startswith(_CONTINUES) else f"▁{text}"
        pieces.put(token_id, marked, TokenType.NORMAL)
    for added in file.added_tokens:
        pieces.add(added.id, added)
    pieces.finish()

    lowercase = normalizer.lowercase if settings.do_lower_case is None else settings.do_lower_case
    choices = (settings.strip_accents, normalizer.strip_accents, lowercase)
    strip_accents = next(choice for choice in choices if choice is not None)
    values: dict[str, Value] = {
        "model": Single(Type.STRING.value, pieces.style.model),
        "tokens": Array.of(Type.STRING.value, pieces.texts),
        "token_type": Array.of(Type.INT32.value, [kind.value for kind in pieces.types]),
        "normalizer.lowercase": Single(Type.BOOL.value, lowercase or lowercase_first),
        "normalizer.strip_accents": Single(Type.BOOL.value, strip_accents),
    }
    # "seperator" is GGUF's own spelling.
    roles = {
        "bos": settings.cls_token,
        "seperator": settings.sep_token,
        "unknown": settings.unk_token,
    }
    for role, token in roles.items():
        text = token if isinstance(token, str) else token.content
        if text not in vocabulary:
            raise BadModelError(f"{NAME} lacks the token {text[:100]!r}. {FETCH_AGAIN}")
        values[f"{role}_token_id"] = Single(Type.UINT32.value, vocabulary[text])
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def _check(file: _File, settings: _Settings) -> _Step:
    """Gives the normalizer, if libllama splits text as this tokenizer does."""
    model, normalizer = file.model, file.normalizer or _Step()
    if model.type != "WordPiece" or model.continuing_subword_prefix != _CONTINUES:
        raise BadModelError(
            f"{NAME} holds a {model.type} model, and a BERT is converted only with plain "
            f"WordPiece. {USE_GGUF}"
        )
    kinds = (normalizer.type, (file.pre_tokenizer or _Step()).type)
    splits_chinese = normalizer.handle_chinese_chars and settings.tokenize_chinese_chars
    usual = splits_chinese and normalizer.clean_text
    if kinds != ("BertNormalizer", "BertPreTokenizer") or not usual:
        raise BadModelError(
            f"{NAME}'s normalizer and pre_tokenizer are not BERT's usual ones, which are all that "
            "libllama has for WordPiece. Choose another model."
        )
    return normalizer
