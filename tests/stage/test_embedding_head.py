"""An embedding model's process, spoken to as its node would."""

import queue

import msgspec
import pytest

from potluck.core.requests import Generation
from potluck.core.timing import RingCost
from potluck.process.supervisor import ChildProcess, Liveness
from potluck.stage import protocol
from tests.engine.chain import options
from tests.engine.child import run
from tests.support.embedding_models import LAST, random_embedder

COST = RingCost(())


class Line:
    def __init__(self):
        self._heard = queue.SimpleQueue()
        self.child = ChildProcess("potluck.stage", Liveness(60), self._heard.put, self._heard.put)

    def send(self, message):
        self.child.send(protocol.encode(message))

    def next(self, kind):
        while True:
            body = self._heard.get(timeout=60)
            assert isinstance(body, bytes), body
            message = msgspec.msgpack.decode(body, type=protocol.FromStage)
            assert not isinstance(message, protocol.Died), message
            if isinstance(message, kind):
                return message

    def answer(self):
        return msgspec.msgpack.decode(self.next(protocol.ForClient).body, type=protocol.Response)

    def ask(self, prompt, task):
        self.send(protocol.StartRequest("r", "client", prompt, Generation(), task=task))
        return self.answer()


@pytest.fixture
def line(tmp_path):
    path = tmp_path / "model.gguf"
    random_embedder(path, "qwen3", LAST)
    head = protocol.HeadSetup(COST, True, False, None, None, embeds=True)
    line = Line()
    line.send(
        protocol.Setup("first", 0, str(path), options(context=10, threads=1), 64, "f32", head)
    )
    yield line
    line.child.kill()
    line.child.wait()


def test_each_task_before_and_after_a_rebind(line):
    vectors = []
    for placement in ("first", "second"):
        assert line.next(protocol.Ready).placement == placement
        assert line.ask("A" * 12, "count") == protocol.Accepted("r", 12)
        assert "embedding model" in line.ask("A", "answer").failure.message
        assert line.ask("A" * 12, "embed").prompt_tokens == 12
        assert "empty" in line.ask("", "embed").failure.message
        assert line.ask("A" * 12, "embed truncated") == protocol.Accepted("r", 10)
        assert line.next(protocol.HeadStatus).requests == {"client": 1}
        vectors.append(line.answer().vector)
        busy = line.next(protocol.HeadStatus)
        assert (busy.requests, busy.activity.prompt_tokens, busy.activity.tokens) == ({}, 10, 1)
        line.send(protocol.StopRequest("r"))
        line.send(protocol.Rebind("second", 0, COST))
    assert vectors[0] == vectors[1] and len(vectors[0]) == 4 * 64


def test_a_stage_starts_without_the_libraries_that_only_a_node_needs():
    loaded = run("import potluck.stage.__main__\nresult = list(sys.modules)")
    assert not {"gguf", "httpx", "jinja2", "zenoh"} & set(loaded)
