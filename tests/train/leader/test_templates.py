"""A result has the chat template that it was trained with."""

import json

import pytest
from transformers import AutoTokenizer

from potluck.client.options import absolute_name
from potluck.core.errors import InvalidRequestError
from potluck.jobs.out import checkpoint_folders
from potluck.models.convert.tokenizer import read_tokenizer_config
from potluck.models.files import Folder
from potluck.train.data.templates import read_template
from tests.support.safetensors_models import END, edit_json
from tests.train.data.opening import PLAIN, chat, lines
from tests.train.leader.harness import RecordingContext, train, write_model
from tests.train.leader.test_loop import _short_timers  # noqa: F401


def prompt_of(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(chat("q"), tokenize=False, add_generation_prompt=True)


def test_a_model_gets_the_template_that_it_learnt(tmp_path):
    files = [tmp_path / name for name in ("a.jsonl", "b.jsonl", "c.jsonl")]
    for file in files:
        file.write_text(lines(chat("q", file.name)))
    model = write_model(tmp_path / "model")
    settings = {"model": model, "data": files[:2], "validation_data": files[2], "steps": 1}
    assert train(context := RecordingContext("a"), tmp_path / "plain", **settings)[
        "validation_loss"
    ]
    checkpoint = absolute_name(checkpoint_folders(tmp_path / "plain")[-1])
    assert prompt_of(tmp_path / "plain") == prompt_of(checkpoint) == "User: q\nAssistant:"
    assert "Training on 2 examples" in context.notes and "The first example" in context.notes

    edit_json(model.parent / "tokenizer_config.json", chat_template="{{ messages }}")
    (template := tmp_path / "t.jinja").write_text(PLAIN)
    train(RecordingContext("a"), out := tmp_path / "chosen", **settings, chat_template=template)
    train(RecordingContext("a"), out, resume=True, steps=2)
    template.write_text(PLAIN.replace("[", "("))
    checkpoint = absolute_name(checkpoint_folders(out)[-1])
    assert prompt_of(out) == prompt_of(checkpoint) == f"[user]q{END}\n[assistant]"
    with pytest.raises(InvalidRequestError, match="Can't resume: the data"):
        train(RecordingContext("a"), out, resume=True, steps=3)


def test_a_template_that_is_no_jinja_is_named(tmp_path):
    (template := tmp_path / "t.jinja").write_text("{{ messages }")
    with pytest.raises(InvalidRequestError, match=r"t\.jinja isn't valid Jinja: unexpected"):
        read_template(str(template))


def test_a_processors_template_stays_with_the_model(tmp_path):
    (data := tmp_path / "a.jsonl").write_text(lines(chat("q", "x")))
    model = write_model(tmp_path / "model")
    (model.parent / "chat_template.json").write_text(json.dumps({"chat_template": PLAIN}))
    train(RecordingContext("a"), out := tmp_path / "out", model=model, data=data, steps=1)
    assert read_tokenizer_config(Folder(out)).templates == {"default": PLAIN}
