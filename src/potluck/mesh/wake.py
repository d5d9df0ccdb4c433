"""Wake-on-LAN: this machine's network cards, and the packet that wakes another's."""

import asyncio
import ipaddress
import logging
import re
import socket
from collections.abc import Collection, Iterator

import psutil

from potluck.mesh.addresses import listening_ips, parse_bind
from potluck.threads import in_thread

PORT = 9  # A sleeping card reads every frame. Wakers use this port since no program answers on it.
_LOOK_EVERY_S = 30.0  # A machine may move between its cable and Wi-Fi.

log = logging.getLogger(__name__)

Card = tuple[str, str]  # A MAC address as 12 hex digits, and its IPv4 network, such as 10.0.0.0/24.


class Cards:
    """Those that this node listens on, for its report. There are none unless it is `run`."""

    def __init__(self, bind: str) -> None:
        self.current: tuple[Card, ...] = ()
        self._bind = bind

    async def run(self) -> None:
        while True:
            found = await in_thread(lambda: list(_interfaces(self._bind)))
            # A machine's network may go down just before it sleeps, so the last cards stay.
            cards = sorted({(mac, str(own.network)) for mac, own in found})
            self.current = tuple(cards) or self.current
            await asyncio.sleep(_LOOK_EVERY_S)


def wake(bind: str, sleeping: Collection[Card]) -> set[Card]:
    """Broadcasts a magic packet for each card on a network of this node's. Gives those cards.

    The address comes from this machine's own interface, so no report can aim the packet elsewhere.
    """
    sent = set()
    for _, own in _interfaces(bind):
        for mac, network in sleeping:
            if network == str(own.network):
                try:
                    with socket.socket(type=socket.SOCK_DGRAM) as udp:
                        udp.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
                        udp.bind((str(own.ip), 0))
                        packet = bytes.fromhex("ff" * 6 + mac * 16)
                        udp.sendto(packet, (str(own.network.broadcast_address), PORT))
                    sent.add((mac, network))
                except (OSError, ValueError) as error:
                    log.warning("Can't send wake-on-LAN from %s: %s", own.ip, error)
    return sent


def _interfaces(bind: str) -> Iterator[tuple[str, ipaddress.IPv4Interface]]:
    listening = {str(ip) for ip in listening_ips(parse_bind(bind)) if not ip.is_loopback}
    for entries in psutil.net_if_addrs().values():
        mac = next(
            (re.sub("[:-]", "", e.address) for e in entries if e.family == psutil.AF_LINK), ""
        )
        for entry in entries:
            # A tunnel has no MAC address.
            if len(mac) == 12 and entry.family == socket.AF_INET and entry.address in listening:
                yield mac.lower(), ipaddress.IPv4Interface((entry.address, entry.netmask or 32))
