"""The training settings that `--sweep` tries for each side, and those that are used without it."""

STEPS = 4300

_SCHEDULE = {"warmup": STEPS // 10, "schedule": "linear"}
# Shorter rounds cost more traffic.
_ROUNDS = {"round_steps": 34, "delta_bits": 2, "outer_lr": 0.9, "outer_momentum": 0.7}
_FIXED = {"ddp": _SCHEDULE, "ours": _SCHEDULE | _ROUNDS, "alone": _SCHEDULE}
# The outer momentum makes our steps longer, so our rates are lower.
_RATES = {"ddp": (4e-3, 8e-3, 16e-3), "ours": (2.5e-3, 5e-3, 8e-3), "alone": (3e-3, 6e-3, 12e-3)}

GRID = {side: [fixed | {"lr": lr} for lr in _RATES[side]] for side, fixed in _FIXED.items()}
BEST = {side: settings[1] for side, settings in GRID.items()}
