import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from potluck.core.errors import DiskError, InvalidRequestError
from potluck.mesh.identity import (
    IDENTITY_FILE,
    belongs_to_cluster,
    id_of,
    load_identity,
    next_secret,
    public_key,
)


def test_an_identity_is_stable_and_its_own(tmp_path):
    first, other = load_identity(tmp_path / "a", None), load_identity(tmp_path / "b", None)
    assert load_identity(tmp_path / "a", None) == first
    assert first.secret != other.secret and first.node_id != other.node_id
    assert first.secret not in repr(first)
    assert not belongs_to_cluster(tmp_path / "a")
    assert not belongs_to_cluster(tmp_path / "never used")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no modes")
def test_only_the_owner_can_read_it(tmp_path):
    load_identity(tmp_path, None)
    path = tmp_path / IDENTITY_FILE
    assert path.stat().st_mode & 0o777 == 0o600
    path.chmod(0o644)
    load_identity(tmp_path, None)
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_given_secret_replaces_the_stored_one_and_keeps_it(tmp_path):
    first = load_identity(tmp_path, None)
    second = load_identity(tmp_path, "\ufeff  cafe\u0301 au lait\r\n")
    assert (second.node_id, second.secret) == (first.node_id, "caf\u00e9 au lait")
    assert load_identity(tmp_path, None) == load_identity(tmp_path, second.secret) == second
    assert json.loads((tmp_path / IDENTITY_FILE).read_bytes())["previous_secrets"] == [first.secret]
    assert belongs_to_cluster(tmp_path)


def test_a_file_from_before_nodes_had_keys_keeps_its_secret_and_gains_one(tmp_path):
    old = {"version": 1, "node_id": "0123456789abcdef", "secret": "long enough", "invited": True}
    (tmp_path / IDENTITY_FILE).write_text(json.dumps(old))
    identity = load_identity(tmp_path, None)
    assert identity.secret == "long enough" and belongs_to_cluster(tmp_path)
    assert identity.node_id == id_of(public_key(identity.key))
    assert load_identity(tmp_path, None) == identity


def test_a_rotated_secret_yields_to_later_ones_and_to_other_clusters_only(tmp_path, caplog):
    first = "the first secret"
    second = next_secret(first)
    third = next_secret(second)
    load_identity(tmp_path, third)  # This machine has never had the others.
    assert [load_identity(tmp_path, old).secret for old in (first, second)] == [third, third]
    assert "from before `potluck invite --rotate`" in caplog.text and third not in caplog.text
    for secret in next_secret(third), "another cluster's":
        assert load_identity(tmp_path, secret).secret == secret


def test_simultaneous_first_uses_agree(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: load_identity(tmp_path, None), range(4)))) == 1


@pytest.mark.parametrize("secret", ["", "  seven77  ", "x" * 2000, "not text \udc80"])
def test_an_unusable_secret_is_refused(tmp_path, secret):
    with pytest.raises(InvalidRequestError, match="cluster secret"):
        load_identity(tmp_path, secret)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"", "damaged"),
        (b"\xff\xfe{", "damaged"),
        (b'{"version": 1, "node_id": "x", "secret": "long enough"}', "damaged"),
        (b'{"version": 2}', "newer Potluck"),
    ],
)
def test_a_bad_file_is_named_and_left_alone(tmp_path, text, message):
    (tmp_path / IDENTITY_FILE).write_bytes(text)
    with pytest.raises(InvalidRequestError, match=message):
        load_identity(tmp_path, "another secret")
    assert (tmp_path / IDENTITY_FILE).read_bytes() == text


def test_a_home_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DiskError, match="POTLUCK_HOME"):
        load_identity(tmp_path / "file" / "home", None)
