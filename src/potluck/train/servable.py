"""Asks the converter, before training, whether it will be able to serve the result."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from potluck.core.errors import BadModelError
from potluck.core.training import Lora
from potluck.models.convert import describe
from potluck.models.convert.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, AdaptedFiles
from potluck.models.convert.safetensors import UnconvertibleError
from potluck.models.files import Files, Folder
from potluck.train.base import TOKENIZER_FILES, BaseModel
from potluck.train.export import header_of
from potluck.train.model import Shapes, factor_shapes
from potluck.train.stored import as_saved


def serving_notes(base: BaseModel, lora: Lora | None) -> list[str]:
    files: Files
    if lora and base.adaptable:
        shapes = factor_shapes(base.model, lora)
        adapter = _Unwritten(base, ADAPTER_CONFIG, {}, ADAPTER_WEIGHTS, shapes)
        files = AdaptedFiles(adapter, Folder(base.folder))
    else:
        shapes, _ = as_saved(base.model, base.tensor)
        files = _Unwritten(base, "config.json", base.config, "model.safetensors", shapes)
    try:
        describe(files, "F16")
    except BadModelError as error:
        cause = error.__cause__
        reason = cause.without_gguf if isinstance(cause, UnconvertibleError) else cause
        return [f"transformers will load the result, but Potluck can't serve it as it is: {reason}"]
    return []


class _Unwritten:
    """The files of a result, as far as they are known: its settings, tokenizer and header."""

    label = "the result"

    def __init__(
        self, base: BaseModel, config: str, settings: dict[str, Any], weights: str, shapes: Shapes
    ) -> None:
        paths = (base.folder / file for file in TOKENIZER_FILES)
        self._data = {path.name: path.read_bytes() for path in paths if path.is_file()}
        self._data[config] = msgspec.json.encode(settings)
        self._data[weights], rest = header_of(shapes)
        self._sizes = {name: len(data) for name, data in self._data.items()}
        self._sizes[weights] += rest

    def sizes(self) -> Mapping[str, int]:
        return self._sizes

    def stream(self, name: str, start: int, length: int) -> Iterator[bytes]:
        yield self._data[name][start : start + length].ljust(length, b"\0")
