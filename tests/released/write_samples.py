"""Using Potluck as a user would, and packing what it stored. `samples` describes the archive."""

import json
import shutil
import socket
import tarfile
import time
from pathlib import Path

from playwright.sync_api import expect

from tests.product.browsing import Visitor, button, chromium
from tests.released import samples
from tests.released.samples import get, printed, read
from tests.support.hub import StandInHub
from tests.support.nodes import Nodes
from tests.support.random_models import random_model
from tests.support.safetensors_models import edit_json, write_llama

CONFIG = f"""version = 1
memory = "700M"
disk = "1G"
device = ["cpu"]
api-key = "{samples.API_KEY}"
allow-origin = ["{samples.ORIGIN}"]
allow_host = "sample.test"
model-dir = ["{samples.ROOT}/base"]
no-standby = true
patience = 12
log-format = "json"
"""

# The delay lets a job be stopped halfway. The random numbers are the same on every processor.
_PRELUDE = """import os, random, time, torch

def linger():
    time.sleep(float(os.environ.get("SAMPLE_DELAY_S", 0)))

def uniform(seed, *shape):
    draw = random.Random(seed).uniform
    return torch.tensor([draw(-1, 1) for _ in range(torch.Size(shape).numel())]).view(shape)

def linear(width):
    model = torch.nn.Linear(width, 1)
    model.weight.data, model.bias.data = uniform(1, 1, width), uniform(2, 1)
    return model

def error(model, x):
    return (model(x)[:, 0] - x.sum(1)).square().mean()
"""
TASKS = {
    "task": """
def build():
    return linear(4)

def batches(seed):
    for number in range(1000):
        yield uniform(seed + number, 8, 4)

def loss(model, batch):
    linger()
    return error(model, batch)

def validate(model):
    return error(model, uniform(0, 8, 4)).item()
""",
    "weights": """
SETTINGS = {"population": 6, "sigma": 0.05}

def build():
    return linear(4)

def fitness(model, seed):
    linger()
    return -error(model, uniform(seed, 8, 4))
""",
    "genomes": """
SETTINGS = {"population": 6, "parents": 3}

def genome(seed):
    return [random.Random(seed).randrange(10)]

def mutate(genome, seed):
    return [*genome, random.Random(seed).randrange(10)]

def build(genome):
    model = linear(len(genome))
    model.weight.data = torch.tensor([genome]).float()
    return model

def fitness(model, seed):
    linger()
    return model.weight.sum()
""",
    "broken": "",
}
_TRAINING = "--seed 3 --lr 0.01 --schedule linear --warmup 4 --weight-decay 0.2 --clip 0.5 --keep 1"
_TRAINING += " --precision fp32 --validate-every 5 --step-timeout 500 --time-limit 1h"
_LORA = "--lora 2 --lora-alpha 3 --lora-targets q_proj,down_proj --length 24 --batch-size 2"
_LORA += " --validation 0.1 --steps 40 --checkpoint-every 0.1"
_EVOLUTION = "--generations 8 --seed 5 --timeout 200 --checkpoint-every 0.01 --target 1000"
LOADS = {
    "sample/split": "--split b=1,a --context 192 --kv-cache q8_0 --prompt-tokens 77"
    " --activations bf16 --draft sample/draft",
    "sample/base": "--replicas 2 --context 128 --no-speculation --draft none",
    "sample/adapter": "--context 96",
}


def write(release, scratch):
    root = scratch / "written"
    _write_inputs(root)
    _write_jobs(root, scratch)
    _write_homes(root, scratch)
    samples.substitute(root, str(root), samples.ROOT)
    _pack(root, release, scratch)
    expected = _expected(samples.unpack(release, scratch / "opened"))
    (root / "expected.json").write_text(json.dumps(expected))
    _pack(root, release, scratch)


def _write_inputs(root):
    (root / "tasks").mkdir(parents=True)
    for name, text in TASKS.items():
        (root / "tasks" / f"{name}.py").write_text(_PRELUDE + text)
    write_llama(root / "base")
    edit_json(root / "base" / "config.json", max_position_embeddings=1024)
    template = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
    edit_json(root / "base" / "tokenizer_config.json", chat_template=template)
    lines = (f"Table {number} brings {number * 7 % 11} pies.\n" for number in range(100))
    (root / "data.txt").write_text("".join(lines))


def _start_job(node, out, *words):
    """Returns at its first checkpoint."""
    job = printed(node, *words, "--out", out, "--detach")["id"]
    while not list(out.glob("checkpoints/*-step-*[0-9]")):
        assert not (view := get(node, f"/v1/jobs/{job}"))["ended_at"], view
        time.sleep(0.01)
    return job


def _write_jobs(root, scratch):
    tasks = root / "tasks"
    flags = {
        "lora": [root / "base", "--data", root / "data.txt", *f"{_TRAINING} {_LORA}".split()],
        "task": [tasks / "task.py", *f"{_TRAINING} --steps 20 --checkpoint-every 0.5".split()],
        "genomes": [tasks / "genomes.py", "--method", "ga", *_EVOLUTION.split()],
    }
    with Nodes(scratch / "jobs") as nodes:
        node = nodes.start("first", env=samples.offline(root) | {"SAMPLE_DELAY_S": 0.08})
        nodes.wait_ready()
        for name, command in samples.RESUMED.items():
            job = _start_job(node, root / "out" / name, command, *flags[name])
            assert node.http.delete(f"/v1/jobs/{job}").json()["state"] == "cancelled"
        done = shutil.copytree(root / "out" / "lora", scratch / "adapter")
        printed(node, "train", "--out", done, "--resume")
        shutil.rmtree(done / "checkpoints")
        edit_json(done / "adapter_config.json", base_model_name_or_path="sample/base")


