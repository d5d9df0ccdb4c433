from potluck.cli import connection
from potluck.cli.arguments import Json
from potluck.cli.output import print_json, print_table, say
from potluck.cli.placements import show_placements
from potluck.core.units import format_size
from potluck.core.views import ClusterView


def status(json: Json = False) -> None:
    """Show the nodes, and who holds which layers."""
    cluster = connection.running().cluster()
    if json:
        print_json(cluster)
        return
    _show_nodes(cluster)
    show_placements(cluster.placements)
    if not cluster.placements:
        say("\nNo model is loaded. Try `potluck run HuggingFaceTB/SmolLM2-360M-Instruct`.")
    if cluster.advice:
        say("\nThis node is alone." if len(cluster.nodes) == 1 else "", "bold")
        for line in cluster.advice:
            say(f"- {line}")


def _show_nodes(cluster: ClusterView) -> None:
    rows = [
        (
            node.name,
            f"{device.name} ({device.description})",
            f"{format_size(device.used_bytes)} of {format_size(device.memory_bytes)}",
            _link(cluster, node.name),
        )
        for node in cluster.nodes
        for device in node.devices
    ]
    print_table(("Node", "Device", "Memory used", "Link"), rows)


def _link(cluster: ClusterView, node: str) -> str:
    for link in cluster.links:
        if (link.sender, link.receiver) == (cluster.node, node):
            return f"{link.latency_ms:.1f} ms, {link.bytes_per_s / 125e3:,.0f} Mbit/s"
    return "this node" if node == cluster.node else "none"
