"""Converts safetensors models to GGUF tensors, without torch and a block of rows at a time."""

from potluck.models.convert.converter import ConversionPlan, describe, describe_projector
from potluck.models.convert.streaming import Quantise, TensorConversion, convert
from potluck.models.convert.tensor_types import DEFAULT_QUANT, QUANTS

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
    "describe_projector",
]
