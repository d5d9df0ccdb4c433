"""The only code that touches C. Nothing is loaded before it is needed, and no pointer gets out."""

from potluck.engine.native.backends import (
    Gpu,
    backend_names,
    cpu_description,
    gpus,
    multiply,
    start,
)
from potluck.engine.native.library import dequantise_rows, quantise_rows, readable_row_bytes
from potluck.engine.native.model import Context, Model

__all__ = [
    "Context",
    "Gpu",
    "Model",
    "backend_names",
    "cpu_description",
    "dequantise_rows",
    "gpus",
    "multiply",
    "quantise_rows",
    "readable_row_bytes",
    "start",
]
