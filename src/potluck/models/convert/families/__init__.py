"""The families of models that can be converted, and how config.json selects one."""

from collections.abc import Collection

import msgspec
from msgspec import Raw, Struct

from potluck.core.errors import BadModelError
from potluck.models.convert.config import CONFIG, ModelConfig
from potluck.models.convert.families.gemma import Gemma3
from potluck.models.convert.families.gpt_oss import GptOss
from potluck.models.convert.families.granite import Granite, GraniteHybrid, GraniteMoe
from potluck.models.convert.families.llama import Llama, Mistral, SmolLM3, SmolVlm
from potluck.models.convert.families.phi import Phi3
from potluck.models.convert.families.qwen import Qwen2, Qwen3, Qwen3Moe, Qwen35, Qwen35Moe
from potluck.models.convert.safetensors import UnconvertibleError, parse_json, read_json
from potluck.models.files import Files

# The keys are config.json's model_type.
FAMILIES: dict[str, type[ModelConfig]] = {
    "llama": Llama,
    "mistral": Mistral,
    "smollm3": SmolLM3,
    "idefics3": SmolVlm,
    "smolvlm": SmolVlm,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "qwen3_5": Qwen35,
    "qwen3_5_text": Qwen35,
    "qwen3_5_moe": Qwen35Moe,
    "qwen3_5_moe_text": Qwen35Moe,
    "granite": Granite,
    "granitemoe": GraniteMoe,
    "granitemoeshared": GraniteMoe,
    "granitemoehybrid": GraniteHybrid,
    "phi3": Phi3,
    "gemma3": Gemma3,
    "gemma3_text": Gemma3,
    "gpt_oss": GptOss,
}


class _Quantisation(Struct):
    """config.json's `quantization_config`."""

    quant_method: str = "an unnamed method"


class _Identity(Struct):
    """The model's type. It is read first, so that an unsupported model is refused by name."""

    model_type: str = ""
    architectures: list[str] | None = None
    quantization_config: _Quantisation | None = None


def read_model_type(files: Files) -> str:
    return _read_identity(files).model_type.lower()


def read_config(files: Files, model_types: Collection[str] = FAMILIES) -> ModelConfig:
    """The checked configuration of a model that generates text, if it has one of these types."""
    identity = _read_identity(files)
    model_type = identity.model_type.lower()
    if model_type == "bert":
        raise BadModelError("a bert model doesn't generate text. Choose another model.")
    if model_type not in model_types:
        raise UnconvertibleError(
            f"the model type {identity.model_type!r} in {CONFIG} is not supported for safetensors "
            f"(these are: {', '.join(model_types)})."
        )
    family = FAMILIES[model_type]
    stem = model_type.removesuffix("_text").replace("_", "")
    for name in identity.architectures or ():
        task = name.lower().replace("_", "").removeprefix(stem)
        if task != "forcausallm" and not (
            task == "forconditionalgeneration" and family.NOT_FOR_TEXT
        ):
            raise UnconvertibleError(
                f"this is a {name}, not a plain text-generating {model_type} model."
            )
    settings = read_json(files, CONFIG, dict[str, Raw])
    if family.NOT_FOR_TEXT and "text_config" in settings:
        outer = {key: value for key, value in settings.items() if bytes(value) != b"null"}
        settings = parse_json(settings["text_config"], CONFIG, dict[str, Raw]) | outer
    config = parse_json(msgspec.json.encode(settings), CONFIG, family)
    config.check()
    return config


def _read_identity(files: Files) -> _Identity:
    identity = read_json(files, CONFIG, _Identity)
    quantisation = identity.quantization_config
    if quantisation and (identity.model_type, quantisation.quant_method) != ("gpt_oss", "mxfp4"):
        raise UnconvertibleError(
            f"the weights are already quantised with {quantisation.quant_method}.",
            "the unquantised original",
        )
    return identity
