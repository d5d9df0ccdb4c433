"""Loading llama.cpp's libraries, and its tensor types. Nothing is loaded before it is needed."""

from potluck.ggml.loader import SharedLibrary, load_gpu_runtime
from potluck.ggml.location import library_folder
from potluck.ggml.tensor_types import (
    TensorType,
    dequantise_rows,
    quantise_rows,
    readable_row_bytes,
    tensor_type,
)

__all__ = [
    "SharedLibrary",
    "TensorType",
    "dequantise_rows",
    "library_folder",
    "load_gpu_runtime",
    "quantise_rows",
    "readable_row_bytes",
    "tensor_type",
]
