"""Merging reports, and the decisions that are made from one state of the cluster."""

import itertools

import pytest
from msgspec.structs import replace

from potluck.cluster import capacity, health
from potluck.cluster import placement as placing
from potluck.cluster.state import Cluster, Cores, StageReport
from potluck.core.errors import BusyError, DoesNotFitError, Failure
from tests.cluster.members import NAMES, cluster_of, load, load_request, member


def loaded(cluster):
    return {
        deployment.model.name
        for deployment in cluster.deployments.values()
        if deployment.placements
    }


def test_members_agree_on_deployments_whatever_sequence_they_arrive_in():
    mine = load(cluster_of(), load_request("m", 600)).deployments["m"]
    copies = [mine, replace(mine, version=(1, "b")), placing.unloading(mine, (1, "c"))]
    for deployments in itertools.permutations(copies):
        merged = cluster_of(
            *(member(n, deployments=(o,)) for n, o in zip(NAMES, deployments, strict=True))
        )
        assert merged.deployments == {"m": copies[2]}


def test_a_late_report_is_ignored_unless_the_node_has_restarted():
    cluster = cluster_of(member("a", serial=5))
    assert cluster.with_report(member("a", serial=4)) == cluster
    assert cluster.with_report(member("a", incarnation="2")).members["a"].incarnation == "2"


def test_the_longest_running_member_coordinates_and_twins_get_distinct_names():
    cluster = cluster_of(member("a", started_at=9), replace(member("b", started_at=3), name="a"))
    assert cluster.coordinator == "b"
    assert cluster.names() == {"a": "a-a", "b": "a-b"}


def test_changes_made_apart_merge_to_the_same_deployment_and_lose_no_new_placement():
    first = load(cluster_of(), load_request("m", 600)).deployments["m"]
    (old,) = first.placements
    left = first.with_placements("b1", [old.id], [old])
    later = left.with_placements("b1", [left.placements[0].id], [old])
    right = first.with_placements("c1", [old.id], [old])
    assert len({copy.placements[0].id for copy in (first, left, later, right)}) == 4
    restored = replace(first, placements=(), seen={})
    for versions in itertools.permutations([first, left, later, right, restored]):
        merged = Cluster().with_deployments(versions).deployments["m"]
        assert merged.placements == later.placements + right.placements
    unloaded = placing.unloading(first, (2, "a"))
    assert Cluster().with_deployments([unloaded, later]).deployments["m"] == unloaded


@pytest.mark.parametrize("fault", ["gone", "restarted", "reported"])
def test_a_lost_stage_fails_its_placement_and_frees_its_memory(fault):
    cluster = load(cluster_of(), load_request("m", 600, split=("a", "b")))
    (placement,) = cluster.deployments["m"].placements
    assert health.state_of(cluster, placement) == "ready" and capacity.taken(cluster)
    report = StageReport(placement.id, 0, "failed", failure=Failure("unavailable", "Gone."))
    cluster = {
        "gone": cluster.restricted_to("b").with_report(member("b", links={})),
        "restarted": cluster.with_report(member("a", incarnation="2")),
        "reported": cluster.with_report(member("a", stages=(report,))),
    }[fault]
    assert health.state_of(cluster, placement) == "failed" and not capacity.taken(cluster)


def test_the_longest_idle_model_that_a_request_loaded_makes_room_and_no_more():
    cluster = load(cluster_of(), load_request("pinned", 900, pinned=True), idle_s=999)
    cluster = load(cluster, load_request("older", 900), idle_s=50)
    cluster = load(cluster, load_request("newer", 900), idle_s=5)
    assert loaded(load(cluster, load_request("next", 900))) == {"pinned", "newer", "next"}
    with pytest.raises(DoesNotFitError, match="potluck unload"):
        load(cluster, load_request("huge", 2700))


def test_a_model_in_use_is_waited_for_and_not_evicted():
    cluster = load(cluster_of(), load_request("busy", 2400), requests={"a": 1})
    with pytest.raises(BusyError, match="busy"):
        load(cluster, load_request("next", 2400))


def test_an_existing_deployment_is_kept_unless_the_user_asks_for_something_else():
    cluster = load(cluster_of(member("a"), member("b")), load_request("m", 600, pinned=True))
    assert placing.satisfied(cluster, load_request("m", 600, pinned=True))
    assert placing.satisfied(cluster, load_request("m", 600, context=256))
    assert not placing.satisfied(cluster, load_request("m", 600, pinned=True, context=256))
    assert not placing.satisfied(
        cluster.with_report(member("c")), load_request("m", 600, pinned=True)
    )


def test_the_usual_draft_is_taken_only_where_it_pays():
    draft = load_request("small", 20).target
    assert placing.decide(cluster_of(), load_request("m", 2000, draft=draft)).draft == draft.model
    draft = load_request("large", 200).target
    assert placing.decide(cluster_of(), load_request("m", 2900, draft=draft)).draft is None


def test_stages_compete_only_when_their_threads_outnumber_the_cores_they_share():
    def resources(*cores):
        members = (member(name, cores=c) for name, c in zip(NAMES, cores, strict=True))
        cluster = load(cluster_of(*members), load_request("m", 600, split=tuple(NAMES)))
        return [stage.resource for stage in cluster.deployments["m"].placements[0].cost.stages]

    both = Cores("host", (0, 1), 2)
    assert resources(both, Cores("other", (0, 1), 2), both) == [0, 1, 0]
    assert resources(*(Cores("host", (core,), 1) for core in (0, 1, 1))) == [0, 1, 1]
