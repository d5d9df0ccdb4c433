"""The model that training starts from, read a tensor at a time."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec import Struct

from potluck.core.errors import BadModelError, InvalidRequestError
from potluck.core.views import Report
from potluck.models.convert.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, AdaptedFiles, is_adapter
from potluck.models.convert.config import map_tensors
from potluck.models.convert.converter import read_weights
from potluck.models.convert.safetensors import PICKLES, USE_GGUF, read_json, weight_files
from potluck.models.hub.client import settings_from_environment
from potluck.models.inspection import ModelSource
from potluck.models.names import ModelName, is_gguf, parse_name
from potluck.models.sources import SourceOpener, cached_repository
from potluck.train.download import download
from potluck.train.initial import initial_tensor, tensor_shapes
from potluck.train.new_config import complete_config
from potluck.train.stored import Stored

TOKENIZER_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)
GENERATION_CONFIG = "generation_config.json"

_SETTINGS = (*TOKENIZER_FILES, GENERATION_CONFIG, "config.json", ADAPTER_CONFIG)
_NAME_A_TOKENIZER = "Copy one there. From scratch, --tokenizer can name a model that has one."
_NAME_THE_ORIGINAL = "Name the original model: a repository or folder of safetensors."


class BaseModel(Struct, frozen=True, kw_only=True):
    name: str  # org/repo, or a path.
    revision: str  # The commit, or a digest of the files' sizes and times.
    config: dict[str, Any]
    folder: Path  # Has the tokenizer and the chat template.
    generation_config: Path | None
    tensor: Callable[[str], torch.Tensor]  # As it is stored. For any thread.
    adaptable: bool  # `name` holds these weights as they are, so an adapter can refer to it.

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return tensor_shapes(self.config)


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
    with ExitStack() as stack, _explaining(name):
        originals = SourceOpener(settings_from_environment(), stack)
        if from_scratch or _is_config_file(name):
            return _new(originals, name, seed, tokenizer, report)
        if tokenizer:
            raise InvalidRequestError(
                "A trained model needs its own tokenizer. Leave out --tokenizer, or add "
                "--from-scratch."
            )
        return _trained(originals, name, report)


@contextmanager
def _explaining(name: ModelName) -> Iterator[None]:
    """The converter's findings hold for training too, but not its advice."""
    try:
        yield
    except BadModelError as error:
        text = str(error).replace(USE_GGUF, "Choose another model.")
        for advice in (", or a GGUF repository of this model", " or GGUF"):
            text = text.replace(advice, "")
        raise BadModelError(f"Can't train {name}: {text}") from error


def _is_config_file(name: ModelName) -> bool:
    return name.source.lower().endswith(".json") and name.is_path and Path(name.source).is_file()


def _trained(originals: SourceOpener, name: ModelName, report: Report) -> BaseModel:
    model = originals.open(name)
    sizes = model.files.sizes()
    if not any(file.endswith((".safetensors", *PICKLES)) for file in sizes):
        if any(map(is_gguf, sizes)):
            raise BadModelError(f"it has only GGUF files. {_NAME_THE_ORIGINAL}")
        if "config.json" in sizes:
            raise BadModelError("it has no weights. To start with random ones, add --from-scratch.")
    under = originals.base_of(model.files)
    # From the headers alone, so that nothing is downloaded of a model that can't be trained.
    weights = read_weights(AdaptedFiles(model.files, under.files) if under else model.files)
    map_tensors(weights.config, weights.stored)
    folders = [_fetch(originals, each, report, weights=True) for each in (model, under) if each]
    stored = Stored(folders, weights)
    config = read_json(stored.files, "config.json", dict[str, Any])
    config["model_type"] = config["model_type"].lower()
    config["vocab_size"] = weights.config.vocabulary_size
    config["tie_word_embeddings"] = stored.is_tied()
    repository = cached_repository(name.source) if name.is_path else None
    return BaseModel(
        name=str(repository[0]) if repository else name.source,
        revision=repository[1] if repository else model.revision,
        config=config,
        folder=_with_tokenizer(folders),
        generation_config=_first(folders, GENERATION_CONFIG),
        tensor=stored.tensor,
        adaptable=under is None,
    )


def _new(
    originals: SourceOpener, name: ModelName, seed: int, tokenizer: str | None, report: Report
) -> BaseModel:
    file = Path(name.source).name if _is_config_file(name) else "config.json"
    place = parse_name(f"{Path(name.source).parent}/") if _is_config_file(name) else name
    model = originals.open(place)
    stated = read_json(model.files, file, dict[str, Any])
    lender = originals.open(parse_name(tokenizer)) if tokenizer else model
    folder = _with_tokenizer([_fetch(originals, lender, report, weights=False)])
    config = complete_config(stated, folder, borrowed=tokenizer is not None)
    tensor_shapes(config)
    return BaseModel(
        name=name.source,
        revision=hashlib.sha256(msgspec.json.encode(config)).hexdigest()[:40],
        config=config,
        folder=folder,
        generation_config=None if tokenizer else _first([folder], GENERATION_CONFIG),
        tensor=partial(initial_tensor, config, seed),
        adaptable=False,
    )


def _fetch(originals: SourceOpener, model: ModelSource, report: Report, *, weights: bool) -> Path:
    sizes = model.files.sizes()
    wanted = {file for file in _SETTINGS if file in sizes}
    if weights:
        wanted |= {ADAPTER_WEIGHTS} if is_adapter(sizes) else set(weight_files(model.files))
        wanted |= sizes.keys() & {"model.safetensors.index.json"}
    if not wanted:
        raise BadModelError(f"{model.name} has no tokenizer. {_NAME_A_TOKENIZER}")
    return download(model, wanted, originals.hub, report)


def _with_tokenizer(folders: list[Path]) -> Path:
    for folder in folders:
        if (folder / "tokenizer.json").is_file() or (folder / "tokenizer.model").is_file():
            return folder
    raise BadModelError(
        f"there is no tokenizer.json or tokenizer.model in {folders[-1]}. {_NAME_A_TOKENIZER}"
    )


def _first(folders: list[Path], file: str) -> Path | None:
    return next((folder / file for folder in folders if (folder / file).is_file()), None)
