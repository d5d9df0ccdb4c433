"""Real models for tests and benchmarks, converted once and kept in the user's cache."""

from pathlib import Path

import platformdirs
from filelock import FileLock
from huggingface_hub import hf_hub_download

from potluck.engine.quantise import quantise
from potluck.models.convert import CONVERTER_VERSION, convert, describe, describe_projector
from potluck.models.files import Folder
from potluck.models.gguf.format import write_gguf

GRANITE_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
GRANITE_4 = "ibm-granite/granite-4.0-350m"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_NEEDED = [
    "config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
]


def repository(size: str) -> str:
    """`size` is that of a SmolLM2 (135M, 360M or 1.7B), or another model's repository."""
    return size if "/" in size else f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def folder(size: str) -> Path:
    """Files are asked for by name, since a mirror of the hub may serve them and not list them."""
    names = [*_NEEDED, *["chat_template.jinja"] * (size in (GRANITE_4, SMOLLM3))]
    names += ["added_tokens.json", "preprocessor_config.json"] * (size == SMOLVLM)
    parts = [f"model-0000{part}-of-00002.safetensors" for part in (1, 2)]
    names += [*parts, "model.safetensors.index.json"] if size == SMOLLM3 else ["model.safetensors"]
    paths = [Path(hf_hub_download(repository(size), name)) for name in names]
    return paths[0].parent


def gguf_path(size: str, quant: str) -> Path:
    cache = platformdirs.user_cache_path("potluck-tests") / f"converter-{CONVERTER_VERSION}"
    cache.mkdir(parents=True, exist_ok=True)
    path = cache / f"{repository(size).partition('/')[2]}-{quant}.gguf"
    with FileLock(f"{path}.lock"):
        if not path.exists():
            convert_folder(folder(size), quant, path)
    return path


def convert_folder(source: Path, quant: str, path: Path) -> Path:
    """Writes a folder of safetensors as one whole GGUF file, atomically."""
    files = Folder(source)
    return write_plan(files, describe(files, quant), path)


def convert_projector(source: Path, path: Path) -> Path:
    files = Folder(source)
    return write_plan(files, describe_projector(files), path)


def write_plan(files, plan, path: Path) -> Path:
    def chunks(tensor):
        conversion = plan.conversions[tensor.name]
        source = (chunk for part in conversion.ranges() for chunk in files.stream(*part))
        return convert(tensor, conversion, source, quantise)

    write_gguf(path, plan.header, chunks)
    return path
