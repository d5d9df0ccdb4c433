"""A BERT that embeds or reranks: its settings, pooling, tensors and tokenizer."""

from collections.abc import Iterator, Mapping
from typing import Annotated

from gguf.constants import PoolingType, TokenType
from msgspec import Meta, Raw, Struct, field
from msgspec.structs import replace

from potluck.core.errors import BadModelError
from potluck.models.convert.config import Sizes, Width
from potluck.models.convert.mapping import TensorMapping, check_mappings, linear
from potluck.models.convert.safetensors import (
    FETCH_AGAIN,
    USE_GGUF,
    TensorLocation,
    parse_json,
    read_json,
    read_optional_json,
)
from potluck.models.convert.vocabulary import (
    MAX_TOKENIZER_BYTES,
    TOKENIZER_JSON,
    AddedToken,
    TokenizerKind,
    TokenList,
)
from potluck.models.files import POOLING_FILE, Files
from potluck.models.gguf.header import Array, Scalar, Value, typed_metadata

_MODULES = "modules.json"
_POOLINGS = {
    "cls": PoolingType.CLS,
    "cls_token": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
    "mean": PoolingType.MEAN,
    "mean_tokens": PoolingType.MEAN,
}
_CONTINUES = "##"
_POSITIONS = "embeddings.position_embeddings.weight"
_UNUSED = ("pooler.", "cls.")  # These are the heads from pre-training.


class _Module(Struct):
    """One item of modules.json."""

    type: str
    path: str = ""


class _SentenceSettings(Struct):
    """sentence_bert_config.json."""

    max_seq_length: Width | None = None
    do_lower_case: bool = False


class _TokenizerLimit(Struct):
    """The limit on a text's length in tokenizer_config.json."""

    model_max_length: Annotated[float, Meta(ge=1)] | None = None  # It is 1e30 if there is none.


class _Settings(Sizes):
    """config.json of a BERT."""

    max_position_embeddings: Width = 512
    type_vocab_size: Width = 2
    layer_norm_eps: Annotated[float, Meta(ge=0, le=1)] = 1e-12
    hidden_act: str = "gelu"
    position_embedding_type: str = "absolute"
    is_decoder: bool = False
    architectures: list[str] | None = None
    id2label: dict[str, object] | None = None


