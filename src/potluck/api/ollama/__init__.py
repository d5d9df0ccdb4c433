"""Ollama's dialect."""

from fastapi import APIRouter

from potluck.api.backend import Backend
from potluck.api.ollama import chat, embed, listing, store


def routes(backend: Backend) -> list[APIRouter]:
    return [part.routes(backend) for part in (chat, embed, listing, store)]
