"""The cluster as it would be with the machines of a cluster file, for `potluck plan --add`."""

import math
from dataclasses import replace

from msgspec import structs

from potluck.cluster import capacity
from potluck.cluster.state import Cluster, Cores, Member
from potluck.planner.cluster_file import ClusterFile, parse_cluster, ports_of


def with_machines(cluster: Cluster, file: ClusterFile) -> Cluster:
    """They become members, so that the plan is made just as the coordinator would make it."""
    names, members = cluster.names(), dict(cluster.members)
    ids = {name: id for id, name in names.items()}
    measured = {(names[a], names[b]): link for (a, b), link in capacity.links(cluster).items()}
    machines, links = parse_cluster(file.data, file.name, ports_of(ids, measured), measured)
    for new in machines:
        id = ids.setdefault(new.name, f"added {new.name}")
        old = members.get(id) or Member(id, new.name, id, math.inf, (), {}, Cores(id, (0,), 1))
        devices, memory = old.devices + new.devices, old.memory | new.memory
        members[id] = structs.replace(old, devices=devices, memory=memory)
    members = {id: structs.replace(member, links={}) for id, member in members.items()}
    for (a, b), link in links.items():
        members[ids[a]].links[ids[b]] = link
    return replace(cluster, members=members)
