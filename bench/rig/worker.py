"""A baseline's process. It loads once, then writes a JSON line for each one that it reads."""

import sys

import llama_cpp
import msgspec
from msgspec import Struct

from bench.rig.generate import batched, speculated
from bench.rig.libllama import Context, ContextSettings, Model, serve_rpc
from bench.rig.pager import Pager
from bench.rig.work import Work


class Setup(Struct, frozen=True):
    """What the process loads. `workers` gives each RPC server's number of layers."""

    model: str
    threads: int
    context: int
    sequences: int = 1
    draft: str | None = None
    workers: dict[str, int] = {}
    gpu_layers: int = 0
    spill: bool = False


class Speculation(Struct, frozen=True):
    """Up to `depth` draft tokens a step, and fewer once the draft is below `confidence`."""

    depth: int
    confidence: float = 0.0


class Request(Struct, frozen=True):
    """Work, and the settings to run it with."""

    work: Work
    settings: ContextSettings
    speculation: Speculation | None


def serve(setup):
    model = Model(setup.model, setup.workers, setup.gpu_layers, mapped=setup.spill)
    pager = Pager(setup.model) if setup.spill else None
    sizes = (setup.context, setup.sequences, setup.threads)
    drafter = setup.draft and Context(Model(setup.draft), *sizes, ContextSettings())
    context = None
    for line in sys.stdin:
        request = msgspec.json.decode(line, type=Request)
        if context is None or context.settings != request.settings:
            if context:
                context.close()
            context = Context(model, *sizes, request.settings)
        if request.speculation:
            depth, confidence = request.speculation.depth, request.speculation.confidence
            answers = speculated(model, context, drafter, request.work, depth, confidence)
        else:
            answers = batched(model, context, request.work, pager)
        print(msgspec.json.encode(answers).decode(), flush=True)


if __name__ == "__main__":
    llama_cpp.llama_backend_init()
    match sys.argv[1:]:
        case ["rpc", endpoint, threads]:
            serve_rpc(endpoint, int(threads))
        case ["model", setup]:
            serve(msgspec.json.decode(setup, type=Setup))
