"""A LoRA adapter and its base model as one model, as peft would run the two."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from potluck.core.errors import BadModelError
from potluck.core.training import MAX_RANK
from potluck.models.convert.config import ModelConfig
from potluck.models.convert.safetensors import (
    ITEM_BYTES,
    MERGE_IT,
    TensorLocation,
    read_json,
    read_tensors,
    to_float32,
)
from potluck.models.files import Files

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
MAX_FACTOR_VALUES = 1 << 26  # The factors of one matrix are held whole.

BASE_PREFIX = "base/"  # It goes before the name of each of the base model's files.
EMBEDDING_MATRIX = "model.embed_tokens.weight"
OUTPUT_MATRIX = "lm_head.weight"

_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.default)?(?:\.weight)?")
_WRAPPING = re.compile(r"^base_model\.model\.|base_layer\.|modules_to_save\.(default\.)?")
_VOCABULARIES = ("tokenizer.json", "tokenizer.model")
_TOKENIZER = (
    *_VOCABULARIES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
# Each of these computes something other than W + scale * BA.
_LORA_VARIANTS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "monteclora_config",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
)
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
_MAX_PATTERN_CHOICES = 4  # A file's regular expression must not be able to run for long.

_Pattern = Annotated[str, Meta(max_length=200)]


class AdapterConfig(Struct, frozen=True):
    """adapter_config.json: a PEFT adapter's base model and scales."""

    peft_type: str = "LORA"
    base_model_name_or_path: str | None = None
    revision: str | None = None  # This is the base model's.
    lora_alpha: float = 8
    alpha_pattern: Annotated[dict[_Pattern, float], Meta(max_length=4096)] | None = None
    use_rslora: bool = False
    modules_to_save: list[str] | None = None
    ensure_weight_tying: bool = False
    init_lora_weights: bool | str = True

    def scaler(self) -> Callable[[str, int], float]:
        """Gives a module's scale, from its name and its rank."""
        alphas = [(_compile(key), alpha) for key, alpha in (self.alpha_pattern or {}).items()]

        def scale(module: str, rank: int) -> float:
            alpha = next((a for pattern, a in alphas if pattern.match(module)), self.lora_alpha)
            return alpha / (math.sqrt(rank) if self.use_rslora else rank)

        return scale


def is_adapter(files: Collection[str]) -> bool:
    """Where a merged model was saved beside its adapter, that is used."""
    whole = "model.safetensors" in files or "model.safetensors.index.json" in files
    return ADAPTER_CONFIG in files and ADAPTER_WEIGHTS in files and not whole


def read_adapter_config(files: Files) -> AdapterConfig:
    config = read_json(files, ADAPTER_CONFIG, AdapterConfig)
    stated = read_json(files, ADAPTER_CONFIG, dict[str, Any])
    if config.peft_type.upper() != "LORA":
        raise BadModelError(f"its peft_type is {config.peft_type[:40]!r}, not LORA. {MERGE_IT}")
    for key in _LORA_VARIANTS:
        if stated.get(key):
            raise BadModelError(f"the adapter uses {key}, so it isn't plain LoRA. {MERGE_IT}")
    if config.init_lora_weights not in _INITS_THAT_KEEP_THE_BASE:
        raise BadModelError(
            f"the adapter was started with {str(config.init_lora_weights)[:40]}, which may have "
            f"changed its base model's weights. {MERGE_IT}"
        )
    return config


def _compile(key: str) -> re.Pattern[str]:
    """As peft matches it: against the end of a module's name."""
    choices = sum(map(key.count, "*+?{("))
    try:
        if choices <= _MAX_PATTERN_CHOICES and not re.search(r"\)[*+{]", key):
            return re.compile(rf"(.*\.)?({key})$")
    except (re.error, OverflowError):
        pass
    raise BadModelError(f"{key!r} in alpha_pattern is not a simple pattern. {MERGE_IT}")


class LoraDelta(Struct, frozen=True):
    """Where one matrix's two factors lie.

    It adds scale * BA to the matrix, or the transpose of that to an embedding matrix.
    """

    a: TensorLocation
    b: TensorLocation
    scale: float
    transposed: bool = False

    @property
    def length(self) -> int:
        """The bytes of both factors, which are read as A and then B."""
        return self.a.length + self.b.length

    def fits(self, shape: tuple[int, ...]) -> bool:
        if not len(shape) == len(self.a.shape) == 2:
            return False
        rank, (rows, columns) = self.a.shape[0], shape[::-1] if self.transposed else shape
        return (
            0 < rank <= MAX_RANK
            and rank * (rows + columns) <= MAX_FACTOR_VALUES
            and (self.a.shape, self.b.shape) == ((rank, columns), (rows, rank))
            and math.isfinite(self.scale)
            and all(
                part.length == math.prod(part.shape) * ITEM_BYTES.get(part.dtype, 0) > 0
                for part in (self.a, self.b)
            )
        )


class LoraFactors:
    """A LoraDelta's factors in memory, which it adds to a block of rows at a time.

    W + scale * BA is computed in float32 and quantised afterwards, so that a change smaller than
    a quantisation step is kept on average.
    """

    def __init__(self, delta: LoraDelta, factors: bytes) -> None:
        data = memoryview(factors)
        a = to_float32(data[: delta.a.length], delta.a.dtype).reshape(delta.a.shape)
        b = to_float32(data[delta.a.length :], delta.b.dtype).reshape(delta.b.shape)
        self._left, self._right = (a.T, b.T) if delta.transposed else (b, a)
        self._scale = delta.scale

    def added_to(self, rows: NDArray[np.float32], first: int) -> NDArray[np.float32]:
        """`rows` are the matrix's from `first` on, in the source file's order."""
        with np.errstate(all="ignore"):  # Whoever uses the result checks that it is finite.
            product = self._left[first : first + len(rows)] @ self._right
            return rows + product * np.float32(self._scale)


