"""The training settings that `--sweep` tries for each side, and those that are used without it.

The rate in BEST was the best of the three for both DDP and ours. The lone node's wasn't tuned.
"""

STEPS = 2400

_SCHEDULE = {"warmup": STEPS // 10, "schedule": "linear"}
# Shorter rounds cost more traffic.
_ROUNDS = {"round_steps": 44, "delta_bits": 2, "outer_lr": 1.0, "outer_momentum": 0.5}
_FIXED = {"ddp": _SCHEDULE, "ours": _SCHEDULE | _ROUNDS, "alone": _SCHEDULE}
_RATES = (7e-3, 12e-3, 20e-3)

GRID = {side: [fixed | {"lr": lr} for lr in _RATES] for side, fixed in _FIXED.items()}
BEST = {side: fixed | {"lr": 12e-3} for side, fixed in _FIXED.items()}
