"""Decides where a model runs: on which devices, in which order, and with which layers on each.

The planner does no I/O, and the order of its inputs never changes its result.

Objective. It minimises the predicted time of the typical request: a prefill of `prompt_tokens`,
cut into chunks that follow one another round the ring, and then OUTPUT_TOKENS decode steps.

    request_s = OUTPUT_TOKENS * (sum over stages and hops of one token's time)
              + (sum over stages and hops of one chunk's time)
              + (chunks - 1) * bottleneck

The bottleneck is the longest that any one stage or link spends on a chunk. A layer's time comes
from a roofline model of the device's measured speeds, and a hop's from latency and bandwidth.

Constraints. The stages cover the layers in order and end only at the model's legal cuts. A device
holds at most one stage, each hop of the ring has a working link, and no memory pool is exceeded.
A user may also fix the context, the cache type, the ring (--split) and the number of replicas.

Algorithm. Branch and bound grows rings a stage at a time, under lower bounds from dynamic
programming. Up to 7 devices it considers every ring. In a larger cluster a greedy heuristic
proposes rings, and the same search chooses their cuts. The context is then lengthened while that
costs under 2%, and the cuts are moved to suit speculative decoding.

    propose.py       `plan`, which runs the steps below
    cost.py          the time of a layer, of a hop, and of loading a stage
    problem.py       the inputs as arrays of time and memory, and the terms that the search uses
    solve.py         which search to run for a cluster's size, and how long a context to take
    search.py        the branch and bound
    bounds.py        the device orders that it walks, and its lower bounds
    greedy.py        candidate rings for a large cluster
    split.py         the solver for a ring that the user named
    replicas.py      dividing the devices among several replicas
    prediction.py    the speed of a given ring, with shared cores and draft tokens
    offload.py       large batches and spare memory, where a GPU computes on weights in RAM
    drafter.py       a draft model on an idle device of the head's machine
    recovery.py      `replan`, which keeps the stages that survived a failure
    explain.py       why a device is unused, or why a model doesn't fit and what would
    cluster_file.py  an imagined cluster, from a TOML file
"""

from potluck.planner.cost import load_time_s, request_s
from potluck.planner.prediction import predict
from potluck.planner.propose import plan
from potluck.planner.recovery import replan

__all__ = ["load_time_s", "plan", "predict", "replan", "request_s"]
