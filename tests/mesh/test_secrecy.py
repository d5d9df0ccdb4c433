import json
import logging
import queue

import pytest
import zenoh
from cryptography import x509

from potluck.mesh.addresses import Address, parse_bind
from potluck.mesh.connector import listen
from potluck.mesh.diagnosis import DialOutcome
from potluck.mesh.protocol import Frame, FrameKind
from potluck.mesh.transport import Credentials, Dialler, Priority
from tests.mesh.rig import SECRET, closed_address, eventually, joined, outcomes, request


def test_the_wire_the_logs_and_the_disk_hold_no_secrets(rig, caplog):
    caplog.set_level(logging.DEBUG, "potluck")
    relay = rig.relay()
    a = rig.mesh("kitchen-laptop", advertise=relay.address)
    relay.target = f"127.0.0.1:{a.port}"
    b = rig.mesh("attic-desktop", relay.address, advertise=closed_address())
    joined(a, b)
    text = b"a private prompt " * 1000
    for bulk in False, True:
        assert request(b, a.id, "echo", text, 30, bulk=bulk) == text
    assert len(relay.seen) > 4 * len(text)
    for word in "private prompt", "kitchen-laptop", "attic-desktop", SECRET, a.id, "protocol 1":
        assert word.encode() not in relay.seen
    assert SECRET not in caplog.text
    files = {path.name for path in rig.folder.rglob("*.*") if not path.name.startswith(".")}
    assert files <= {"identity.json", "identity.lock", "members.json"}


def test_certificates_hold_whatever_a_clock_says():
    credentials = Credentials(SECRET)
    for pem in credentials.authority_pem, credentials.certificate_pem:
        certificate = x509.load_pem_x509_certificate(pem)
        assert certificate.not_valid_before_utc.timestamp() == 0
        assert certificate.not_valid_after_utc.year == 9999


def test_another_secret_is_told_why_and_learns_nothing(rig, caplog):
    a = rig.mesh("kitchen-laptop")
    stranger = rig.mesh("stranger", *a.addresses(), secret="another secret")
    eventually(lambda: DialOutcome.OTHER_SECRET in outcomes(stranger).values())
    assert not a.peers() and not stranger.peers()
    assert "kitchen" not in repr(stranger.diagnosis())
    assert "potluck invite" in stranger.diagnosis().advice()[0]
    eventually(lambda: "another cluster's secret" in caplog.text)


def test_the_listener_refuses_a_dialler_that_trusts_it_but_has_another_certificate(rig):
    address = Address("127.0.0.1", rig.mesh("a").port)
    ours, theirs = Credentials(SECRET), Credentials("another secret")
    Dialler(ours, address).close()
    theirs.authority_pem = ours.authority_pem
    with pytest.raises(ConnectionError):
        Dialler(theirs, address)


@pytest.mark.parametrize("protocol", ["tcp", "tls"])
def test_a_plain_zenoh_client_cannot_connect(rig, tmp_path, protocol):
    a = rig.mesh("a")
    (tmp_path / "authority.pem").write_bytes(Credentials(SECRET).authority_pem)
    tls = {"root_ca_certificate": str(tmp_path / "authority.pem"), "verify_name_on_connect": False}
    config = {
        "mode": "client",
        "connect": {"endpoints": [f"{protocol}/{a.addresses()[0]}"]},
        "scouting": {"multicast": {"enabled": False}, "gossip": {"enabled": False}},
        "transport": {"link": {"tls": tls}, "unicast": {"open_timeout": 1500}},
    }
    with pytest.raises(zenoh.ZError, match="Unable to connect"):
        zenoh.open(zenoh.Config.from_json5(json.dumps(config))).close()


@pytest.fixture
def impostor(rig):
    """Passes TLS, as a holder of a public certificate would, but can't give the proof."""
    listener, port = listen(Credentials(SECRET), parse_bind("127.0.0.1"), 0)
    received = queue.Queue()

    def on_frame(connection_id, frame):
        received.put(frame.kind)
        listener.put_to(connection_id)(
            Frame(FrameKind.PROOF, payload=bytes(32)), Priority.CONTROL, True
        )

    rig.own(listener).start(on_frame, lambda _: received.put("hung up"))
    return f"127.0.0.1:{port}", received


def test_a_listener_without_the_proof_receives_only_a_nonce(rig, impostor):
    address, received = impostor
    a = rig.mesh("a", address)
    assert [received.get(timeout=30), received.get(timeout=30)] == [FrameKind.CHALLENGE, "hung up"]
    assert outcomes(a)[address] == DialOutcome.NOT_POTLUCK and not a.peers()


def test_trust_does_not_outlive_the_connection_that_earned_it(rig, impostor):
    address, received = impostor
    a = rig.mesh("a", advertise=closed_address())
    relay = rig.relay(f"127.0.0.1:{a.port}")
    b = rig.mesh("b", relay.address, advertise=closed_address())
    joined(a, b)
    relay.target = address
    relay.hang_up()
    kinds = set()
    while FrameKind.CHALLENGE not in kinds:
        kinds.add(received.get(timeout=30))
    assert kinds <= {FrameKind.CHALLENGE, "hung up"} and not b.peers()
