"""OpenAI's dialect."""

from fastapi import APIRouter

from potluck.api.backend import Backend
from potluck.api.openai import chat, completions, models, responses


def routes(backend: Backend) -> list[APIRouter]:
    return [module.routes(backend) for module in (chat, completions, responses, models)]
