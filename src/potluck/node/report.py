"""`potluck doctor --report`: what we need to know of a machine, and nothing that identifies it."""

import platform
from importlib.metadata import version
from pathlib import Path

from potluck.core.errors import PotluckError
from potluck.core.units import format_size
from potluck.engine.cores import default_threads
from potluck.engine.host import total_ram
from potluck.install.engines import current_engine
from potluck.install.gpus import find_gpus
from potluck.node.hardware import Hardware
from potluck.node.settings import Settings


def machine_report() -> list[str]:
    """A failure is a line of the report, since that is when one is wanted most."""
    gpus = find_gpus()
    driver = ", whose driver runs CUDA {}.{}".format(*gpus.cuda) if gpus.cuda else ""
    lines = [
        f"Potluck {version('potluck')}, Python {platform.python_version()}, {platform.platform()}",
        f"{default_threads()} cores, {format_size(total_ram())} of RAM",
        f"GPU vendor: {gpus.vendor or 'none'}{driver}",
    ]
    try:
        engine = current_engine()
        test = engine.test
        lines += [f"Engine {engine.version}, {engine.origin}"]
        lines += [f"Back ends: {', '.join(test.backends)}"]
        lines += filter(None, (test.load_error, gpus.advice(test.backends, test.with_devices)))
        for each in test.devices:
            errors = f"kernels off by {each.kernel_error:.1%}, a model by {each.model_error:.1%}"
            lines.append(f"{each.name} ({each.description}): {each.problem or errors}")
        for device in Hardware(Settings()).devices:
            speed = device.speeds["q4"]
            lines.append(
                f"{device.name} at four bits: decodes {speed.decode_bytes_per_s / 1e9:.1f} GB/s, "
                f"prefills {speed.prompt_params_per_s / 1e9:.0f} G parameters/s"
            )
    except PotluckError as error:
        lines.append(f"Failed: {error}")
    return [line.replace(str(Path.home()), "~") for line in lines]
