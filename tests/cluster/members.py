"""Members, models and clusters made up for tests of pure decisions."""

from msgspec.structs import replace

from potluck.cluster import placement as placing
from potluck.cluster.state import Cluster, Cores, Member, ModelRef, StageReport
from potluck.core.hardware import CPU, RAM, Device, Link, Speed
from potluck.core.plan import Constraints, LoadOptions
from potluck.core.shape import LayerShape, ModelShape
from potluck.core.units import MIB

NAMES = "abc"
DEVICE = Device(CPU, "cpu", "", RAM, {"q8": Speed(1e10, 1e11, 1e10, 1e11)})


def member(name, **changes):
    links = {other: Link(1, 1e8) for other in NAMES if other != name}
    cores = Cores(name, (0, 1), 2)
    plain = Member(name, name, f"{name}1", ord(name), (DEVICE,), {RAM: 1000 * MIB}, cores)
    return replace(plain, **{"links": links} | changes)


def cluster_of(*members):
    cluster = Cluster()
    for one in members or map(member, NAMES):
        cluster = cluster.with_report(one)
    return cluster


def load_request(name, mib, *, pinned=False, draft=None, layers=12, **constraints):
    cuts, layers = tuple(range(1, layers)), (LayerShape(mib * MIB // layers, 1000, 8, 8),) * layers
    shape = ModelShape("llama", layers, cuts, 64, 10, 512, "q8", 1, 1, True, 64)
    target = placing.ModelInfo(ModelRef(name, name), shape)
    return placing.LoadRequest(target, draft, LoadOptions(Constraints(**constraints)), pinned)


def load(cluster, request, idle_s=10.0, requests=None):
    """Places a model, and has its stages report that they are ready."""
    deployments = placing.load(cluster, request, "a")
    cluster = cluster.with_deployments(deployments)
    for placement in deployments[0].placements:
        for index, stage in enumerate(placement.plan.stages):
            old = cluster.members[stage.node]
            report = StageReport(placement.id, index, "ready", None, None, requests or {}, idle_s)
            cluster = cluster.with_report(replace(old, stages=(*old.stages, report)))
    return cluster
