"""What this machine's second core adds: two whole models at once, a core each, over one alone.

Potluck takes no part. Cores that share memory or a host slow each other down, so this bounds
`single`, `prefill` and `throughput`. The ratio is that of decoding; prefill is reported too.
"""

from concurrent.futures import ThreadPoolExecutor
from statistics import median

from bench.rig import baseline, compare, machine, models
from bench.rig.models import CONTEXT, Size
from bench.rig.work import Work, decode_speed, prompt_speed

SPEEDS = {"decoding": decode_speed, "prompts": prompt_speed}


def run(model: Size = "1.7B", quick=False):
    path, cores = models.path(model), machine.two_cores()
    work = Work((models.long_prompt(path, 64),), 24, ignore_eos=True)
    gains = {name: [] for name in SPEEDS}
    with (
        baseline.whole(path, 1, CONTEXT, cores[:1]) as first,
        baseline.whole(path, 1, CONTEXT, cores[1:2]) as second,
        ThreadPoolExecutor(2) as pool,
    ):
        copies = first, second
        for turn in range(2 if quick else 8):
            alone = copies[turn % 2].generate(work)
            together = list(pool.map(lambda copy: copy.generate(work), copies))
            for name, speed in SPEEDS.items():
                gains[name].append(sum(map(speed, together)) / speed(alone))
    parts = {name: {"ratio": median(runs), "runs": runs} for name, runs in gains.items()}
    return compare.led_by_first(parts)
