"""Neither resuming on another head nor sharing a ring changes a request's output."""

import random
import re

import pytest

from potluck.core.errors import BusyError, InvalidRequestError, UnavailableError
from potluck.core.requests import Generation, Sampling
from potluck.scheduler.scheduler import MAX_WAITING_RESUMED
from potluck.stage.grammar import GrammarCompiler
from tests.scheduler.simulator import END, VOCABULARY, FakeDrafter, Ring, plain_answer

TEXTS = b"a b c d ab cd abc bc 0 1 2 3 12 [ ] , ], ( ) : x".split()
NAMES = [b"<end>", b"<call>", b"<other>", *TEXTS]
PATTERNS = {
    'start: "[" NUMBER ("," NUMBER){5,12} "]"\nNUMBER: /[0-3]{1,3}/': r"\[\d+(,\d+){5,12}\]",
    'start: (WORD "<call>(x:x:x)")+\nWORD: /[a-d]{2,6}/': r"([a-d]+<call>\(x:x:x\))+",
    'start: free /[0-3]{3}/\nfree[lazy]: /.*/ ":"': r"[^:<]*:\d{3}",
}


class FakeVocabulary:
    size = VOCABULARY

    def name(self, token):
        return NAMES[token]

    def piece(self, token):
        return b"" if token < 3 else NAMES[token]

    def is_end(self, token):
        return token == END

    def tokenize(self, text, add_special):
        longest_first = b"|".join(map(re.escape, sorted(NAMES, key=len, reverse=True)))
        return [NAMES.index(name) for name in re.findall(longest_first, text.encode())]


COMPILER = GrammarCompiler(FakeVocabulary())


def grammar_of(generation, output_tokens=()):
    return generation.grammar and COMPILER.compile(generation.grammar, output_tokens)


def text(rng, length):
    return [rng.randrange(1, VOCABULARY) for _ in range(length)]


def exactly(tokens):
    return Generation(Sampling(temperature=0), tokens, ignore_eos=True)


def any_generation(rng, grammars):
    sampling = Sampling(
        rng.choice([0, 0.8]),
        top_p=rng.choice([1, 0.9]),
        presence_penalty=rng.choice([0, 0.5]),
        frequency_penalty=rng.choice([0, 0.2]),
        repeat_penalty=rng.choice([1, 1.2]),
        seed=rng.getrandbits(63),
        logit_bias=rng.choice([(), ((5, 2.0), (8, -100.0))]),
    )
    return Generation(sampling, rng.randint(10, 40), grammar=rng.choice(grammars))


def any_ring(rng):
    rollback = rng.choice([None, None, None, None, 3, 16, 0])
    return Ring(
        rng.random(),
        stages=rng.randint(1, 4),
        context=rng.choice([96, 512]),
        slots=rng.choice([2, 8]),
        rollback=rollback,
        speculate=rollback != 0,
        draft=rng.choice([None, FakeDrafter()]),
        row_s=rng.choice([0.0002, 0.015]),
    )


@pytest.mark.parametrize("grammar", [None, *PATTERNS], ids=["free", "list", "calls", "lazy"])
@pytest.mark.parametrize("seed", range(4))
def test_an_answer_resumed_at_any_point_is_the_uninterrupted_one(seed, grammar):
    rng = random.Random(f"{seed} {grammar}")
    prompt, generation = text(rng, 20), any_generation(rng, [grammar])
    expected = plain_answer(prompt, generation, 96, grammar_of(generation))
    endings = set()
    for cut in range(len(expected) + 1):
        ring, output_tokens = any_ring(rng), expected[:cut]
        ring.resume("it", prompt, generation, output_tokens, grammar_of(generation, output_tokens))
        ring.drain()
        assert ring.answers["it"] == expected
        endings.add(ring.finished["it"].finish)
    assert len(endings) == 1