class Weights(Struct, frozen=True):
    """A model's configuration, and its tensors and deltas by their names in safetensors."""

    config: ModelConfig
    stored: dict[str, TensorLocation]
    deltas: dict[str, LoraDelta] = {}


class AdaptedFiles:
    """An adapter's files and its base model's as one set of `Files`.

    A plain name gives the adapter's file if it has one, or else the base's.
    """

    def __init__(self, adapter: Files, base: Files) -> None:
        self.adapter = adapter
        self.base = base
        sizes = {adapter: adapter.sizes(), base: base.sizes()}
        own = {name: (adapter, name) for name in sizes[adapter] if name != "config.json"}
        inherited = set(sizes[base])
        if any(name in own for name in _VOCABULARIES):  # It has a whole tokenizer of its own.
            inherited -= set(_TOKENIZER)
        self._locations = {name: (base, name) for name in inherited} | own
        self._locations |= {BASE_PREFIX + name: (base, name) for name in sizes[base]}
        self._sizes = {name: sizes[files][file] for name, (files, file) in self._locations.items()}

    @property
    def label(self) -> str:
        return f"{self.adapter.label}, an adapter for {self.base.label}"

    def sizes(self) -> Mapping[str, int]:
        return self._sizes

    def stream(self, name: str, start: int, length: int) -> Iterator[bytes]:
        files, file = self._locations[name]
        return files.stream(file, start, length)


def adapt(base: Weights, adapter: Files) -> Weights:
    """Every tensor of the adapter is used, since one left out would change the answers silently."""
    settings = read_adapter_config(adapter)
    stored = {name: replace(at, file=BASE_PREFIX + at.file) for name, at in base.stored.items()}
    config = base.config
    if config.tied and EMBEDDING_MATRIX in stored:
        stored.setdefault(OUTPUT_MATRIX, stored[EMBEDDING_MATRIX])
    replaced, deltas = _read_adapter(adapter, settings, config, stored)
    if config.tied:
        _tie(settings, replaced, deltas)
    stored |= replaced
    for name, delta in deltas.items():
        if not delta.fits(stored[name].shape):
            raise BadModelError(
                f"the adapter's factors for {name}, {list(delta.b.shape)} by "
                f"{list(delta.a.shape)}, don't fit its shape {list(stored[name].shape)}, or their "
                f"rank is over {MAX_RANK:,}. Check base_model_name_or_path in adapter_config.json."
            )
    if (
        EMBEDDING_MATRIX in replaced and replaced[EMBEDDING_MATRIX].shape
    ):  # Tokens may have been added.
        config = replace(config, vocab_size=replaced[EMBEDDING_MATRIX].shape[0])
    if (
        config.tied
        and stored.get(OUTPUT_MATRIX) == stored.get(EMBEDDING_MATRIX)
        and not {OUTPUT_MATRIX, EMBEDDING_MATRIX} & set(deltas)
    ):
        stored.pop(OUTPUT_MATRIX, None)
    return Weights(config, stored, deltas)


def _read_adapter(
    adapter: Files,
    settings: AdapterConfig,
    config: ModelConfig,
    stored: Mapping[str, TensorLocation],
) -> tuple[dict[str, TensorLocation], dict[str, LoraDelta]]:
    """The tensors that the adapter replaces whole, and its low-rank deltas."""
    replaced: dict[str, TensorLocation] = {}
    factors: dict[str, dict[str, TensorLocation]] = {}
    own_modules: dict[str, str] = {}  # alpha_pattern is matched against the adapter's own names.
    for key, at in read_tensors(adapter, [ADAPTER_WEIGHTS]).items():
        own_name = _WRAPPING.sub("", key)
        name = config.text_name(own_name)
        # An original module is what a trained copy has taken the place of.
        if name is None or ".original_module." in key:
            continue
        match = _FACTOR.fullmatch(name)
        if match and f"{match[1]}.weight" in stored:
            factors.setdefault(match[1], {})[match[3]] = at
            own_modules[match[1]] = own_name.rpartition(".lora_")[0]
        elif name in stored:
            replaced[name] = at
        else:
            raise BadModelError(
                f"the base model has no place for the adapter's {key}. Check "
                f"base_model_name_or_path in adapter_config.json. If that is right: {MERGE_IT}"
            )
    if not factors and not replaced:
        raise BadModelError(f"{ADAPTER_WEIGHTS} holds no tensors. Save the adapter again.")
    scale, deltas = settings.scaler(), {}
    for module, pair in factors.items():
        if len(pair) < 2 or min(pair["A"].shape, default=0) == 0:
            raise BadModelError(f"the adapter lacks a factor for {module}. Save it again.")
        name, rank = f"{module}.weight", pair["A"].shape[0]
        deltas[name] = LoraDelta(
            pair["A"], pair["B"], scale(own_modules[module], rank), name == EMBEDDING_MATRIX
        )
    return replaced, deltas


def _tie(
    settings: AdapterConfig, replaced: dict[str, TensorLocation], deltas: dict[str, LoraDelta]
) -> None:
    """Tied embedding and output matrices stay one, unless peft has trained a copy of either."""
    for one, other in ((EMBEDDING_MATRIX, OUTPUT_MATRIX), (OUTPUT_MATRIX, EMBEDDING_MATRIX)):
        module = one.removesuffix(".weight")
        copied = any(module.endswith(end) for end in settings.modules_to_save or ())
        if one in replaced and (settings.ensure_weight_tying or not copied):
            replaced.setdefault(other, replaced[one])
        if one in deltas and settings.ensure_weight_tying:
            deltas.setdefault(other, deltas[one])
