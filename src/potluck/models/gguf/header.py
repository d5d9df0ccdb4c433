"""A GGUF model without its weights: metadata and the list of tensors."""

import math
import re
import struct
from collections.abc import Iterable, Mapping
from typing import TypeVar, cast

from gguf.constants import GGUFValueType, PoolingType, TokenType
from msgspec import Struct

from potluck.core.errors import BadModelError
from potluck.ggml import tensor_type

Scalar = bool | int | float | str
_T = TypeVar("_T", bool, int, float, str)

# The `struct` code of every value type that has a fixed size.
NUMBER_CODES: dict[int, str] = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}
_TYPES: dict[type, int] = {
    bool: GGUFValueType.BOOL.value,
    int: GGUFValueType.UINT32.value,
    float: GGUFValueType.FLOAT32.value,
    str: GGUFValueType.STRING.value,
}
STRING_LENGTH = struct.Struct("<Q")
# For fields of core.requests.Sampling: the key, its type, and the least and greatest usable value.
_SAMPLING = {
    "temperature": ("general.sampling.temp", float, 0, 100),
    "top_k": ("general.sampling.top_k", int, 0, 2**31 - 1),
    "top_p": ("general.sampling.top_p", float, 1e-6, 1),
    "min_p": ("general.sampling.min_p", float, 0, 1),
    "repeat_penalty": ("general.sampling.penalty_repeat", float, 0.01, 10),
    "repeat_last_n": ("general.sampling.penalty_last_n", int, -1, 2**31 - 1),
}


def bad_key(key: str, problem: str) -> BadModelError:
    return BadModelError(
        f"The model's {key} {problem}. Download or convert it again, or choose another model."
    )


class Single(Struct, frozen=True, tag=True, tag_field="kind"):
    """A metadata value that is not a list. The class's name is its tag in stored manifests."""

    type: int  # A gguf.GGUFValueType.
    value: Scalar


class Array(Struct, frozen=True, tag=True, tag_field="kind"):
    """A metadata list. The class's name is its tag in stored manifests.

    It is kept as GGUF encodes its items, so that a vocabulary is one object, not 300,000.
    """

    item_type: int
    count: int
    data: bytes

    @classmethod
    def of(cls, item_type: int, items: Iterable[Scalar]) -> "Array":
        values = list(items)
        if item_type == GGUFValueType.STRING:
            texts = (str(value).encode() for value in values)
            data = b"".join(STRING_LENGTH.pack(len(text)) + text for text in texts)
        else:
            data = struct.pack(f"<{len(values)}{NUMBER_CODES[item_type]}", *values)
        return cls(int(item_type), len(values), data)

    def items(self) -> list[Scalar]:
        """Bytes of a string that aren't UTF-8, as in some vocabularies, come out as U+FFFD."""
        try:
            if self.item_type != GGUFValueType.STRING:
                code = NUMBER_CODES[self.item_type]
                return list(struct.unpack(f"<{self.count}{code}", self.data))
            texts: list[Scalar] = []
            end = 0
            for _ in range(self.count):
                start = end + STRING_LENGTH.size
                end = start + STRING_LENGTH.unpack_from(self.data, end)[0]
                texts.append(self.data[start:end].decode(errors="replace"))
        except (KeyError, OverflowError, struct.error):
            raise bad_key("metadata", "has a damaged list") from None
        if end != len(self.data):
            raise bad_key("metadata", "has a damaged list")
        return texts


Value = Single | Array


def typed_metadata(prefix: str, values: Mapping[str, Scalar | Array]) -> dict[str, Value]:
    """Puts `prefix` before each key, and gives each plain value its usual GGUF type."""
    return {
        prefix + key: value if isinstance(value, Array) else Single(_TYPES[type(value)], value)
        for key, value in values.items()
    }


def sampling_metadata(stated: Mapping[str, object]) -> dict[str, Value]:
    """The reverse of `Header.sampling`."""
    return {
        _SAMPLING[name][0]: Single(
            (GGUFValueType.INT32 if type(value) is int else GGUFValueType.FLOAT32).value, value
        )
        for name, value in _usable_sampling(stated).items()
    }


