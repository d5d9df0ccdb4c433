"""Stock libllama as a contender, whole or over llama.cpp RPC, with the settings that suit it best.

OpenMP reads its settings once, so there is one instance for each way of waiting. Each is suspended
except while it generates, so that its spinning threads never take a core from anyone else.
"""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import geometric_mean

import msgspec
import psutil

from bench.rig.compare import say
from bench.rig.libllama import ContextSettings
from bench.rig.prompts import PROMPTS, by_turns
from bench.rig.work import Response, Work, decode_speed
from bench.rig.worker import Request, Setup, Speculation
from potluck.engine.cores import cpu_tuning
from potluck.engine.host import HUGE_PAGES
from tests.support.nodes import pinned

WAITS = {
    "spin": {"OMP_WAIT_POLICY": "active"},
    "default": {},
    "brief spin": {"GOMP_SPINCOUNT": "10000"},
    "sleep": {"OMP_WAIT_POLICY": "passive"},
    "bound spin": {"OMP_WAIT_POLICY": "active"},
    "bound brief spin": {"GOMP_SPINCOUNT": "3000"},
}
ATTENTION = (ContextSettings(), ContextSettings(flash_attention=False))
SPECULATIONS = (
    *(Speculation(depth) for depth in (3, 1, 2, 5, 7)),
    *(Speculation(depth, confidence=0.6) for depth in (3, 7, 15)),
)
SHORT_DECODE = Work(PROMPTS["explanation"][:1], 24, ignore_eos=True)

_RPC_PORTS = itertools.count(20052)


@contextmanager
def whole(model, threads, context, cores=None, **setup):
    """The whole model in one process."""
    setup = Setup(str(model), threads, context, **setup)
    with ExitStack() as stack:
        waits = ("spin", "bound spin", "sleep") if threads > 1 and not setup.spill else ("default",)
        yield Baseline({w: _Instance(stack, w, threads).start(setup, cores=cores) for w in waits})


@contextmanager
def rpc(model, threads, context, hosts, counts, draft=None):
    """The client is on the last host, with its share of layers and the output."""
    *servers, client = hosts
    with ExitStack() as stack:
        instances = {}
        # Endless spinning would starve the others.
        for wait in ("brief spin", "bound brief spin", "default", "sleep"):
            instance = instances[wait] = _Instance(stack, wait, threads)
            endpoints = [instance.start_rpc_server(host, threads) for host in servers]
            workers = dict(zip(endpoints, counts[:-1], strict=True))
            setup = Setup(str(model), threads, context, draft=draft and str(draft), workers=workers)
            instance.start(setup, host=client)
        yield Baseline(instances)


class Baseline:
    """One choice of an instance, context settings and speculation, as a contender."""

    def __init__(self, instances, wait=None, settings=ATTENTION[0], speculation=None):
        self._instances = instances
        self._wait = wait or next(iter(instances))
        self._settings = settings
        self._speculation = speculation

    def generate(self, work):
        return self._instances[self._wait].run(Request(work, self._settings, self._speculation))

    def describe(self):
        choices = {"wait": self._wait, "context": self._settings, "guessing": self._speculation}
        return msgspec.to_builtins(choices)

    def tuned(self, quick, settings=ATTENTION, works=(SHORT_DECODE,) * 2, speed=decode_speed):
        """This baseline with the way of waiting, and then the settings, that prove quickest."""
        waits = [Baseline(self._instances, wait, settings[0]) for wait in self._instances]
        wait = _quickest(waits, quick, works, speed)._wait
        return _quickest(
            [Baseline(self._instances, wait, s) for s in settings], quick, works, speed
        )

    def drafting(self, quick, temperature):
        """This baseline with the draft model, at the depth that proves quickest."""
        works = [Work((prompt,), 48, temperature) for _, prompt in by_turns(4)]
        options = [Baseline(self._instances, self._wait, self._settings, g) for g in SPECULATIONS]
        return _quickest(options, quick, works, decode_speed)


def _quickest(options, quick, works, speed):
    if quick or len(options) == 1:
        return options[0]

    def measure(option):
        mean = geometric_mean(speed(option.generate(work)) for work in works)
        say(f"  baseline with {option.describe()}: {mean:.2f} tokens/s")
        return mean

    return max(options, key=measure)


class _Instance:
    """A client process and its RPC servers, if any."""

    def __init__(self, stack, wait, threads):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("OMP_", "GOMP_"))}
        tuning = cpu_tuning(threads) if wait.startswith("bound") else HUGE_PAGES
        self._env = inherited | {"OPENBLAS_NUM_THREADS": "1"} | tuning | WAITS[wait]
        self._stack = stack
        self._log = Path(stack.enter_context(tempfile.TemporaryDirectory()), "log.txt")
        self._processes = []

    def start_rpc_server(self, host, threads):
        port = next(_RPC_PORTS)
        endpoint = f"{host.address}:{port}"
        server = self._spawn(["rpc", endpoint, str(threads)], host)
        deadline = time.monotonic() + 60
        while f":{port:04X} " not in Path(f"/proc/{server.pid}/net/tcp").read_text():
            time.sleep(0.1)
            if server.poll() is not None or time.monotonic() > deadline:
                raise self._failure()
        return endpoint

    def start(self, setup, host=None, cores=None):
        self._spawn(["model", msgspec.json.encode(setup).decode()], host, cores)
        self.run(Request(Work(("Hello.",), 2), ATTENTION[0], None))
        return self

    def run(self, request):
        client = self._processes[-1]
        for process in self._processes:
            process.resume()
        client.stdin.write(msgspec.json.encode(request) + b"\n")
        client.stdin.flush()
        if not (line := client.stdout.readline()):
            raise self._failure()
        for process in self._processes:
            process.suspend()
        return msgspec.json.decode(line, type=list[Response])

    def _spawn(self, arguments, host=None, cores=None):
        argv = pinned([sys.executable, "-m", "bench.rig.worker", *arguments], cores)
        with self._log.open("ab") as log:
            process = psutil.Popen(
                host.wrap(argv) if host else argv,
                cwd=Path(__file__).parents[2],
                env=self._env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE if arguments[0] == "model" else log,
                stderr=log,
            )
        self._stack.enter_context(process)
        self._stack.callback(lambda: process.poll() is None and process.kill())
        self._processes.append(process)
        return process

    def _failure(self):
        return RuntimeError(
            f"The baseline failed:\n{self._log.read_text(errors='replace')[-4000:]}"
        )