@pytest.mark.parametrize("seed", range(40))
def test_concurrent_requests_with_grammars_that_lose_their_head_get_the_plain_answers(seed):
    rng = random.Random(seed)
    system = text(rng, 30)
    asked = {
        str(n): (system + text(rng, rng.randint(0, 20)), any_generation(rng, [None, *PATTERNS]))
        for n in range(rng.randint(1, 6))
    }
    answers, finished = {request: [] for request in asked}, {}
    while len(finished) < len(asked):
        ring = any_ring(rng)
        for request in sorted(asked.keys() - finished.keys()):
            (prompt, generation), output_tokens = asked[request], answers[request]
            ring.resume(
                request, prompt, generation, output_tokens, grammar_of(generation, output_tokens)
            )
        for _ in range(rng.choice([5, 40, 200])):
            ring.step()
        answers |= ring.answers
        finished |= ring.finished
    for request, (prompt, generation) in asked.items():
        assert answers[request] == plain_answer(prompt, generation, 96, grammar_of(generation))
        if generation.grammar and finished[request].finish == "stop":
            spelt = b"".join(NAMES[token] for token in answers[request]).decode()
            assert re.fullmatch(PATTERNS[generation.grammar], spelt)


def test_forced_tokens_are_drafted_and_always_accepted():
    ring, forced = Ring(speculate=True), "abc(0:1)<call>x[2,3]dcba"
    grammar = COMPILER.compile(f'start: "{forced}"')
    ring.resume("it", [3], Generation(), [], grammar)
    ring.drain()
    assert ring.answers["it"] == FakeVocabulary().tokenize(forced, False)
    assert ring.speculator.accepted == ring.speculator.sent >= len(ring.answers["it"]) - 2


def test_no_draft_token_breaks_the_grammar():
    ring = Ring(speculate=True, draft=FakeDrafter())
    prompt = text(random.Random(1), 50)
    ring.resume("it", prompt, exactly(80), [], COMPILER.compile("start: /[0-3]{200}/"))
    ring.drain()
    rows = [row for b in ring.batches for row in zip(b.positions, b.tokens, strict=True)]
    assert all(NAMES[token].isdigit() for position, token in rows if position >= len(prompt))
    assert ring.speculator.accepted > 20


def test_a_grammar_that_fails_ends_its_own_request_alone():
    ring = Ring(speculate=True, draft=FakeDrafter())
    ring.resume("stuck", [3], exactly(50), [], COMPILER.compile("start: /[a-d]{6}[yz]/"))
    ring.ask("free", [4], exactly(50))
    assert isinstance(ring.finished["stuck"].failure.error(), InvalidRequestError)
    assert ring.answers["stuck"] and ring.answers["free"] == plain_answer([4], exactly(50), 512)


def test_resumed_requests_go_on_before_new_ones_and_shortest_first():
    for slots in (1, 8):
        ring, rng = Ring(context=4096, slots=slots), random.Random(2)
        ring.resume("new", text(rng, 50), exactly(1), [])
        for length in (900, 100, 600, 300):
            ring.resume(str(length), text(rng, length), exactly(2), [1])
        ring.drain()
        assert list(ring.finished)[:3] == ["100", "300", "600"]


def test_an_answer_that_has_outgrown_a_smaller_context_is_told_so():
    scheduler, prompt = Ring(context=64).scheduler, [1] * 60
    assert scheduler.submit("full", prompt, exactly(100), [2] * 4).finish == "length"
    assert scheduler.submit("done", prompt, exactly(9), [2] * 9).finish == "length"
    for generation in (exactly(100), Generation()):
        with pytest.raises(UnavailableError, match="now holds 64 tokens, too few for the 65"):
            scheduler.submit("over", prompt, generation, [2] * 5)
    with pytest.raises(UnavailableError):
        scheduler.submit("far over", [1] * 200, Generation(), [2])
    assert not scheduler.waiting


def test_resumed_requests_may_overfill_the_queue_up_to_a_bound():
    scheduler = Ring(slots=8).scheduler
    for number in 2 * list(range(8 + MAX_WAITING_RESUMED)):  # Repeats take no place.
        scheduler.submit(str(number), [1], exactly(5), [2])
    with pytest.raises(BusyError):
        scheduler.submit("one too many", [1], exactly(5), [2])
