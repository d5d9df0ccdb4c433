"""How much more the store may write: within its owner's cap, and never the disk's last space."""

import shutil
from pathlib import Path

from potluck.core.errors import DiskError
from potluck.core.units import GIB, format_size
from potluck.models.tensor_file import writing

RESERVE_BYTES = GIB  # Or a twentieth of a small disk.
SPARE_RESERVE_BYTES = 20 * GIB  # Or a fifth. For tensors that nothing needs yet.


def require_free(folder: Path, name: str, nbytes: int, *, spare: bool = False) -> None:
    with writing(folder):
        disk = shutil.disk_usage(folder)
    most, share = (SPARE_RESERVE_BYTES, 5) if spare else (RESERVE_BYTES, 20)
    reserve = min(most, disk.total // share)
    if nbytes + reserve > disk.free:
        raise DiskError(
            f"{name} needs {format_size(nbytes)} more in {folder}, but the disk has "
            f"{format_size(disk.free)} free, and {format_size(reserve)} must stay so. Free some "
            "space (`potluck rm` removes a model), or set POTLUCK_HOME to a larger disk."
        )


def require_under_cap(name: str, nbytes: int, taken_bytes: int, cap_bytes: int) -> None:
    if taken_bytes + nbytes > cap_bytes:
        raise DiskError(
            f"{name} needs {format_size(nbytes)} more, but the store has "
            f"{format_size(taken_bytes)} of the {format_size(cap_bytes)} that --disk allows. "
            "Remove a model with `potluck rm`, or raise --disk."
        )