class Bert:
    """A BERT's checked configuration, which stands in for ModelConfig during conversion."""

    architecture = "bert"

    def __init__(self, files: Files) -> None:
        self._settings = settings = read_json(files, "config.json", _Settings)
        classifies = "BertForSequenceClassification" in (settings.architectures or ())
        self._ranks = classifies and POOLING_FILE not in files.sizes()
        self._pooling = PoolingType.RANK if self._ranks else _read_pooling(files)
        if self._ranks and len(settings.id2label or ()) != 1:
            raise BadModelError(
                "this BERT chooses among labels, and a reranker gives one score. Choose one, such "
                "as cross-encoder/ms-marco-MiniLM-L6-v2."
            )
        sentences = read_optional_json(files, "sentence_bert_config.json", _SentenceSettings)
        tokenizer = read_optional_json(files, "tokenizer_config.json", _TokenizerLimit)
        positions = settings.max_position_embeddings
        limit = sentences.max_seq_length or tokenizer.model_max_length or positions
        self._context_tokens = int(min(limit, positions))
        self.lowercase = sentences.do_lower_case
        self.layers = settings.num_hidden_layers
        self.heads = self.kv_heads = settings.num_attention_heads
        self.vocabulary_size = settings.vocab_size
        if settings.hidden_size % self.heads:
            raise BadModelError(
                f"config.json gives {self.heads} heads for a width of {settings.hidden_size}, "
                f"which can't be right. {FETCH_AGAIN}"
            )
        gelu = settings.hidden_act in ("gelu", "gelu_new", "gelu_pytorch_tanh")
        if not gelu or settings.position_embedding_type != "absolute" or settings.is_decoder:
            raise BadModelError(
                "libllama runs bert only as an encoder with gelu and absolute positions. "
                "Choose another model."
            )

    def metadata(self) -> dict[str, Value]:
        settings = self._settings
        values: dict[str, Scalar] = {
            "bert.attention.causal": False,
            "bert.attention.layer_norm_epsilon": settings.layer_norm_eps,
            "bert.block_count": self.layers,
            "bert.context_length": self._context_tokens,
            "bert.embedding_length": settings.hidden_size,
            "bert.feed_forward_length": settings.intermediate_size,
            "bert.attention.head_count": self.heads,
            "bert.pooling_type": self._pooling.value,
            "tokenizer.ggml.token_type_count": settings.type_vocab_size,
        }
        if self._ranks:  # llama.cpp lays a pair out by these.
            values |= {"tokenizer.ggml.add_eos_token": True, "tokenizer.ggml.add_sep_token": False}
        return typed_metadata("", values)

    def map_tensors(
        self, stored: Mapping[str, TensorLocation]
    ) -> dict[TensorMapping, list[TensorLocation]]:
        renamed = ((_modern_name(name), tensor) for name, tensor in stored.items())
        unused = () if self._ranks else _UNUSED
        used = {name: tensor for name, tensor in renamed if not name.startswith(unused)}
        mappings = list(self._mappings())
        check_mappings(mappings, used)
        # libllama takes the position matrix's length for the limit, so the matrix is cut there.
        positions = used[_POSITIONS]
        length = positions.length // positions.shape[0] * self._context_tokens
        shape = (self._context_tokens, positions.shape[1])
        used[_POSITIONS] = TensorLocation(
            positions.file, positions.start, length, positions.dtype, shape
        )
        return {replace(m, shape=used[m.source].shape): [used[m.source]] for m in mappings}

    def _mappings(self) -> Iterator[TensorMapping]:
        settings = self._settings
        width, ffn = settings.hidden_size, settings.intermediate_size
        for source, name, rows in (
            ("word", "token_embd", settings.vocab_size),
            ("position", "position_embd", settings.max_position_embeddings),
            ("token_type", "token_types", settings.type_vocab_size),
        ):
            yield TensorMapping(
                f"embeddings.{source}_embeddings.weight", f"{name}.weight", (rows, width)
            )
        yield from linear("embeddings.LayerNorm", "token_embd_norm", (width,), bias=True)
        parts: tuple[tuple[str, str, tuple[int, ...]], ...] = (
            ("attention.self.query", "attn_q", (width, width)),
            ("attention.self.key", "attn_k", (width, width)),
            ("attention.self.value", "attn_v", (width, width)),
            ("attention.output.dense", "attn_output", (width, width)),
            ("attention.output.LayerNorm", "attn_output_norm", (width,)),
            ("intermediate.dense", "ffn_up", (ffn, width)),
            ("output.dense", "ffn_down", (width, ffn)),
            ("output.LayerNorm", "layer_output_norm", (width,)),
        )
        for layer in range(self.layers):
            for source, name, shape in parts:
                yield from linear(
                    f"encoder.layer.{layer}.{source}", f"blk.{layer}.{name}", shape, bias=True
                )
        if self._ranks:
            yield from linear("pooler.dense", "cls", (width, width), bias=True)
            yield from linear("classifier", "cls.output", (1, width), bias=True)


def _modern_name(name: str) -> str:
    return name.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias")


