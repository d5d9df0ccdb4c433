"""The tokenizer's GGUF metadata: vocabulary, first and last tokens, and chat templates."""

import re

from gguf.constants import GGUFValueType, TokenType
from msgspec import Struct, field

from potluck.core.errors import BadModelError
from potluck.models.convert import vocabulary
from potluck.models.convert.config import ModelConfig
from potluck.models.convert.safetensors import FETCH_AGAIN, read_optional_json, read_text
from potluck.models.files import Files
from potluck.models.gguf.header import Array, Scalar, Value, typed_metadata

# GGUF has no list of end tokens, but libllama ends an answer at the token in any of these roles.
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_TEMPLATE_FILE = "chat_template.jinja"
# Phi-3's special tokens swallow the white space after them. libllama does that for a model that is
# named "phi3", and then needs these tokens.
_PHI3_TOKENS = frozenset({"<unk>", "<s>", "</s>", "<|endoftext|>"})

_Token = str | vocabulary.AddedToken | None


class _NamedTemplate(Struct):
    """One of several chat templates in tokenizer_config.json."""

    name: str
    template: str


class _Settings(Struct):
    """tokenizer_config.json, or the older special_tokens_map.json."""

    bos_token: _Token = None
    eos_token: _Token = None
    unk_token: _Token = None
    pad_token: _Token = None
    add_bos_token: bool | None = None
    added_tokens_decoder: dict[int, vocabulary.AddedToken] = field(default_factory=dict)
    chat_template: str | list[_NamedTemplate] | None = None


class _TokenIds(Struct):
    """The special tokens' ids in config.json or generation_config.json."""

    eos_token_id: int | list[int] | None = None
    bos_token_id: int | None = None


class TokenizerConfig(Struct, frozen=True):
    """What a folder says beside its vocabulary. A token is given as its text or its id."""

    beginnings: list[str | int | None]  # The first that exists counts.
    ends: list[str | int | None]
    add_bos: bool | None
    added: dict[int, vocabulary.AddedToken]
    templates: dict[str, str]


def read_tokenizer_config(files: Files) -> TokenizerConfig:
    """Training reads this. It must agree with `tokenizer_metadata`, but takes any tokenizer."""
    settings = read_optional_json(files, "tokenizer_config.json", _Settings)
    older = read_optional_json(files, "special_tokens_map.json", _Settings)
    config = read_optional_json(files, "config.json", _TokenIds)
    ends = read_optional_json(files, "generation_config.json", _TokenIds).eos_token_id
    ends = config.eos_token_id if ends is None else ends
    end_ids: list[int | None] = [*ends] if isinstance(ends, list) else [ends]
    return TokenizerConfig(
        [_text(settings.bos_token or older.bos_token), config.bos_token_id],
        [_text(settings.eos_token or older.eos_token), *end_ids],
        settings.add_bos_token,
        settings.added_tokens_decoder,
        _templates(files, settings),
    )


