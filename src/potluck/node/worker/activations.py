"""Hidden states as they travel: float32, or its upper half for slow links.

bfloat16 keeps float32's range. Some models' activations overflow float16.
"""

import numpy as np
from numpy.typing import NDArray

from potluck.core.plan import Activations


def pack(rows: NDArray[np.float32], precision: Activations) -> bytes:
    if precision == "f32":
        return rows.tobytes()
    bits = rows.view(np.uint32)
    to_nearest_even = bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)
    return (to_nearest_even >> 16).astype(np.uint16).tobytes()


def unpack(data: bytes, precision: Activations) -> NDArray[np.float32]:
    if precision == "f32":
        return np.frombuffer(data, np.float32)
    return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32)
