"""The model that training starts from, read a tensor at a time."""

import hashlib
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec import Struct

from potluck.core.errors import BadModelError, InvalidRequestError
from potluck.core.views import Report
from potluck.models.convert import adapter, safetensors
from potluck.models.convert.adapter import AdaptedFiles
from potluck.models.convert.safetensors import weight_files
from potluck.models.hub.client import settings_from_environment
from potluck.models.inspection import ModelSource
from potluck.models.names import ModelName, is_gguf, parse_name
from potluck.models.sources import SourceOpener, cached_repository
from potluck.train.download import download
from potluck.train.initial import InitialWeights, complete_config
from potluck.train.model import Shapes, layers_path, skeleton, tensor_shapes
from potluck.train.stored import StoredTensors, read_config, read_layout

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt")
_TOKEN_SETTINGS = ("tokenizer_config.json", "added_tokens.json", "special_tokens_map.json")
TOKENIZER_FILES = (*_VOCABULARIES, *_TOKEN_SETTINGS, "chat_template.jinja", "chat_template.json")
GENERATION_CONFIG = "generation_config.json"

_SETTINGS = (*TOKENIZER_FILES, GENERATION_CONFIG, "config.json", adapter.ADAPTER_CONFIG)
_NAME_A_TOKENIZER = "Copy one there. From scratch, --tokenizer can name a model that has one."
_NAME_THE_ORIGINAL = "Name the original model: a repository or folder of safetensors."


class BaseModel(Struct, frozen=True, kw_only=True):
    """A model's configuration, tokenizer and starting weights, whether trained or new."""

    name: str  # It is org/repo, or a path.
    revision: str  # It is the commit, or a digest of the files' sizes and times.
    config: dict[str, Any]
    model: Any  # Its skeleton, whose names for tensors are the ones used in training.
    folder: Path  # It has the tokenizer and the chat template.
    generation_config: Path | None
    tensor: Callable[[str], torch.Tensor]  # Any thread may call it. The type is as stored.
    adaptable: bool  # `name` holds these weights as they are, so an adapter can refer to it.

    @property
    def end_layers(self) -> tuple[str, str]:
        """How the names of its first and last layers' tensors start."""
        path = layers_path(self.model)
        return f"{path}.0.", f"{path}.{len(self.model.get_submodule(path)) - 1}."

    def shapes(self) -> Shapes:
        return tensor_shapes(self.model)


def open_base(
    model: str, *, from_scratch: bool, seed: int, report: Report, tokenizer: str | None = None
) -> BaseModel:
    """`model` is a folder or org/repo, of a model or of an adapter, which is merged into its base.

    From scratch only its configuration is used. A JSON file is one, and implies `from_scratch`.
    `tokenizer` names another model to take that from.
    """
    name = parse_name(model)
    if is_gguf(name.source) or name.tag:
        raise InvalidRequestError(
            f"{name} is a GGUF file or a quantisation, which can't be trained. {_NAME_THE_ORIGINAL}"
        )
    is_new = from_scratch or _is_config_file(name)
    if tokenizer and not is_new:
        raise InvalidRequestError(
            "A trained model needs its own tokenizer. Leave out --tokenizer, or add --from-scratch."
        )
    try:
        with ExitStack() as stack:
            opener = SourceOpener(settings_from_environment(), stack)
            if is_new:
                return _new(opener, name, seed, tokenizer, report)
            return _trained(opener, name, report)
    except BadModelError as error:
        text = error.without_gguf if isinstance(error, safetensors.UnconvertibleError) else error
        raise BadModelError(f"Can't train {name}: {text}") from error


def _is_config_file(name: ModelName) -> bool:
    return name.source.lower().endswith(".json") and name.is_path and Path(name.source).is_file()


def _trained(opener: SourceOpener, name: ModelName, report: Report) -> BaseModel:
    model = opener.open(name)
    sizes = model.files.sizes()
    if not any(file.endswith((".safetensors", *safetensors.PICKLES)) for file in sizes):
        if any(map(is_gguf, sizes)):
            raise BadModelError(f"it has only GGUF files. {_NAME_THE_ORIGINAL}")
        if "config.json" in sizes:
            raise BadModelError("it has no weights. To start with random ones, add --from-scratch.")
    base = opener.base_of(model.files)
    # Only the headers are read here, so a model that can't be trained is never downloaded.
    files = AdaptedFiles(model.files, base.files) if base else model.files
    read_layout(files)
    folders = [_fetch(opener, each, report, weights=True) for each in (model, base) if each]
    stored = StoredTensors(folders)
    repository = cached_repository(name.source) if name.is_path else None
    return BaseModel(
        name=str(repository[0]) if repository else name.source,
        revision=repository[1] if repository else model.revision,
        config=stored.config,
        model=skeleton(stored.config),
        folder=_with_tokenizer(folders),
        generation_config=_first(folders, GENERATION_CONFIG),
        tensor=stored.tensor,
        adaptable=base is None,
    )


def _new(
    opener: SourceOpener, name: ModelName, seed: int, tokenizer: str | None, report: Report
) -> BaseModel:
    file, location = "config.json", name
    if _is_config_file(name):
        file, location = Path(name.source).name, parse_name(f"{Path(name.source).parent}/")
    model = opener.open(location)
    stated = read_config(model.files, file)
    tokenizer_source = opener.open(parse_name(tokenizer)) if tokenizer else model
    folder = _with_tokenizer([_fetch(opener, tokenizer_source, report, weights=False)])
    config = complete_config(stated, folder, borrowed=tokenizer is not None)
    built = skeleton(config)
    config["architectures"] = [type(built).__name__]
    return BaseModel(
        name=name.source,
        revision=hashlib.sha256(msgspec.json.encode(config)).hexdigest()[:40],
        config=config,
        model=built,
        folder=folder,
        generation_config=None if tokenizer else _first([folder], GENERATION_CONFIG),
        tensor=InitialWeights(config, seed).tensor,
        adaptable=False,
    )


def _fetch(opener: SourceOpener, model: ModelSource, report: Report, *, weights: bool) -> Path:
    sizes = model.files.sizes()
    wanted = {file for file in _SETTINGS if file in sizes}
    if weights:
        is_adapter = adapter.is_adapter(sizes)
        wanted |= {adapter.ADAPTER_WEIGHTS} if is_adapter else set(weight_files(model.files))
        wanted |= sizes.keys() & {"model.safetensors.index.json"}
    if not wanted:
        raise BadModelError(f"{model.name} has no tokenizer. {_NAME_A_TOKENIZER}")
    return download(model, wanted, opener.hub, report)


def _with_tokenizer(folders: list[Path]) -> Path:
    for folder in folders:
        if (folder / "tokenizer.json").is_file() or (folder / "tokenizer.model").is_file():
            return folder
    raise BadModelError(
        f"there is no tokenizer.json or tokenizer.model in {folders[-1]}. {_NAME_A_TOKENIZER}"
    )


def _first(folders: list[Path], file: str) -> Path | None:
    return next((folder / file for folder in folders if (folder / file).is_file()), None)
