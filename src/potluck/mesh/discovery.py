"""Finding members on the local network by mDNS.

A record holds a random name, the addresses and a MAC of both: no node's name or id, and nothing
that two members share. Only addresses that the MAC vouches for are ever dialled.
"""

import hmac
import logging
import secrets
import socket
import threading
from collections.abc import Callable

from zeroconf import Error as ZeroconfError
from zeroconf import ServiceBrowser, ServiceInfo, Zeroconf
from zeroconf import ServiceStateChange as Change

from potluck.mesh.addresses import IP, MAX_PER_NODE, Address, parse_all
from potluck.mesh.diagnosis import Multicast
from potluck.mesh.transport import Credentials

SERVICE = "_potluck._tcp.local."
_GROUP = ("224.0.0.251", 5353)
_EMPTY_QUERY = bytes(12)  # A DNS header with no questions.
_MAX_OTHER_RECORDS = 32  # This many records of other clusters are kept for the diagnosis.

log = logging.getLogger(__name__)


class Discovery:
    """Announces this node, and browses for the others.

    `on_found(record, addresses)` is called for each member's record, and with no addresses once
    that record is withdrawn.
    """

    def __init__(
        self, credentials: Credentials, on_found: Callable[[str, tuple[Address, ...]], None]
    ) -> None:
        self._credentials = credentials
        self._on_found = on_found
        self._lock = threading.Lock()
        self._zeroconf: Zeroconf | None = None
        self._closed = False
        self._name = ""
        self.state: Multicast = "silent"
        self.error = ""
        self.other_clusters: dict[str, str] = {}  # An address by record name.

    def announce(self, ips: list[IP], port: int, addresses: tuple[str, ...]) -> None:
        """Starts afresh on these interfaces. Blocks for a moment."""
        with self._lock:
            self._stop()
            if self._closed:
                return
            self.state, self.error = "silent", ""
            usable: list[IP] = [ip for ip in ips if ip.version == 4] or ips
            try:
                _check_sending(usable)
                self._start(usable, port, addresses)
            except (OSError, ZeroconfError, RuntimeError) as error:
                self.state, self.error = "failed", str(error) or type(error).__name__
                log.debug("mDNS failed: %s", self.error)

    def close(self) -> None:
        self._closed = True
        with self._lock:
            self._stop()

    def _start(self, ips: list[IP], port: int, addresses: tuple[str, ...]) -> None:
        label = secrets.token_hex(8)
        self._name = f"{label}.{SERVICE}"
        texts = [address for address in addresses if len(address) < 250]  # A TXT string fits.
        properties = {f"a{index}": text for index, text in enumerate(texts)}
        record = ServiceInfo(
            SERVICE,
            self._name,
            port=port,
            server=f"{label}.local.",
            addresses=[ip.packed for ip in ips],
            properties=properties | {"v": "1", "mac": self._mac(self._name, texts)},
        )
        self._zeroconf = Zeroconf(interfaces=[str(ip) for ip in ips])
        ServiceBrowser(self._zeroconf, SERVICE, handlers=[self._on_change])
        # A random name can't be taken, so this skips the second that probing for it would cost.
        self._zeroconf.register_service(record, cooperating_responders=True)

    def _stop(self) -> None:
        if self._zeroconf:
            self._zeroconf.close()
        self._zeroconf, self.other_clusters = None, {}

    def _mac(self, name: str, addresses: list[str]) -> str:
        return self._credentials.mac("mdns", "\n".join([name, *addresses]).encode())[:16].hex()

    def _on_change(
        self, zeroconf: Zeroconf, service_type: str, name: str, state_change: Change
    ) -> None:
        if name == self._name or zeroconf is not self._zeroconf:
            return
        if state_change is Change.Removed:
            self.other_clusters.pop(name, None)
            self._on_found(name, ())
            return
        try:
            record = zeroconf.get_service_info(service_type, name, timeout=1500)
        except (ZeroconfError, RuntimeError):  # The name is malformed, or zeroconf is closing.
            return
        if record is None:
            return
        self.state = "works"
        properties = record.decoded_properties
        texts = [text for i in range(MAX_PER_NODE) if (text := properties.get(f"a{i}"))]
        addresses = parse_all(texts)
        claimed = (properties.get("mac") or "").encode()
        if hmac.compare_digest(claimed, self._mac(name, texts).encode()):
            self._on_found(name, addresses)
        elif addresses and len(self.other_clusters) < _MAX_OTHER_RECORDS:
            self.other_clusters[name] = str(addresses[0])


def _check_sending(ips: list[IP]) -> None:
    """Raises if no interface may send multicast, which zeroconf would only log."""
    errors = []
    for ip in ips:
        if ip.version == 4:
            try:
                with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
                    sender.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, ip.packed)
                    sender.sendto(_EMPTY_QUERY, _GROUP)
            except OSError as error:
                errors.append(error)
    if len(errors) == len(ips):
        raise errors[0]
