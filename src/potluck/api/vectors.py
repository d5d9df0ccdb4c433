"""Embeddings as the dialects give them."""

import asyncio
import base64

import msgspec
import numpy as np

from potluck.core.errors import InvalidRequestError
from potluck.core.requests import Embeddings


async def encoded(
    embeddings: Embeddings, dimensions: int | None, *, as_base64: bool = False
) -> list[msgspec.Raw]:
    """Each vector as JSON, cut to its first `dimensions` and given a length of 1 again."""
    vectors = []
    for data in embeddings.vectors:
        vector = np.frombuffer(data, "<f4")
        if dimensions and dimensions > len(vector):
            raise InvalidRequestError(
                f"This model's embeddings have {len(vector)} dimensions. Ask for no more."
            )
        if dimensions and dimensions < len(vector):
            vector = vector[:dimensions] / (float(np.linalg.norm(vector[:dimensions])) or 1.0)
        value = base64.b64encode(vector.tobytes()).decode() if as_base64 else vector.tolist()
        vectors.append(msgspec.Raw(msgspec.json.encode(value)))
        await asyncio.sleep(0)  # Thousands of vectors mustn't hold up other streams.
    return vectors
