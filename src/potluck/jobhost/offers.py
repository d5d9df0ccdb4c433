"""What each member could give a job."""

from potluck.cluster import capacity
from potluck.cluster.state import Cluster, Member
from potluck.jobhost.protocol import Market
from potluck.jobs.channel import NodeResources


def refusal(member: Member, name: str, *, foreign_code: bool) -> str | None:
    if not member.has_extra:
        return f"{name} lacks Potluck's `train` extra. `potluck doctor` there says how to add it."
    if foreign_code and not member.allows_code:
        return f"{name} runs no code from other machines. Start its node with --allow-code."
    return None


def market(cluster: Cluster, submitter: str, job: str, *, runs_code: bool) -> Market:
    """The job's own memory counts as free, and so does that of models that would make room."""
    idle = [order.model.key for order in capacity.evictable(cluster)]
    offers = []
    for machine in capacity.machines(cluster, ignoring=[job, *idle]):
        member, own = cluster.members[machine.id], machine.id == submitter
        why_not = refusal(member, machine.name, foreign_code=runs_code and not own)
        offers.append(
            NodeResources(machine, member.cores.threads, member.incarnation, own, why_not)
        )
    offers.sort(key=lambda offer: (not offer.is_submitter, offer.machine.name))
    return Market(offers, capacity.links(cluster))
