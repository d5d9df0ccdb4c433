"""The chart under helm, and under a real Kubernetes API server."""

import base64
import copy
import os
import tomllib

import pytest
import yaml

from potluck.core.plan import Constraints, LoadOptions
from potluck.node.settings import parse_entry
from tests.deploy.api_server import api_server
from tests.deploy.chart import CHART, DEPLOY, helm, of_kind, render
from tests.deploy.pods import environment
from tests.support.settings import load_settings

NIXOS = yaml.safe_load((DEPLOY / "helm/examples/nixos-k3s.yaml").read_text())
TERM = {"matchExpressions": [{"key": "zone", "operator": "In", "values": ["attic"]}]}
EVERYTHING = {
    "image": {"repository": "registry.test/potluck", "tag": "7", "pullSecrets": ["pull"]},
    "pools": {
        "cpu": {"replicas": 0},
        "amd": {
            "variant": "vulkan",
            "gpu": {"resource": "amd.com/gpu", "count": 2},
            "resources": {"limits": {"memory": "8Gi"}},
            "persistence": {"enabled": False},
            "nodeAffinity": {
                "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [TERM]}
            },
            "settings": {"memory": "6G", "no-standby": True, "model-dir": ["/a", "/b"]},
            "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}],
            "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
            "volumeMounts": [{"name": "models", "mountPath": "/a"}],
            "podLabels": {"team": "ai"},
            "podAnnotations": {"note": "1"},
        },
    },
    "models": ["a/b:Q8_0", {"name": "/a/my.gguf", "context": 1048576, "split": ["x", "y=8"]}],
    "secret": {"existing": "own"},
    "api": {"port": 9000, "allowedHosts": ["den"], "allowedOrigins": ["http://localhost:3000"]},
    "mesh": {"port": 9001, "peers": ["laptop:8374"]},
    "termination": {"delaySeconds": 0, "drainSeconds": 600},
    "service": {"type": "LoadBalancer", "port": 80},
    "ingress": {"enabled": True, "className": "nginx", "hosts": ["ai.test"], "tlsSecret": "tls"},
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
}
CASES = {
    "defaults": {},
    "nixos": NIXOS,
    "everything": EVERYTHING,
    "1.a-release-whose-name-is-as-long-as-helm-lets-one-be": {
        "pools": {"sixteen-letters1": {"persistence": {"storageClass": "local-path"}}},
        "mesh": {"expose": "hostNetwork"},
    },
}


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kubernetes")
    with api_server(folder) as http:
        for level in "restricted", "privileged":
            labels = {"pod-security.kubernetes.io/enforce": level}
            create(http, "/api/v1/namespaces", {"metadata": {"name": level, "labels": labels}})
        runtime = {"metadata": {"name": "nvidia"}, "handler": "nvidia"}
        create(http, "/apis/node.k8s.io/v1/runtimeclasses", runtime)
        yield http, folder / "kubeconfig"


def create(http, path, body, **params):
    response = http.post(path, json=body, params={"fieldValidation": "Strict", **params})
    assert response.is_success, response.text
    assert "warning" not in response.headers, response.headers["warning"]


def try_out(http, thing, namespace):
    group = "api/v1" if thing["apiVersion"] == "v1" else f"apis/{thing['apiVersion']}"
    plural = thing["kind"].lower() + ("es" if thing["kind"].endswith("s") else "s")
    create(http, f"/{group}/namespaces/{namespace}/{plural}", thing, dryRun="All")


def first_pod(pool):
    """As the controller makes it. The server checks a pod more closely than a template."""
    pod, name = copy.deepcopy(pool["spec"]["template"]), pool["metadata"]["name"]
    pod["metadata"]["name"] = f"{name}-0"
    pod["metadata"]["labels"]["controller-revision-hash"] = f"{name}-0123456789"
    pod["spec"] |= {"hostname": f"{name}-0", "subdomain": pool["spec"]["serviceName"]}
    for claim in pool["spec"].get("volumeClaimTemplates", ()):
        volume = {"name": claim["metadata"]["name"], "persistentVolumeClaim": {"claimName": "c"}}
        pod["spec"]["volumes"].append(volume)
    return {"apiVersion": "v1", "kind": "Pod", **pod}


