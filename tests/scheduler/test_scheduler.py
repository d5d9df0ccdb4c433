import random
from itertools import chain

import pytest
from msgspec.structs import replace

from potluck.core.errors import BusyError, ContextExceededError, InvalidRequestError
from potluck.core.requests import Generation, Sampling
from potluck.scheduler.pictures import tile_tokens
from potluck.scheduler.scheduler import MAX_WAITING
from tests.scheduler.simulator import VOCABULARY, FakeDrafter, Ring, plain_answer

GREEDY = Sampling(temperature=0)


def text(rng, length):
    return [rng.randrange(1, VOCABULARY) for _ in range(length)]


def exactly(tokens, **options):
    return Generation(GREEDY, tokens, ignore_eos=True, **options)


@pytest.mark.parametrize("seed", range(150))
def test_any_mix_of_requests_gets_the_answers_that_each_would_get_alone(seed):
    rng = random.Random(seed)
    rollback = rng.choice([None, None, 1, 3, 16, 0, 0, 0])
    context = rng.choice([96, 160, 512])
    ring = Ring(
        seed,
        stages=rng.randint(1, 5),
        context=context,
        slots=rng.choice([1, 2, 4, 8, 40]),
        rollback=rollback,
        speculate=rng.random() < 0.8,
        draft=rng.choice([None, FakeDrafter(), FakeDrafter(own_share=0.6)]),
        links_s=rng.choice([0.0, 0.06, 0.5]),
        row_s=rng.choice([0.0002, 0.004, 0.015]),
    )
    asked, cancelled, texts = {}, set(), [text(rng, 30)]
    for number in range(rng.randint(1, 12)):
        earlier = rng.choice(texts)
        prompt = (earlier[: rng.randint(0, 2 * len(earlier))] + text(rng, rng.randint(1, 40)))[:90]
        sampling = Sampling(
            rng.choice([0, 0.7]), frequency_penalty=rng.choice([0, 0.2]), seed=number
        )
        generation = Generation(sampling, rng.randint(1, 50), cache_prompt=rng.random() < 0.9)
        asked[str(number)] = plain_answer(prompt, generation, context)
        texts.append(prompt + asked[str(number)])
        ring.scheduler.submit(str(number), prompt, generation)
        for _ in range(rng.choice([0, 3, 30, 300])):
            ring.step()
            if rng.random() < 0.01:
                cancelled.add(victim := rng.choice(list(asked)))
                ring.scheduler.cancel(victim)
    ring.drain()
    for request, expected in asked.items():
        if request in cancelled:
            assert ring.answers[request] == expected[: len(ring.answers[request])]
        else:
            assert ring.answers[request] == expected and request in ring.finished
    assert ring.cache.pinned == 0


@pytest.mark.parametrize("seed", range(40))
def test_a_pictures_tiles_go_whole_and_alone_and_only_once_encoded(seed):
    rng, encoded = random.Random(seed), set()
    tiles = [tile_tokens(key, rng.choice([1, 5, 40])) for key in range(4)]
    ring = Ring(
        seed,
        context=rng.choice([200, 512]),
        slots=rng.choice([1, 4]),
        rollback=rng.choice([None, 16, 0]),
        speculate=True,
        draft=FakeDrafter(),
        is_encoded=lambda _, token: token in encoded,
    )
    asked, parts = {}, []
    for request in map(str, range(8)):
        parts = parts[: rng.randint(0, 3)]
        parts += (rng.choice([rng.choice(tiles), text(rng, 9)]) for _ in range(4 - len(parts)))
        prompt = [*chain(*parts), *text(rng, rng.randint(1, 9))]
        generation = Generation(Sampling(0, repeat_penalty=1.2), 8, ignore_eos=True)
        asked[request] = plain_answer(prompt, generation, 200)
        ring.scheduler.submit(request, prompt, generation)
        for _ in range(rng.choice([0, 30])):
            ring.step()
        assert {
            batch.tokens[0] for batch in ring.batches if min(batch.tokens or [0]) < 0
        } <= encoded
        encoded.add(rng.choice(tiles)[0])
    encoded.update(tile[0] for tile in tiles)
    ring.drain()
    assert ring.answers == asked
    assert all(batch.tokens in tiles for batch in ring.batches if min(batch.tokens or [0]) < 0)


@pytest.mark.parametrize("stages", [1, 3])
def test_a_picture_does_not_wait_for_another_requests_answer(stages):
    ring = Ring(stages=stages)
    ring.scheduler.submit("long", [1, 2], exactly(300))
    ring.step()
    ring.scheduler.submit("picture", [1, *tile_tokens(0, 40), 2, 3], exactly(1))
    while "picture" not in ring.finished:
        ring.step()
    assert len(ring.answers["long"]) < 20


