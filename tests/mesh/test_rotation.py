import pytest

from potluck.core.errors import InvalidRequestError
from potluck.mesh.diagnosis import DialOutcome
from potluck.mesh.identity import load_identity, public_key
from potluck.mesh.protocol import NEW_SECRET, PUBLIC_KEY
from tests.mesh.rig import SECRET, eventually, joined, outcomes, request


def secret_of(rig, name):
    return load_identity(rig.folder / name, None).secret


def test_those_that_stay_move_together_and_the_other_is_out_until_it_is_invited(rig):
    a = rig.mesh("a")
    b, out = (rig.mesh(name, *a.addresses()) for name in ("b", "out"))
    joined(a, b, out)
    sessions, port = (a.peers()[b.id].session_id, b.peers()[a.id].session_id), a.port

    failed = a.rotate([b.id, "0123456789abcdef"])
    assert list(failed) == ["0123456789abcdef"] and "out of reach" in failed["0123456789abcdef"]
    joined(a, b)
    assert a.peers()[b.id].session_id != sessions[0] and b.peers()[a.id].session_id != sessions[1]
    assert a.port == port and request(b, a.id, "echo", b"hi", 30, bulk=True) == b"hi"
    new = secret_of(rig, "a")
    assert secret_of(rig, "b") == new != SECRET == secret_of(rig, "out")
    eventually(lambda: outcomes(out)[a.addresses()[0]] == DialOutcome.OTHER_SECRET)
    assert not out.peers() and out.addresses()[0] not in outcomes(a) | outcomes(b)

    b.close()
    out.close()
    joined(a, rig.mesh("b", secret=SECRET), rig.mesh("out", secret=new))


def test_a_member_that_answers_for_another_is_sent_nothing(rig):
    a = rig.mesh("a")
    b = rig.mesh("b", *a.addresses())
    joined(a, b)
    received = []
    b.serve_blocking(PUBLIC_KEY, lambda _: public_key(bytes(range(32))))
    b.serve_blocking(NEW_SECRET, received.append)
    with pytest.raises(InvalidRequestError, match="couldn't read"):
        request(b, a.id, "new-secret", bytes(100), 30)
    assert "doesn't have its key" in a.rotate([b.id])[b.id]
    assert received == []


def test_only_the_member_that_a_new_secret_is_for_can_read_it(rig):
    a = rig.mesh("a")
    b, c = (rig.mesh(name, *a.addresses()) for name in "bc")
    joined(a, b, c)
    received = []

    def keep(encrypted):
        received.append(encrypted)
        raise InvalidRequestError("Kept for the test.")

    b.serve_blocking(NEW_SECRET, keep)
    assert a.rotate([b.id]) == {b.id: "Kept for the test."}
    assert secret_of(rig, "a").encode() not in received[0]
    with pytest.raises(InvalidRequestError, match="couldn't read"):
        b.call(c.id, NEW_SECRET, received[0]).result()
    assert secret_of(rig, "c") == SECRET
