"""With this folder on PYTHONPATH, a node's jobs are those of `sample_jobs.py`, which need no torch.

The node also logs a traceback for each `fsync` on its event loop, which tests look for.
"""

import asyncio
import os
import sys
import traceback


def checked_fsync(descriptor, fsync=os.fsync):
    if asyncio._get_running_loop():
        print("Traceback of an fsync on the event loop:", file=sys.stderr)
        traceback.print_stack()
    fsync(descriptor)


os.fsync = checked_fsync
if "potluck.jobhost" in sys.orig_argv:
    import sample_jobs

    sys.modules["potluck.train.leader"] = sys.modules["potluck.train.worker"] = sample_jobs
if os.environ.get("WITHOUT_TORCH"):
    sys.modules["torch"] = None
