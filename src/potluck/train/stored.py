"""Between a model's tensors in its files and in memory, by transformers' own conversions.

The two differ in names, and in shape where experts are stored one by one but stacked in memory.
"""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from potluck.core.errors import BadModelError
from potluck.core.units import MIB
from potluck.models import sources
from potluck.models.convert import adapter, safetensors
from potluck.models.convert.adapter import AdaptedFiles, Weights
from potluck.models.convert.config import ModelConfig, Sizes
from potluck.models.convert.safetensors import FETCH_AGAIN, MERGE_IT, TensorLocation, read_json
from potluck.models.files import Files, Folder
from potluck.train.model import Shapes, skeleton, tensor_shapes

Read = Callable[[str], Tensor]

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "U8": torch.uint8}
_BLOCKS, _SCALES = "_blocks", "_scales"  # They end the names of an MXFP4 tensor's two parts.
# Old models also saved rotary frequencies and masks, which follow from the configuration.
_COMPUTED = r"\.inv_freq$|\.attn\.(masked_)?bias$"


class Layout(NamedTuple):
    """A model's configuration, and how to make each tensor from those that are stored."""

    config: dict[str, Any]
    weights: Weights  # A tensor that is only renamed is listed under its name in memory.
    recipes: dict[str, Callable[[Read], Tensor]]
    tied: list[str]  # The names of a tied matrix that is stored twice.


def read_config(files: Files, name: str) -> dict[str, Any]:
    """Older transformers wrote a bare Infinity, which is no JSON. It gets the newer spelling."""
    text = safetensors.read_text(files, name)
    text = re.sub(r"Infinity(?=\s*[],}])", '{"__float__": "Infinity"}', text)
    return safetensors.parse_json(text.encode(), name, dict[str, Any])


def read_layout(files: Files) -> Layout:
    """Checks the stored tensors against the configuration, from the files' headers alone."""
    own = files.base if isinstance(files, AdaptedFiles) else files
    shards = safetensors.weight_files(own)
    stated = read_config(own, "config.json")
    quantisation = stated.pop("quantization_config", None) or {"quant_method": "mxfp4"}
    method = quantisation.get("quant_method") if isinstance(quantisation, dict) else None
    if method != "mxfp4":
        raise BadModelError(
            f"the weights are already quantised with {method or 'an unnamed method'!s:.80}. "
            "Use the unquantised original."
        )
    config: dict[str, Any] = stated | {"model_type": str(stated.get("model_type", "")).lower()}
    model = skeleton(config)
    if text_only := model.config.model_type != config["model_type"] and "text_config" in config:
        config = config["text_config"] | {"model_type": model.config.model_type}
    config["architectures"] = [type(model).__name__]
    stored, recipes = _match(model, safetensors.read_tensors(own, shards), text_only)
    embedding, names = model.get_input_embeddings().weight, model.state_dict(keep_vars=True)
    tied = [name for name, each in names.items() if each is embedding]
    # The adapter's reader needs only the tying and the vocabulary from this.
    sizes: dict[str, Any] = dict.fromkeys(Sizes.__struct_fields__, 0)
    weights = Weights(ModelConfig(**sizes, tie_word_embeddings=len(tied) > 1), stored)
    if isinstance(files, AdaptedFiles):
        if read_json(files, adapter.ADAPTER_CONFIG, dict[str, Any]).get("fan_in_fan_out"):
            raise BadModelError(f"the adapter uses fan_in_fan_out. {MERGE_IT}")
        weights = adapter.adapt(weights, files.adapter)
        if weights.config.vocab_size:
            model = skeleton(config := config | {"vocab_size": weights.config.vocab_size})
    recipes |= {name: partial(_take, name) for name in weights.stored}
    for name, each in names.items():
        if name not in recipes and (twins := [n for n in recipes if names.get(n) is each]):
            recipes[name] = recipes[twins[0]]
    for name, shape in tensor_shapes(model).items():
        if name not in recipes:
            raise BadModelError(f"the weights lack the tensor {name}. {FETCH_AGAIN}")
        if (found := recipes[name](partial(_empty, weights.stored)).shape) != shape:
            raise BadModelError(
                f"{name} has the shape {list(found)}, but config.json calls for {list(shape)}. "
                + FETCH_AGAIN
            )
    return Layout(config, weights, recipes, [name for name in tied if name in weights.stored])


def _match(
    model: Any, stored: Mapping[str, TensorLocation], text_only: bool
) -> tuple[dict[str, TensorLocation], dict[str, Callable[[Read], Tensor]]]:
    """The tensors that the model needs, and recipes for those that are more than renamed."""
    transforms, wanted = get_model_conversion_mapping(model), model.state_dict()
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    rename = partial(
        loading.rename_source_key, base_model_prefix=model.base_model_prefix, meta_state_dict=wanted
    )
    ignored = re.compile("|".join([_COMPUTED, *(model._keys_to_ignore_on_load_unexpected or ())]))
    kept, parts = {}, dict[str, list[tuple[str, str]]]()
    recipes: dict[str, Callable[[Read], Tensor]] = {}
    for key in sorted(stored, key=loading.dot_natural_key):
        name, pattern = rename(key, renamings, converters)
        if name not in wanted:
            name, pattern = rename(key, [], [])
        if name in wanted:
            kept[key if pattern else name] = stored[key]
            if pattern:
                parts.setdefault(name, []).append((key, pattern))
        elif (whole := re.sub(f"({_BLOCKS}|{_SCALES})$", "", key)) in wanted:
            kept[key], recipes[whole] = stored[key], partial(_dequantise, whole)
        elif not (text_only or ignored.search(key)):
            raise BadModelError(f"config.json leaves no place for the tensor {key}. {FETCH_AGAIN}")
    for first, keys in parts.items():
        converter = next(each for each in converters if keys[0][1] in each.source_patterns)
        convert = partial(_convert, model, converter, first, keys)
        try:
            names = convert(partial(_empty, kept))
        except Exception as error:  # Each conversion has errors of its own.
            raise BadModelError(
                f"the parts of {first} don't fit together. {FETCH_AGAIN}"
            ) from error
        recipes |= {name: partial(_pick, convert, name) for name in names}
    return kept, recipes


