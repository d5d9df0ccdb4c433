"""Running contenders by turns, and summing up. A contender has `generate(work) -> [Response]`."""

import sys
from statistics import geometric_mean, median
from typing import Literal

from bench.rig.prompts import PROMPTS, by_turns
from bench.rig.work import Work, decode_speed

Sampling = Literal["both", "greedy", "0.7"]


def say(message):
    print(message, file=sys.stderr, flush=True)


def interleave(contenders, works, speed=decode_speed):
    """Each contender's runs. Who goes first rotates, so that drift favours nobody."""
    runs = {name: [] for name in contenders}
    names = list(contenders)
    for index, work in enumerate(works):
        turn = index % len(names)
        prompt_tokens = set()
        for name in names[turn:] + names[:turn]:
            responses = contenders[name].generate(work)
            prompt_tokens.add(sum(response.prompt_tokens for response in responses))
            runs[name].append(
                {
                    "tokens_per_s": speed(responses),
                    "tokens": sum(response.tokens for response in responses),
                    "first_token_s": max(response.first_s for response in responses),
                }
                | ({"disk_bytes": responses[0].disk_bytes} if responses[0].disk_bytes else {})
            )
        assert len(prompt_tokens) == 1, f"The contenders saw different prompts: {prompt_tokens}."
        figures = ", ".join(f"{name} {runs[name][-1]['tokens_per_s']:.2f}" for name in names)
        say(f"  {index + 1}/{len(works)}, tokens/s: {figures}")
    return runs


def speeds(runs):
    return [run["tokens_per_s"] for run in runs]


def medians(contenders, works, speed=decode_speed):
    """`ratio` is the median of "ours" over that of "baseline"."""
    runs = interleave(contenders, works, speed)
    middle = {name: median(speeds(runs[name])) for name in runs}
    return {"ratio": middle["ours"] / middle["baseline"], "tokens_per_s": middle, "runs": runs}


def plain_decode(quick, rounds=7, tokens=64, temperature=0.0):
    """The same request several times, for contenders that don't speculate."""
    work = Work(PROMPTS["explanation"][:1], 16 if quick else tokens, temperature, ignore_eos=True)
    return [work] * (3 if quick else rounds)


def temperatures(sampling):
    every = {"greedy": 0.0, "0.7": 0.7}
    return every if sampling == "both" else {sampling: every[sampling]}


def prompt_set(contenders, temperature, quick):
    """Geometric means over the fixed prompts, for all of them and for each kind."""
    say(f"The prompt set at temperature {temperature}")
    pairs = by_turns(4 if quick else 12)
    works = [
        Work((prompt,), 32 if quick else 128, temperature, seed)
        for seed, (_, prompt) in enumerate(pairs, 1)
    ]
    runs = interleave(contenders, works)
    for series in runs.values():
        for run, (kind, _) in zip(series, pairs, strict=True):
            run["kind"] = kind
    kinds = {
        kind: means({name: [run for run in runs[name] if run["kind"] == kind] for name in runs})
        for kind in PROMPTS
    }
    return means(runs) | {"kinds": kinds, "runs": runs}


def means(runs):
    mean = {name: geometric_mean(speeds(runs[name])) for name in runs}
    others = {name: mean["ours"] / mean[name] for name in mean if name not in ("ours", "baseline")}
    return {
        "ratio": mean["ours"] / mean["baseline"],
        **{f"ratio_over_{name}": ratio for name, ratio in others.items()},
        "tokens_per_s": mean,
    }


def led_by_first(parts):
    """Named results, with the first one's ratio as that of the whole."""
    return {"ratio": next(iter(parts.values()))["ratio"], **parts}
