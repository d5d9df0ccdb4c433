"""The only code that touches C. Nothing is loaded before it is needed, and no pointer gets out."""

from potluck.engine.native.backends import (
    Gpu,
    backend_names,
    cpu_description,
    gpus,
    multiply,
    start,
)
from potluck.engine.native.context import Context
from potluck.engine.native.graph import Graph, GraphCutter, GraphHook, StoredTensor
from potluck.engine.native.library import dequantise_rows, quantise_rows, readable_row_bytes
from potluck.engine.native.model import DeviceMap, Model
from potluck.engine.native.virtual import ABSENT, AbsentDevice
from potluck.engine.native.weights import allow_holes

__all__ = [
    "ABSENT",
    "AbsentDevice",
    "Context",
    "DeviceMap",
    "Gpu",
    "Graph",
    "GraphCutter",
    "GraphHook",
    "Model",
    "StoredTensor",
    "allow_holes",
    "backend_names",
    "cpu_description",
    "dequantise_rows",
    "gpus",
    "multiply",
    "quantise_rows",
    "readable_row_bytes",
    "start",
]
