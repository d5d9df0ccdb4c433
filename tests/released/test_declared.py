"""The commands, settings and Python API of every release still hold."""

import msgspec
import pytest
import typer

from tests.released import declared, facts


@pytest.mark.parametrize("release", facts.releases(), ids=lambda path: path.name)
@pytest.mark.parametrize("part", declared.PARTS)
def test_nothing_is_removed(release, part):
    facts.assert_kept(release, part, declared.PARTS[part]())


def test_a_removed_flag_fails_and_an_added_one_passes():
    release, root = facts.releases()[0], typer.main.get_command(declared.app)
    load = root.commands["load"]
    load.params.append(next(p for p in root.commands["run"].params if "--seed" in p.opts))
    facts.assert_kept(release, "commands", declared.commands(root))
    load.params = [p for p in load.params if "--split" not in p.opts]
    with pytest.raises(AssertionError, match="potluck load --split takes a value"):
        facts.assert_kept(release, "commands", declared.commands(root))


@pytest.mark.parametrize(
    ("fields", "lost"),
    [
        ([("laps", int), ("more", str, "")], None),
        ([("trips", int, msgspec.field(name="laps"))], "View.trace.laps: int"),
        ([("laps", int, msgspec.field(name="trips"))], "is encoded as laps"),
        ([("laps", str)], "View.trace.laps: int"),
    ],
)
def test_a_nested_struct_counts_by_its_fields_and_not_its_name(tmp_path, fields, lost):
    def api(name, fields):
        inner = msgspec.defstruct(name, fields, module=__name__)
        return declared.python({"View": msgspec.defstruct("View", [("trace", inner)])})

    facts.write(tmp_path, "python", api("Trace", [("laps", int)]))
    if lost is None:
        facts.assert_kept(tmp_path, "python", api("Renamed", fields))
    else:
        with pytest.raises(AssertionError, match=lost):
            facts.assert_kept(tmp_path, "python", api("Trace", fields))
