"""Whole jobs for models of other families than Llama's."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.train.leader.harness import RecordingContext, train, write_model, write_text
from tests.train.pipeline.reference import FAMILIES


@pytest.mark.parametrize("kind", ["gpt2", "qwen3_moe"])
def test_a_new_model_is_trained_by_averaging_and_transformers_sees_what_it_learnt(kind, tmp_path):
    model = write_model(tmp_path / "model", model_type=kind, **FAMILIES[kind])
    data, out, context = write_text(tmp_path / "data.txt"), tmp_path / "out", RecordingContext("ab")
    settings = {"length": 16, "steps": 12, "round_steps": 6, "lr": 0.02, "validation": 0}
    result = train(context, out, model=model, data=data, mode="average", **settings)
    assert result["nodes"] == 2
    assert ("Potluck can't serve it" in context.notes) == (kind == "gpt2")
    tokens = torch.tensor([AutoTokenizer.from_pretrained(out)("Bring soup and pie.").input_ids])
    loss = AutoModelForCausalLM.from_pretrained(out)(tokens, labels=tokens).loss
    assert loss < 0.7 * result["first_loss"]
