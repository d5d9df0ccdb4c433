"""A measured cluster with the machines of a file added to it."""

import pytest

from potluck.cluster import capacity, placement
from potluck.cluster.imagined import with_machines
from potluck.core.errors import DoesNotFitError, InvalidRequestError
from potluck.core.hardware import Link
from potluck.core.units import GIB
from potluck.planner.cluster_file import ClusterFile
from tests.cluster.members import cluster_of, load_request, member

GPU = '[[machine.gpu]]\nmemory = "24G"\nbandwidth_gb_s = 900\ntflops = 70\n'
NEW = f'[[machine]]\nname = "new"\n{GPU}'


def added(text, cluster=None):
    file = ClusterFile("buy.toml", f"version = 1\n{text}".encode(), adds=True)
    return with_machines(cluster or cluster_of(), file)


@pytest.mark.parametrize(
    ("text", "where"),
    [
        (NEW, ("new", "GPU0")),
        (f'[[machine]]\nname = "B"\nmemory = "8G"\n{GPU}', ("b", "GPU0")),
        ('[[machine]]\nname = "c"\nmemory = "32G"', ("c", "cpu")),
    ],
)
def test_a_machine_a_card_or_ram_makes_a_model_fit(text, where):
    request, cluster = load_request("m", 12_000), added(text)
    with pytest.raises(DoesNotFitError):
        placement.decide(cluster_of(), request)
    (stage,) = placement.decide(cluster, request).proposal.replicas[0].stages
    assert (cluster.names()[stage.node], stage.device) == where


def test_a_card_leaves_the_rest_of_its_member_as_measured():
    real = cluster_of()
    cluster = added(f'[[machine]]\nname = "b"\n{GPU}', real)
    assert cluster.members["b"].memory == real.members["b"].memory | {"GPU0": 24 * GIB}
    assert capacity.links(cluster) == capacity.links(real) and real == cluster_of()


def test_links_to_a_new_machine_follow_from_the_measured_ones():
    wired, wifi = Link(0.4, 100e6), Link(5.2, 20e6)
    real = cluster_of(
        member("a", links={"b": wired, "c": wifi}),
        member("b", links={"a": wired}),
        member("c", links={"a": wifi}),
    )
    links = capacity.links(added(f'{NEW}[[link]]\nbetween = ["new", "b"]\nlatency_ms = 9', real))
    assert links["a", "c"] == wifi and ("b", "c") not in links
    assert [links[name, "added new"].latency_ms for name in "abc"] == pytest.approx([0.4, 9, 5.2])
    assert links["added new", "c"].bytes_per_s == pytest.approx(20e6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[[machine]]\nname = "a"\nmemory = "8G"\ntflops = 1', "a is a member, so it takes only"),
        (f'[[machine]]\nname = "a"\n{GPU}' * 2, "is taken"),
        ("", "there is no"),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(InvalidRequestError, match=message):
        added(text)
