"""Links, addresses and letter case never change which model a name means, or what it is called."""

import re
import shutil
import sys

import openai
import pytest

from potluck.core.units import MIB, parse_size
from tests.product.asking import client, load, placements, refusal, say, succeed
from tests.support.hub import StandInHub
from tests.support.libraries import random_safetensors
from tests.support.nodes import Nodes
from tests.support.random_models import random_model


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    root = tmp_path_factory.mktemp("names")
    (root / "repo").mkdir()
    random_model(root / "repo" / "tiny-F32.gguf", layers=2)
    with StandInHub() as hub, Nodes(root / "nodes") as nodes:
        hub.publish("Org/Tiny", root / "repo")
        env = hub.environment(root / "none")
        node = nodes.start("a", env=env)
        nodes.wait_ready()
        yield node


def names(node):
    stored = {model.id for model in client(node).models.list()}
    return stored | {placement["model"] for placement in placements(node)}


def test_other_spellings_and_addresses_mean_the_stored_model(node):
    succeed(node, "plan", "ORG/TINY")
    page = "https://huggingface.co/Org/Tiny"
    assert succeed(node, "pull", f"{page}/tree/main")["name"] == "Org/Tiny"
    for spelling in ("ORG/TINY", "org/tiny:f32", "hf.co/org/tiny:latest"):
        assert say(node, spelling) and names(node) == {"Org/Tiny"}
        assert client(node).models.retrieve(spelling).id == "Org/Tiny"
        succeed(node, "unload", "org/TINY")
    for spelling in ("org/tiny", f"{page}/blob/main/tiny-F32.gguf?download=true"):
        assert succeed(node, "pull", spelling)["name"] == "Org/Tiny"
    succeed(node, "rm", "ORG/tiny")
    assert not names(node)


@pytest.mark.skipif(sys.platform == "win32", reason="Links need privileges there.")
@pytest.mark.parametrize("first", ["nice.gguf", "sha256-0ae7"])
def test_a_link_and_its_file_are_one_model_under_the_name_that_came_first(
    node, tiny, tmp_path, first
):
    blob, link = tmp_path / "sha256-0ae7", tmp_path / "nice.gguf"
    link.symlink_to(shutil.copy(tiny, blob))
    assert succeed(node, "pull", tmp_path / first)["name"] == str(tmp_path / first)
    assert say(node, str(link)) == say(node, str(blob))
    for path in (link, blob):
        load(node, path, context=512)
    assert names(node) == {str(tmp_path / first)} and len(placements(node)) == 1
    (other,) = {link, blob} - {tmp_path / first}
    body = {"model": str(other), "messages": [{"role": "user", "content": "Hi"}]}
    remote = node.http.post("/v1/chat/completions", json=body, headers={"via": "1.1 proxy"})
    assert remote.status_code == 404, "Another machine learns nothing of this one's links."
    succeed(node, "unload", other)
    succeed(node, "rm", other)
    with pytest.raises(openai.NotFoundError):
        say(node, str(link))


@pytest.mark.skipif(sys.platform == "win32", reason="Links need privileges there.")
def test_a_link_that_is_turned_to_another_file_takes_no_name_with_it(node, tmp_path):
    link, files = tmp_path / "current.gguf", [tmp_path / f"{seed}.gguf" for seed in range(2)]
    for seed, file in enumerate(files):
        random_model(file, layers=2, seed=seed)
    link.symlink_to(files[0])
    load(node, link, context=512)
    old = say(node, str(link))
    link.unlink()
    link.symlink_to(files[1])
    assert load(node, files[1], on_demand=True)[0]["model"] == str(files[1])
    load(node, link, on_demand=True)
    assert say(node, str(link)) == say(node, str(files[1])) != old
    for path in (link, files[1]):
        succeed(node, "unload", path)


def test_a_folder_of_several_models_gives_a_list_to_choose_from(node, tiny, tmp_path):
    for file in ("alpha-Q8_0.gguf", "alpha-F16.gguf", "beta-Q8_0.gguf", "gamma.gguf"):
        shutil.copy(tiny, tmp_path / file)
    assert re.search(r"alpha-.*, beta-Q8_0.gguf, gamma.gguf", refusal(node, "run", tmp_path, "Hi"))
    assert "gamma" not in refusal(node, "plan", f"{tmp_path}:Q8_0")
    assert succeed(node, "plan", f"{tmp_path}:F16")


@pytest.mark.parametrize("kind", ["gguf", "safetensors"])
def test_following_any_advice_makes_a_model_fit(nodes, tmp_path, kind):
    folder = tmp_path / "model"
    if kind == "gguf":
        folder.mkdir()
        for quant in ("F32", "F16", "Q8_0"):
            sizes = {"layers": 8, "width": 512, "heads": 8, "feed_forward": 2048}
            random_model(folder / f"m-{quant}.gguf", quant=quant, **sizes)
    else:
        random_safetensors(folder)
    model = f"{folder}:F32"
    a = nodes.start("a", memory="200M")
    nodes.wait_ready()
    advice = refusal(a, "plan", model, "--context", 256)
    assert "quantisation" not in advice
    more = parse_size(re.search(r"([\d.]+ MiB) more memory on a's RAM", advice)[1]) // MIB
    b = nodes.start("b", memory=re.search(r"machine that gives (\d+) MiB", advice)[1] + "M")
    nodes.wait_ready()
    load(a, model, context=256)
    succeed(a, "unload", model)
    b.stop()

    def restart(mib):
        a.argv[a.argv.index("--memory") + 1] = f"{mib}M"
        a.restart()
        nodes.wait_ready()

    restart(200 + more)
    load(a, model, context=256)
    succeed(a, "unload", model)
    restart(200 + more - 2)
    assert "At a context of 256 " in refusal(a, "plan", model), "That context is remembered."
    smaller = refusal(a, "load", model, "--context", 256).partition("would fit: /")[2].strip()
    assert smaller.endswith(":F16")
    load(a, f"/{smaller}", context=256)
