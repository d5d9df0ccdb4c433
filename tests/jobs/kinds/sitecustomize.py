"""With this folder on PYTHONPATH, a node's jobs are those of `errands.py`, which need no torch."""

import os
import sys

if "potluck.jobhost" in sys.orig_argv:
    import errands

    sys.modules["potluck.train.leader"] = sys.modules["potluck.train.worker"] = errands
if os.environ.get("WITHOUT_TORCH"):
    sys.modules["torch"] = None