@pytest.mark.parametrize("temperature", [0, 0.7])
@pytest.mark.parametrize("rollback", [None, 8, 0])
def test_a_request_cancelled_at_any_point_leaves_a_cache_for_its_retry(rollback, temperature):
    prompt = text(random.Random(1), 150)
    generation = replace(exactly(12), sampling=Sampling(temperature, seed=1))
    expected = plain_answer(prompt, generation, 512)
    reused = []
    for steps in range(60):
        ring = Ring(steps, rollback=rollback, speculate=True, draft=FakeDrafter())
        ring.scheduler.submit("first", prompt, generation)
        for _ in range(steps):
            ring.step()
        ring.scheduler.cancel("first")
        reused.append(ring.ask("retry", prompt, generation).cached)
        assert ring.answers["retry"] == expected
    assert reused[0] == 0 and min(reused[1:]) > 0 and reused[-1] >= 142


def test_a_prompt_is_prefilled_in_chunks_that_are_in_flight_together():
    ring = Ring(context=2048)
    ring.ask("long", text(random.Random(2), 1024), exactly(1))
    assert ring.most_in_flight > len(ring.stages)
    assert 8 <= len(ring.batches) <= 40
    odd, *whole, step = (len(batch.tokens) for batch in ring.batches if batch.tokens)
    assert (odd % 64, {rows % 64 for rows in whole}, step) == (63, {0}, 1)


def test_a_long_prompt_does_not_stall_a_decoding_request():
    ring, rng = Ring(context=4096), random.Random(3)
    ring.scheduler.submit("running", text(rng, 5), exactly(500))
    while not ring.answers["running"]:
        ring.step()
    ring.scheduler.submit("long", text(rng, 3000), exactly(1))
    while "long" not in ring.finished:
        ring.step()
    assert len(ring.answers["running"]) > 15


def test_requests_are_spread_over_as_many_batches_as_the_ring_holds():
    ring, rng = Ring(stages=2, links_s=0.0), random.Random(4)
    for number in range(8):
        ring.scheduler.submit(str(number), text(rng, 4), exactly(40))
    ring.drain()
    sizes = [len(batch.outputs) for batch in ring.batches if batch.outputs]
    assert max(sizes) == 4 and sizes.count(4) > 0.85 * len(sizes)


def test_a_full_cache_makes_requests_wait_or_be_preempted_and_all_finish():
    ring, rng = Ring(context=128), random.Random(5)
    prompts = {str(number): text(rng, 10) for number in range(6)}
    for request, prompt in prompts.items():
        ring.scheduler.submit(request, prompt, exactly(100))
    ring.drain()
    assert ring.answers == {r: plain_answer(p, exactly(100), 128) for r, p in prompts.items()}


@pytest.mark.parametrize("rollback", [None, 8, 0])
def test_two_chats_with_one_system_prompt_both_keep_their_history(rollback):
    ring, rng = Ring(context=1024, rollback=rollback), random.Random(6)
    system = text(rng, 60)
    chats = [list(system), list(system)]
    for turn in range(8):
        chat = chats[turn % 2]
        known = len(chat)
        chat += text(rng, 20)
        cached = ring.ask(str(turn), chat, exactly(10)).cached
        assert turn < 2 or cached >= known - 1
        chat += ring.answers[str(turn)]


@pytest.mark.parametrize(("rollback", "slots"), [(None, 32), (64, 4), (0, 4)])
def test_an_agent_with_side_requests_recomputes_under_five_percent(rollback, slots):
    ring, rng = Ring(context=2048, slots=slots, rollback=rollback), random.Random(7)
    chat, old, recomputed = text(rng, 400), 0, 0
    for turn in range(20):
        known = len(chat) if turn else 0
        chat += text(rng, 30)
        recomputed += max(0, known - ring.ask(f"turn {turn}", chat, exactly(12)).cached)
        old += known
        # As a template does that drops the answer's reasoning: the turn's end is rewritten.
        chat[-3:] = text(rng, 15)
        for side in range(2):
            ring.ask(f"side {turn} {side}", text(rng, 150), exactly(5))
    assert recomputed < 0.05 * old


def test_requests_that_come_together_prefill_their_common_prefix_once():
    ring, rng = Ring(context=2048), random.Random(10)
    prompt = text(rng, 400)
    for number in range(4):
        ring.scheduler.submit(str(number), prompt, exactly(5))
    ring.scheduler.submit("private", prompt, exactly(5, cache_prompt=False))
    ring.drain()
    assert all(answer == plain_answer(prompt, exactly(5), 2048) for answer in ring.answers.values())
    assert ring.finished["private"].cached == 0 and ring.finished["3"].cached == 399
    assert ring.scheduler.prefill_rows < 2.5 * 400


def test_a_request_that_opts_out_neither_reads_nor_fills_the_cache():
    ring, prompt = Ring(), text(random.Random(8), 50)
    ring.ask("private", prompt, exactly(5, cache_prompt=False))
    assert ring.cache.used == 0
    ring.ask("shared", prompt, exactly(5))
    assert ring.ask("again", prompt, exactly(5, cache_prompt=False)).cached == 0


