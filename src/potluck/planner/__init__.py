"""A model's shape, devices and links in; a placement and its reasons out."""

from potluck.planner.propose import plan
from potluck.planner.timing import ANSWER_TOKENS, predict, request_s

__all__ = ["ANSWER_TOKENS", "plan", "predict", "request_s"]
