"""Finds out, without presenting anything, what listens at an address that zenoh couldn't dial."""

import socket
import ssl

from potluck.mesh.addresses import Address
from potluck.mesh.credentials import Credentials
from potluck.mesh.diagnosis import Outcome

_TIMEOUT_S = 2.5  # Windows takes two seconds to report a refusal.


def knock(address: Address, credentials: Credentials) -> tuple[Outcome, str] | None:
    """Why dialling can't work, or None if the address shows one of our cluster's certificates."""
    try:
        connection = socket.create_connection((address.host, address.port), _TIMEOUT_S)
    except ConnectionRefusedError:
        return Outcome.REFUSED, ""
    except TimeoutError:
        return Outcome.NO_ANSWER, ""
    except OSError as error:
        return Outcome.NO_ROUTE, error.strerror or ""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE  # The certificate is only looked at.
    try:
        with connection, context.wrap_socket(connection) as secured:
            certificate = secured.getpeercert(binary_form=True) or b""
    except TimeoutError:
        return Outcome.NO_ANSWER, "the port is open: a frozen node, or not a Potluck mesh port"
    except OSError:
        return Outcome.NOT_POTLUCK, ""
    whose = credentials.classify(certificate)
    if whose == "ours":
        return None
    return Outcome.NOT_POTLUCK if whose == "foreign" else Outcome.OTHER_SECRET, ""
