"""Safetensors checkpoints as GGUF tensors, without torch and a block of rows at a time."""

from potluck.models.convert.description import Conversion, describe
from potluck.models.convert.mix import DEFAULT_QUANT, QUANTS
from potluck.models.convert.recipe import Recipe, convert

# Raise it whenever the same checkpoint would give other bytes or metadata: stores key on it.
CONVERTER_VERSION = 1

__all__ = [
    "CONVERTER_VERSION",
    "DEFAULT_QUANT",
    "QUANTS",
    "Conversion",
    "Recipe",
    "convert",
    "describe",
]
