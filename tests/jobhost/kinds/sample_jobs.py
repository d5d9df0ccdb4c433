"""Small jobs. A job's `errand` setting names its leader, and workers do what letters tell them."""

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


def lead(spec, office):
    settings = dict(spec.settings)
    return globals()[settings.pop("errand")](spec, office, **settings)


def work(post):
    print("A worker prints.")
    os.write(1, b"\xff\xff\xff\x7f So does its native code.\n")
    while True:
        name, *arguments = json.loads(post.receive("do").body)
        answer = globals()[name](post, *arguments)
        post.send(post.leader, "done", json.dumps(answer).encode())


def tell(office, worker, *words):
    office.send(worker, "do", json.dumps(words).encode())


def ask(office, worker, *words):
    tell(office, worker, *words)
    return json.loads(office.receive("done", worker).body)


def spawn(office, name, ram=0):
    machine = next(offer.machine for offer in office.resources() if offer.machine.name == name)
    return office.spawn(machine.id, {"ram": ram})


def attempt(call, *arguments):
    try:
        call(*arguments)
    except PotluckError as error:
        return f"{error.code}: {error}"
    return None


def await_end(office, worker):
    try:
        office.receive("nothing", worker)
    except Gone as gone:
        return [str(gone), office.crashed(worker)]


# What workers do.


def about(post):
    facts = {"node": post.node, "host": post.host, "code": post.may_run_code, "pid": os.getpid()}
    facts["finds_kernels"] = find_spec("kernels") is not None
    return facts | {"token": os.environ.get("HF_TOKEN"), "cwd": str(Path.cwd())}


def letters(sizes):
    return (random.Random(index).randbytes(size) for index, size in enumerate(sizes))


def digests(bodies):
    return [hashlib.sha256(body).hexdigest() for body in bodies]


def swap(post, other, sizes):
    """Both send everything before either reads."""
    for body in letters(sizes):
        post.send(other, "data", body)
    return digests(post.receive("data", other).body for _ in sizes) == digests(letters(sizes))


def last_words(post, sizes):
    for body in letters(sizes):
        post.send(post.leader, "data", body)
    print("Out of cheese.", file=sys.stderr)
    os._exit(3)


def start_child(post):
    return subprocess.Popen(["sleep", "600"]).pid


def freeze(post):
    os.kill(os.getpid(), signal.SIGSTOP)


def drain(post, count):
    return sum(len(post.receive("data").body) for _ in range(count))


# What leaders do.


def survey(spec, office):
    found = {"leader": about(office)}
    for offer in office.resources():
        name = offer.machine.name
        if offer.refusal:
            found[name] = {"refusal": offer.refusal, "forced": attempt(spawn, office, name)}
        else:
            found[name] = ask(office, spawn(office, name), "about")
    return found


def exchange(spec, office, sizes):
    a, b = spawn(office, "a"), spawn(office, "b")
    tell(office, a, "swap", b, sizes)
    whole = [ask(office, b, "swap", a, sizes), json.loads(office.receive("done", a).body)]
    tell(office, b, "last_words", sizes)
    last = digests(office.receive("data", b).body for _ in sizes)
    return {"whole": [*whole, last == digests(letters(sizes))], "end": await_end(office, b)}


def mishaps(spec, office):
    frozen, dismissed, crashing = (spawn(office, "b") for _ in range(3))
    children = [ask(office, worker, "start_child") for worker in (frozen, dismissed, crashing)]
    tell(office, frozen, "freeze")
    tell(office, crashing, "last_words", [])
    office.stop_worker(dismissed)
    ends = [await_end(office, worker) for worker in (frozen, dismissed, crashing)]
    return {"children": children, "ends": ends, "send": attempt(office.send, frozen, "do", b"")}


def memory(spec, office, ram):
    first = spawn(office, "b", ram)
    steps = [attempt(spawn, office, "b", ram), attempt(office.resize, first, {"ram": 2 * ram})]
    office.stop_worker(first)
    second = spawn(office, "b", ram)
    office.resize(second, {"ram": 0})
    return {"steps": [*steps, attempt(spawn, office, "b", ram)]}


def count(spec, office, steps=10**6, on=(), ram=0):
    """Counts until it is stopped, with workers on those nodes, and keeps its place."""
    place = Path(spec.out) / "place"
    start = int(place.read_text()) if spec.resume and place.exists() else 0
    workers = [spawn(office, name, ram) for name in on]
    pids = [os.getpid(), *(ask(office, w, "about")["pid"] for w in workers)]
    pids += [ask(office, worker, "start_child") for worker in workers]
    notes, curve = (f"pids {json.dumps(pids)}", f"from {start}"), []
    for step in range(start + 1, steps + 1):
        curve += [(step, 1 / step)] * 40 + [(step, float("nan"))]
        lost = tuple(filter(None, map(office.gone, workers)))
        figures = {"step": step, "steps": steps, "rate": 1234.5, "left_s": 61.0}
        status = Status(phase="counting", curves={"loss": curve}, notes=notes + lost, **figures)
        office.publish(status, waiting=bool(lost))
        time.sleep(0.05)
        if office.stopping or (Path(spec.out) / "enough").exists():
            place.write_text(str(step))
            if office.stopping:
                raise CancelledError("Stopped.")
            break
    return {"start": start, "final_loss": float("nan"), "nodes": list(on)}


def see_off(spec, office, name_of_node):
    worker = spawn(office, name_of_node)
    ask(office, worker, "about")
    office.publish(Status(phase="hired"))
    while any(offer.machine.name == name_of_node for offer in office.resources()):
        time.sleep(0.05)
    time.sleep(1)  # As a checkpoint takes.
    return {"last_words_from": ask(office, worker, "about")["node"]}


def dawdle(spec, office):
    office.publish(Status(phase="deaf"))
    time.sleep(600)


def take_all(spec, office, ram):
    while office.resources()[0].machine.memory["ram"] < ram:
        time.sleep(0.1)
    spawn(office, "a", ram)
    return {}


def refuse(spec, office):
    raise BadModelError("That is no model.")


def crash(spec, office, times):
    with (Path(spec.out) / "tries").open("a+") as tries:
        tries.write("r" if spec.resume else "n")
        tries.seek(0)
        if len(history := tries.read()) <= times:
            raise ZeroDivisionError("by design")
    return {"tries": history}


def pace(spec, office, size, count):
    worker = spawn(office, "b")
    ask(office, worker, "about")
    began = time.perf_counter()
    for _ in range(50):
        ask(office, worker, "drain", 0)
    round_trip_s = (time.perf_counter() - began) / 50
    body, began = os.urandom(size), time.perf_counter()
    for _ in range(count):
        office.send(worker, "data", body)
    moved = ask(office, worker, "drain", count)
    return {"round_trip_s": round_trip_s, "bytes_per_s": moved / (time.perf_counter() - began)}
