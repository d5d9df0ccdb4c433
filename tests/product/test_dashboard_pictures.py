"""Pictures in the chat: how they get in, what is sent, and what the browser keeps."""

import base64
import io
import json

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from potluck.core import pictures
from tests.product.browsing import button
from tests.product.test_dashboard import send

_ANSWER = 'data: {"choices":[{"delta":{"content":"Seen."}}]}\n\ndata: [DONE]\n\n'
_TRANSFER = """([bytes, kind]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], "dropped.png", { type: "image/png" }));
    const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
    const event = new (kind === "drop" ? DragEvent : ClipboardEvent)(kind, options);
    return document.getElementById("message").dispatchEvent(event);
}"""
_KEPT = """() => new Promise((resolve) => {
    indexedDB.open("potluck.pictures").onsuccess = ({ target }) => {
        const counting = target.result.transaction("pictures").objectStore("pictures").count();
        counting.onsuccess = () => resolve(counting.result);
    };
})"""


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def choose(page, content, name="a.png", kind="image/png", times=1):
    with page.expect_file_chooser() as chooser:
        button(page, "Add pictures").click()
    chooser.value.set_files([{"name": name, "mimeType": kind, "buffer": content}] * times)


def bodies(visitor):
    return [r.post_data_json for r in visitor.requests if r.url.endswith("/chat/completions")]


def files_in(message):
    urls = [part["image_url"]["url"] for part in message["content"] if "image_url" in part]
    return [base64.b64decode(url.partition(",")[2]) for url in urls]


@pytest.fixture
def page(visitor, split):
    """The answers are canned, and `split.model` is said to see pictures."""
    listed = split.node.http.get("/v1/cluster/models").json()
    for each in listed["models"]:
        each["sees_pictures"] = each["name"] == split.model
    visitor.context.route("**/cluster/models", lambda route: route.fulfill(json=listed))
    visitor.context.route("**/chat/completions", lambda route: route.fulfill(body=_ANSWER))
    page = visitor.open(split.node, "#chat")
    page.get_by_label("Model", exact=True).select_option(split.model)
    return page


def test_pictures_are_added_sent_kept_and_deleted_with_their_chat(visitor, page, split):
    exif = Image.Exif()
    exif[0x0112] = 6  # The camera was held upright.
    noise = np.random.default_rng(0).integers(0, 256, (1200, 2400, 3), np.uint8)
    photo = encoded(Image.fromarray(noise), "JPEG", quality=100, exif=exif)
    assert len(photo) > 5 << 20  # Local storage would refuse it.
    choose(page, photo, "photo.jpg", "image/jpeg")
    for kind, colour in (("paste", "red"), ("drop", "blue"), ("paste", (0, 0, 0, 0))):
        file = encoded(Image.new("RGBA", (40, 30), colour))
        assert not page.evaluate(_TRANSFER, [list(file), kind])  # The browser doesn't open it.
    expect(page.locator(".composer img")).to_have_count(4)
    button(page, "Remove picture 2").click()
    page.reload()
    expect(page.locator(".composer img")).to_have_count(3)
    button(page, "Send").click()
    expect(page.locator(".answer")).to_have_text("Seen.")
    expect(page.locator(".composer img")).to_have_count(0)

    sent = files_in(bodies(visitor)[0]["messages"][0])
    upright, blue, clear = map(pictures.decode, sent)
    assert len(sent[0]) <= 1 << 20 and upright.height == 2 * upright.width
    assert (blue.getpixel((0, 0)), clear.getpixel((0, 0))) == ((0, 0, 255), (255, 255, 255))
    assert page.evaluate("JSON.stringify(localStorage).length") < 2000

    page.reload()
    expect(page.locator(".turn img").last).to_have_js_property("naturalWidth", 40)
    button(page, "Retry").click()
    expect(button(page, "Retry")).to_be_visible()
    send(page, "And?")
    expect(page.locator(".answer")).to_have_text(["Seen."] * 2)
    assert [files_in(body["messages"][0]) for body in bodies(visitor)[1:]] == [sent, sent]
    with page.expect_download() as download:
        button(page, "Export").click()
    export = json.loads(download.value.path().read_text(encoding="utf-8"))
    urls = [export["pictures"][id] for id in export["chats"][0]["turns"][0]["pictures"]]
    assert [base64.b64decode(url.partition(",")[2]) for url in urls] == sent

    page.get_by_label("Model", exact=True).select_option(split.tiny)
    send(page, "Without eyes?")
    expect(page.locator(".answer")).to_have_text(["Seen."] * 3)
    assert bodies(visitor)[-1]["messages"][0]["content"].count("left out") == 3

    assert page.evaluate(_KEPT) == 3
    button(page, "Delete the chat Picture").click()
    button(page, "Delete").click()
    expect(page.locator(".turn")).to_have_count(0)
    assert page.evaluate(_KEPT) == 0


def test_a_bad_file_too_many_and_a_full_disk_lose_no_chat(visitor, page, split):
    choose(page, b"Not a picture.", "notes.png")
    expect(page.get_by_role("alert")).to_contain_text("notes.png isn't a picture")
    page.evaluate(
        "() => { IDBObjectStore.prototype.put = function () { this.transaction.abort() } }"
    )
    choose(page, encoded(Image.new("RGB", (8, 8))), times=9)
    expect(page.get_by_role("alert")).to_contain_text(
        ["won't store 8 pictures", "takes 8 pictures"]
    )
    page.get_by_label("Model", exact=True).select_option(split.tiny)
    expect(page.get_by_role("status")).to_contain_text("can't see pictures")
    page.get_by_label("Model", exact=True).select_option(split.model)
    send(page, "What are these?")
    expect(page.locator(".turn footer")).to_contain_text("first after")
    expect(button(page, "Retry")).to_be_visible()
    assert len(files_in(bodies(visitor)[0]["messages"][0])) == 8

    other = visitor.open(split.node, "#chat")
    expect(other.locator(".answer")).to_have_text("Seen.")
    expect(other.get_by_text("Picture not kept")).to_have_count(8)


def test_a_request_is_truncated_and_has_only_the_sampling_that_was_set(visitor, page):
    def sampling_after(question, turns):
        send(page, question)
        expect(button(page, "Retry")).to_have_count(turns)
        body = bodies(visitor)[-1]
        assert body["truncation"] == "auto"
        return {name: body[name] for name in ("temperature", "top_p", "max_tokens") if name in body}

    assert sampling_after("One", 1) == {}
    button(page, "Chat settings").click()
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Top p").fill("0.5")
    button(page, "Reset").last.click()
    page.keyboard.press("Escape")
    assert sampling_after("Two", 2) == {"temperature": 0}
