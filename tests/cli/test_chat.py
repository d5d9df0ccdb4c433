"""The chat's commands, by the requests that they lead to."""

import base64
import codecs
import io
import json
from types import SimpleNamespace

import pytest
from PIL import Image

from potluck.cli.chat import Chat
from potluck.client.options import chat_body
from potluck.core import pictures
from potluck.core.errors import InvalidRequestError, PotluckError, UnavailableError


def picture(shade, kind="png"):
    """A file, and the part of a request that carries it."""
    Image.new("L", (4, 4), shade).save(file := io.BytesIO(), kind)
    url = f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
    return file.getvalue(), {"type": "image_url", "image_url": {"url": url}}


def text(words):
    return {"type": "text", "text": words}


class Talk:
    """A chat whose answers are "A1", "A2" and so on, unless `failure` is set."""

    def __init__(self):
        self.bodies, self.failure = [], None
        self.chat = Chat(self._prepare, "first", "", {"temperature": None})

    def _prepare(self, model):
        def ask(messages, options, on_text):
            self.bodies.append(chat_body(model, messages, None, options))
            on_text("Half")
            if failure := self.failure:
                self.failure = None
                raise failure
            return SimpleNamespace(text=f"A{len(self.bodies)}", reasoning="")

        if model == "missing":
            raise InvalidRequestError("There is no such model.")
        return ask

    def __call__(self, *lines):
        for line in lines:
            self.chat.enter(line)
        return self.bodies and [message["content"] for message in self.bodies[-1]["messages"]]


@pytest.fixture
def talk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Talk()


def test_only_what_was_set_is_sent(talk):
    talk("a")
    assert talk.bodies[0].keys() == {"model", "messages", "stream", "stream_options", "truncation"}
    talk("/set top-p .5", "/set seed=3", "/set temperature 0", "/set seed default", "/model other")
    assert talk('/system """\nBe\nbrief."""', "b") == ["Be\nbrief.", "a", "A1", "b"]
    wanted = {"model": "other", "top_p": 0.5, "temperature": 0, "truncation": "auto"}
    assert wanted.items() <= talk.bodies[1].items() and "seed" not in talk.bodies[1]
    assert talk("/clear", "c") == ["Be\nbrief.", "c"]
    assert talk("/system default", "/retry") == ["c"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("/sytem Be brief.", "Did you mean /system"),
        (" /etc/hosts", "no command"),
        ("/nothing\nmore", "no command"),
        ("/clear all", "`/clear`"),
        ("/set heat 1", "temperature"),
        ("/set =", "temperature"),
        ("/set temperature nan", "can't be nan"),
        ("/set top_k 1.5", "can't be 1.5"),
        ("/model missing", "no such model"),
        ("/image", "/image FILE"),
        ("/image nowhere.png", "Can't read nowhere.png"),
        ("/image notes.txt", "notes.txt: A picture isn't PNG"),
        ("/retry", "nothing to retry"),
        ("/load notes.txt", "isn't a saved chat"),
        ("/load newer.json", "newer Potluck"),
        ("/load .", "no file"),
        ("/load ''", "isn't the name"),
        ("/save notes.txt", "only a saved chat is replaced"),
        ("/save nowhere/chat.json", "Can't write"),
    ],
)
def test_a_bad_command_sends_nothing_and_changes_nothing(talk, tmp_path, line, words):
    (tmp_path / "notes.txt").write_text("Mine")
    (tmp_path / "newer.json").write_text('{"version": 2}')
    with pytest.raises(PotluckError, match=words):
        talk(line)
    talk("a")
    (untouched := Talk())("a")
    assert talk.bodies == untouched.bodies and (tmp_path / "notes.txt").read_text() == "Mine"


def test_text_that_begins_with_a_slash_can_be_sent(talk):
    assert talk('"""/bye"""', "/* C */\nint a;") == ["/bye", "A1", "/* C */\nint a;"]


def test_retry_follows_an_answer_a_failure_and_a_stop(talk):
    def failing(line, failure):
        talk.failure = failure
        with pytest.raises(type(failure)):
            talk(line)

    assert talk("a", "/retry") == ["a"]
    failing("/retry", UnavailableError("Down."))
    failing("b", UnavailableError("Down."))
    assert talk("/retry") == ["a", "A2", "b"]
    failing("lost", UnavailableError("Down."))
    failing("c", KeyboardInterrupt())
    assert talk("d") == ["a", "A2", "b", "A5", "c", "Half", "d"]


def test_pictures_stay_with_their_messages_through_a_save(talk, tmp_path):
    (one, first), (two, second) = picture(1), picture(2, "webp")
    (tmp_path / "a cat.png").write_bytes(one)
    (tmp_path / "b.webp").write_bytes(two)
    talk("/system S", "/set seed 4", "/image 'a cat.png'", "a", "/save chat.json")
    talk("/image b.webp", "b", "/save chat.json", "c")
    (tmp_path / "a cat.png").unlink()
    (tmp_path / "b.webp").unlink()
    [saved] = tmp_path.iterdir()
    assert json.loads(saved.read_bytes())["version"] == 1
    saved.write_bytes(codecs.BOM_UTF8 + saved.read_bytes().replace(b"\n", b"\r\n"))
    later = Talk()
    expected = ["S", [first, text("a")], "A1", [second, text("b")], "A2", "c"]
    assert later("/load chat.json", "c") == expected and later.bodies == talk.bodies[-1:]


def test_a_chat_goes_on_past_the_limit_on_pictures(talk, tmp_path, monkeypatch):
    monkeypatch.setattr(pictures, "MAX_PICTURES", 2)
    for shade in range(3):
        (tmp_path / "p.png").write_bytes(picture(shade)[0])
        sent = talk("/image p.png", "a")
    assert sent[::2] == ["a", [picture(1)[1], text("a")], [picture(2)[1], text("a")]]


def test_a_picture_without_a_mark_goes_with_the_last_question():
    (one, first), (two, second) = picture(1), picture(2, "jpeg")
    given = [{"role": "user", "content": c} for c in (f"a{pictures.mark(one)}b", [text("c")])]
    body = chat_body("m", given, None, {"images": [one, two], "truncate": False})
    contents = [message["content"] for message in body["messages"]]
    assert contents == [[text("a"), first, text("b")], [second, text("c")]]
    assert given[1]["content"] == [text("c")] and not {"images", "truncation"} & body.keys()
