"""The buttons that the dashboard makes of real messages. test_dashboard.py clicks a plan's."""

import pytest
from playwright.sync_api import expect

from potluck.core.plan import Constraints
from tests.planner.clusters import mesh, model, pc
from tests.planner.test_explain import refusal
from tests.product.browsing import button

_ADVICE_IN = (
    """async (args) => (await import("./dashboard/js/models/advice.js")).adviceIn(...args)"""
)


@pytest.fixture
def page(visitor, split):
    return visitor.open(split.node)


def test_what_a_refused_request_advises(page, split):
    def advice(route, **body):
        text = split.node.http.post(route, json=body).json()["error"]["message"]
        pieces = page.evaluate(_ADVICE_IN, [text, "m", []])
        return [{k: v for k, v in each.items() if k != "label" and v} for each in pieces]

    assert advice("/v1/completions", model="example/absent:Q8_0", prompt="Hi") == [
        {"load": "example/absent:Q8_0"}
    ]
    assert advice("/v1/completions", model="/my models/a.gguf", prompt="Hi") == [
        {"load": "/my models/a.gguf"}
    ]
    assert advice("/v1/completions", model="absent", prompt="Hi") == [{"hash": "#models"}]
    assert advice("/v1/cluster/remove", model=split.tiny) == [{"unload": [split.tiny]}]
    assert advice("/v1/cluster/plan", model=split.tiny, context=40000) == [
        {"load": "m", "options": {"context": 32768}}
    ]
    assert advice("/v1/cluster/plan", model=split.tiny, kv_cache="q4_0") == [
        {"load": "m", "options": {"kv_cache": "f16"}}
    ]
    assert advice("/v1/cluster/plan", model=split.tiny, replicas=2, split=["a"]) == []


def test_a_stuck_model_with_a_short_name_offers_the_planners_advice(visitor, page, split):
    machines = [pc("a", 10.5), pc("b", 8.5)]
    why = refusal(model(), machines, mesh(machines), Constraints(32768))
    cluster = split.node.http.get("/v1/cluster").json() | {"stuck": {"llama3.2:3b": why}}
    page.route("**/v1/cluster", lambda route: route.fulfill(json=cluster))
    page.route("**/load", lambda route: route.fulfill(body='{"type":"loaded"}\n'))
    page.route("**/unload", lambda route: route.fulfill(json={}))
    notice = page.get_by_role("alert")
    expect(notice).to_contain_text("llama3.2:3b can't run.")
    expect(notice.get_by_role("button")).to_have_count(4)  # A context, a cache and two unloads.
    with page.expect_request("**/load") as request:
        notice.get_by_role("button", name="cache").click()
    body = request.value.post_data_json
    assert body.pop("model") == "llama3.2:3b" and f"--kv-cache {body.pop('kv_cache')}" in why
    assert not body
    with page.expect_request("**/unload") as request:
        button(notice, "Unload tiny.gguf").click()
    assert request.value.post_data_json == {"model": split.tiny}
