"""Today's nodes, on what each release stored: it opens whole, and they serve what it served.

The tests share their nodes. Those that change the cluster come last.
"""

import json

import pytest
from playwright.sync_api import expect

from tests.product.browsing import Visitor, button, chromium
from tests.released import facts, samples, served
from tests.released.samples import get, read


@pytest.fixture(scope="module", params=facts.releases(), ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def stored(release, tmp_path_factory):
    """A copy that nothing runs on."""
    return samples.unpack(release, tmp_path_factory.mktemp("stored"))


@pytest.fixture(scope="module")
def expected(stored):
    return read(stored / "expected.json")


@pytest.fixture(scope="module")
def root(release, tmp_path_factory):
    return samples.unpack(release, tmp_path_factory.mktemp("opened"))


@pytest.fixture(scope="module")
def nodes(root, expected):
    with samples.restored_cluster(root) as nodes:
        samples.settled(nodes.a, len(expected["placed"]))
        yield nodes


@pytest.fixture(scope="module")
def resumed(root):
    with samples.lone_node(root) as node:
        results = {name: samples.resume(node, root, name) for name in samples.RESUMED}
        return results, {name: samples.job_in(node, root / "out" / name) for name in results}


def leaves(value, path=""):
    if isinstance(value, dict | list) and value:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {k: v for key, item in items for k, v in leaves(item, f"{path}/{key}").items()}
    return {path: value}


def assert_within(old, new, **tolerance):
    """Every value of `old` is in `new`, which may have more."""
    old, new = leaves(old), leaves(new)
    if tolerance:
        old = {k: pytest.approx(v, **tolerance) if type(v) is float else v for k, v in old.items()}
    assert {key: new.get(key, "(missing)") for key in old} == old


def chat(node, model):
    body = {"model": model, "messages": [{"role": "user", "content": "Hello"}]}
    answer = node.http.post("/v1/chat/completions", json=body | {"max_tokens": 5, "ignore_eos": 1})
    assert answer.status_code == 200, answer.text
    assert answer.json()["usage"]["completion_tokens"] == 5


def test_the_nodes_keep_their_identities_and_find_each_other(nodes, stored):
    ids = {node["name"]: node["id"] for node in get(nodes.a, "/v1/cluster")["nodes"]}
    assert ids == {name: read(stored / name / "identity.json")["node_id"] for name in "ab"}


def test_the_configuration_is_in_force(nodes):
    a = nodes.a
    (own,) = (node for node in get(a, "/v1/cluster")["nodes"] if node["name"] == "a")
    assert [(each["name"], each["memory_bytes"]) for each in own["devices"]] == [("cpu", 700 << 20)]
    assert a.http.get("/v1/cluster", headers={"Authorization": "Bearer x"}).status_code == 401
    allowed = a.http.get("/v1/models", headers={"Origin": samples.ORIGIN})
    assert allowed.headers["access-control-allow-origin"] == samples.ORIGIN
    assert json.loads(a.log().splitlines()[0])["level"]


def test_the_measured_speeds_are_used(nodes, root):
    kept = [read(path) for path in (root / "cache").glob("speed-*.json")]
    assert kept and all(each == nodes.speed for each in kept), "The device was measured again."
    todays = read(max(nodes.cache.glob("speed-*.json"), key=lambda path: path.stat().st_mtime))
    assert leaves(nodes.speed).keys() <= leaves(todays).keys()


def test_the_stores_are_whole_and_needed_no_repair(nodes, stored, expected):
    listed = {model["name"]: model for model in get(nodes.a, "/v1/cluster/models")["models"]}
    for model in expected["models"]:
        # Members copy tensors from each other, and the first to report a model gives its time.
        varying = ("held_bytes", "added_at")
        assert_within({k: v for k, v in model.items() if k not in varying}, listed[model["name"]])
    for node in (nodes.a, nodes.b):
        files = [p for p in (stored / node.name / "models").rglob("*") if p.is_file()]
        assert len(files) > 20
        for path in files:
            opened = node.home / path.relative_to(stored / node.name)
            assert opened.read_bytes() == path.read_bytes(), path
        assert not list(node.home.rglob("*.damaged"))
        assert "manifest" not in node.log()


def test_the_loaded_models_come_back_and_answer(nodes, expected):
    cluster = get(nodes.a, "/v1/cluster")
    assert samples.placed(cluster) == expected["placed"]
    (split,) = (each for each in cluster["placements"] if each["model"] == "sample/split")
    assert [(s["node"], s["layers"]) for s in split["stages"]] == [("b", [0, 1]), ("a", [1, 2])]
    for model in {each["model"] for each in expected["placed"]}:
        chat(nodes.b, model)


def test_a_failed_job_is_still_shown_as_it_was(nodes, root):
    jobs = [read(path)["data"]["view"] for path in (root / "a" / "jobs").glob("*.json")]
    (failed,) = (job for job in jobs if job["state"] == "failed")
    assert_within(failed, get(nodes.a, f"/v1/jobs/{failed['id']}"))


def assert_went_on(name, job, root, stored, expected):
    """It ends as it does under the release, which takes every setting and the optimiser's state."""
    out, before, step = root / "out" / name, stored / "out" / name, expected["steps"][name]
    assert job["state"] == "done", job
    assert 0 < step < job["status"]["step"] == job["status"]["steps"]
    assert_within(expected["jobs"][name], samples.outcome(out, job), rel=1e-3, abs=1e-4)
    # A job that began again would end the same, but would say nothing of that step.
    assert any(note.endswith(f" {step}.") for note in job["status"]["notes"]), job["status"]
    old, new = (read(samples.last_checkpoint(each) / "record.json") for each in (before, out))
    if "history" in old:
        for part in ("settings", "own", "shapes", "task", "first"):
            assert_within(old["history"][part], new["history"][part])
        old, new = old["history"] | old["state"], new["history"] | new["state"]
    else:
        settings = root / "out" / name / "checkpoints" / "settings.json"
        text = (before / "checkpoints" / "settings.json").read_text("utf-8")
        assert_within(json.loads(text.replace(str(stored), str(root))), read(settings))
    assert old.keys() <= new.keys()


def test_a_paused_job_resumes_with_its_node(nodes, root, stored, expected):
    job = samples.job_in(nodes.a, root / "out" / "weights")
    assert_went_on("weights", job, root, stored, expected)
    old, new = (read(home / "jobs" / f"{job['id']}.json") for home in (root / "a", nodes.a.home))
    assert old["data"]["view"]["ended_at"] is None
    assert_within(old["data"]["spec"], new["data"]["spec"])


@pytest.mark.parametrize("name", samples.RESUMED)
def test_a_half_finished_job_resumes(name, resumed, root, stored, expected):
    assert_went_on(name, resumed[1][name], root, stored, expected)


def test_the_chats_and_their_settings_show(nodes, stored):
    storage = read(stored / "browser.json")
    turns = [json.loads(text) for key, text in storage.items() if key.startswith("potluck.turn.")]
    turns.sort(key=lambda turn: turn["at"])
    with chromium() as browser:
        visitor = Visitor(browser)
        page = visitor.open(nodes.b, "#chat")
        page.evaluate("records => { Object.assign(localStorage, records) }", storage)
        page.reload()
        expect(button(page, "Use the light theme")).to_be_visible()
        expect(page.locator(".history li")).to_have_text(["Who brings bread?", "Soup?"])
        with page.expect_download() as download:
            button(page, "Export").click()
        exported = [turn for each in read(download.value.path())["chats"] for turn in each["turns"]]
        assert_within(turns, sorted(exported, key=lambda turn: turn["at"]))
        button(page, "Soup?").click()
        expect(page.locator(".question")).to_have_text(["Soup?", "And crème brûlée?"])
        expect(page.locator(".turn footer").first).to_contain_text("6 tokens")
        page.get_by_label("Message").fill("More?")
        with page.expect_request("**/chat/completions") as request:
            button(page, "Send").click()
        body = request.value.post_data_json
        expect(page.locator(".turn footer").nth(2)).to_contain_text("tokens")
        visitor.leave()
    settings = {"model": "sample/split", "temperature": 0.25, "top_p": 0.5, "max_tokens": 6}
    assert_within(settings, body)
    earlier = [turn[part] for turn in turns[:2] for part in ("question", "answer")]
    assert [each["content"] for each in body["messages"]] == ["Be brief.", *earlier, "More?"]


def test_the_routes_are_kept(release, nodes):
    facts.assert_kept(release, "routes", served.routes(nodes.a))


def test_the_metrics_are_kept(release, nodes):
    facts.assert_kept(release, "metrics", served.metrics(nodes.b))


def test_the_variables_are_kept(release, nodes, root):
    facts.assert_kept(release, "variables", served.variables(nodes.b, root))


def test_the_results_of_jobs_keep_their_shapes(release, resumed):
    facts.assert_kept(release, "job_outputs", served.job_outputs(resumed[0]))


def test_every_load_option_and_context_is_written_back(nodes, stored):
    """A load makes a node write what it holds in memory, where a lost option shows."""
    chat(nodes.a, "sample/adapter")
    placements = get(nodes.a, "/v1/cluster")["placements"]
    assert [each["context"] for each in placements if each["model"] == "sample/adapter"] == [96]

    def orders(home):
        return {each["model"]["name"]: each for each in read(home / "orders.json")["data"]}

    samples.until(lambda: orders(nodes.a.home)["sample/adapter"]["wanted"])
    old = orders(stored / "a")
    assert not old.pop("sample/adapter")["wanted"]
    assert_within(old, orders(nodes.a.home))
    assert_within(read(stored / "a" / "contexts.json"), read(nodes.a.home / "contexts.json"))


def test_json_outputs_keep_their_shapes_and_a_new_secret_keeps_the_identity(
    release, nodes, root, stored
):
    facts.assert_kept(release, "outputs", served.outputs(nodes, root))
    old, new = (read(home / "identity.json") for home in (stored / "a", nodes.a.home))
    assert_within({key: old[key] for key in ("node_id", "key", "invited")}, new)
    assert new["previous_secrets"] == [old["secret"], *old["previous_secrets"]]
