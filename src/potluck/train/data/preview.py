"""`potluck train --preview`: reads the data as a job would, with no node, weights or torch."""

import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from potluck.core.errors import InvalidRequestError
from potluck.core.train_settings import TrainSettings
from potluck.models.convert.safetensors import read_json
from potluck.models.hub.client import settings_from_environment
from potluck.models.inspection import ModelSource
from potluck.models.names import is_gguf, parse_name
from potluck.models.sources import SourceOpener
from potluck.train.data import Dataset, dataset_for
from potluck.train.download import download

_VOCABULARIES = {"tokenizer.json", "tokenizer.model"}


def preview(settings: TrainSettings) -> Dataset:
    if settings.is_task:
        raise InvalidRequestError("A task file makes its own batches. Leave out --preview.")
    if is_gguf(settings.model):
        raise InvalidRequestError("A GGUF file can't be trained. Name the original model.")
    name, file = settings.model, "config.json"
    if name.lower().endswith(".json") and Path(name).is_file():
        name, file = f"{Path(name).parent}/", Path(name).name
    with ExitStack() as stack:
        opener = SourceOpener(settings_from_environment(), stack)
        model = opener.open(parse_name(name))
        base = opener.base_of(model.files) or model
        config = read_json(base.files, file, dict[str, Any])
        source: ModelSource = model if _VOCABULARIES & model.files.sizes().keys() else base
        if settings.tokenizer:
            source = opener.open(parse_name(settings.tokenizer))
        small = (".json", ".jinja", ".model", ".txt")
        wanted = [each for each in source.files.sizes() if each.endswith(small) and "/" not in each]
        folder = download(source, wanted, opener.hub, lambda _: None)
    if settings.tokenizer:  # Then the tokenizer decides the size.
        config.pop("vocab_size", None)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        return dataset_for(settings, folder, config, Path(scratch), lambda _: None)
