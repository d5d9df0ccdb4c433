"""`--nodes`, which keeps a job's workers to the nodes that it names, in any letter case."""

from collections.abc import Collection, Sequence

from potluck.core.errors import InvalidRequestError
from potluck.core.jobs import JobSpec, node_names
from potluck.jobs.channel import NodeResources
from potluck.jobs.status import StatusReporter


def check_nodes(spec: JobSpec, known: Collection[str]) -> None:
    """`known` has the names of the cluster's members, with those that are away."""
    settings = spec.settings.get("options") if spec.kind == "evolve" else spec.settings
    names = node_names(settings.get("nodes")) if isinstance(settings, dict) else ()
    if unknown := _missing(names, known) if isinstance(names, tuple | list) else []:
        raise InvalidRequestError(
            f"--nodes names {unknown[0]!r}, which is no member of this cluster. Choose from "
            f"{', '.join(sorted(known))}, or give --nodes all."
        )


def absent(names: Sequence[str], status: StatusReporter) -> list[str]:
    return _missing(names, [node.machine.name for node in status.context.resources()])


def chosen(
    nodes: list[NodeResources], names: Sequence[str], status: StatusReporter
) -> list[NodeResources]:
    """Those of the nodes that are named, or all if none is. It notes the names that are away."""
    for name in absent(names, status):
        status.note(f"{name}, which --nodes names, is away. It may join when it is back.")
    return [node for node in nodes if not (names and _missing([node.machine.name], names))]


def _missing(names: Sequence[str], among: Collection[str]) -> list[str]:
    return [name for name in names if str(name).lower() not in map(str.lower, among)]
