"""The facts that running nodes show: routes, JSON, metrics and variables."""

import json
import re
import subprocess

from prometheus_client.parser import text_string_to_metric_families

from tests.released import samples
from tests.released.facts import of_json, of_schema
from tests.released.samples import get, printed, read
from tests.support.nodes import POTLUCK
from tests.support.random_models import random_model

_UNDESCRIBED = ("GET /", "HEAD /", "GET /dashboard/icon.svg", "GET /metrics", "GET /openapi.json")
_FIXED_LABELS = ("dialect", "kind", "part", "le")
# These show only at some moments. The routes' schemas and the Python API hold them instead.
_FLEETING = re.compile(r"stages_s\[|\.progress\.|advice\[|left_s:|part=stage")
_VARIABLES = {
    "NAME": "attic",
    "HOST": "127.0.0.2",
    "PORT": "1001",
    "MESH_PORT": "1002",
    "BIND": "127.0.0.3",
    "PEER": "127.0.0.4:1,127.0.0.5:2",
    "ADVERTISE": "127.0.0.6:3",
    "NO_DISCOVERY": "1",
    "MEMORY": "3G",
    "THREADS": "5",
    "DEVICE": "cpu CUDA0",
    "REMEASURE": "true",
    "NO_STANDBY": "yes",
    "NO_RESTORE": "on",
    "PATIENCE": "7.5",
    "DRAIN": "8.5",
    "LOG_FORMAT": "json",
    "DISK": "9G",
    "MODEL_DIR": "/one:/two",
    "ALLOW_ORIGIN": samples.ORIGIN,
    "ALLOW_HOST": "sample.test",
    "LOAD": "org/one replicas=2 context=64 kv-cache=q8_0 prompt-tokens=9 draft=none,"
    "org/two split=a+b activations=bf16 speculation=false",
    "ALLOW_CODE": "1",
}


def routes(node):
    """From the OpenAPI description, which has the parts that only a busy cluster shows."""
    description = get(node, "/openapi.json")
    schemas = description["components"]["schemas"]
    for path, methods in description["paths"].items():
        for method, operation in methods.items():
            route = f"{method.upper()} {re.sub('{.*?}', '{}', path)}"
            yield route
            for content in operation.get("requestBody", {}).get("content", {}).values():
                yield from of_schema(f"{route} body", content["schema"], schemas, is_request=True)
            for media_type, content in operation["responses"]["200"]["content"].items():
                label = f"{route} {media_type.partition('/')[2]}"
                yield from of_schema(label, content["schema"], schemas, is_request=False)
    for route in _UNDESCRIBED:
        yield f"{route} gives {node.http.request(*route.split()).status_code}"
    for path in ("/v1/jobs/none", "/v1/none", "/v1/messages/none", "/api/none"):
        refusal = node.http.get(path)
        yield from of_json(f"GET {path} {refusal.status_code}", refusal.json())


def outputs(nodes, root):
    """What commands print with --json. It ends by changing the cluster's secret."""
    a, model, trace = nodes.a, root / "tour.gguf", root / "trace.json"
    random_model(model)
    failed = samples.job_in(a, root / "out" / "broken")["id"]
    done = samples.job_in(a, root / "out" / "weights")["id"]

    def command(label, *words, status=(0,)):
        value = printed(a, *label.split(), *words, status=status)
        found = of_json(f"potluck {label} --json", value)
        return (fact for fact in found if not _FLEETING.search(fact))

    yield from command("plan", model, "--split", "b,a")
    yield from command("pull", model)
    yield from command("load", model, "--split", "b=2,a", "--context", 512)
    yield from command("run", model, "Hello", "--max-tokens", 4, "--temperature", 0)
    yield from command("bench", model, "--prompt-tokens", 1, "--max-tokens", 16, "--trace", trace)
    yield from of_json("potluck bench --trace", read(trace))
    chat = {"model": str(model), "messages": [{"role": "user", "content": "Hello"}]}
    chat |= {"max_tokens": 4, "ignore_eos": True, "trace": True}
    answer = a.http.post("/v1/chat/completions", json=chat).raise_for_status().json()
    yield from of_json("POST /v1/chat/completions", answer)
    yield from command("status")
    yield from command("models")
    yield from command("unload", model)
    yield from command("rm", model)
    yield from command("export", root / "base", root / "exported.gguf")
    yield from command("doctor", status=(0, 1))
    yield from command("jobs")
    yield from command("jobs watch", done)
    yield from command("jobs cancel", failed)
    yield from of_json("a failure with --json", printed(a, "unload", "no/such", status=(1,)))
    yield from command("service status", status=(0, 1))
    yield from of_json("GET /health", get(a, "/health"))
    for line in a.log().splitlines():
        entry = json.loads(line)
        if "api" in entry or entry.get("path") == "/v1/chat/completions":
            yield from of_json("potluck up --log-format json", entry)
    yield from command("invite", "--rotate", "--keep", "b")


def job_outputs(results):
    for name, result in results.items():
        yield from of_json(f"potluck {samples.RESUMED[name]} {name} --json", result)


def metrics(node):
    """After an answer, so that every series has a sample."""
    chat = {"model": "sample/split", "messages": [{"role": "user", "content": "Hello"}]}
    chat |= {"max_tokens": 16, "ignore_eos": True}
    node.http.post("/v1/chat/completions", json=chat).raise_for_status()
    for family in text_string_to_metric_families(node.http.get("/metrics").text):
        yield f"{family.name} is a {family.type}"
        for sample in family.samples:
            yield sample.name
            for label, value in sample.labels.items():
                yield f"{sample.name} has {label}"
                if label in _FIXED_LABELS and not _FLEETING.search(f"{label}={value}"):
                    yield f"{sample.name} has {label}={value}"


def variables(node, root):
    """`service install --print` turns each variable into its flag, and starts nothing."""
    code = node.http.post("/v1/cluster/invitation").json()["command"].split()[-1]
    (root / "secret").write_text("a long enough secret")
    files = {"API_KEY_FILE": str(root / "secret"), "SECRET_FILE": str(root / "secret")}
    usual = {k: v for k, v in node.client_environment().items() if not k.startswith("POTLUCK_")}
    usual["POTLUCK_HOME"] = str(root / "service")
    for label, given in {
        "Every variable": _VARIABLES | files,
        "POTLUCK_API_KEY with POTLUCK_JOIN": {"API_KEY": "key", "JOIN": code},
    }.items():
        env = usual | {f"POTLUCK_{name}": value for name, value in given.items()}
        command = [*POTLUCK, "service", "install", "--print"]
        text = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout
        for flag, value in re.findall(r'(--[a-z-]+)=?((?<==)org/[^"<]*|[^\s"<]*)', text):
            yield f"{label} gives {flag} {'FILE' if flag.endswith('-file') else value}".strip()