def _read_pooling(files: Files) -> PoolingType:
    if _MODULES not in files.sizes():
        raise BadModelError(
            f"this BERT has no {_MODULES}, so it is not a sentence-transformers embedding model. "
            "Choose one, such as sentence-transformers/all-MiniLM-L6-v2."
        )
    modules = read_json(files, _MODULES, list[_Module])
    kinds = [module.type.rpartition(".")[2] for module in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise BadModelError(
            f"{_MODULES} lists {', '.join(kinds)[:200] or 'nothing'}, and libllama runs only "
            "Transformer, Pooling and Normalize. Choose another model."
        )
    name = f"{modules[1].path}/config.json"
    settings = read_json(files, name, dict[str, object])
    # Older files have a flag for each mode. Several at once mean joined vectors.
    flags = [key for key, on in settings.items() if key.startswith("pooling_mode_") and on]
    mode = settings.get("pooling_mode") or [key.removeprefix("pooling_mode_") for key in flags]
    mode = " and ".join(map(str, mode)) if isinstance(mode, list) else str(mode)
    if mode not in _POOLINGS:
        raise BadModelError(
            f"{name} pools by {mode[:200] or 'nothing'}, and libllama only by the mean, the first "
            "token or the last. Choose another model."
        )
    return _POOLINGS[mode]


class _WordPiece(Struct):
    """The `model` in tokenizer.json."""

    vocab: Raw
    type: str = "WordPiece"
    continuing_subword_prefix: str | None = _CONTINUES


class _Step(Struct):
    """The `normalizer` or `pre_tokenizer` in tokenizer.json."""

    type: str = ""
    clean_text: bool = True
    handle_chinese_chars: bool = True
    lowercase: bool = True
    strip_accents: bool | None = None


class _TokenizerFile(Struct):
    """tokenizer.json of a BERT."""

    model: _WordPiece
    added_tokens: list[AddedToken] = field(default_factory=list)
    normalizer: _Step | None = None
    pre_tokenizer: _Step | None = None


class _TokenizerSettings(Struct):
    """tokenizer_config.json, which transformers lets overrule tokenizer.json."""

    cls_token: str | AddedToken = "[CLS]"
    sep_token: str | AddedToken = "[SEP]"
    unk_token: str | AddedToken = "[UNK]"
    do_lower_case: bool | None = None
    strip_accents: bool | None = None
    tokenize_chinese_chars: bool = True


def wordpiece_metadata(files: Files, rows: int, *, lowercase_first: bool) -> dict[str, Value]:
    """`lowercase_first` is for texts that are lowercased before the tokenizer sees them."""
    file = read_json(files, TOKENIZER_JSON, _TokenizerFile, MAX_TOKENIZER_BYTES)
    settings = read_optional_json(files, "tokenizer_config.json", _TokenizerSettings)
    normalizer = _checked_normalizer(file, settings)
    tokens = TokenList.empty(TokenizerKind("bert", "default"), rows)
    vocabulary = parse_json(file.model.vocab, TOKENIZER_JSON, dict[str, int])
    for text, token_id in vocabulary.items():
        # libllama marks the tokens that begin a word, and WordPiece those that don't.
        marked = text.removeprefix(_CONTINUES) if text.startswith(_CONTINUES) else f"▁{text}"
        tokens.put(token_id, marked, TokenType.NORMAL)
    for added in file.added_tokens:
        tokens.add(added.id, added)
    tokens.finish()

    lowercase = normalizer.lowercase if settings.do_lower_case is None else settings.do_lower_case
    choices = (settings.strip_accents, normalizer.strip_accents, lowercase)
    strip_accents = next(choice for choice in choices if choice is not None)
    values: dict[str, Scalar | Array] = {
        "model": tokens.kind.model,
        **tokens.arrays(),
        "normalizer.lowercase": lowercase or lowercase_first,
        "normalizer.strip_accents": strip_accents,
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
            raise BadModelError(f"{TOKENIZER_JSON} lacks the token {text[:100]!r}. {FETCH_AGAIN}")
        values[f"{role}_token_id"] = vocabulary[text]
    return typed_metadata("tokenizer.ggml.", values)


def _checked_normalizer(file: _TokenizerFile, settings: _TokenizerSettings) -> _Step:
    """Raises BadModelError unless libllama splits text as this tokenizer does."""
    model, normalizer = file.model, file.normalizer or _Step()
    if model.type != "WordPiece" or model.continuing_subword_prefix != _CONTINUES:
        raise BadModelError(
            f"{TOKENIZER_JSON} holds a {model.type} model, and a BERT is converted only with plain "
            f"WordPiece. {USE_GGUF}"
        )
    kinds = (normalizer.type, (file.pre_tokenizer or _Step()).type)
    splits_chinese = normalizer.handle_chinese_chars and settings.tokenize_chinese_chars
    usual = splits_chinese and normalizer.clean_text
    if kinds != ("BertNormalizer", "BertPreTokenizer") or not usual:
        raise BadModelError(
            f"{TOKENIZER_JSON}'s normalizer and pre_tokenizer are not BERT's usual ones, which "
            "are all that libllama has for WordPiece. Choose another model."
        )
    return normalizer