def _usable_sampling(stated: Mapping[str, object]) -> dict[str, float | int]:
    usable: dict[str, float | int] = {}
    for name, (_, kind, least, greatest) in _SAMPLING.items():
        value = stated.get(name)
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if is_number and least <= (number := cast(float, value)) <= greatest:
            if kind is float:
                usable[name] = float(f"{number:.6g}")  # As a float32, 0.6 is 0.60000002.
            elif number == int(number):
                usable[name] = int(number)
    return usable


class TensorInfo(Struct, frozen=True):
    """A tensor's name, shape and type, without its bytes."""

    name: str
    dims: tuple[int, ...]  # ggml's order: the row length first.
    type: int  # ggml's number for it.

    @property
    def nbytes(self) -> int:
        if (kind := tensor_type(self.type)) is None:
            raise bad_key(f"tensor {self.name}", f"has an unknown type ({self.type})")
        return math.prod(self.dims) // kind.block_values * kind.block_bytes


class Header(Struct, frozen=True):
    """A model's metadata and list of tensors, with typed accessors.

    In a key given to an accessor, `{arch}` stands for the architecture's name. A key that is
    missing and has no default, or holds another type, raises BadModelError.
    """

    metadata: dict[str, Value]
    tensors: tuple[TensorInfo, ...]

    @property
    def architecture(self) -> str:
        return self.get_str("general.architecture")

    @property
    def pooling(self) -> int:
        return self.get_int("{arch}.pooling_type", PoolingType.NONE.value)

    @property
    def embeds(self) -> bool:
        """Whether the model turns a text into one vector. A reranker's is its score."""
        return self.ranks or self.pooling in (PoolingType.MEAN, PoolingType.CLS, PoolingType.LAST)

    @property
    def ranks(self) -> bool:
        return self.pooling == PoolingType.RANK

    def full_key(self, key: str) -> str:
        return key.replace("{arch}", self.architecture) if "{arch}" in key else key

    def find(self, key: str) -> Value | None:
        return self.metadata.get(self.full_key(key))

    def get_int(self, key: str, default: int | None = None) -> int:
        return self._single(key, default, int, "a whole number")

    def get_str(self, key: str, default: str | None = None) -> str:
        return self._single(key, default, str, "text")

    def get_list(self, key: str) -> list[Scalar]:
        value = self.find(key)
        if not isinstance(value, Array):
            raise bad_key(self.full_key(key), "is missing" if value is None else "is not a list")
        return value.items()

    def chat_format(self) -> tuple[str | None, str, str]:
        """The chat template, if any, and the texts of the BOS and EOS tokens ("" if none)."""
        template = self.get_str("tokenizer.chat_template", "") or None
        if self.find("tokenizer.ggml.tokens") is None:
            return template, "", ""
        tokens = self.get_list("tokenizer.ggml.tokens")

        def text(key: str) -> str:
            token = self.get_int(key, -1)
            return str(tokens[token]) if 0 <= token < len(tokens) else ""

        return template, text("tokenizer.ggml.bos_token_id"), text("tokenizer.ggml.eos_token_id")

    def sampling(self) -> dict[str, float | int]:
        """What the author recommends, by Sampling's field names, less any value out of range."""
        stated = {name: self.metadata.get(key) for name, (key, *_) in _SAMPLING.items()}
        return _usable_sampling({k: v.value for k, v in stated.items() if isinstance(v, Single)})

    def control_tokens(self) -> tuple[str, ...]:
        """Their spellings. libllama also takes some tokens of the form <|...|> for such."""
        keys = ("tokenizer.ggml.tokens", "tokenizer.ggml.token_type")
        typed = zip(*map(self.get_list, keys), strict=False) if all(map(self.find, keys)) else ()
        return tuple(
            str(text)
            for text, kind in typed
            if kind in (TokenType.CONTROL, TokenType.UNKNOWN)
            or re.fullmatch(r"<\|.+\|>", str(text))
        )

    def _single(self, key: str, default: _T | None, kind: type[_T], kind_name: str) -> _T:
        value = self.find(key)
        if value is None:
            if default is None:
                raise bad_key(self.full_key(key), "is missing")
            return default
        if not isinstance(value, Single) or type(value.value) is not kind:
            raise bad_key(self.full_key(key), f"is not {kind_name}")
        return kind(value.value)
