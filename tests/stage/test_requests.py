"""The request table and the preprocessor, when a tokenizer or a compiler goes wrong."""

import queue
import threading
from types import SimpleNamespace

import pytest

from potluck.core.errors import BusyError
from potluck.core.requests import Generation
from potluck.stage import protocol, requests
from potluck.stage.requests import HeadRequestTable, Preprocessor


class FaultyVocabulary:
    def __init__(self):
        self.released = threading.Event()
        self.steps = 0

    def tokenize_in_steps(self, text, add_special, picture):
        if text == "crash":
            raise RuntimeError("a bug")
        if text == "slow":
            self.released.wait(60)
        if text.startswith("endless"):
            while not self.released.wait(0.001):
                self.steps += 1
                yield [0] * (self.steps if text == "endless and long" else 1)
        yield list(text.encode())

    def check(self, tokens, where):
        pass


class Rig:
    def __init__(self):
        self.vocabulary, self.refusals = FaultyVocabulary(), {}
        self._wakes = queue.SimpleQueue()
        self.preprocessor = Preprocessor(self.vocabulary, 64, SimpleNamespace(post=self._wakes.put))
        self.table = HeadRequestTable(
            self.preprocessor, protocol.Outbox(self._write), lambda id: None
        )

    def _write(self, *parts):
        refused = protocol.read_message(b"".join(parts), protocol.RESPONSES)
        self.refusals[refused.request] = refused.failure

    def start(self, id, prompt, **generation):
        start = protocol.StartRequest(id, "client", prompt, Generation(**generation))
        self.preprocessor.submit(self.table.add(start))

    def next_ready(self):
        while True:
            self._wakes.get(timeout=60)
            for request in self.table.take_preprocessed():
                return request.start.request, bytes(request.tokens)

    def refusal(self, id):
        while id not in self.refusals:
            self._wakes.get(timeout=60)
            assert not list(self.table.take_preprocessed())
        return self.refusals[id]


@pytest.fixture
def rig():
    usual = threading.stack_size()
    rig = Rig()
    yield rig
    rig.vocabulary.released.set()
    threading.stack_size(usual)


def test_an_unexpected_exception_fails_its_own_request_alone(rig):
    rig.start("first", "crash")
    rig.start("second", "fine")
    assert rig.next_ready() == ("second", b"fine")
    assert "a bug" in rig.refusal("first").message and list(rig.table.by_id) == ["second"]


def test_a_late_result_is_not_taken_for_that_of_a_request_with_the_same_id(rig):
    rig.start("it", "slow")
    rig.table.clear()
    rig.start("it", "fresh")
    rig.vocabulary.released.set()
    assert rig.next_ready() == ("it", b"fresh")


def test_a_long_prompt_takes_turns_with_the_others(rig):
    rig.start("long", "endless")
    rig.start("short", "fine")
    assert rig.next_ready() == ("short", b"fine")


def test_a_prompt_that_no_context_could_hold_is_not_tokenised_whole(rig):
    rig.start("long", "endless and long")
    assert len(rig.next_ready()[1]) == 64 + protocol.UNSETTLED_TOKENS + 1


def test_prompts_past_the_bound_are_refused(rig):
    for number in range(258):
        rig.start(str(number), "slow")
    assert rig.refusal("257").code == BusyError.code and len(rig.table.by_id) >= 256


def test_slow_grammars_are_given_up_and_delay_no_plain_prompt(rig, monkeypatch):
    monkeypatch.setattr(requests, "MAX_COMPILE_S", 0.5)
    rig.preprocessor._compiler = SimpleNamespace(
        compile=lambda *_: rig.vocabulary.released.wait(60)
    )
    for id in "abc":
        rig.start(id, "text", grammar="start: /.*/")
    rig.start("plain", "text")
    assert rig.next_ready() == ("plain", b"text") and "c" not in rig.refusals
    assert "to compile" in rig.refusal("a").message and "to compile" in rig.refusal("b").message
    assert rig.refusal("c").code == BusyError.code  # Both threads are still taken.
