"""An embedding model's process, spoken to as its node would."""

import pytest

from potluck.core.requests import Generation
from potluck.core.timing import RingCost, StageCost
from potluck.stage import protocol
from tests.engine.chain import Model, options
from tests.engine.child import run
from tests.stage.child import StageChild
from tests.support.embedding_models import LAST, random_embedder

COST = RingCost((StageCost(0.01, 0.001, 0),))


class RunningHead(StageChild):
    def next(self, kind):
        while not isinstance(message := self.receive(), kind):
            pass
        return message

    def ask(self, prompt, task):
        self.send(protocol.StartRequest("r", "client", prompt, Generation(), task=task))
        return self.next(protocol.Response)


@pytest.fixture
def head(tmp_path):
    path = tmp_path / "model.gguf"
    random_embedder(path, "qwen3", LAST)
    setup = protocol.HeadSetup(COST, None, False, None, None, embeds=True)
    model = Model(path)
    running = RunningHead(
        protocol.Setup("first", 0, model.file(), options(context=10, threads=1), "f32", setup)
    )
    yield running
    running.close()


def test_each_task_before_and_after_a_rebind(head):
    vectors = []
    for placement in ("first", "second"):
        assert head.next(protocol.Ready).placement == placement
        assert head.ask("A" * 12, "count") == protocol.Accepted("r", 12)
        assert "embedding model" in head.ask("A", "generate").failure.message
        assert head.ask("A" * 12, "embed").prompt_tokens == 12
        assert "empty" in head.ask("", "embed").failure.message
        assert head.ask("A" * 12, "embed truncated") == protocol.Accepted("r", 10)
        assert head.next(protocol.HeadStatus).requests == {"client": 1}
        vectors.append(head.next(protocol.Response).vector)
        busy = head.next(protocol.HeadStatus)
        assert (busy.requests, busy.activity.prompt_tokens, busy.activity.tokens) == ({}, 10, 1)
        head.send(protocol.StopRequest("r"))
        head.send(protocol.Rebind("second", 0, COST))
    assert vectors[0] == vectors[1] and len(vectors[0]) == 4 * 64


def test_a_stage_starts_without_the_libraries_that_only_a_node_needs():
    loaded = run("import potluck.stage.__main__\nresult = list(sys.modules)")
    assert not {"gguf", "httpx", "jinja2", "zenoh"} & set(loaded)
