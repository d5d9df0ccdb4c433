"""Small jobs. A job's `sample` setting names its leader, and workers call what messages name."""

import hashlib
import json
import os
import random
import signal
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

from potluck.core.errors import BadModelError, CancelledError, PotluckError
from potluck.core.jobs import Status
from potluck.jobs.channel import Gone


def lead(spec, context):
    settings = dict(spec.settings)
    return globals()[settings.pop("sample")](spec, context, **settings)


def work(channel):
    print("A worker prints.")
    os.write(1, b"\xff\xff\xff\x7f So does its native code.\n")
    while True:
        name, *arguments = json.loads(channel.receive("do").body)
        result = globals()[name](channel, *arguments)
        channel.send(channel.leader, "done", json.dumps(result).encode())


def send_call(context, worker, *call):
    context.send(worker, "do", json.dumps(call).encode())


def call_worker(context, worker, *call):
    send_call(context, worker, *call)
    return json.loads(context.receive("done", worker).body)


def spawn(context, name, ram=0):
    machine = next(each.machine for each in context.resources() if each.machine.name == name)
    return context.spawn(machine.id, {"ram": ram})


def attempt(call, *arguments):
    try:
        call(*arguments)
    except PotluckError as error:
        return f"{error.code}: {error}"
    return None


def await_end(context, worker):
    try:
        context.receive("nothing", worker)
    except Gone as gone:
        return [str(gone), gone.crashed]


# What workers do.


def about(channel):
    facts = {
        "node": channel.node,
        "host": channel.host,
        "code": channel.may_run_code,
        "pid": os.getpid(),
    }
    facts["finds_kernels"] = find_spec("kernels") is not None
    return facts | {"token": os.environ.get("HF_TOKEN"), "cwd": str(Path.cwd())}


def payloads(sizes):
    return (random.Random(index).randbytes(size) for index, size in enumerate(sizes))


def digests(bodies):
    return [hashlib.sha256(body).hexdigest() for body in bodies]


def swap(channel, other, sizes):
    """Both send everything before either reads."""
    for body in payloads(sizes):
        channel.send(other, "data", body)
    return digests(channel.receive("data", other).body for _ in sizes) == digests(payloads(sizes))


def send_and_crash(channel, sizes):
    for body in payloads(sizes):
        channel.send(channel.leader, "data", body)
    print("Out of cheese.", file=sys.stderr)
    os._exit(3)


def start_child(channel):
    return subprocess.Popen(["sleep", "600"]).pid


def freeze(channel):
    os.kill(os.getpid(), signal.SIGSTOP)


def drain(channel, count):
    return sum(len(channel.receive("data").body) for _ in range(count))


# What leaders do.


def inspect_nodes(spec, context):
    found = {"leader": about(context)}
    for each in context.resources():
        name = each.machine.name
        if each.refusal:
            found[name] = {"refusal": each.refusal, "forced": attempt(spawn, context, name)}
        else:
            found[name] = call_worker(context, spawn(context, name), "about")
    return found


def exchange(spec, context, sizes):
    a, b = spawn(context, "a"), spawn(context, "b")
    send_call(context, a, "swap", b, sizes)
    whole = [call_worker(context, b, "swap", a, sizes), json.loads(context.receive("done", a).body)]
    send_call(context, b, "send_and_crash", sizes)
    last = digests(context.receive("data", b).body for _ in sizes)
    return {"whole": [*whole, last == digests(payloads(sizes))], "end": await_end(context, b)}


def worker_failures(spec, context):
    frozen, stopped, crashing = (spawn(context, "b") for _ in range(3))
    children = [
        call_worker(context, worker, "start_child") for worker in (frozen, stopped, crashing)
    ]
    send_call(context, frozen, "freeze")
    send_call(context, crashing, "send_and_crash", [])
    context.stop_worker(stopped)
    ends = [await_end(context, worker) for worker in (frozen, stopped, crashing)]
    return {"children": children, "ends": ends, "send": attempt(context.send, frozen, "do", b"")}


def memory(spec, context, ram):
    first = spawn(context, "b", ram)
    steps = [attempt(spawn, context, "b", ram), attempt(context.resize, first, {"ram": 2 * ram})]
    context.stop_worker(first)
    second = spawn(context, "b", ram)
    context.resize(second, {"ram": 0})
    return {"steps": [*steps, attempt(spawn, context, "b", ram)]}


def count(spec, context, steps=10**6, on=(), ram=0):
    """Counts until it is stopped, with workers on those nodes, and keeps its place."""
    place = Path(spec.out) / "place"
    start = int(place.read_text()) if spec.resume and place.exists() else 0
    workers = [spawn(context, name, ram) for name in on]
    pids = [os.getpid(), *(call_worker(context, w, "about")["pid"] for w in workers)]
    pids += [call_worker(context, worker, "start_child") for worker in workers]
    notes, curve = (f"pids {json.dumps(pids)}", f"from {start}"), []
    for step in range(start + 1, steps + 1):
        curve += [(step, 1 / step)] * 40 + [(step, float("nan"))]
        lost = tuple(str(gone) for gone in map(context.gone, workers) if gone)
        figures = {"step": step, "steps": steps, "rate": 1234.5, "left_s": 61.0}
        status = Status(phase="counting", curves={"loss": curve}, notes=notes + lost, **figures)
        context.publish(status, waiting=bool(lost))
        time.sleep(0.05)
        if context.stopping or (Path(spec.out) / "enough").exists():
            place.write_text(str(step))
            if context.stopping:
                raise CancelledError("Stopped.")
            break
    return {"start": start, "final_loss": float("nan"), "nodes": list(on)}


def outlast_node(spec, context, name_of_node):
    worker = spawn(context, name_of_node)
    call_worker(context, worker, "about")
    context.publish(Status(phase="spawned"))
    while any(each.machine.name == name_of_node for each in context.resources()):
        time.sleep(0.05)
    time.sleep(1)  # As a checkpoint takes.
    return {"response_from": call_worker(context, worker, "about")["node"]}


def ignore_stop(spec, context):
    context.publish(Status(phase="deaf"))
    time.sleep(600)


def take_all(spec, context, ram):
    while context.resources()[0].machine.memory["ram"] < ram:
        time.sleep(0.1)
    spawn(context, "a", ram)
    return {}


def refuse(spec, context):
    raise BadModelError("That is no model.")


def crash(spec, context, times):
    with (Path(spec.out) / "tries").open("a+") as tries:
        tries.write("r" if spec.resume else "n")
        tries.seek(0)
        if len(history := tries.read()) <= times:
            raise ZeroDivisionError("by design")
    return {"tries": history}


def pace(spec, context, size, count):
    worker = spawn(context, "b")
    call_worker(context, worker, "about")
    began = time.perf_counter()
    for _ in range(50):
        call_worker(context, worker, "drain", 0)
    round_trip_s = (time.perf_counter() - began) / 50
    body, began = os.urandom(size), time.perf_counter()
    for _ in range(count):
        context.send(worker, "data", body)
    moved = call_worker(context, worker, "drain", count)
    return {"round_trip_s": round_trip_s, "bytes_per_s": moved / (time.perf_counter() - began)}
