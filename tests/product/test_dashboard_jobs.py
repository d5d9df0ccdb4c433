import math
import re

import msgspec
import pytest
from playwright.sync_api import expect

from potluck import Client
from potluck.core.errors import Failure
from potluck.core.jobs import JobView, Share, Status
from tests.jobhost.rig import SAMPLE_JOBS_ENV, sample_job
from tests.product.browsing import button, scrolls_sideways

ODD = "<img src=x><b>&amp;"
PHONE = {"width": 360, "height": 740}


def job(id, name, state, kind="train", error=None, **status):
    ended_at = None if state in ("running", "waiting") else 4000.0
    facts = {"out": f"/srv/{'runs/' * 20}{id}", "submitter": "attic", "started_at": 0.0}
    facts |= {"error": error, "ended_at": ended_at, "status": Status(**status)}
    return JobView(id=id, kind=kind, name=name, state=state, **facts)


def history():
    """More, and odder, than could be run here."""
    loss = [(n, 1.5 + 3 * math.exp(-n / 90) + math.sin(n * n) / 9) for n in range(0, 401, 4)]
    names = [f"the-workstation-under-the-stairs-that-nobody-uses-{n}" for n in range(15)]
    return [
        job("1", "flat.py", "done", "evolve", curves={"fitness": [(0, 5.0)], "none": []}),
        job(
            "2",
            "example/SmolLM2-135M",
            "running",
            phase="training",
            step=400,
            steps=1000,
            rate=1250.0,
            left_s=250.0,
            curves={"loss": loss, "validation": [(0, 4.6), (200, 2.1), (400, 1.75)]},
            shares=(
                Share("attic", "CUDA0", "whole model", 300_000, 950.0),
                Share("den", "cpu", "whole model", 100_000, 300.0),
            ),
            notes=("laptop is left out: it lacks the `train` extra.",),
        ),
        job(
            "3",
            ODD,
            "failed",
            "evolve",
            Failure("error", f"It raised {ODD}"),
            unit=ODD,
            curves={ODD: [(0, -1.7e308), (1, 1.7e308)], "tiny": [(0, 5e-324)]},
            shares=tuple(Share(name, "cpu", ODD) for name in [ODD, *names]),
            notes=(ODD, "x" * 500),
        ),
    ]


def test_jobs_show_their_curves_and_shares_as_text_on_any_screen(visitor, split):
    cluster = split.node.http.get("/v1/cluster").json() | {"jobs": []}
    visitor.context.route(
        "**/v1/cluster", lambda route: route.fulfill(body=msgspec.json.encode(cluster))
    )
    page = visitor.open(split.node, "#jobs")
    expect(page.get_by_text("potluck train")).to_be_visible()
    cluster["jobs"] = history()
    expect(page.locator(".job h2")).to_have_text(["SmolLM2-135M", ODD, "flat.py"])
    running, failed, done = page.locator(".job").all()

    expect(running).to_contain_text("step 400 of 1,000 · 1,250 tokens/s · 4 min left")
    meters = running.get_by_role("progressbar").all()
    assert [meter.get_attribute("aria-valuenow") for meter in meters] == ["40", "75", "25"]
    plot = running.get_by_role("img", name="validation: from 4.6 at step 0 to 1.75 at step 400")
    expect(plot.locator(".level")).to_have_text(["1", "2", "3", "4", "5"])
    numbers = re.findall(r"[\d.]+", plot.locator("path").nth(1).get_attribute("d"))
    assert list(map(float, numbers[:6])) == pytest.approx([0, 10, 50, 72.5, 100, 81.25])
    expect(running.locator("figcaption")).to_contain_text("validation 1.75")
    plot.hover()
    expect(running.locator("figcaption")).to_contain_text("validation 2.1")

    expect(done).to_contain_text("after 1 h 7 min")
    expect(done.get_by_role("img")).to_have_accessible_name("fitness: 5 at generation 0.")
    expect(failed.get_by_role("alert")).to_have_text(f"It raised {ODD}")
    failed.get_by_text("2 notes").click()
    expect(failed.locator(".notes li").first).to_have_text(ODD)
    assert page.locator("main").locator("img, b").count() == 0
    assert not re.search("NaN|Infinity|undefined", page.locator("main").inner_html())
    for size in (page.viewport_size, PHONE):
        page.set_viewport_size(size)
        assert not scrolls_sideways(page)

    visitor.expects_refusals("/v1/jobs/2$")  # The node itself has never heard of this job.
    button(page, "Stop").click()
    button(page.get_by_role("dialog"), "Stop").click()
    message = split.node.http.delete("/v1/jobs/2").json()["error"]["message"]
    expect(running.get_by_role("alert")).to_have_text(message.replace("`", ""))


def test_a_real_job_is_followed_and_stopped(nodes, visitor, tmp_path):
    node = nodes.start("a", env=SAMPLE_JOBS_ENV)
    nodes.wait_ready()
    with Client(node.url) as client:
        id = client.submit(sample_job("count", tmp_path / "out")).id
        card = (page := visitor.open(node, "#jobs")).get_by_role("article", name="count")
        expect(card).to_contain_text(re.compile(r"counting · step [\d,]+ of 1,000,000"))
        expect(card.get_by_role("img")).to_have_accessible_name(re.compile("loss: from 1 at step"))
        button(card, "Stop").click()
        button(page.get_by_role("dialog"), "Stop").click()
        expect(card.locator(".badge")).to_have_text("Cancelled")
        expect(button(card, "Stop")).to_have_count(0)
        assert client.job(id).state == "cancelled"