def _write_homes(root, scratch):
    sizes = {"heads": 2, "kv_heads": 1, "feed_forward": 32, "vocabulary": 272, "quant": "Q8_0"}
    for name, layers in (("split", 2), ("draft", 1)):
        (scratch / name).mkdir()
        random_model(scratch / name / f"{name}-Q8_0.gguf", layers=layers, tied=True, **sizes)
    with StandInHub() as hub, Nodes(scratch / "nodes", scratch / "cache") as nodes:
        for name in ("split", "draft", "adapter"):
            hub.publish(f"sample/{name}", scratch / name)
        hub.publish("sample/base", root / "base")
        env = samples.offline(scratch) | {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": None}
        (home := nodes.root / "a" / "home").mkdir(parents=True)
        (home / "config.toml").write_text(CONFIG.replace(samples.ROOT, str(root)))
        b = nodes.start("b", env=env, flags=["--no-standby"])
        a = nodes.start("a", env=env | {"SAMPLE_DELAY_S": 0.08}, flags=["--drain", 25])
        samples.give_key(a)
        nodes.wait_ready()
        printed(a, "invite", "--rotate", "--keep", "b")
        samples.until(lambda: len(get(a, "/v1/cluster")["links"]) == 2)
        for model, flags in LOADS.items():
            printed(a, "load", model, *flags.split())
        printed(a, "pull", "sample/adapter")
        printed(a, "unload", "sample/adapter")
        printed(a, "run", "sample/draft", "Hello", "--max-tokens", 2)
        (root / "browser.json").write_text(json.dumps(_chat_in_a_browser(b)))
        tasks, out = root / "tasks", root / "out"
        printed(a, "evolve", tasks / "broken.py", "--out", out / "broken", status=(1,))
        flags = f"{_EVOLUTION} --method es --lr 0.03 --weight-decay 0.1".split()
        _start_job(a, out / "weights", "evolve", tasks / "weights.py", *flags)
        samples.until(lambda: samples.step_of(out / "weights") >= 3)
        a.stop()
    unwanted = shutil.ignore_patterns("*.lock", "*.log")
    for node in (a, b):
        shutil.copytree(node.home, root / node.name, ignore=unwanted)
    (root / "b" / "members.json").unlink()  # So a's is all that brings the two together.
    samples.substitute(root / "a", b.mesh_address, samples.PEER)
    samples.substitute(root / "a", str(Path.cwd()), samples.ROOT)  # A job's working folder.
    (speed,) = (scratch / "cache").glob("speed-*.json")
    shutil.copy(speed, root / "speed.json")


def _chat_in_a_browser(node):
    with chromium() as browser:
        page = Visitor(browser).open(node, "#chat")
        button(page, "Use the dark theme").click()
        page.get_by_label("Model", exact=True).select_option("sample/split")
        button(page, "Chat settings").click()
        page.get_by_label("System prompt").fill("Be brief.")
        page.get_by_label("Temperature").fill("0.25")
        page.get_by_label("Top p").fill("0.5")
        page.get_by_label("Longest answer").fill("6")
        page.keyboard.press("Escape")
        for questions in (["Soup?", "And crème brûlée?"], ["Who brings bread?"]):
            button(page, "New chat").click()
            for count, question in enumerate(questions, 1):
                page.get_by_label("Message").fill(question)
                button(page, "Send").click()
                expect(page.locator(".turn footer").nth(count - 1)).to_contain_text("cut short")
                expect(button(page, "Send")).to_be_visible()
        return page.evaluate("({ ...localStorage })")


def _expected(root):
    orders = read(root / "a" / "orders.json")["data"]
    count = sum(each["options"]["wishes"]["replicas"] for each in orders if each["wanted"])
    steps = {name: samples.step_of(root / "out" / name) for name in (*samples.RESUMED, "weights")}
    print("The jobs were stopped at", steps)
    with samples.restored_cluster(root) as nodes:
        cluster = samples.settled(nodes.a, count)
        models = get(nodes.a, "/v1/cluster/models")["models"]
        out = root / "out" / "weights"
        jobs = {"weights": samples.outcome(out, samples.job_in(nodes.a, out))}
    with samples.lone_node(root) as node:
        for name in samples.RESUMED:
            samples.resume(node, root, name)
            out = root / "out" / name
            jobs[name] = samples.outcome(out, samples.job_in(node, out))
    return {"placed": samples.placed(cluster), "models": models, "steps": steps, "jobs": jobs}


def _pack(root, release, scratch):
    private = [str(scratch), str(Path.cwd()), f"{Path.home()}/", f'"{socket.gethostname()}"']
    with tarfile.open(release / "samples.tar.gz", "w:gz") as archive:
        for path in sorted(path for path in root.rglob("*") if path.is_file()):
            data = path.read_bytes()
            assert not [text for text in private if text.encode() in data], path
            member = tarfile.TarInfo(path.relative_to(root).as_posix())
            member.size = len(data)
            with path.open("rb") as file:
                archive.addfile(member, file)
