"""What members send and ask each other about deployments and stores."""

from potluck.cluster.placement import LoadRequest
from potluck.cluster.state import Deployment, Member, ModelRef
from potluck.core.protocol import Method

REPORT_CHANNEL = "member"  # Each message on it is a Member.

_Written = tuple[Deployment, ...]  # The deployments that the coordinator wrote for a command.

POLL = Method[None, Member]("poll", None, Member, timeout_s=15)
LOAD = Method[LoadRequest, _Written]("load", LoadRequest, _Written, timeout_s=120)
UNLOAD = Method[str, _Written]("unload", str, _Written, timeout_s=120)
REMOVE = Method[str, int]("remove", str, int, timeout_s=60)
# The room in a member's store, the model's tensors that need none, and those that need no spooling.
DiskFacts = tuple[int, frozenset[str], frozenset[str]]
DISK = Method[ModelRef, DiskFacts]("disk", ModelRef, DiskFacts, timeout_s=30, bulk=True)
