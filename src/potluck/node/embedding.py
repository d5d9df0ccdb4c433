"""Embedding texts with a model that is loaded like any other."""

from potluck.core.requests import Embeddings, EmbedRequest
from potluck.node.answers import Answers


async def embed(answers: Answers, request: EmbedRequest) -> Embeddings:
    raise NotImplementedError
