"""Running a function in a fresh process, for what can't be undone or measured in pytest's own."""

import json
import os
import subprocess
import sys
from pathlib import Path


def in_child(function, *arguments, **environment):
    """Arguments and the result travel as JSON, and paths arrive as text."""
    module = ".".join(Path(function.__code__.co_filename).with_suffix("").parts[-3:])
    call = f"from {module} import {function.__name__} as f; result = f(*json.loads(sys.argv[1]))"
    return run(call, json.dumps(arguments, default=str), **environment)


def run(code, *argv, **environment):
    """Gives what `code` leaves in `result`."""
    script = f"import json, sys\n{code}\nprint(json.dumps(result))"
    done = subprocess.run(
        [sys.executable, "-c", script, *argv],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])
