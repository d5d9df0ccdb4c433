"""OpenAI's dialect."""

from fastapi import APIRouter

from potluck.api.backend import Backend
from potluck.api.openai import chat, completions, embeddings, models, responses


def routes(backend: Backend) -> list[APIRouter]:
    return [part.routes(backend) for part in (chat, completions, responses, embeddings, models)]
