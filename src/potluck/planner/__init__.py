"""A model's shape, devices and links in; a placement and its reasons out."""

from potluck.planner.loading import load_time_s
from potluck.planner.mending import replan
from potluck.planner.prediction import predict
from potluck.planner.propose import plan
from potluck.planner.timing import ANSWER_TOKENS, request_s

__all__ = ["ANSWER_TOKENS", "load_time_s", "plan", "predict", "replan", "request_s"]
