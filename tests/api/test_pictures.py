"""Pictures reach the node as marks in the text and as files, from every dialect."""

import base64
import io
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest
from PIL import Image

from potluck.api import bodies, pictures
from potluck.api.openai import responses_request
from potluck.core.pictures import MAX_BYTES, mark
from potluck.core.units import MIB
from tests.api.scripted import serving


def picture(colour, form="PNG"):
    Image.new("RGB", (8, 8), colour).save(file := io.BytesIO(), form)
    return file.getvalue()


RED, GREEN, BLUE = picture("red"), picture("green", "JPEG"), picture("blue", "WEBP")


def encoded(file):
    return base64.b64encode(file).decode()


def url(file):
    return f"data:image/png;base64,{encoded(file)}"


def text(words):
    return {"type": "text", "text": words}


def link(address):
    return {"type": "image_url", "image_url": {"url": address, "detail": "low"}}


def input_image(file):
    return {"type": "input_image", "image_url": url(file), "detail": "auto"}


def user(*content):
    return [{"role": "user", "content": list(content)}]


def chat(node, *content):
    return node.openai.chat.completions.create(model="m/m", messages=user(*content))


def contents(node):
    return [message.content for message in node.last.messages]


def test_openais_pictures_keep_their_places_and_each_file_comes_once(node):
    wrapped = "data:;base64," + base64.encodebytes(RED).decode().rstrip("=\n")
    bare = {"type": "image_url", "image_url": wrapped}
    chat(node, text("A"), link(url(RED)), text("B"), text("C"), link(url(GREEN)), bare)
    assert contents(node) == [f"A{mark(RED)}B\nC{mark(GREEN)}{mark(RED)}"]
    assert node.last.pictures == (RED, GREEN)


def test_responses_keep_pictures_from_tools_and_from_earlier_turns(node):
    create = node.openai.responses.create
    first = create(model="m/m", input=user(input_image(RED), text("What?")))
    output = [input_image(BLUE), input_image(RED)]
    result = {"type": "function_call_output", "call_id": "1", "output": output}
    second = create(model="m/m", input=[result], previous_response_id=first.id)
    node.openai.responses.delete(first.id)
    create(model="m/m", input="And?", previous_response_id=second.id)
    assert contents(node)[::2] == [f"{mark(RED)}What?", mark(BLUE) + mark(RED), "And?"]
    assert node.last.pictures == (BLUE, RED)
    create(model="m/m", input=mark(RED))
    assert node.last.pictures == ()


def test_a_stored_picture_counts_once_for_its_conversation(node, monkeypatch):
    monkeypatch.setattr(responses_request, "MAX_BYTES", 150_000)
    create, large = node.openai.responses.create, user(input_image(RED + bytes(100_000)))
    first = last = create(model="m/m", input=large)
    for _ in range(3):
        last = create(model="m/m", input="And?", previous_response_id=last.id)
    assert node.openai.responses.retrieve(first.id)
    other = create(model="m/m", input=large)
    assert node.openai.responses.retrieve(other.id)
    with pytest.raises(openai.NotFoundError):
        node.openai.responses.retrieve(last.id)


def test_anthropics_pictures_are_read_in_results_and_when_counting(node):
    def image(file):
        source = {"type": "base64", "media_type": "image/png", "data": encoded(file)}
        return {"type": "image", "source": source}

    result = {"type": "tool_result", "tool_use_id": "1", "content": [text("Shot:"), image(BLUE)]}
    request = {"model": "m/m", "messages": user(result, image(RED), text("A"), text("B"))}
    node.anthropic.messages.create(max_tokens=9, **request)
    node.anthropic.messages.count_tokens(**request)
    assert [request.pictures for request in node.requests] == [(BLUE, RED)] * 2
    assert contents(node) == [f"Shot:{mark(BLUE)}", f"{mark(RED)}A\n\nB"]


def test_ollamas_pictures_go_before_the_text(node):
    node.ollama.chat("m/m", [{"role": "user", "content": "What?", "images": [RED, GREEN]}])
    node.ollama.generate("m/m", "What?", images=[RED, GREEN])
    assert len(node.requests) == 2
    for request in node.requests:
        assert request.messages[0].content == f"{mark(RED)}{mark(GREEN)}What?"
        assert request.pictures == (RED, GREEN)


def test_the_largest_picture_passes_but_as_much_text_does_not(node):
    largest = RED.ljust(MAX_BYTES, b"\1")
    chat(node, link("data:;base64," + base64.encodebytes(largest).decode()))
    assert node.last.pictures == (largest,)
    with pytest.raises(openai.BadRequestError, match="may have 20 MiB"):
        chat(node, link(url(largest + b"\1")))
    with pytest.raises(openai.APIStatusError, match=r"413.*over 16 MiB"):
        chat(node, link(url(RED)), text("a" * 17 * MIB))


