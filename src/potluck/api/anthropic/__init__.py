"""Anthropic's dialect."""

from potluck.api.anthropic.messages import routes

__all__ = ["routes"]
