"""Eight requests on a random-weight Qwen 3.5 over three loopback nodes, over whole libllama.

It also times one request on three nodes at 20 ms, without draft tokens and with a stand-in drafter.
Random weights agree on nothing, so a bias leaves two tokens, and the temperature is so high that
the noise, which both models get, mostly decides. The share of draft tokens accepted is reported.
"""

from statistics import median

from bench.rig import baseline, compare, machine, models
from bench.rig.ours import cluster, split_flag
from bench.rig.prompts import by_turns
from bench.rig.work import Work, total_speed
from bench.throughput import CONTEXT, REQUESTS, SETTINGS

NAMES = "abc"
DELAY_MS = 20


def run(quick=False):
    path, threads = models.random_hybrid(), machine.core_count()
    split = split_flag(NAMES, models.layer_counts(path, [1, 1, 1]))
    # Its tokenizer takes a token for every two letters, so the prompts are cut to the usual length.
    prompts = tuple(prompt[:48] for _, prompt in by_turns(REQUESTS))
    works = [Work(prompts, 16 if quick else 96, ignore_eos=True)] * (1 if quick else 3)
    with (
        cluster({name: {"threads": threads} for name in NAMES}) as ours,
        baseline.whole(path, threads, CONTEXT, sequences=REQUESTS) as whole,
    ):
        ours.load(path, CONTEXT, split)
        best = whole.tuned(quick, SETTINGS, [Work(prompts, 24, ignore_eos=True)], total_speed)
        result = compare.medians({"ours": ours, "baseline": best}, works, total_speed)
    return result | {"baseline": best.describe(), "one_request": _one_request(path, split, quick)}


def _one_request(path, split, quick):
    found = {}
    with machine.network(len(NAMES)) as net:
        hosts = zip(NAMES, net.hosts, strict=True)
        with cluster({n: {"host": h, "threads": machine.core_count()} for n, h in hosts}) as ours:
            drafting = {
                "plain": ["--no-speculation"],
                "drafted": ["--draft", models.random_drafter()],
            }
            for name, flags in drafting.items():
                net.set_delay(0)
                ours.load(path, CONTEXT, split, *flags)
                net.set_delay(DELAY_MS, DELAY_MS / 4)
                runs = [_two_tokens(ours, seed) for seed in range(1 if quick else 3)]
                found[name] = {key: median(run[key] for run in runs) for key in runs[0]}
    return found | {"gain": found["drafted"]["tokens_per_s"] / found["plain"]["tokens_per_s"]}


def _two_tokens(ours, seed, tokens=96):
    trace = ours.trace(max_tokens=tokens, seed=seed, temperature=2, logit_bias={261: 100, 262: 100})
    first, *_, last = (lap for lap in trace["laps"] if lap[2] <= 16)
    accepted = trace["guesses_accepted"]
    return {
        "tokens_per_s": (tokens - 1) / (last[1] - first[1]),
        "tokens_that_were_drafted": accepted / tokens,
        "draft_tokens_accepted": accepted / max(1, trace["guesses_sent"]),
    }
