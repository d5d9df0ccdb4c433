"""With this folder on PYTHONPATH, a node's jobs are those of `sample_jobs.py`, which need no torch."""

import os
import sys

if "potluck.jobhost" in sys.orig_argv:
    import sample_jobs

    sys.modules["potluck.train.leader"] = sys.modules["potluck.train.worker"] = sample_jobs
if os.environ.get("WITHOUT_TORCH"):
    sys.modules["torch"] = None