@pytest.mark.parametrize(
    ("urls", "named"),
    [
        ([url(picture("red", "GIF"))], "PNG, JPEG or WebP"),
        ([url(b"")], "PNG, JPEG or WebP"),
        (["data:image/png;base64,é!"], "valid base64"),
        (["data:image/png,AAAA"], "valid base64"),
        ([url(RED)] * 65, "64 pictures"),
    ],
    ids=range(5),
)
def test_a_bad_picture_is_refused(node, urls, named):
    with pytest.raises(openai.BadRequestError, match=named):
        chat(node, *map(link, urls))
    assert not node.requests


def test_the_limit_on_all_pictures_covers_earlier_turns(node, monkeypatch):
    monkeypatch.setattr("potluck.core.pictures.MAX_TOTAL_BYTES", len(RED) + len(GREEN) - 1)
    with pytest.raises(openai.BadRequestError, match="in all"):
        chat(node, link(url(RED)), link(url(GREEN)))
    create = node.openai.responses.create
    first = create(model="m/m", input=user(input_image(RED)))
    with pytest.raises(openai.BadRequestError, match="in all"):
        create(model="m/m", input=user(input_image(GREEN)), previous_response_id=first.id)
    create(
        model="m/m",
        input=user(input_image(GREEN)),
        previous_response_id=first.id,
        truncation="auto",
    )
    assert node.last.pictures == (GREEN,)
    create(model="m/m", input=user(input_image(GREEN), input_image(RED)), truncation="auto")
    assert node.last.pictures == (RED,)


def test_a_chat_that_may_be_truncated_loses_its_oldest_pictures(node):
    turns = [{"role": "user", "content": "Hi", "images": [file]} for file in (RED, *[BLUE] * 64)]
    node.ollama.chat("m/m", turns)
    assert contents(node) == ["Hi", *[f"{mark(BLUE)}Hi"] * 64] and node.last.pictures == (BLUE,)


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        name = self.path[1:]
        target = str(int(name) - 1) if name.isdigit() and name != "0" else None
        target = f"ftp://127.0.0.1:{self.server.server_port}/0" if name == "ftp" else target
        self.send_response(302 if target else 404 if name == "missing" else 200)
        if target:
            self.send_header("location", target)
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(RED)
            while name == "endless":
                self.wfile.write(bytes(MIB))
            if name == "stalled":
                self.rfile.read(1)

    def log_message(self, *_):
        pass


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        server.paths, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def fetching():
    with serving(allow_picture_urls=True) as node:
        yield node


def test_a_url_is_fetched_only_if_the_owner_allows_it(node, fetching, site):
    with pytest.raises(openai.BadRequestError, match="--allow-picture-urls"):
        chat(node, link(f"{site.url}/0"))
    assert not site.paths
    image = {"type": "image", "source": {"type": "url", "url": f"{site.url}/3"}}
    fetching.anthropic.messages.create(model="m/m", max_tokens=9, messages=user(image, image))
    assert contents(fetching) == [mark(RED) * 2] and fetching.last.pictures == (RED,)
    assert site.paths == ["/3", "/2", "/1", "/0"]


@pytest.mark.parametrize(
    ("path", "named"),
    [
        ("4", "more than 3 times"),
        ("ftp", "http or https"),
        ("missing", "answered 404"),
        ("endless", "may have 20 MiB"),
        ("\0", "couldn't be fetched"),
    ],
    ids=range(5),
)
def test_a_fetch_that_fails_names_the_cause(fetching, site, path, named):
    with pytest.raises(openai.BadRequestError, match=named.replace("'", r"\\?'")):
        chat(fetching, link(f"{site.url}/{path}"))


def test_a_fetch_reads_no_file_and_is_limited_in_time_and_memory(
    fetching, site, tmp_path, monkeypatch
):
    (tmp_path / "red.png").write_bytes(RED)
    with pytest.raises(openai.BadRequestError, match="http or https"):
        chat(fetching, link((tmp_path / "red.png").as_uri()))
    monkeypatch.setattr(bodies, "MAX_HELD_BYTES", MIB)
    with pytest.raises(openai.RateLimitError):
        chat(fetching, link(f"{site.url}/endless"))
    monkeypatch.setattr(pictures, "FETCH_S", 0.5)
    with pytest.raises(openai.BadRequestError, match="to arrive"):
        chat(fetching, link(f"{site.url}/stalled"))
