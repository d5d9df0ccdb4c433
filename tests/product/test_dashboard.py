import json
import re
from types import SimpleNamespace

import httpx
import msgspec
import pytest
from playwright.sync_api import expect

from potluck.core import views
from potluck.core.timing import Activity
from potluck.ggml import library_folder
from potluck.mesh.identity import Invitation
from potluck.models.catalogue import CATALOGUE
from potluck.models.names import canonical_name
from potluck.node.home import Home
from tests.product.asking import eventually, load, placements
from tests.product.browsing import button, scrolls_sideways
from tests.support.hub import StandInHub
from tests.support.nodes import Nodes, cap_with
from tests.support.ollama import StandInRegistry, add_to_ollama
from tests.support.random_models import random_model

KEY = "sésame-0123456789abcdef"
ODD = "<img><b>&amp;"  # A node's name.
HUB_MODEL = "example/tiny"
WIDE, OTHER = "example/wide", "example/other"
PHONE = {"width": 360, "height": 740}
MARKDOWN = """# Title
Some **bold** & `<code>`, <script>alert(1)</script> <img src=x onerror=alert(1)>

[bad](javascript:alert(1)) [near](/v1/cluster) [good](https://example.org/a)
![cat](https://example.org/cat.png)

| a | b |
|---|--:|
| 1 | 2 |

```python
print("<b>")
```
"""


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Two nodes, one with a key, and a hub with a few models. A test leaves nothing loaded."""
    folder = tmp_path_factory.mktemp("dashboard")
    (folder / "repo").mkdir()
    random_model(folder / "repo" / "tiny-F32.gguf", layers=6)
    (folder / "wide").mkdir()
    # Its cache takes 1 GiB at 4,096 tokens, which is more than the two nodes have.
    sizes = {"layers": 8, "width": 32, "heads": 32, "kv_heads": 32, "head_size": 256}
    random_model(folder / "wide" / "wide-F16.gguf", quant="F16", **sizes)
    random_model(folder / "wide" / "wide-Q8_0.gguf", quant="Q8_0")
    random_model(folder / "llama.gguf", seed=1)
    add_to_ollama(folder / "ollama", "library/llama3.2/3b", model=folder / "llama.gguf")
    registry = StandInRegistry(folder / "ollama")
    with StandInHub() as hub, registry, Nodes(folder / "nodes") as nodes:
        hub.publish(WIDE, folder / "wide")
        hub.publish(OTHER, folder / "wide")
        hub.publish(HUB_MODEL, folder / "repo")
        env = hub.environment(folder / "no-cache") | {"POTLUCK_OLLAMA_REGISTRY": registry.url}
        a = nodes.start("a", memory=cap_with(400), env=env)
        keyed = nodes.start(ODD, memory=cap_with(400), env=env | {"POTLUCK_API_KEY": KEY})
        keyed.http.headers = httpx.Headers({"Authorization": f"Bearer {KEY}".encode()})
        nodes.wait_ready()
        yield SimpleNamespace(nodes=nodes, hub=hub, a=a, keyed=keyed)


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def answer_briefly(page, model, tokens):
    page.get_by_label("Model", exact=True).select_option(model)
    button(page, "Chat settings").click()
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Longest answer").fill(str(tokens))
    page.keyboard.press("Escape")


def go_on_and_on(route):
    body = route.request.post_data_json | {"ignore_eos": True, "max_tokens": None}
    route.continue_(post_data=body)


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def test_the_catalogue_has_only_names_and_architectures_that_libllama_knows():
    assert all(canonical_name(model.name) == model.name for model in CATALOGUE)
    binary = next(library_folder().glob("*llama.*")).read_bytes()  # Its C API doesn't list them.
    assert [m.name for m in CATALOGUE if f"{m.architecture}\0".encode() not in binary] == []
    assert sorted(CATALOGUE, key=lambda model: model.rough_bytes) == list(CATALOGUE)


def test_the_page_is_locked_down_and_serves_only_its_own_files(split):
    http = split.node.http
    page = http.get("/")
    policy = page.headers["content-security-policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
    assert "unsafe" not in policy and "; img-src 'self' blob:; connect-src 'self';" in policy
    assert http.head("/").status_code == 200
    assert http.get("/", headers={"If-None-Match": page.headers["etag"]}).status_code == 304
    assert http.get("/dashboard/%2e%2e/sign-in.html").status_code == 404


def test_the_invitation_goes_only_to_this_machine_and_with_a_key_only_to_the_owner(pair):
    def ask(headers):
        return pair.a.http.post("/v1/cluster/invitation", headers=headers)

    given = ask({})
    assert given.headers["cache-control"] == "no-store"
    assert Invitation.parse(given.json()["command"].split()[-1]).secret == pair.nodes.secret
    assert pair.a.http.get("/v1/cluster/invitation").status_code == 405
    for header, value in {
        "X-Forwarded-For": "127.0.0.1",
        "Forwarded": "for=127.0.0.1",
        "Host": "potluck.example",
        "Origin": "http://localhost:1",
    }.items():
        assert ask({header: value}).status_code == 403, header
    assert pair.keyed.http.post("/v1/cluster/invitation").status_code == 403
    proof = Home.at(pair.keyed.home).owner_headers(pair.keyed.url)
    assert pair.keyed.http.post("/v1/cluster/invitation", headers=proof).status_code == 200


def test_a_chat_streams_stops_and_is_shared_between_tabs(visitor, split):
    page = visitor.open(split.node, "#chat")
    answer_briefly(page, split.model, 8)
    send(page, "What is the capital of France?")
    expect(page.locator(".answer")).to_contain_text("Paris")
    expect(page.locator(".turn footer")).to_contain_text(re.compile(r"\d tokens/s · \d tokens"))

    other = visitor.open(split.node, "#chat")
    other.route("**/chat/completions", go_on_and_on)
    send(other, "Tell me a story.")
    expect(other.locator(".answer").nth(1)).to_contain_text(re.compile(r"\w+ \w+"))
    page.get_by_role("link", name="Cluster").click()
    card = page.get_by_role("article", name=split.model)
    expect(card.locator(".ring .loaded")).to_have_count(30)
    expect(card.locator("tbody strong")).to_have_text(["a", "b"])
    expect(card.locator(".timing")).to_contain_text("On links")

    button(other, "Stop").click()
    expect(card).to_contain_text(re.compile("Idle.*On links"))
    page.get_by_role("link", name="Chat", exact=True).click()
    asked = [r.post_data_json for r in visitor.requests if r.url.endswith("/chat/completions")]
    assert [message["role"] for message in asked[1]["messages"]] == ["user", "assistant", "user"]
    expect(page.locator(".turn footer").nth(1)).to_contain_text("stopped")

    button(other, "Delete the chat What is the capital of France?").click()
    button(other, "Delete").click()
    expect(other.locator(".turn")).to_have_count(0)
    assert not other.evaluate("Object.keys(localStorage).filter(key => key.includes('turn'))")


def test_output_stays_text_and_history_survives_a_newer_version_and_a_full_quota(visitor, split):
    # No small model can be relied on to write this, so the answer alone is canned.
    deltas = [{"reasoning_content": "Let me *think*."}, *({"content": c} for c in MARKDOWN)]
    chunks = [json.dumps({"choices": [{"delta": delta}]}) for delta in deltas] + ["[DONE]"]
    body = "".join(f"data: {chunk}\n\n" for chunk in chunks)
    visitor.context.route("**/chat/completions", lambda route: route.fulfill(body=body))
    newer = {"potluck.turn.next": '{"version":2}', "potluck.settings": '{"version":2}'}
    page = visitor.open(split.node, "#chat")
    page.evaluate("records => { Object.assign(localStorage, records) }", newer)
    page.reload()
    expect(page.get_by_text("1 saved answer can't be shown")).to_be_visible()
    answer_briefly(page, split.model, 8)
    send(page, "<i>First</i>")

    answer = page.locator(".answer")
    expect(answer.locator("pre")).to_have_text('print("<b>")')
    expect(answer).to_contain_text("<script>alert(1)</script> <img src=x onerror=alert(1)>")
    expect(answer.locator("h1, strong, td.right")).to_have_text(["Title", "bold", "2"])
    assert page.locator("main").locator("img, script, i").count() == 0
    links = [link.get_attribute("href") for link in answer.locator("a").all()]
    assert links == ["https://example.org/a", "https://example.org/cat.png"]
    expect(page.locator(".reasoning em")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.locator(".reasoning em")).to_have_text("think")
    button(answer, "Copy").click()
    assert page.evaluate("navigator.clipboard.readText()") == 'print("<b>")'

    page.evaluate("""() => {
        for (let size = 1 << 23; size; size >>= 1)
            try { localStorage.filler = (localStorage.filler ?? "") + "x".repeat(size) } catch {}
    }""")
    button(page, "New chat").click()
    send(page, "Second " * 200)
    expect(page.get_by_role("alert")).to_contain_text("storage is full")
    with page.expect_download() as download:
        button(page.get_by_role("alert"), "Export").click()
    chats = json.loads(download.value.path().read_text(encoding="utf-8"))["chats"]
    assert [chat["turns"][0]["answer"] for chat in chats] == [MARKDOWN, MARKDOWN]
    visitor.open(split.node).evaluate("localStorage.removeItem('filler')")
    expect(page.get_by_role("alert")).to_have_count(0)
    page.reload()
    expect(page.locator(".history li")).to_have_count(2)
    assert {key: page.evaluate("key => localStorage[key]", key) for key in newer} == newer


def test_a_model_is_checked_loaded_unloaded_and_deleted(visitor, pair):
    visitor.expects_refusals("/plan$")  # This hub lacks the catalogue's models.
    pair.hub.requests.clear()
    page = visitor.open(pair.a)
    expect(page.get_by_text("No model is loaded")).to_be_visible()
    button(page, "Add a machine").press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("potluck up --join ")
    page.keyboard.press("Escape")
    expect(page.get_by_text("--join")).to_have_count(0)
    expect(button(page, "Add a machine")).to_be_focused()
    assert not pair.hub.requests

    page.get_by_role("link", name="Choose a model").click()
    expect(page.get_by_label(CATALOGUE[0].name)).to_contain_text("was not found")
    expect(page.get_by_label(CATALOGUE[-1].name)).to_contain_text("was not found")
    page.get_by_label("Model name").fill(f"https://huggingface.co/{HUB_MODEL}")
    page.keyboard.press("Enter")
    row = page.get_by_label(HUB_MODEL).first
    expect(row).to_contain_text(re.compile(r"Fits.*tokens/s"))
    button(row, "Load").click()
    expect(row).to_contain_text("Ready")
    page.set_viewport_size(PHONE)
    assert not scrolls_sideways(page)

    button(row, "Unload").click()
    button(page.get_by_role("dialog"), "Unload").click()
    button(row, "Delete").click()
    button(page, "Cancel").click()
    assert not placements(pair.a) and pair.a.http.get("/v1/models").json()["data"]
    button(row, "Delete").click()
    button(page.get_by_role("dialog"), "Delete").click()
    expect(page.get_by_text("None yet.")).to_be_visible()


def look_up(page, name):
    page.get_by_label("Model name").fill(name)
    page.keyboard.press("Enter")
    return page.locator(".look-up + .models .model")


def runs(node, *expected):
    """Waits for these placements, each as (model, context, cache type)."""

    def found():
        ready = (each for each in placements(node) if each["state"] == "ready")
        return [(each["model"], each["context"], each["kv_cache"]) for each in ready]

    eventually(lambda: found() == list(expected))


def test_options_and_each_piece_of_a_plans_advice_load_a_model(visitor, pair):
    visitor.expects_refusals("/(plan|load)$")
    visitor.context.route("**/catalogue", lambda route: route.fulfill(json={"models": []}))
    page = visitor.open(pair.a, "#models")
    dialog, wide, other = page.get_by_role("dialog"), f"{WIDE}:F16", f"{OTHER}:F16"
    expect(look_up(page, f"{WIDE}:Q2_K").locator(".advice button")).to_have_count(2)
    row = look_up(page, wide)
    offered = [re.compile(r"context of [\d,]+$"), re.compile("q._0 cache"), f"Load {WIDE}:Q8_0"]
    expect(row.locator(".advice button")).to_have_text(offered)
    shorter = row.locator(".advice button").first.inner_text()
    page.set_viewport_size(PHONE)
    assert not scrolls_sideways(page)

    small = f"{WIDE}:Q8_0"
    button(row, f"Load {small}").click()
    runs(pair.a, (small, 4096, "f16"))
    loaded = page.get_by_label(small, exact=True)
    button(loaded, "Load options").click()
    dialog.get_by_label("Context").first.fill("512")
    dialog.get_by_label("Replicas").fill("3")
    button(dialog, "Load").click()
    button(loaded.get_by_role("alert"), "Load with 2 replicas").click()
    runs(pair.a, *[(small, 512, "f16")] * 2)
    pair.a.http.post("/v1/cluster/unload", json={"model": small}).raise_for_status()

    button(row, shorter).click()
    runs(pair.a, (wide, int(re.sub(r"\D", "", shorter)), "f16"))

    row = look_up(page, other)
    button(row, "Load options").click()
    dialog.get_by_label("Context").first.fill("1.5")
    expect(dialog.get_by_role("alert")).to_contain_text("whole number")
    expect(button(dialog, "Load")).to_be_disabled()
    dialog.get_by_label("Context").first.fill("2,048")
    dialog.get_by_label("Cache type").select_option("q8_0")
    expect(dialog).to_contain_text("At a context of 2048")
    button(dialog, "Unload wide:F16, then load").click()
    runs(pair.a, (other, 2048, "q8_0"))

    button(row, "Load options").click()
    expect(dialog.get_by_label("Context").first).to_have_value("2048")
    page.keyboard.press("Escape")
    pair.a.http.post("/v1/cluster/unload", json={"model": other}).raise_for_status()
    for name in (wide, other, small):
        pair.a.http.post("/v1/cluster/remove", json={"model": name}).raise_for_status()


def test_an_ollama_name_loads_and_its_alias_gets_a_longer_context_in_one_click(visitor, pair):
    visitor.expects_refusals("/chat/completions$")
    visitor.context.route("**/catalogue", lambda route: route.fulfill(json={"models": []}))
    page, name = visitor.open(pair.a, "#models"), "llama3.2:3b"
    row = look_up(page, name)
    button(row, "Load options").click()
    page.get_by_label("Context").first.fill("256")
    page.keyboard.press("Enter")
    expect(row).to_contain_text(re.compile("Ready.*256-token context"))
    pair.a.http.post("/v1/cluster/alias", json={"name": "cook", "model": name}).raise_for_status()
    expect(row).to_contain_text("Also called cook")

    button(row, "Chat").click()
    expect(page.get_by_role("option").filter(has_not_text="not loaded")).to_have_text(
        [name, "cook"]
    )
    answer_briefly(page, "cook", 2)
    send(page, "x" * 400)
    button(page.get_by_role("alert"), "Load with a context of 1,024").click()
    expect(page.locator(".turn footer")).to_contain_text(re.compile("cook.*2 tokens"))
    expect(page.get_by_role("alert")).to_have_count(0)
    runs(pair.a, (name, 1024, "f16"))
    for route, model in (("unalias", "cook"), ("unload", name), ("remove", name)):
        pair.a.http.post(f"/v1/cluster/{route}", json={"model": model}).raise_for_status()


def test_the_catalogue_leaves_a_hub_alone_that_is_out_of_reach(visitor, pair):
    visitor.expects_refusals("/plan$")
    down = {"error": {"code": "unavailable", "message": "Can't download from the hub."}}
    visitor.context.route("**/plan", lambda route: route.fulfill(status=503, json=down))
    page = visitor.open(pair.a, "#models")
    expect(page.get_by_role("status")).to_contain_text("Can't download from the hub.")
    expect(page.get_by_label(CATALOGUE[0].name)).to_contain_text("Not checked")
    visitor.context.unroute("**/plan")
    button(page, "Try again").click()
    expect(page.get_by_label(CATALOGUE[0].name)).to_contain_text("was not found")


def test_signing_in_and_out(visitor, pair):
    visitor.expects_refusals(pair.keyed.url)
    page = visitor.open(pair.keyed)
    assert visitor.requests[0].response().status == 401
    sign_in(page, "wrong")
    expect(page.get_by_role("alert")).to_contain_text("isn't this node's key")
    sign_in(page, KEY)
    expect(page.locator(".machine h3")).to_have_text([ODD, "a"])
    assert page.evaluate("document.cookie + JSON.stringify(localStorage)") == "{}"
    page.route("**/session", lambda route: route.abort(), times=1)
    button(page, "Sign out").click()
    expect(page.get_by_role("dialog")).to_contain_text("You are still signed in")
    page.keyboard.press("Escape")
    button(page, "Sign out").click()
    expect(page.get_by_label("API key")).to_be_visible()


def test_a_lost_node_and_the_recovery_show_as_they_happen(visitor, pair):
    visitor.expects_refusals(".")
    load(pair.a, HUB_MODEL, split=["a", ODD])
    own, other = visitor.open(pair.a), visitor.open(pair.keyed)
    sign_in(other, KEY)
    for page in (own, other):
        expect(page.locator(".ring .label strong")).to_have_text(["a", ODD])

    pair.a.kill()
    expect(own.get_by_role("alert")).to_contain_text("a has stopped answering")
    expect(other.locator(".machine.gone h3")).to_have_text("a")
    expect(other.locator(".ring .label strong")).to_have_text([ODD])
    expect(other.locator(".ring .loaded")).to_have_count(6)
    expect(other.get_by_role("log").locator(".bad").first).to_be_visible()

    pair.a.restart()
    expect(other.locator(".machine.gone")).to_have_count(0)
    expect(own.locator(".banner")).to_have_count(0)
    pair.nodes.wait_ready()
    pair.a.http.post("/v1/cluster/unload", json={"model": HUB_MODEL}).raise_for_status()


def crowd(count):
    """A cluster too large to start here: long names, two replicas, a move and a spare machine."""
    names = [f"the-workstation-under-the-stairs-that-nobody-uses-{n}" for n in range(count)]
    device = views.DeviceView("CUDA0", "A very long description " * 4, "CUDA0", 8 << 30, 5 << 30)

    def replica(members, state="ready"):
        stages = tuple(
            views.StageView(name, "CUDA0", (6 * n, 6 * n + 6), 5 << 30, False, None, "ready")
            for n, name in enumerate(members)
        )
        activity = Activity(tokens_per_s=12.5, stages_s=(0.004,) * len(members), links_s=0.02)
        plan = (stages, 8192, "f16", views.Prediction(2, 12))
        model = "example/" + "A-Model-With-A-Long-Name-" * 4
        return views.PlacementView(*plan, members[0], model, state, None, True, None, 1, activity)

    return views.ClusterView(
        names[0],
        (),
        tuple(views.NodeView(name, name, (device,)) for name in names),
        tuple(views.LinkView(a, b, 1.5, 1e8) for a in names for b in names if a != b),
        (replica(names[:3]), replica(names[3:-1]), replica(names[1:3], "loading")),
        (),
        stuck={"example/large": "It needs 4.0 GiB more."},
    )


def test_sixteen_long_names_fit_any_screen_in_either_theme(visitor, split):
    body = msgspec.json.encode(crowd(16))
    visitor.context.route("**/v1/cluster", lambda route: route.fulfill(body=body))
    page = visitor.open(split.node)
    expect(page.locator(".machine")).to_have_count(16)
    for text in ("Replica 2 of 2", "Unused", "It needs 4.0 GiB more."):
        expect(page.get_by_text(text)).to_be_visible()
    expect(page.get_by_text("Replica")).to_have_count(2)
    for size in (page.viewport_size, {"width": 800, "height": 600}, PHONE):
        page.set_viewport_size(size)
        assert not scrolls_sideways(page)

    expect(page.locator(".token").first).to_have_css("animation-name", "round-trip")
    page.emulate_media(reduced_motion="reduce", color_scheme="dark")
    expect(page.locator(".token").first).to_have_css("animation-name", "none")
    expect(page.locator("body")).to_have_css("background-color", "rgb(20, 19, 18)")
    button(page, "Use the light theme").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(246, 243, 238)")


def test_a_machine_is_paused_and_resumed_from_its_card(pair, visitor):
    page = visitor.open(pair.a, "#cluster")
    button(page, f"Pause {ODD}").click()
    page.get_by_label("How long").select_option(label="For 3 hours")
    button(page.get_by_role("dialog"), "Pause").click()
    expect(page.get_by_text(f"{ODD} was paused from a until")).to_be_visible()
    expect(button(page, f"Pause {ODD}")).to_have_count(0)
    nodes = pair.keyed.http.get("/v1/cluster").json()["nodes"]
    assert [bool(node["paused"] and node["devices"][0]["pause"]["until"]) for node in nodes] == [
        True,
        False,
    ]
    button(page, f"Resume {ODD}").click()
    expect(button(page, f"Pause {ODD}")).to_be_enabled()
