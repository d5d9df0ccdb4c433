"""A head's real process, with SmolLM2-135M whole, spoken to as its node speaks to it."""

import itertools
import json

import msgspec
import numpy as np
import pytest

from potluck.core.requests import Generation, Sampling
from potluck.core.timing import RingCost, StageCost
from potluck.stage import protocol
from tests.engine.chain import Model, options, vocabulary_of
from tests.stage.child import StageChild
from tests.support.real_models import gguf_path
from tests.support.reference import Reference

COST = RingCost((StageCost(0.02, 0.002, 0),))
CONTEXT = 256
GREEDY = Sampling(temperature=0)
PROMPT = "<|im_start|>user\nCount from one to ten in words.<|im_end|>\n<|im_start|>assistant\n"
SCHEMA = {
    "type": "object",
    "properties": {"first": {"enum": ["one", "two"]}, "more": {"type": "boolean"}},
    "required": ["first", "more"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}


class RunningHead(StageChild):
    def __init__(self, path):
        head = protocol.HeadSetup(COST, None, speculate=True, embedding_matrix=None, draft=None)
        self.model = Model(path)
        super().__init__(
            protocol.Setup("first", 0, self.model.file(), options(context=CONTEXT), "f32", head)
        )
        self.vocabulary = vocabulary_of(path)
        self.statuses = []
        self._ids = map(str, itertools.count())

    def receive(self):
        if isinstance(message := super().receive(), protocol.HeadStatus):
            self.statuses.append(message)
        return message

    def start(
        self, prompt=PROMPT, output_tokens=(), task="generate", sampling=GREEDY, **generation
    ):
        generation = Generation(sampling, **{"max_tokens": 6} | generation)
        return protocol.StartRequest(
            next(self._ids), "client", prompt, generation, tuple(output_tokens), task
        )

    def replies(self, start):
        last = protocol.Refused | (
            protocol.Accepted if start.task == "count" else protocol.Finished
        )
        replies = []
        while not (replies and isinstance(replies[-1], last)):
            if getattr(message := self.receive(), "request", None) == start.request:
                replies.append(message)
        return replies

    def ask(self, *args, **options):
        self.send(start := self.start(*args, **options))
        return self.replies(start)


def outputs(replies):
    assert isinstance(replies[-1], protocol.Finished), replies[-1]
    return [
        output
        for output in [*replies, replies[-1].last]
        if isinstance(output, protocol.TokenOutput)
    ]


def tokens(replies):
    return [output.token for output in outputs(replies)]


@pytest.fixture(scope="module")
def head():
    running = RunningHead(gguf_path("135M", "F16"))
    yield running
    running.close()


def test_logprobs_are_the_reference_models_whatever_steers_the_sampler(head):
    prompt = head.vocabulary.tokenize(PROMPT, True)
    steered = Sampling(0.5, repeat_penalty=1.3, logit_bias=((1, 100.0),))
    answer = outputs(head.ask(tuple(prompt), sampling=steered, max_tokens=2, logprobs=3))
    assert [(output.text, output.control) for output in answer] == [(b"<|im_start|>", True)] * 2
    with Reference(gguf_path("135M", "F16")) as reference:
        rows = [reference.logits(prompt), reference.logits([1], len(prompt))]
    for output, logits in zip(answer, rows, strict=True):
        expected = logits - np.logaddexp.reduce(logits.astype(float))
        top = np.argsort(-expected)[:3]
        top_logprobs = output.logprob.top_logprobs
        assert [entry.piece for entry in top_logprobs] == [
            head.vocabulary.name(token) for token in top
        ]
        found = [output.logprob.logprob, *(entry.logprob for entry in top_logprobs)]
        assert found == pytest.approx(expected[[1, *top]], abs=0.05)


def test_a_constrained_answer_is_valid_and_resumes(head):
    grammar = {"grammar": f"start: %json {json.dumps(SCHEMA)}", "max_tokens": 30}
    whole = head.ask(**grammar)
    answer = json.loads(b"".join(output.text for output in outputs(whole)))
    assert answer["first"] in ("one", "two") and isinstance(answer["more"], bool)
    for cut in (4, whole[-1].length):
        resumed = head.ask(output_tokens=tokens(whole)[:cut], **grammar)
        assert [(p.index, p.token) for p in outputs(resumed)] == [*enumerate(tokens(whole))][cut:]
        assert (resumed[-1].length, resumed[-1].reason) == (whole[-1].length, "stop")
        assert resumed[1].tokens <= resumed[0].prompt_tokens == whole[0].prompt_tokens


def test_a_schema_that_would_overflow_an_ordinary_stack_is_compiled(head):
    chain = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(5000)} | {"5000": {"const": 7}}
    schema = json.dumps({"$defs": chain, "$ref": "#/$defs/0"})
    assert [output.text for output in outputs(head.ask(grammar=f"start: %json {schema}"))] == [b"7"]


