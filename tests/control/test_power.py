"""Staying awake, on a private D-Bus session, and what is remembered of members that may sleep."""

import asyncio
import json
import logging
import shutil
import sys

import pytest
from msgspec.structs import replace

from potluck.cluster.roster import Roster, StoredRoster
from potluck.control import power
from potluck.control.persistence import DeploymentStore
from potluck.core.pauses import Pause
from tests.cluster.members import cluster_of, load, load_request, member

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="It would reach the real system.")


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(power, "_CHECK_EVERY_S", 0.01)
    monkeypatch.setattr(power, "_AWAKE_AFTER_REQUEST_S", 0.1)


@on_linux
@pytest.mark.skipif(not shutil.which("dbus-daemon"), reason="It needs dbus-daemon.")
def test_the_machine_is_kept_awake_only_while_there_is_work(tmp_path, monkeypatch, quick):
    from tests.support.desktop import Desktop

    async def scenario(desktop):
        work = []
        awake = power.KeepAwake(lambda _: bool(work))
        task = asyncio.create_task(awake.run())
        await asyncio.sleep(0.2)
        assert not desktop.inhibitors
        async with awake.held():
            await until(lambda: desktop.inhibitors)
            work.append("a job")
        await asyncio.sleep(0.3)
        assert len(desktop.inhibitors) == 1
        work.clear()
        await until(lambda: not desktop.inhibitors)
        work.append("another")
        await until(lambda: desktop.inhibitors)
        task.cancel()
        await until(lambda: not desktop.inhibitors)

    with Desktop(tmp_path / "d") as desktop:
        for name, value in desktop.env.items():
            monkeypatch.setenv(name, value)
        asyncio.run(scenario(desktop))


@on_linux
def test_a_machine_without_a_desktop_says_so_once(caplog, quick, recwarn):
    async def scenario():
        awake = power.KeepAwake(lambda _: False)
        task = asyncio.create_task(awake.run())
        for _ in range(3):
            async with awake.held():
                await until(lambda: caplog.records)
            await asyncio.sleep(0.2)
        assert not task.done()

    caplog.set_level(logging.INFO, "potluck")
    asyncio.run(scenario())
    assert len(caplog.records) == 1 and "awake" in caplog.text and not recwarn


@pytest.mark.parametrize(
    ("idle_s", "requests", "busy"), [(5, {}, "ab"), (500, {"c": 1}, "ab"), (500, {}, "")]
)
def test_every_member_of_a_ring_counts_as_serving(idle_s, requests, busy):
    cluster = load(cluster_of(), load_request("m", 300, split=("a", "b")), idle_s, requests)
    assert "".join(node for node in "abc" if power.has_work(cluster, node, 60)) == busy


def test_the_roster_keeps_cards_across_a_restart_and_opens_without_them(tmp_path):
    cards = (("02aabbccddee", "10.0.0.0/24"),)
    cluster = load(cluster_of(), load_request("m", 300, split=("a", "b")))
    roster = Roster({})
    for name in "bc":
        report = member(name, cards=cards, deployments=tuple(cluster.deployments.values()))
        roster.note(report, cluster, 0)
    store = DeploymentStore(tmp_path, restore=True)
    store.save_roster(StoredRoster(roster.members))
    store.close()
    known = DeploymentStore(tmp_path, restore=True).roster.members
    assert known["b"].cards == cards
    assert [known[name].has({"m"}, in_ring=True) for name in "bc"] == [True, False]

    roster.note(replace(report, cards=()), cluster, 0)  # Its owner has taken the flag away.
    assert not roster.members["c"].cards

    def older(table):
        return {
            key: value
            for key, value in table.items()
            if key not in ("cards", "rings", "paused_until")
        }

    file = tmp_path / "roster.json"
    file.write_text(json.dumps(json.loads(file.read_text(), object_hook=older)))
    known = DeploymentStore(tmp_path, restore=True).roster.members
    assert (known["b"].name, known["b"].cards) == ("b", ())


@pytest.mark.parametrize(("until", "woken"), [(None, False), (200.0, False), (50.0, True)])
def test_a_member_is_not_woken_while_it_is_paused(until, woken):
    roster, alone = Roster({}), cluster_of(member("a"))
    cards = (("02aabbccddee", "10.0.0.0/24"),)
    roster.note(member("b", cards=cards, pauses={"cpu": Pause("b", until)}), alone, 0)
    assert ("b" in roster.wakeable(alone, 100)) == woken
