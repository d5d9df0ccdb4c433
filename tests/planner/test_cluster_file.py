from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from potluck.core.errors import InvalidRequestError
from potluck.core.plan import Constraints
from potluck.core.units import GIB
from potluck.planner import plan
from potluck.planner.cluster_file import parse_cluster
from tests.planner.clusters import check, model

EXAMPLES = Path(__file__).parents[2] / "examples" / "clusters"
HOME = (EXAMPLES / "home.toml").read_text()


def parse(text, encoding="utf-8"):
    return parse_cluster(text.encode(encoding), "home.toml")


def test_reads_a_spec_sheet():
    machines, links = parse(HOME + '[[link]]\nbetween = ["mini", "Laptop"]\nworks = false\n')
    assert [m.name for m in machines] == ["desktop", "mac", "laptop", "mini-1", "mini-2"]
    assert machines[0].memory == {"ram": 26 * GIB, "GPU0": 11 * GIB}
    assert [(d.name, d.pool) for d in machines[1].devices] == [("GPU0", "ram")]
    assert links["mac", "desktop"].latency_ms == 0.1
    assert links["mac", "laptop"].latency_ms == pytest.approx(4.2)
    assert links["desktop", "mini-1"].bytes_per_s == pytest.approx(116e6, rel=0.01)
    assert len(links) == 20 - 4
    assert ("laptop", "mini-2") not in links


@pytest.mark.parametrize("name", ["home", "64-weak-gpus"])
def test_examples_hold_a_large_model(name):
    machines, links = parse_cluster((EXAMPLES / f"{name}.toml").read_bytes(), name)
    proposal = plan(model(80), machines, links, Constraints(8192))
    check(model(80), machines, links, proposal.replicas)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_encodings_and_line_ends(encoding, newline):
    assert parse(HOME.replace("\n", newline), encoding) == parse(HOME)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 1", "version = 2\nnew = 1", "Upgrade"),
        ("version = 1", "", "version = 1"),
        (
            "tflops = 25",
            "tflop = 25",
            "machine 1, gpu 1: unknown key 'tflop'. Did you mean 'tflops'",
        ),
        ("tflops = 25", "tflops = nan", "must be from"),
        ('"26G"', "26", 'like "16G"'),
        ("count = 2", "count = 1024", "at most 1024 devices"),
        ('name = "mac"', 'name = "Desktop"', "is taken"),
        ('"desktop", "mac"', '"desktp", "mac"', "did you mean 'desktop'"),
        ("count = 2", "count = " + "[" * 5000, "nested too deeply"),
        ("count = 2", "a." * 5000 + "a = 1", "nested too deeply"),
        ("count = 2", "count =", "not valid TOML.*line"),
        ("# A mixed", "#" * (1 << 20), "larger than 1 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_mistakes_are_named(old, new, message):
    with pytest.raises(InvalidRequestError, match=message):
        parse(HOME.replace(old, new))


@given(st.data())
def test_any_value_is_read_or_refused(data):
    lines = HOME.splitlines()
    place = data.draw(st.sampled_from([n for n, line in enumerate(lines) if " = " in line]))
    values = ("0", "-1", "inf", "true", '""', "[]", "[[1], {}]", "{}", "1979-05-27", "9" * 400)
    lines[place] = f"{lines[place].split(' = ')[0]} = {data.draw(st.sampled_from(values))}"
    with suppress(InvalidRequestError):
        machines, links = parse("\n".join(lines))
        assert all(size > 0 for machine in machines for size in machine.memory.values())
        assert all(link.bytes_per_s > 0 <= link.latency_ms for link in links.values())
