"""A baseline's process. It loads once, then answers each JSON line on stdin with one on stdout."""

import sys

import llama_cpp
import msgspec
from msgspec import Struct

from bench.rig.generate import batched, speculated
from bench.rig.libllama import Context, ContextSettings, Model, serve_rpc
from bench.rig.pager import Pager
from bench.rig.work import Work


class Setup(Struct, frozen=True):
    model: str
    threads: int
    context: int
    sequences: int = 1
    draft: str | None = None
    workers: dict[str, int] = {}
    gpu_layers: int = 0
    spill: bool = False


class Guessing(Struct, frozen=True):
    depth: int
    confidence: float = 0.0


class Order(Struct, frozen=True):
    work: Work
    settings: ContextSettings
    guessing: Guessing | None


def serve(setup):
    model = Model(setup.model, setup.workers, setup.gpu_layers, mapped=setup.spill)
    pager = Pager(setup.model) if setup.spill else None
    sizes = (setup.context, setup.sequences, setup.threads)
    drafter = setup.draft and Context(Model(setup.draft), *sizes, ContextSettings())
    context = None
    for line in sys.stdin:
        order = msgspec.json.decode(line, type=Order)
        if context is None or context.settings != order.settings:
            if context:
                context.close()
            context = Context(model, *sizes, order.settings)
        if order.guessing:
            depth, confidence = order.guessing.depth, order.guessing.confidence
            answers = speculated(model, context, drafter, order.work, depth, confidence)
        else:
            answers = batched(model, context, order.work, pager)
        print(msgspec.json.encode(answers).decode(), flush=True)


if __name__ == "__main__":
    llama_cpp.llama_backend_init()
    match sys.argv[1:]:
        case ["rpc", endpoint, threads]:
            serve_rpc(endpoint, int(threads))
        case ["model", setup]:
            serve(msgspec.json.decode(setup, type=Setup))
