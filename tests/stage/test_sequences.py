"""Caches outlive placements: what is computed again, and that the logits are the whole model's."""

import random
import sys

import pytest

from potluck.core.errors import BadModelError
from potluck.scheduler.protocol import Snapshot
from potluck.stage import saved
from tests.engine.chain import Model, tokens_of
from tests.stage.ring import Ring
from tests.support import llama_source
from tests.support.generated_models import generated_model, model_names
from tests.support.random_models import random_model

CLOSE = 0.01  # Another layout of the cells, or of the batches, sums in another order.
KINDS = {"llama": 1024, "qwen35": 1024, "gemma3": 4096}  # Gemma keeps windows at that context.
PROMPT = tokens_of(300)
# An indexer's choice of cells crosses their cuts.
COMPUTED_AGAIN = {"deepseek41-moe", "hy_v4-moe", "mistral-large4-moe"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for kind in KINDS:
        random_model(folder / f"{kind}.gguf", kind, layers=8)
    return {kind: Model(folder / f"{kind}.gguf") for kind in KINDS}


def mid_answer(ring, prompt=PROMPT, **options):
    id = ring.submit(prompt, 12, **options)
    while len(ring.outputs[id]) < 6:
        ring.step()
    for _ in range(ring.random.randrange(3)):
        ring.step()
    return id


@pytest.mark.parametrize("lost", [0, 2, 6])
@pytest.mark.parametrize("kind", KINDS)
def test_after_a_loss_only_the_lost_layers_are_computed_again(models, kind, lost):
    with Ring(models[kind], (2, 6), context=KINDS[kind], seed=lost) as ring:
        mid_answer(ring)
        ring.place((2, 6), lost=[lost])
        ring.drain()
        assert ring.computed.pop(lost) == len(PROMPT) + 11
        assert max(ring.computed.values()) <= 6
        assert ring.worst_distance(3) < CLOSE


@pytest.mark.parametrize(("seed", "cuts"), [(0, (2, 4, 6)), (1, (2, 4, 6)), (0, (4,)), (1, ())])
@pytest.mark.parametrize("kind", KINDS)
def test_layers_that_move_mid_answer_keep_their_cache_however_they_are_cut(
    models, tmp_path, kind, seed, cuts
):
    with Ring(models[kind], (2, 6), tmp_path, context=KINDS[kind], seed=seed) as ring:
        mid_answer(ring)
        ring.place(cuts)
        ring.drain()
        # It goes back to a multiple of 64, or else at most to the checkpoint near the prompt's end.
        assert max(ring.computed.values()) <= (311 - 256 if kind == "llama" else 20)
        assert ring.worst_distance(3) < CLOSE


@pytest.mark.parametrize(("before", "after"), [((2, 6), (3, 5)), ((4,), ()), ((), (1, 7))])
@pytest.mark.parametrize("kind", KINDS)
def test_a_conversation_survives_a_restart_with_other_cuts(models, tmp_path, kind, before, after):
    with Ring(models[kind], before, tmp_path, context=KINDS[kind]) as ring:
        ring.ask(PROMPT)
        ring.restart(after)
        # Templates rewrite the end of the last prompt, and leave the answer's reasoning out.
        id = ring.ask(PROMPT[:-3] + tokens_of(30, seed=1))
        assert ring.cached[id] >= len(PROMPT) - 8 and max(ring.computed.values()) < 40
        assert ring.worst_distance(3) < CLOSE


def test_outputs_that_were_loaded_from_disk_serve_the_next_loss(models, tmp_path):
    with Ring(models["llama"], (4,), tmp_path) as ring:
        ring.ask(PROMPT)
        ring.restart((4,))
        mid_answer(ring, [*PROMPT, 5])
        ring.folder = None
        ring.place((4,), lost=[4])
        ring.drain()
        assert ring.computed[0] <= 6 < len(PROMPT) < ring.computed[4]


def test_past_the_bound_on_kept_outputs_the_stage_before_computes_the_rest_again(models):
    model = models["llama"]
    with Ring(model, (2, 6), kept_bytes=200 * 4 * model.shape.width) as ring:
        mid_answer(ring)
        ring.place((2, 6), lost=[2])
        ring.drain()
        assert (ring.computed[0], ring.computed[2]) == (len(PROMPT) + 11 - 200, len(PROMPT) + 11)
        assert ring.worst_distance(3) < CLOSE


def test_a_short_request_takes_no_kept_outputs_that_a_stage_has_yet_to_send(models):
    model = models["llama"]
    with Ring(model, (2, 6), kept_bytes=len(PROMPT) * 4 * model.shape.width) as ring:
        ring.ask(PROMPT, 1)
        ring.place((2, 6), lost=[2])
        ring.submit([*PROMPT, 5], 2)
        ring.ask(tokens_of(40, seed=1))
        assert ring.computed[0] < 50 and ring.worst_distance() < CLOSE


def test_a_request_that_asks_not_to_be_cached_leaves_nothing_for_others(models, tmp_path):
    with Ring(models["llama"], (2, 6), tmp_path) as ring:
        mid_answer(ring, cache_prompt=False)
        ring.place((2, 4, 6))
        ring.drain()
        assert ring.computed[0] <= 6 and ring.worst_distance(2) < CLOSE
        ring.cancel(mid_answer(ring, cache_prompt=False))
        ring.place((2, 4, 6))
        assert ring.cached[ring.ask(PROMPT, 1)] == 0 and not list(tmp_path.iterdir())


def test_a_snapshot_after_a_cancelled_batch_is_gone_back_to(models):
    with Ring(models["qwen35"], ()) as ring:
        ring.ask(PROMPT[:100], 1)
        (runner,), slot = ring.stages, max(ring.cache.slots, key=lambda slot: len(slot.tokens))
        runner.stage._cache._state_alone = False  # As in a hybrid that has windows too.
        runner.sequences.apply(Snapshot(slot.index, 7, 103), 0)
        ring.place(())
        assert ring.cached[ring.ask(PROMPT[:110], 1)] == 100


@pytest.mark.parametrize("kind", ["llama", "qwen35"])
def test_an_evicted_conversation_comes_back_from_disk(models, tmp_path, kind):
    with Ring(models[kind], (4,), tmp_path, context=512) as ring:
        ring.ask(PROMPT)
        ring.ask(tokens_of(490, seed=1))
        assert ring.cached[ring.ask([*PROMPT[:-2], 7, 8, 9])] >= len(PROMPT) - 8
        assert ring.worst_distance(3) < CLOSE


@pytest.mark.parametrize("name", ["tokens", "1", "6", "outputs-4"])
@pytest.mark.parametrize("damage", ["a bit", "its end", "all of it", "another's", "a new version"])
def test_a_damaged_file_is_only_a_miss(models, tmp_path, monkeypatch, name, damage):
    with Ring(models["llama"], (4,), tmp_path) as ring:
        ring.ask(PROMPT, 1)
        ring.restart((4,))
        (path,) = tmp_path.glob(f"key/*/{name}")
        data = bytearray(path.read_bytes())
        if damage == "a new version":
            saved.write(path, saved.Versioned(saved.VERSION + 1), [])
        else:
            data[len(data) // 2] ^= 1
            other = path.with_name("2").read_bytes()
            path.write_bytes(
                {"a bit": data, "its end": data[:9], "another's": other}.get(damage, b"")
            )
        id = ring.ask([*PROMPT, 5], 1)
        assert ring.cached[id] == (len(PROMPT) if name == "outputs-4" else 0)
        assert ring.worst_distance(1) < CLOSE


def test_the_folder_keeps_to_its_cap_and_to_its_owner(models, tmp_path):
    def stored_bytes():
        return sum(path.stat().st_size for path in tmp_path.glob("caches/*/*/*"))

    with Ring(models["llama"], (), tmp_path / "caches", context=512) as ring:
        ring.ask(PROMPT)
        ring.restart(())
        ring.cap_bytes = int(2.5 * stored_bytes())
        ring.restart(())
        prompts = [tokens_of(300, seed) for seed in range(1, 5)]
        for prompt in prompts:
            ring.ask(prompt)
        ring.restart(())
        assert 0.7 * ring.cap_bytes < stored_bytes() <= ring.cap_bytes
        assert [ring.cached[ring.ask([*each, 5])] for each in (prompts[-1], PROMPT)] == [300, 0]
    if sys.platform != "win32":
        assert {path.stat().st_mode & 0o77 for path in tmp_path.rglob("*")} == {0}


def test_a_growing_conversation_leaves_one_copy(models, tmp_path):
    with Ring(models["llama"], (4,), tmp_path) as ring:
        for length in (300, 600, 900):
            ring.ask(tokens_of(900)[:length])
            ring.cache.spill_all()
            ring.drain()
    (entry,) = saved.entries(tmp_path, "*/*")
    assert "-903-" in entry.path.name and entry.has(range(8))


def test_an_idle_timer_from_an_earlier_placement_sends_nothing_round_a_new_ring(models, tmp_path):
    with Ring(models["llama"], (4,), tmp_path) as ring:
        ring.ask(PROMPT, 1)
        ring.place((4,), lost=[0])
        ring.cache.spill_all()
        assert ring.scheduler.next_batch() is None


def wander(ring, cuts, rounds):
    """Conversations that share a beginning go on, side by side, through every kind of change."""
    rng, system = ring.random, [token % 100 for token in tokens_of(100)]
    chats = [system + rng.choices(range(4, 9), k=170) for _ in range(3)]
    for _ in range(rounds):
        for chat in rng.sample(chats, rng.randint(1, 3)):
            chat[len(chat) - rng.choice([0, 3]) :] = rng.choices(range(4, 9), k=rng.choice([3, 70]))
            del chat[450:]
            ring.submit(list(chat), rng.choice([1, 8]))
        for _ in range(2):
            for _ in range(rng.choice([1, 3, 10, 40])):
                ring.step()
            if ring.open and rng.random() < 0.2:
                ring.cancel(rng.choice(list(ring.open)))
                continue
            for _, _, output in ring.open.values():  # The last token may not have been delivered.
                del output[len(output) - (rng.random() < 0.2) :]
            firsts = [first for first, _ in ring.runners]
            change = {rng.choice(["lost", "ended"]): rng.sample(firsts, 1)}
            ring.place(rng.choice([firsts[1:], firsts[1:], rng.choice(cuts)]), **change)
        ring.drain()


def check_wandering(model, folder, context, seed):
    settings = {"context": context, "seed": seed, "speculates": True, "slots": 4}
    with Ring(model, (2, 6), folder if seed % 3 else None, **settings) as ring:
        wander(ring, [(2, 6), (4,), (2, 4, 6), ()], 4)
        assert ring.worst_distance(8) < CLOSE


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", KINDS)
def test_any_changes_of_placement_give_the_whole_models_logits(models, tmp_path, kind, seed):
    check_wandering(models[kind], tmp_path, KINDS[kind] if kind == "gemma3" else 768, seed)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(3, 40))
@pytest.mark.parametrize("kind", KINDS)
def test_many_more_changes_of_placement(models, tmp_path, kind, seed):
    check_wandering(models[kind], tmp_path, random.Random(seed).choice([512, KINDS[kind]]), seed)


@pytest.mark.sweep
@pytest.mark.skipif(not llama_source.COMPILER, reason=llama_source.NO_COMPILER)
@pytest.mark.parametrize("part", range(10))
def test_every_architecture_is_exact_after_a_loss_and_a_restart(tmp_path, part):
    found = {name: after_a_loss_and_a_restart(tmp_path, name) for name in model_names()[part::10]}
    assert {name: problem for name, problem in found.items() if problem} == {}


@pytest.mark.sweep
@pytest.mark.skipif(not llama_source.COMPILER, reason=llama_source.NO_COMPILER)
@pytest.mark.parametrize("seed", range(1, 4))
@pytest.mark.parametrize("name", ["deepseek4-moe", "kimi-k31-moe", "mamba2-dense", "qwen4exp-moe"])
def test_changes_of_placement_with_other_kinds_of_cache(tmp_path, name, seed):
    model = Model(generated_model(name, tmp_path))
    with Ring(model, (1, 3), tmp_path / "caches", context=768, seed=seed, slots=4) as ring:
        wander(ring, [(1, 3), (2,), ()], 3)
        assert ring.worst_distance(8) < CLOSE


def after_a_loss_and_a_restart(folder, name):
    """What went wrong, if anything."""
    path, prompt, distances = generated_model(name, folder), [t % 100 for t in PROMPT[:262]], []
    try:
        model = Model(path)
        cuts = model.shape.cuts[len(model.shape.cuts) // 2 :][:1]
        for interrupted in () if model.shape.embeds else (False, True):
            with Ring(model, cuts, folder / name, context=512) as ring:
                mid_answer(ring, prompt)
                if interrupted:
                    ring.place(cuts, lost=cuts)
                ring.drain()
                rows = ring.computed[0] if cuts else 0
                if interrupted:
                    ring.restart(model.shape.cuts[:1])
                ring.ask([*prompt, *ring.outputs["0"], 5], 1)
                del ring.seen[:-2]
                distances.append(ring.worst_distance())
                is_kept = all(runner.stage.is_independent for runner in ring.stages)
    except BadModelError:
        return None
    finally:
        path.unlink()
    if distances and distances[1] > max(CLOSE, 3 * distances[0]):
        return distances
    if distances and (rows + ring.computed[0] > 40) != (name in COMPUTED_AGAIN):
        return f"{rows} and {ring.computed[0]} rows were computed, and is_independent is {is_kept}"
    return None
