"""Three loopback nodes with hot layers, over one with room for half of the model.

The baseline is libllama on a mapped copy of the file. Before each token the second half is unmapped
(madvise) and dropped from the page cache (posix_fadvise), off the clock. The kernel's count of
bytes read from disk has to confirm it. A real shortage would be worse: the kernel drops the oldest
pages, which are the next ones needed.
"""

import shutil
import sys
import tempfile

from bench.rig import baseline, compare, machine, models
from bench.rig.models import CONTEXT, Size
from bench.rig.ours import cluster, split_flag

NAMES = "abc"


def run(model: Size = "1.7B", quick=False):
    machine.require_linux()
    path, threads = models.path(model), machine.core_count()
    with (
        tempfile.TemporaryDirectory(dir=path.parent) as folder,  # The usual place may be in RAM.
        cluster({name: {"threads": threads} for name in NAMES}) as ours,
        baseline.whole(shutil.copy(path, folder), threads, CONTEXT, spill=True) as spilling,
    ):
        split = split_flag(NAMES, models.layer_counts(path, [1, 1, 1]))
        ours.load(path, CONTEXT, split, "--no-speculation")
        works = compare.plain_decode(quick, rounds=5, tokens=32)
        result = compare.medians({"ours": ours, "baseline": spilling}, works)
    runs = result["runs"]["baseline"]
    bytes_a_token = sum(r.get("disk_bytes", 0) for r in runs) / sum(r["tokens"] - 1 for r in runs)
    share = bytes_a_token / path.stat().st_size
    if not 0.45 < share < 0.55:
        sys.exit(f"The baseline read {share:.0%} of the model from disk a token instead of half.")
    disk_bytes_per_s = bytes_a_token * result["tokens_per_s"]["baseline"]
    return result | {"share_read_a_token": share, "disk_mb_per_s": disk_bytes_per_s / 1e6}
