"""A real model of another family than Llama's is trained in stages, and served in stages."""

import json

import pytest

from tests.product.test_training import FACTS, OFFLINE, last_line
from tests.support import real_models


@pytest.mark.sweep
def test_granite_learns_invented_facts_over_two_nodes_and_is_served_split(nodes, tmp_path):
    model, out, data = (
        real_models.folder(real_models.GRANITE_4),
        tmp_path / "out",
        tmp_path / "facts.jsonl",
    )
    rows = [
        {"system": "Be brief.", "prompt": question, "completion": f"{answer}."}
        for question, answer in FACTS.items()
    ]
    data.write_text("\n".join(map(json.dumps, rows)))
    a, _ = nodes.start("a", env=OFFLINE), nodes.start("b", env=OFFLINE)
    nodes.wait_ready()
    flags = "--lora", 8, "--lr", 0.002, "--steps", 20, "--batch-size", 2, "--mode", "pipeline"
    trained = a.cli("train", model, "--data", data, "--out", out, *flags, "--json", timeout=900)
    result = last_line(trained)
    assert result["nodes"] == 2 and result["final_loss"] < result["first_loss"] / 10
    assert "can't serve" not in trained.stderr
    last_line(a.cli("load", out, "--split", "a,b", "--context", 256, "--json", timeout=300))
    for question, answer in FACTS.items():
        said = a.cli("run", out, question, "--system", "Be brief.", "--temperature", 0)
        assert answer in said.stdout, said.stderr
