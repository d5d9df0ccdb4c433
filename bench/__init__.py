"""One module a benchmark, each with `run(...) -> dict`. What they share is in `rig`."""