def test_a_count_is_exact_whatever_the_context(head):
    text = "pass the salt, " * 5000
    [accepted] = head.ask(text, task="count")
    assert accepted.prompt_tokens == len(head.vocabulary.tokenize(text, True)) > CONTEXT


@pytest.mark.parametrize(
    ("change", "code", "named"),
    [
        ({"prompt": (5, 49152)}, "invalid_request", "prompt has token 49152"),
        ({"prompt": ()}, "invalid_request", "empty"),
        ({"output_tokens": [-1]}, "invalid_request", "token -1"),
        ({"output_tokens": [5] * CONTEXT, "max_tokens": None}, "unavailable", "context now holds"),
        ({"sampling": Sampling(logit_bias=((1 << 40, 1.0),))}, "invalid_request", "logit_bias"),
        ({"sampling": Sampling(logit_bias=((5, np.nan),))}, "invalid_request", "logit_bias"),
        ({"logprobs": -1}, "invalid_request", "logprobs"),
        ({"task": "embed"}, "invalid_request", "embedding model"),
        ({"grammar": "start: missing"}, "invalid_request", "missing"),
        ({"grammar": " " * (2 << 20)}, "invalid_request", "more than 1 MiB"),
    ],
)
def test_a_bad_request_is_refused_by_name(head, change, code, named):
    [refused] = head.ask(**change)
    assert refused.failure.code == code and named in refused.failure.message
    assert refused.prompt_tokens is None


def test_repeats_are_harmless_and_nothing_crosses_a_rebind(head):
    expected = head.ask()
    stale = head.start("pass the salt, " * 4000)
    fresh = msgspec.structs.replace(head.start(), request=stale.request)
    stop = protocol.StopRequest("unknown")
    head.send(stale, protocol.Rebind("second", 0, COST), fresh, fresh, stop, stop)
    while head.receive() != protocol.Ready("second"):
        pass
    head.statuses.clear()
    replies = head.replies(fresh)
    assert tokens(replies) == tokens(expected) and len(replies) == len(expected)
    assert replies[1] == protocol.Cached(fresh.request, 0)
    assert head.destination == protocol.Destination(protocol.TO_CLIENT, "second", 0, "client")

    head.statuses.clear()
    while not head.statuses:
        head.receive()
    assert head.statuses[0].requests == {} and head.statuses[0].activity.tokens_per_s == 0
    activity = head.statuses[0].activity
    assert (activity.prompt_tokens, activity.tokens) == (replies[0].prompt_tokens, 6)


def test_the_speed_is_reported_with_the_first_token(head):
    head.send(start := head.start(max_tokens=200, ignore_eos=True))
    while not isinstance(head.receive(), protocol.TokenOutput):
        pass
    while not isinstance(status := head.receive(), protocol.HeadStatus):
        assert (
            not isinstance(status, protocol.TokenOutput) or status.index < 16
        )  # One batch's worth.
    head.send(protocol.StopRequest(start.request))
    assert status.requests == {"client": 1} and status.activity.held_tokens > 0
    assert status.activity.tokens_per_s > 0 and len(status.activity.stages_s) == 1
