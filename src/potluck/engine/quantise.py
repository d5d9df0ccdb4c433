"""Float weights to ggml's formats, without loading libllama or starting a GPU."""

import numpy as np
from numpy.typing import NDArray

from potluck.core.errors import BadModelError
from potluck.ggml import quantise_rows, tensor_type

_F32, _F16, _BF16 = 0, 1, 30
_F16_MAX = 65504.0

# The types that ggml writes without an importance matrix: Q4_0 to Q8_0, the K-quants, IQ4, MXFP4.
_WRITABLE = {_F32, _F16, _BF16, 2, 3, 6, 7, 8, 10, 11, 12, 13, 14, 20, 23, 39}


def quantise(rows: NDArray[np.float32], ggml_type: int) -> bytes:
    """`rows` is [n, width]. Other threads run meanwhile."""
    if ggml_type not in _WRITABLE or (kind := tensor_type(ggml_type)) is None:
        raise BadModelError(f"Weights can't be written as ggml type {ggml_type}. Choose Q8_0.")
    if rows.shape[1] % (block := kind.block_values):
        raise BadModelError(
            f"Rows of {rows.shape[1]} weights don't divide into blocks of {block}. Choose F16."
        )
    if not rows.size:
        return b""
    largest = float(np.maximum(rows.max(), -rows.min()))  # NaN if any weight is.
    if not np.isfinite(largest):
        raise BadModelError("The model has NaN or infinite weights. Fetch it again.")
    # Blocks keep their scales as f16, so they too would turn these into infinities.
    if largest > _F16_MAX and ggml_type not in (_F32, _BF16):
        raise BadModelError(
            f"The model has a weight of {largest:.3g}, too large to quantise. Fetch it again, or "
            "use a BF16 GGUF file of it."
        )
    return quantise_rows(rows, ggml_type)