@pytest.mark.parametrize("release", CASES)
def test_helm_and_the_api_server_accept_it(kubernetes, release):
    http, values = kubernetes[0], CASES[release]
    helm("lint", "--strict", CHART, values=values)
    namespace = "privileged" if "expose" in values.get("mesh", {}) else "restricted"
    objects = render(values, release, namespace)
    pools = of_kind(objects, "StatefulSet").values()
    assert pools
    for thing in (*objects, *map(first_pod, pools)):
        if thing["kind"] != "ServiceMonitor":  # Prometheus's operator defines that.
            try_out(http, thing, namespace)


def test_the_api_server_does_refuse_a_wrong_pod(kubernetes):
    (pool,) = of_kind(render(NIXOS | {"pools": {}}), "StatefulSet").values()
    with pytest.raises(AssertionError, match="hostPort"):
        try_out(kubernetes[0], first_pod(pool), "restricted")


def test_an_upgrade_keeps_the_secrets_and_restarts_no_pod(kubernetes):
    http, kubeconfig = kubernetes

    def deploy(values):
        words = "upgrade", "--install", "potluck", CHART, "--namespace", "restricted"
        notes = helm(*words, values=values, kubeconfig=kubeconfig)
        assert "exec service/potluck -- potluck status" in notes
        secret = http.get("/api/v1/namespaces/restricted/secrets/potluck").json()["data"]
        pool = http.get("/apis/apps/v1/namespaces/restricted/statefulsets/potluck-cpu").json()
        return secret, pool["spec"]["template"]

    secret, pod = deploy({})
    assert secret["secret"] != secret["api-key"]
    assert deploy({"pools": {"cpu": {"replicas": 3}}}) == (secret, pod)
    changed, restarted = deploy({"secret": {"apiKey": "new"}})
    assert changed == secret | {"api-key": base64.b64encode(b"new").decode()} and restarted != pod


def test_a_node_reads_from_the_variables_what_the_values_say(monkeypatch, tmp_path):
    objects = render(EVERYTHING)
    own = {key: base64.b64encode(b"long enough") for key in ("secret", "api-key")}
    objects.append({"kind": "Secret", "metadata": {"name": "own"}, "data": own})
    (pool,) = of_kind(objects, "StatefulSet").values()
    pod = pool["spec"]["template"]["spec"]
    monkeypatch.setattr(os, "environ", environment(objects, pod, {"metadata.name": "amd-0"}))
    settings = load_settings(tmp_path / "config.toml", {})
    assert (settings.name, settings.port, settings.mesh_port) == ("amd-0", 9000, 9001)
    assert settings.peer == ("potluck-peers.ai.svc.cluster.local.:9001", "laptop:8374")
    assert {"potluck.ai.svc", "ai.test", "den"} < set(settings.allow_host)
    assert (settings.memory, settings.no_standby, settings.model_dir) == ("6G", True, ("/a", "/b"))
    assert settings.drain == 600 < pod["terminationGracePeriodSeconds"]
    assert list(map(parse_entry, settings.load)) == [
        ("a/b:Q8_0", LoadOptions()),
        ("/a/my.gguf", LoadOptions(Constraints(context=1048576, split=("x", "y=8")))),
    ]
    assert pod["containers"][0]["resources"]["limits"] == {"amd.com/gpu": 2, "memory": "8Gi"}


def test_nixos_pods_ask_for_its_gpu_resource_and_runtime():
    pools = of_kind(render(NIXOS), "StatefulSet")
    gpu, cpu = (pools[f"potluck-{name}"]["spec"]["template"]["spec"] for name in ("gpu", "cpu"))
    project = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())["project"]
    assert gpu["containers"][0]["image"].endswith(f":{project['version']}-cuda")
    assert gpu["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu-all": 1}
    assert gpu["runtimeClassName"] == "nvidia"
    assert "runtimeClassName" not in cpu and "limits" not in cpu["containers"][0]["resources"]


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"pools": {"gpu": {"replica": 2}}}, "replica"),
        ({"models": ["llama3"]}, "models"),
        ({"mesh": {"expose": "nodePort"}}, "hostNetwork"),
        ({"secret": {"clusterSecret": "short"}}, "clusterSecret"),
        ({"ingress": {"enabled": True}}, "ingress.hosts"),
        ({"defaults": {"settings": {"port": 1}}}, "settings.port is set by the chart"),
        ({"pools": {"cpu": {"settings": {"join": "pl1abc"}}}}, "secret.clusterSecret"),
    ],
)
def test_a_wrong_value_is_named(values, words):
    with pytest.raises(ValueError, match=words):
        render(values)
