"""No wire format changes without PROTOCOL, by which members of different versions keep apart."""

import msgspec
import pytest

from tests.released import wire

FIELDS = [("sent_s", float), ("rows", int)]


def test_the_wire_formats_are_those_recorded_for_this_protocol():
    found = wire.problem(wire.RECORDED, wire.PROTOCOL, wire.Schemas(wire.declared()))
    assert found is None, found


def schemas(name="Message", inner_name="Inner", fields=FIELDS, array_like=True):
    inner = msgspec.defstruct(inner_name, fields, array_like=array_like)
    message = msgspec.defstruct(name, [("parts", list[inner] | None)], tag=True)
    return wire.Schemas([(name, message)])


@pytest.mark.parametrize(
    "change",
    [
        {"name": "Renamed"},
        {"fields": FIELDS[::-1]},
        {"fields": [*FIELDS, ("more", int, 0)]},
        {"fields": [("sent_s", str), ("rows", int)]},
        {"array_like": False},
    ],
    ids=["tag", "order", "new field", "type", "layout"],
)
def test_a_change_fails_and_is_recorded_only_under_a_higher_number(tmp_path, change):
    path, changed = tmp_path / "wire.txt", schemas(**change)
    wire.record(path, 1, schemas())
    assert wire.problem(path, 1, schemas(inner_name="Untagged")) is None
    assert "Raise PROTOCOL" in wire.problem(path, 1, changed)
    with pytest.raises(SystemExit, match="Raise PROTOCOL above 1"):
        wire.record(path, 1, changed)
    assert "has 1" in wire.problem(path, 2, changed)
    wire.record(path, 2, changed)
    assert wire.problem(path, 2, changed) is None
