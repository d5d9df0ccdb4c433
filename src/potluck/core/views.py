"""What a node reports about the cluster over HTTP. Nodes are named, as users know them."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from potluck.core.errors import Failure
from potluck.core.jobs import JobView
from potluck.core.pauses import Pause
from potluck.core.shape import KvType
from potluck.core.timing import Activity, RingCost

Phase = Literal["waiting", "downloading", "converting", "copying", "loading", "ready"]
State = Literal["loading", "ready", "failed"]


class Progress(Struct, frozen=True):
    """How far the fetching or loading of a model has come."""

    phase: Phase
    done_bytes: int = 0
    total_bytes: int = 0


# A fetch calls it often. It raises CancelledError to stop the fetch, which keeps what has arrived.
Report = Callable[[Progress], None]


class DeviceView(Struct, frozen=True):
    """One device of a node, and how much of its memory is taken."""

    name: str
    description: str
    pool: str  # Devices with the same pool share their memory.
    memory_bytes: int  # What the node may take of that pool, in all.
    used_bytes: int  # Of RAM, what its processes hold now. Of a GPU, what was planned.
    planned_bytes: int = 0  # What stages and workers have been promised, without standbys.
    free_bytes: int = 0  # What another model or job could be given.
    pause: Pause | None = None


class NodeView(Struct, frozen=True):
    """One member of the cluster."""

    name: str
    id: str
    devices: tuple[DeviceView, ...]
    leaving: bool = False  # It is finishing its work before it stops.
    paused: str | None = None  # If any of its devices is: by whom or why, and until when.
    version: str = ""  # Of Potluck.
    store_bytes: int = 0  # The disk that its model store takes.
    cache_bytes: int = 0  # The disk that its saved prefix caches take.
    disk_free_bytes: int = 0  # What its store could still take.


class LinkView(Struct, frozen=True):
    """The measured path from one node to another."""

    sender: str
    receiver: str
    latency_ms: float  # One way.
    bytes_per_s: float


class StageView(Struct, frozen=True):
    """One stage of a plan: which layers run where."""

    node: str
    device: str
    layers: tuple[int, int]
    memory_bytes: int
    experts_in_ram: bool
    prompt_gpu: str | None
    state: State | None = None  # None in a plan that isn't running.
    progress: Progress | None = None
    kept_experts: int = 0  # With `experts_in_ram`: how many layers keep theirs on the GPU even so.
    draft_device: str | None = None  # Where a head runs its draft model, if not on its own device.


class Prediction(Struct, frozen=True):
    """The speed that the planner expects for a single request."""

    first_token_s: float
    tokens_per_s: float


class PlanView(Struct, frozen=True):
    """One way to split a model over devices."""

    stages: tuple[StageView, ...]
    context: int
    kv_cache: KvType
    predicted: Prediction


class PlacementView(PlanView, frozen=True):
    """A plan that is running, or starting to."""

    id: str
    model: str
    state: State
    error: str | None
    pinned: bool  # Loaded by the user, and so never unloaded to make room.
    draft: str | None
    requests: int
    activity: Activity = Activity()
    recovering: bool = False  # It takes over from a placement that was lost.
    embeds: bool = False  # It is an embedding model, so the predicted speed doesn't apply.
    context_remembered: bool = False  # A user chose the context, so later loads keep it.
    cost: RingCost | None = None  # The times that were predicted for its stages and links.


class Event(Struct, frozen=True):
    """A change in the cluster, for the dashboard and `potluck status`."""

    at: float  # Seconds since 1970, by the clock of the node that was asked.
    kind: Literal["joined", "left", "loading", "ready", "lost", "recovering", "stuck", "unloaded"]
    subject: str  # A node's name for the first two kinds, and otherwise a model's.
    text: str


class ClusterView(Struct, frozen=True):
    """The whole cluster as one node sees it, which is what `potluck status` shows."""

    node: str  # The node that was asked.
    addresses: tuple[str, ...]  # Where other members can reach it.
    nodes: tuple[NodeView, ...]
    links: tuple[LinkView, ...]
    placements: tuple[PlacementView, ...]
    advice: tuple[str, ...]  # For a node that is alone, or that refuses a peer.
    events: tuple[Event, ...] = ()  # The latest that this node saw, oldest first.
    stuck: dict[str, str] = {}  # Models that should run but can't, and what each is missing.
    jobs: tuple[JobView, ...] = ()  # Every member's, oldest first, with their curves thinned.


class UnusedView(Struct, frozen=True):
    """A device that a proposal leaves out, and why."""

    node: str
    device: str
    reason: str


class ProposalView(Struct, frozen=True):
    """How a model would be placed, which is what `potluck plan` shows."""

    model: str
    weight_bytes: int
    prompt_tokens: int
    placements: tuple[PlanView, ...]
    unused: tuple[UnusedView, ...]
    single: PlanView | None  # The best plan on one machine, for comparison.
    embeds: bool = False
    draft: str | None = None  # The draft model that it would get.


class ModelView(Struct, frozen=True):
    """A model that at least one member has in its store, or has found."""

    name: str
    architecture: str
    quant: str
    revision: str
    total_bytes: int
    held_bytes: dict[str, int]  # How much of it each node has.
    added_at: float
    loaded: bool
    embeds: bool = False  # It gives vectors, and can't chat.
    sees_pictures: bool = False
    found: bool = False  # It is in another program's folder or in --model-dir, and used in place.


class Check(Struct, frozen=True):
    """One finding of `potluck doctor`."""

    subject: str
    status: Literal["ok", "warning", "problem"]
    detail: str


class Working(Struct, frozen=True, tag="progress"):
    """An event of a load or a pull: the progress of each of its parts, by a label."""

    parts: dict[str, Progress]


class Loaded(Struct, frozen=True, tag="loaded"):
    """The last event of a load that succeeded."""

    placements: tuple[PlacementView, ...]


class Pulled(Struct, frozen=True, tag="pulled"):
    """The last event of a pull that succeeded."""

    model: ModelView


class Failed(Struct, frozen=True, tag="failed"):
    """The last event of a load or a pull that failed."""

    error: Failure


ProgressEvent = Working | Loaded | Pulled | Failed
