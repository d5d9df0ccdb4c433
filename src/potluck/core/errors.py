"""Failures that a user can act on. Each message names the cause and the next step.

An error crosses a pipe or the mesh as a `Failure` and is raised again as the same class.
"""

from typing import ClassVar

from msgspec import DecodeError, Struct

DECODE_ERRORS = (DecodeError, ValueError, RecursionError)  # What msgspec raises for bad input.


class Failure(Struct, frozen=True):
    """An error as data, to send or to store."""

    code: str
    message: str

    def error(self) -> "PotluckError":
        return _BY_CODE.get(self.code, PotluckError)(self.message)


class PotluckError(Exception):
    """The base of Potluck's errors. Programs tell them apart by class or `code`, not by text."""

    code: ClassVar[str] = "error"

    def failure(self) -> Failure:
        return Failure(self.code, str(self))


class InvalidRequestError(PotluckError):
    """A setting, option or request that can't be right."""

    code = "invalid_request"


class AuthenticationError(PotluckError):
    """The node has an API key, and the caller didn't send it."""

    code = "invalid_api_key"


class ForbiddenError(PotluckError):
    """Something that the node's owner hasn't allowed this caller."""

    code = "forbidden"


class ModelNotFoundError(PotluckError):
    """No such model, or none that this user may read."""

    code = "model_not_found"


class JobNotFoundError(PotluckError):
    """No member that is in reach has a job with that id."""

    code = "job_not_found"


class BadModelError(PotluckError):
    """A truncated, foreign or unsupported model."""

    code = "bad_model"


class DamagedTensorError(PotluckError):
    """A tensor in the store that fails its digest. Fetching it again repairs that."""

    code = "damaged_tensor"


class DoesNotFitError(PotluckError):
    """A model or a job's worker needs more memory than the cluster has for it."""

    code = "model_does_not_fit"


class ContextExceededError(PotluckError):
    """A request has more tokens than the model's context holds."""

    code = "context_length_exceeded"


class DiskError(PotluckError):
    """A full disk, or a folder that can't be written."""

    code = "disk_error"


class UnavailableError(PotluckError):
    """A peer, a stage or the hub is out of reach; trying again may work."""

    code = "unavailable"


class BusyError(PotluckError):
    """A limit is reached, or what is needed is in use; trying again later may work."""

    code = "too_many_requests"


class CancelledError(PotluckError):
    """Work was given up because its caller no longer wants it."""

    code = "cancelled"


_BY_CODE = {kind.code: kind for kind in PotluckError.__subclasses__()}
