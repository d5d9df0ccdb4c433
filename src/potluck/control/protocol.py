"""What members ask each other about deployments and stores."""

from potluck.cluster.placement import LoadRequest
from potluck.cluster.state import Deployment, Member
from potluck.core.protocol import Method

POLL = Method[None, Member]("poll", None, Member, timeout_s=15)
LOAD = Method[LoadRequest, tuple[Deployment, ...]](
    "load", LoadRequest, tuple[Deployment, ...], timeout_s=120
)
UNLOAD = Method[str, Deployment]("unload", str, Deployment, timeout_s=120)
REMOVE = Method[str, int]("remove", str, int, timeout_s=60)
