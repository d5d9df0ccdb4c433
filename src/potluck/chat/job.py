"""What `prompt.compose` takes and gives. A node sends these to the process that runs it."""

from datetime import datetime

from msgspec import Struct

from potluck.chat.style import Style
from potluck.core.requests import ChatRequest


class Templates(Struct, frozen=True):
    default: str | None
    bos: str = ""
    eos: str = ""
    tool_use: str | None = None  # Some models have a second template, for requests with tools.


class RenderRequest(Struct, frozen=True):
    templates: Templates
    request: ChatRequest
    now: datetime


class Prompt(Struct, frozen=True):
    text: str | tuple[int, ...]
    style: Style | None  # None for a raw prompt.
    grammar: str | None