@pytest.mark.parametrize("rollback", [None, 0])
def test_drafts_fill_a_slow_ring_and_stale_ones_are_cancelled(rollback):
    ring = Ring(speculate=True, draft=FakeDrafter(), row_s=0.015, rollback=rollback)
    ring.ask("alone", [1, 2, 3], exactly(200))
    assert ring.speculator.accepted > 100
    assert ring.most_in_flight >= 4
    assert ring.stages[-1].rows_computed < sum(len(batch.tokens) for batch in ring.batches)


@pytest.mark.parametrize("seed", range(20))
def test_a_right_runner_up_takes_over_from_a_rejected_draft_token(seed):
    slots, context = random.Random(seed).choice([(2, 512), (3, 130), (8, 512)])
    options = {"slots": slots, "context": context, "links_s": 1.0, "row_s": 0.0002}
    ring = Ring(seed, speculate=True, draft=FakeDrafter(own_share=0.5), **options)
    generation = replace(exactly(120), sampling=Sampling(0.7, seed=seed))
    ring.scheduler.submit("alone", [1, 2, 3], generation)
    used = set()
    while ring.step():
        used |= {request.slot.index for request in ring.scheduler.running}
    ring.drain()
    assert len(used) > 1, "The request never moved to a branch's slot."
    assert ring.answers["alone"] == plain_answer([1, 2, 3], generation, context)
    assert ring.ask("next", [1, 2, 3, *ring.answers["alone"]], exactly(1)).cached == 122


def test_nothing_is_drafted_where_it_cannot_pay():
    ring = Ring(stages=1, speculate=True, draft=FakeDrafter(), row_s=0.02)
    ring.ask("alone", [1, 2, 3], exactly(100))
    assert ring.speculator.sent == 0


@pytest.mark.parametrize("rollback", [None, 0])
def test_drafts_share_a_batch_where_rows_are_nearly_free(rollback):
    ring = Ring(stages=1, speculate=True, draft=FakeDrafter(), row_s=0.0002, rollback=rollback)
    ring.ask("alone", [1, 2, 3], exactly(200))
    assert len(ring.batches) < 100


def test_snapshots_leave_a_recurrent_model_its_next_turn_and_other_chats():
    rng, ring = random.Random(0), Ring(speculate=True, draft=FakeDrafter(), rollback=0)
    chats = {name: text(rng, 100) for name in "ab"}
    for turn in range(3):
        for name, chat in chats.items():
            prompt = chat + text(rng, 10)
            cached = ring.ask(f"{name}{turn}", prompt, exactly(30)).cached
            assert not turn or cached > len(chat) - 16
            chats[name] = prompt + ring.answers[f"{name}{turn}"]
    assert ring.speculator.accepted > 60


def test_nothing_is_drafted_while_other_requests_fill_the_ring():
    ring = Ring(stages=2, links_s=0.0, speculate=True, draft=FakeDrafter())
    for number in range(4):
        ring.scheduler.submit(str(number), [number + 1], exactly(60))
    while not ring.finished:
        ring.step()
    assert ring.speculator.sent == 0


def test_bad_requests_and_a_full_queue_are_refused():
    scheduler = Ring(context=64, slots=8).scheduler
    with pytest.raises(InvalidRequestError):
        scheduler.submit("empty", [], exactly(1))
    with pytest.raises(ContextExceededError):
        scheduler.submit("long", [1] * 64, exactly(1))
    for number in range(8 + MAX_WAITING):
        scheduler.submit(str(number), [1], exactly(1))
    with pytest.raises(BusyError):
        scheduler.submit("one too many", [1], exactly(1))
    scheduler.submit("accepted by a head that was lost", [1], exactly(1), resumed=True)


def test_evicting_a_shared_prefix_takes_a_few_edits_and_not_one_a_token():
    ring, rng = Ring(context=400), random.Random(9)
    system = text(rng, 300)
    ring.ask("first", system + text(rng, 20), exactly(5))
    ring.ask("second", system + text(rng, 20), exactly(5))
    ring.ask("third", system + text(rng, 20), exactly(79))
    assert max(len(batch.edits) for batch in ring.batches) <= 4


@pytest.mark.parametrize("rollback", [0, 8])
def test_a_system_prompt_is_kept_once_two_chats_have_parted_after_it(rollback):
    ring, rng = Ring(context=2048, slots=4, rollback=rollback), random.Random(8)
    system = [rng.randrange(1, 24) for _ in range(300)]
    prompts = [[*system, *[chat] * 40] for chat in (1, 2, 3, 4)]
    generation = Generation(max_tokens=20)
    cached = [ring.ask(str(n), prompt, generation).cached for n, prompt in enumerate(prompts)]
    assert cached == [0, 0, 300, 300]
