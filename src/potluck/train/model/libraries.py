"""peft and bitsandbytes. They are imported late, since full training needn't wait for them."""

import importlib
import logging
from typing import Any

from potluck.jobs.task import refuse_hub_code


def bitsandbytes() -> Any:
    refuse_hub_code()
    # It would advise installing `kernels`.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    return importlib.import_module("bitsandbytes")


def peft() -> Any:
    bitsandbytes()  # Or peft would import it.
    return importlib.import_module("peft")
