"""Ollama's dialect."""

from fastapi import APIRouter

from potluck.api.backend import Backend
from potluck.api.ollama import chat, models


def routes(backend: Backend) -> list[APIRouter]:
    return [module.routes(backend) for module in (chat, models)]
