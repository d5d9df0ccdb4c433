"""`python -m bench NAME --json`. A benchmark's options are the parameters of its `run`."""

import argparse
import importlib
import inspect
import json
import pkgutil
import signal
import sys
import time
import typing
from pathlib import Path

from bench.rig.machine import describe


def names():
    modules = pkgutil.iter_modules([str(Path(__file__).parent)])
    return [m.name.replace("_", "-") for m in modules if not m.ispkg and m.name != "__main__"]


def options_parser(name, module):
    parser = argparse.ArgumentParser(
        f"python -m bench {name}",
        description=module.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--json", action="store_true", help="print the result as one line")
    for option in inspect.signature(module.run).parameters.values():
        flag = f"--{option.name.replace('_', '-')}"
        if option.default is False:
            parser.add_argument(flag, action="store_true")
        else:
            parser.add_argument(
                flag,
                default=option.default,
                type=type(option.default),
                choices=typing.get_args(option.annotation) or None,
                help="default: %(default)s",
            )
    return parser


def main():
    parser = argparse.ArgumentParser("python -m bench")
    parser.add_argument("name", choices=names())
    parser.add_argument("options", nargs=argparse.REMAINDER, help="see NAME --help")
    command = parser.parse_args()
    module = importlib.import_module(f"bench.{command.name.replace('-', '_')}")
    options = vars(options_parser(command.name, module).parse_args(command.options))
    indent = None if options.pop("json") else 2

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that children are ended.
    hardware, start = describe(), time.monotonic()
    figures = module.run(**options)
    result = {"name": command.name, "ratio": figures["ratio"], "options": options}
    if options.get("quick"):
        result["warning"] = "A quick look, with short runs and an untuned baseline. Don't quote it."
    result |= figures | {"hardware": hardware, "wall_s": round(time.monotonic() - start)}
    print(f"{command.name}: ratio {result['ratio']:.3f}", file=sys.stderr)
    print(json.dumps(result, indent=indent))


if __name__ == "__main__":
    main()