def _take(name: str, read: Read) -> Tensor:
    return read(name)


def _pick(convert: Callable[[Read], dict[str, Any]], name: str, read: Read) -> Tensor:
    found = convert(read)[name]
    return (found[0] if isinstance(found, list) else found).contiguous()  # type: ignore[no-any-return]


def _convert(
    model: Any, converter: Any, first: str, keys: list[tuple[str, str]], read: Read
) -> dict[str, Any]:
    converter = copy.deepcopy(converter)
    for key, pattern in keys:
        converter.add_tensor(first, key, pattern, partial(read, key))
    return dict(converter.convert(first, model=model, config=model.config))


def _dequantise(name: str, read: Read) -> Tensor:
    blocks, scales = read(name + _BLOCKS), read(name + _SCALES)
    if blocks.is_meta:  # Each byte has two values, and the result is transposed.
        return blocks.new_empty(len(blocks), 2 * blocks.shape[2:].numel(), blocks.shape[1])
    return convert_moe_packed_tensors(blocks, scales)


def _empty(stored: Mapping[str, TensorLocation], name: str) -> Tensor:
    if name not in stored:
        raise BadModelError(f"the weights lack the tensor {name}. {FETCH_AGAIN}")
    return torch.empty(stored[name].shape, device="meta")


def as_saved(model: Any, tensor: Read) -> tuple[Shapes, Read]:
    """The tensors as `save_pretrained` would write them. Read in order, few are held at once."""
    empties = {n: torch.empty(shape, device="meta") for n, shape in tensor_shapes(model).items()}
    shapes = {
        n: tuple(t.shape) for n, t in loading.revert_weight_conversion(model, empties).items()
    }
    # A saved tensor is made from one in memory, or from several that are next to each other.
    origins: dict[str, tuple[str, ...]] = {}
    group: dict[str, Tensor] = {}
    for name, empty in empties.items():
        group[name] = empty
        made = loading.revert_weight_conversion(model, group)
        if all(each.shape == shapes.get(key) for key, each in made.items()):
            origins |= dict.fromkeys(made, tuple(group))
            group = {}
    if origins.keys() != shapes.keys():  # transformers also loads the names that it has in memory.
        return tensor_shapes(model), tensor
    ready: dict[str, Tensor] = {}

    def read(key: str) -> Tensor:
        if key not in ready:
            sources = {name: tensor(name) for name in origins[key]}
            ready.update(loading.revert_weight_conversion(model, sources))
        return ready.pop(key)

    return {key: shapes[key] for key in origins}, read


class StoredTensors:
    """Reads a model's tensors from its safetensors files, with any adapter merged in.

    `folders` is a model's, or an adapter's and then its base's. Tensors are read throughout a job,
    so each read checks that the files haven't changed.
    """

    def __init__(self, folders: Sequence[Path]) -> None:
        own, *base = map(Folder, folders)
        self._files: Files = AdaptedFiles(own, base[0]) if base else own
        self._watched = {
            folder.path: [file for file in folder.sizes() if file.endswith(".safetensors")]
            for folder in (own, *base)
        }
        self._first_fingerprint = self._fingerprint()
        self.config, self._weights, self._recipes, tied = read_layout(self._files)
        if self._weights.config.tied:
            self.config["tie_word_embeddings"] = self._are_equal(tied)

    def tensor(self, name: str) -> Tensor:
        values = self._recipes[name](self._read)
        if self._fingerprint() != self._first_fingerprint:
            raise BadModelError(
                f"{self._files.label} has changed since the job began. Start again."
            )
        return values

    def _read(self, name: str) -> Tensor:
        where = self._weights.stored[name]
        if not where.length:
            return torch.empty(where.shape)
        values = torch.frombuffer(self._bytes(where), dtype=_DTYPES[where.dtype]).view(where.shape)
        if delta := self._weights.deltas.get(name):
            change = adapter.LoraFactors(delta, bytes(self._bytes(delta.a) + self._bytes(delta.b)))
            values = torch.from_numpy(change.added_to(values.float().numpy(), 0))
        return values

    def _are_equal(self, names: list[str]) -> bool:
        """Some tied models store the matrix twice. If the copies differ, it is not tied."""
        if len(names) < 2:
            return True
        one, other = (self._weights.stored[name] for name in names[:2])
        if self._weights.deltas.keys() & names or (one.dtype, one.shape) != (
            other.dtype,
            other.shape,
        ):
            return False
        return all(
            self._bytes(one, start, MIB) == self._bytes(other, start, MIB)
            for start in range(0, one.length, MIB)
        )

    def _bytes(self, where: TensorLocation, start: int = 0, most: int | None = None) -> bytearray:
        length = min(where.length - start, most or where.length)
        return safetensors.read_bytes(self._files, where.file, where.start + start, length)

    def _fingerprint(self) -> list[str]:
        return [sources.fingerprint(folder, files) for folder, files in self._watched.items()]
