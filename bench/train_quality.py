"""PyTorch DDP's validation loss over ours, on two nodes with a core each, after equal tokens.

Both train the same new llama of 2.2 million parameters with Muon, from the same weights on the same
rows, and no row twice: 2.04 tokens a parameter. Ours must also beat one node that makes as many
steps alone. The same run counts every byte that either side puts on the wire, from its start to its
end. `--sweep` tries all of GRID at this size, which takes hours, and uses the best.
"""

import math

from bench.rig import ddp, prose, trainers
from bench.rig.compare import say
from bench.rig.sweep import sweep as try_all
from bench.rig.tuning import BEST, GRID, STEPS


def run(steps=STEPS, seed=0, sweep=False):
    with prose.prose() as folder, trainers.two_hosts() as network:
        tried = try_all(folder, steps, seed, GRID) if sweep else {}
        best = BEST | {side: pairs[0][1] for side, pairs in tried.items()}
        with trainers.submitter(network.hosts) as node:
            flags = prose.flags(folder, steps, seed) | best["ours"]
            ours = _counted("ours", network, lambda: trainers.train_ours(node, folder, flags))

        def peer(side, hosts):
            settings = best[side] | {"steps": steps, "seed": seed}
            return _counted(side, network, lambda: trainers.train_ddp(hosts, folder, **settings))

        baseline, alone = peer("ddp", network.hosts), peer("alone", network.hosts[:1])
        judged = ddp.judge(folder, seed, folder / trainers.OUT)
    assert math.isclose(judged, ours["validation_loss"], rel_tol=1e-3), (judged, ours)
    ours["validation_loss"] = judged
    assert ours["tokens"] == baseline["tokens"] == 2 * alone["tokens"]
    assert judged < alone["validation_loss"], f"One node alone did better: {alone}, not {ours}."
    return {
        "ratio": baseline["validation_loss"] / judged,
        "alone_over_ours": alone["validation_loss"] / judged,
        "traffic_ratio": baseline["bytes"] / ours["bytes"],
        "ours": ours,
        "baseline": baseline,
        "alone": alone,
        "settings": best,
        **({"tried": tried} if sweep else {}),
    }


def _counted(side, network, train):
    before = trainers.wire_bytes(network)
    result = train() | {"bytes": trainers.wire_bytes(network) - before}
    say(f"{side}: {result}")
    return result
