"""Pool the computers you own to run language models too big for any one of them.

These names are the Python API. They are imported on first use, since every stage's process runs
this file and needs none of them.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "Answer",
    "AnswerStream",
    "AuthenticationError",
    "BadModelError",
    "BusyError",
    "CancelledError",
    "Client",
    "ClusterView",
    "ContextExceededError",
    "DiskError",
    "DoesNotFitError",
    "ForbiddenError",
    "InvalidRequestError",
    "JobNotFoundError",
    "JobSpec",
    "JobView",
    "Message",
    "ModelNotFoundError",
    "ModelView",
    "PlacementView",
    "PotluckError",
    "Progress",
    "ProposalView",
    "UnavailableError",
    "connect",
]

if TYPE_CHECKING:
    from potluck.client.answers import Answer, AnswerStream
    from potluck.client.client import Client
    from potluck.client.connection import connect
    from potluck.core.errors import (
        AuthenticationError,
        BadModelError,
        BusyError,
        CancelledError,
        ContextExceededError,
        DiskError,
        DoesNotFitError,
        ForbiddenError,
        InvalidRequestError,
        JobNotFoundError,
        ModelNotFoundError,
        PotluckError,
        UnavailableError,
    )
    from potluck.core.jobs import JobSpec, JobView
    from potluck.core.requests import Message
    from potluck.core.views import ClusterView, ModelView, PlacementView, Progress, ProposalView
else:
    _MODULES = (
        "core.errors",
        "core.jobs",
        "core.requests",
        "core.views",
        "client.answers",
        "client.client",
        "client.connection",
    )

    def __getattr__(name):
        for module in _MODULES if name in __all__ else ():
            if value := getattr(import_module(f"potluck.{module}"), name, None):
                return value
        raise AttributeError(f"module 'potluck' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
