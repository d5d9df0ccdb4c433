"""Converts safetensors models to GGUF tensors, without torch and a block of rows at a time."""

from potluck.models.convert.converter import (
    DEFAULT_QUANT,
    QUANTS,
    ConversionPlan,
    Quantise,
    TensorConversion,
    convert,
    describe,
)

# Raise it whenever the same model would give other bytes or metadata: stores key on it.
CONVERTER_VERSION = 1

__all__ = [
    "CONVERTER_VERSION",
    "DEFAULT_QUANT",
    "QUANTS",
    "ConversionPlan",
    "Quantise",
    "TensorConversion",
    "convert",
    "describe",
]
