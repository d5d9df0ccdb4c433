"""What the mesh tried and what happened, in words for the person who wonders why it's alone."""

import platform
from enum import StrEnum
from typing import Literal

from msgspec import Struct


class AddressSource(StrEnum):
    """How this node came to know an address. Users read the values."""

    GIVEN = "given by --peer or an invitation"
    NAMED = "an address of a name that was given"
    MDNS = "found by mDNS"
    LEARNT = "learnt from a member"
    REMEMBERED = "remembered from an earlier run"
    INCOMING = "it dialled this node"


class DialOutcome(StrEnum):
    """How an attempt to connect ended. Users read the values."""

    TRYING = "still trying"
    CONNECTED = "connected"
    LOST = "the connection was lost"
    REFUSED = "refused"
    NO_ANSWER = "no answer"
    NO_ROUTE = "no route to it"
    UNKNOWN_NAME = "no such name"
    LOOKED_UP = "looked up"
    OTHER_SECRET = "it has another cluster's secret"
    OTHER_VERSION = "another version"
    NOT_POTLUCK = "not a Potluck mesh port"
    SELF = "this node's own address"
    DUPLICATE = "two nodes have one identity"
    NOT_TRIED = "not tried"


# These mean that a Potluck node is there but can't join, so they are always reported.
FAULTS = (DialOutcome.OTHER_SECRET, DialOutcome.OTHER_VERSION, DialOutcome.DUPLICATE)


class DialAttempt(Struct, frozen=True):
    """The latest attempt to connect to one address, or from it."""

    address: str
    source: AddressSource
    outcome: DialOutcome
    detail: str = ""

    def __str__(self) -> str:
        detail = f" ({self.detail})" if self.detail else ""
        return f"{self.address} ({self.source}): {self.outcome}{detail}"


class Reachability(Struct, frozen=True):
    """Which side can open a connection to the other. Either one carries traffic both ways."""

    id: str
    name: str
    outbound: bool  # This node can dial it.
    inbound: bool  # It can dial this node.


# Multicast "works" once another node's record has arrived. Until then it is "silent".
Multicast = Literal["off", "works", "silent", "failed"]

_JOIN = "run `potluck invite` on a member, and its line on the machine that should join"
_REMEDIES = {
    DialOutcome.REFUSED: "Nothing listens there: start `potluck up` on it, and check its "
    "--mesh-port and --bind.",
    DialOutcome.UNKNOWN_NAME: "Check the name's spelling, or give an IP address.",
    DialOutcome.OTHER_SECRET: f"To be one cluster, {_JOIN}.",
    DialOutcome.OTHER_VERSION: "Install the same version of Potluck on both.",
    DialOutcome.NOT_POTLUCK: "Give that node's --mesh-port, not its HTTP port.",
    DialOutcome.DUPLICATE: "One's POTLUCK_HOME is a copy of the other's: delete identity.json in "
    "the copy and join again.",
}


class Diagnosis(Struct, frozen=True):
    """A snapshot of the mesh, from which `potluck status` and `potluck doctor` give advice."""

    port: int
    addresses: tuple[str, ...]
    loopback_only: bool
    attempts: tuple[DialAttempt, ...]
    peers: tuple[Reachability, ...]
    multicast: Multicast
    multicast_error: str
    other_clusters: tuple[str, ...]  # Addresses in mDNS records that another secret has signed.

    def advice(self) -> list[str]:
        """For a node that is alone, all it tried and what to check. Otherwise only the faults."""
        lines = [
            f"{attempt}. {_REMEDIES.get(attempt.outcome, '')}".rstrip()
            for attempt in self.attempts
            if not self.peers or attempt.outcome in FAULTS
        ]
        if self.peers:
            return lines + [self._one_way(p) for p in self.peers if p.inbound != p.outbound]
        if not self.attempts:
            lines.append(f"No other member's address is known. To add a machine, {_JOIN}.")
        if self.other_clusters:
            lines.append(
                f"Nodes with another cluster's secret are at {', '.join(self.other_clusters)}. "
                f"If they are yours, {_JOIN}."
            )
        if self.loopback_only:
            return [*lines, "This node listens on loopback only. For other machines, drop --bind."]
        return [*lines, *self._discovery_advice(), *self._network_advice()]

    def _one_way(self, peer: Reachability) -> str:
        if peer.outbound:
            blocked = f"{peer.name} can't dial this node (check that TCP port {self.port} is open)"
        else:
            blocked = f"This node can't dial {peer.name} (check its firewall and --advertise)"
        return f"{blocked}. One connection is enough, and carries traffic both ways."

    def _discovery_advice(self) -> list[str]:
        instead = "Use an invitation or --peer HOST:PORT."
        if self.multicast == "off":
            return [f"Discovery is off. {instead}"]
        if self.multicast == "failed":
            return [f"mDNS doesn't work here: {self.multicast_error}. {instead}"]
        if self.multicast == "silent":
            return [f"mDNS heard no other node. Guest Wi-Fi and VPNs often block it. {instead}"]
        return []

    def _network_advice(self) -> list[str]:
        system = platform.system()
        is_wsl = system == "Linux" and "microsoft" in platform.release().lower()
        affected = "This machine is affected: "
        windows = " Mark the network as Private in Windows." if system == "Windows" else ""
        return [
            f"Check that each machine's firewall lets in its mesh port (here TCP {self.port}), "
            f"and UDP 5353 for discovery.{windows}",
            f"{affected if is_wsl else ''}WSL2's NAT hides a node from the network. Give that node "
            "--peer or an invitation so that it dials out, or set networkingMode=mirrored in "
            ".wslconfig.",
            f"{affected if system == 'Darwin' else ''}macOS needs the Local Network permission for "
            "your terminal, in System Settings > Privacy & Security.",
        ]