def tokenizer_metadata(files: Files, config: ModelConfig) -> dict[str, Value]:
    settings = read_optional_json(files, "tokenizer_config.json", _Settings)
    tokens = _read_tokens(files, config.vocabulary_size)
    for text, token_id in read_optional_json(files, "added_tokens.json", dict[str, int]).items():
        if 0 <= token_id < len(tokens.texts) and not tokens.texts[token_id]:
            tokens.add(token_id, vocabulary.AddedToken(text))
    for token_id, token in settings.added_tokens_decoder.items():
        if 0 <= token_id < len(tokens.texts) and tokens.types[token_id] != TokenType.UNKNOWN:
            tokens.add(token_id, token)
    tokens.finish()
    roles = _special_tokens(files, settings, config, tokens)
    add_bos = settings.add_bos_token
    if add_bos is None:
        add_bos = tokens.leading_id is not None
    if add_bos and "bos" not in roles:
        raise BadModelError(f"the tokenizer adds a first token but names none. {FETCH_AGAIN}")

    values: dict[str, Scalar | Array] = {
        "model": tokens.kind.model,
        "pre": tokens.kind.pre,
        **tokens.arrays(),
        "add_bos_token": add_bos,
        "add_eos_token": False,  # A prompt is there to be continued.
        "add_space_prefix": tokens.kind.space_prefix,
        "clean_spaces": False,
    }
    if tokens.scores is not None:
        values["scores"] = Array.of(GGUFValueType.FLOAT32, tokens.scores)
    if tokens.merges is not None:
        values["merges"] = tokens.merges
    values |= {f"{role}_token_id": token_id for role, token_id in roles.items()}
    templates = {
        "chat_template" if name == "default" else f"chat_template.{name}": template
        for name, template in _templates(files, settings).items()
    }
    metadata = typed_metadata("tokenizer.ggml.", values) | typed_metadata("tokenizer.", templates)
    if config.architecture == "phi3" and tokens.strips and _PHI3_TOKENS.issubset(tokens.texts):
        metadata |= typed_metadata("general.", {"name": "phi3"})
    return metadata


def _read_tokens(files: Files, rows: int) -> vocabulary.TokenList:
    if vocabulary.TOKENIZER_JSON in files.sizes():
        return vocabulary.read_tokenizer_json(files, rows)
    if vocabulary.TOKENIZER_MODEL in files.sizes():
        return vocabulary.read_tokenizer_model(files, rows)
    raise BadModelError(
        "there is no tokenizer.json or tokenizer.model. Copy the tokenizer's files from the base "
        "model, or use a GGUF repository of this model."
    )


def _special_tokens(
    files: Files, settings: _Settings, config: ModelConfig, tokens: vocabulary.TokenList
) -> dict[str, int]:
    older = read_optional_json(files, "special_tokens_map.json", _Settings)
    generation = read_optional_json(files, "generation_config.json", _TokenIds)

    def find(token: _Token) -> int | None:
        text = _text(token)
        return tokens.texts.index(text) if text and text in tokens.texts else None

    def usable(*candidates: int | list[int] | None) -> list[int]:
        ids = (i for ids in candidates for i in (ids if isinstance(ids, list) else [ids]))
        return list(dict.fromkeys(i for i in ids if i is not None and 0 <= i < len(tokens.texts)))

    # The tokenizer's own comes first, because chat templates print it as eos_token.
    ends = usable(
        find(settings.eos_token or older.eos_token),
        config.eos_token_id if generation.eos_token_id is None else generation.eos_token_id,
    )
    if not 1 <= len(ends) <= len(_END_ROLES):
        raise BadModelError(
            f"the model has {len(ends)} end tokens, and libllama takes 1 to {len(_END_ROLES)}. "
            "Set eos_token_id in generation_config.json to the ones that end an answer."
        )
    others = {
        "bos": usable(
            tokens.leading_id, find(settings.bos_token or older.bos_token), config.bos_token_id
        ),
        "unknown": usable(find(settings.unk_token or older.unk_token)),
        "padding": usable(find(settings.pad_token or older.pad_token)),
    }
    roles = dict(zip(_END_ROLES, ends, strict=False))
    return roles | {role: ids[0] for role, ids in others.items() if ids}


def _text(token: _Token) -> str | None:
    return token.content if isinstance(token, vocabulary.AddedToken) else token


def _templates(files: Files, settings: _Settings) -> dict[str, str]:
    if _TEMPLATE_FILE in files.sizes():
        return {"default": read_text(files, _TEMPLATE_FILE)}
    # Some multimodal models have only their processor's template.
    stated = (
        settings.chat_template
        or read_optional_json(files, "chat_template.json", _Settings).chat_template
        or []
    )
    if isinstance(stated, str):
        return {"default": stated}
    return {re.sub(r"[^A-Za-z0-9]", "_", item.name): item.template for item in stated}
