"""The tokenizer's GGUF metadata: vocabulary, first and last tokens, and chat templates."""

import re

from gguf.constants import GGUFValueType as Type
from gguf.constants import TokenType
from msgspec import Struct, field

from potluck.core.errors import BadModelError
from potluck.models.convert import vocabulary
from potluck.models.convert.config import ModelConfig
from potluck.models.convert.safetensors import FETCH_AGAIN, read_optional_json, read_text
from potluck.models.convert.vocabulary import AddedToken, TokenList
from potluck.models.files import Files
from potluck.models.gguf.header import Array, Single, Value

# GGUF has no list of end tokens, but libllama ends an answer at the token in any of these roles.
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_TEMPLATE_FILE = "chat_template.jinja"

_Token = str | AddedToken | None


class _NamedTemplate(Struct):
    name: str
    template: str


class _Settings(Struct):
    """tokenizer_config.json, or the older special_tokens_map.json."""

    bos_token: _Token = None
    eos_token: _Token = None
    unk_token: _Token = None
    pad_token: _Token = None
    add_bos_token: bool | None = None
    added_tokens_decoder: dict[int, AddedToken] = field(default_factory=dict)
    chat_template: str | list[_NamedTemplate] | None = None


class _Generation(Struct):
    eos_token_id: int | list[int] | None = None
    bos_token_id: int | None = None


class TokenizerConfig(Struct, frozen=True):
    """What a folder says beside its vocabulary. A token is given as its text or its id."""

    beginnings: list[str | int | None]  # The first that exists counts.
    ends: list[str | int | None]
    add_bos: bool | None
    added: dict[int, AddedToken]
    templates: dict[str, str]


def read_tokenizer_config(files: Files) -> TokenizerConfig:
    """For training, which must agree with `tokenizer_metadata` but takes any kind of tokenizer."""
    settings = read_optional_json(files, "tokenizer_config.json", _Settings)
    older = read_optional_json(files, "special_tokens_map.json", _Settings)
    config = read_optional_json(files, "config.json", _Generation)
    ends = read_optional_json(files, "generation_config.json", _Generation).eos_token_id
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
    pieces = _read_pieces(files, config.vocabulary_size)
    for text, token_id in read_optional_json(files, "added_tokens.json", dict[str, int]).items():
        if 0 <= token_id < len(pieces.texts) and not pieces.texts[token_id]:
            pieces.add(token_id, AddedToken(text))
    for token_id, token in settings.added_tokens_decoder.items():
        if 0 <= token_id < len(pieces.texts) and pieces.types[token_id] != TokenType.UNKNOWN:
            pieces.add(token_id, token)
    pieces.finish()
    roles = _roles(files, settings, config, pieces)
    add_bos = settings.add_bos_token
    if add_bos is None:
        add_bos = pieces.leading_id is not None
    if add_bos and "bos" not in roles:
        raise BadModelError(f"the tokenizer adds a first token but names none. {FETCH_AGAIN}")

    values: dict[str, Value] = {
        "model": Single(Type.STRING.value, pieces.style.model),
        "pre": Single(Type.STRING.value, pieces.style.pre),
        "tokens": Array.of(Type.STRING.value, pieces.texts),
        "token_type": Array.of(Type.INT32.value, [kind.value for kind in pieces.types]),
        "add_bos_token": Single(Type.BOOL.value, add_bos),
        "add_eos_token": Single(Type.BOOL.value, False),  # A prompt is there to be continued.
        "add_space_prefix": Single(Type.BOOL.value, pieces.style.space_prefix),
        "clean_spaces": Single(Type.BOOL.value, False),
    }
    if pieces.scores is not None:
        values["scores"] = Array.of(Type.FLOAT32.value, pieces.scores)
    if pieces.merges is not None:
        values["merges"] = pieces.merges
    for role, token_id in roles.items():
        values[f"{role}_token_id"] = Single(Type.UINT32.value, token_id)
    metadata = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    return metadata | _template_metadata(files, settings)


def _read_pieces(files: Files, rows: int) -> TokenList:
    if vocabulary.TOKENIZER_JSON in files.sizes():
        return vocabulary.read_tokenizer_json(files, rows)
    if vocabulary.TOKENIZER_MODEL in files.sizes():
        return vocabulary.read_tokenizer_model(files, rows)
    raise BadModelError(
        "there is no tokenizer.json or tokenizer.model. Copy the tokenizer's files from the base "
        "model, or use a GGUF repository of this model."
    )


def _roles(
    files: Files, settings: _Settings, config: ModelConfig, pieces: TokenList
) -> dict[str, int]:
    older = read_optional_json(files, "special_tokens_map.json", _Settings)
    generation = read_optional_json(files, "generation_config.json", _Generation)

    def find(token: _Token) -> int | None:
        text = _text(token)
        return pieces.texts.index(text) if text and text in pieces.texts else None

    def usable(*candidates: int | list[int] | None) -> list[int]:
        ids = (i for ids in candidates for i in (ids if isinstance(ids, list) else [ids]))
        return list(dict.fromkeys(i for i in ids if i is not None and 0 <= i < len(pieces.texts)))

    # The tokenizer's own comes first, because chat templates print it as eos_token.
    ends = usable(
        find(settings.eos_token or older.eos_token),
        config.end_ids if generation.eos_token_id is None else generation.eos_token_id,
    )
    if not 1 <= len(ends) <= len(_END_ROLES):
        raise BadModelError(
            f"the model has {len(ends)} end tokens, and libllama takes 1 to {len(_END_ROLES)}. "
            "Set eos_token_id in generation_config.json to the ones that end an answer."
        )
    others = {
        "bos": usable(
            pieces.leading_id, find(settings.bos_token or older.bos_token), config.bos_id
        ),
        "unknown": usable(find(settings.unk_token or older.unk_token)),
        "padding": usable(find(settings.pad_token or older.pad_token)),
    }
    roles = dict(zip(_END_ROLES, ends, strict=False))
    return roles | {role: ids[0] for role, ids in others.items() if ids}


def _text(token: _Token) -> str | None:
    return token.content if isinstance(token, AddedToken) else token


def _templates(files: Files, settings: _Settings) -> dict[str, str]:
    stated = settings.chat_template or []
    if _TEMPLATE_FILE in files.sizes():
        return {"default": read_text(files, _TEMPLATE_FILE)}
    if isinstance(stated, str):
        return {"default": stated}
    return {re.sub(r"[^A-Za-z0-9]", "_", item.name): item.template for item in stated}


def _template_metadata(files: Files, settings: _Settings) -> dict[str, Value]:
    key = "tokenizer.chat_template"
    return {
        key if name == "default" else f"{key}.{name}": Single(Type.STRING.value, template)
        for name, template in _templates(files, settings).items()
    }
