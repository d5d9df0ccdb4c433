"""The binding of libllama. Nothing is loaded before it is needed, and no pointer gets out."""

from potluck.engine.native.backends import (
    Gpu,
    Product,
    backend_names,
    cpu_description,
    gpus,
    multiply,
    start,
)
from potluck.engine.native.context import Context
from potluck.engine.native.drafting import DraftContext
from potluck.engine.native.graph import Graph, GraphCutter, GraphHook, StoredTensor
from potluck.engine.native.library import check_functions, load
from potluck.engine.native.model import DeviceMap, Model
from potluck.engine.native.projector import Projector, Tile
from potluck.engine.native.state import Cells, LayerData
from potluck.engine.native.virtual import ABSENT, AbsentDevice
from potluck.engine.native.weights import allow_holes

__all__ = [
    "ABSENT",
    "AbsentDevice",
    "Cells",
    "Context",
    "DeviceMap",
    "DraftContext",
    "Gpu",
    "Graph",
    "GraphCutter",
    "GraphHook",
    "LayerData",
    "Model",
    "Product",
    "Projector",
    "StoredTensor",
    "Tile",
    "allow_holes",
    "backend_names",
    "check_functions",
    "cpu_description",
    "gpus",
    "load",
    "multiply",
    "start",
]
