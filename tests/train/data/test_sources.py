"""Several files, folders and data sets, through `potluck train --preview`."""

import json

import pytest
from typer.testing import CliRunner

from potluck.cli.main import app
from potluck.core.errors import InvalidRequestError
from potluck.core.train_settings import read_settings
from potluck.train.data import dataset_for
from tests.support.hub import StandInHub
from tests.support.safetensors_models import END, write_json
from tests.train.data.opening import PLAIN, Opener, lines


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(lines({"prompt": name, "completion": "x"}))


@pytest.fixture
def preview(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    Opener(tmp_path / "model")
    write_json(tmp_path / "model" / "config.json", {"vocab_size": 300})

    def run(flags):
        words = ["train", "./model", "--preview", "--json", *flags.split()]
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        return "\n".join(json.loads(result.stdout)["notes"])

    return run


def test_every_data_flag_counts(preview, tmp_path):
    write(tmp_path, "a.jsonl", "b.jsonl", "c.jsonl")
    said = preview("--data a.jsonl --data b.jsonl --validation-data c.jsonl")
    assert "Training on 2 examples" in said and "Validating on the 1 example of" in said
    assert said.endswith(f"\n[user]a.jsonl{END}\n[assistant]«x{END}»")
    with pytest.raises(InvalidRequestError, match="in both"):
        preview("--data . --validation-data c.jsonl --skip-bad-rows")


def test_a_folder_says_what_it_leaves_out(preview, tmp_path):
    names = "train-1.jsonl", "more/b.JSON", "test.jsonl", "README.md", "a.png", ".git/c.json"
    write(tmp_path / "d", *names)
    said = preview("--data d --validation-data d")
    assert "d: more/b.JSON, train-1.jsonl. Left out: README.md, a.png, test.jsonl.\n" in said
    assert "d: test.jsonl. Left out" in said and "Training on 2 examples" in said


def test_a_data_set_on_the_hub(preview, tmp_path, monkeypatch):
    names = [f"{subset}/{split}-0.jsonl" for subset in ("en", "fr") for split in ("train", "test")]
    write(tmp_path / "set", *names, "README.md")
    with StandInHub() as hub:
        for name, value in hub.environment(tmp_path / "cache").items():
            monkeypatch.setenv(name, str(value or ""))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        # Or huggingface_hub would ask the real hub for a list, whatever endpoint it is given.
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1,localhost")
        hub.publish("datasets/org/set", tmp_path / "set")
        with pytest.raises(InvalidRequestError, match="several subsets: en, fr"):
            preview("--data org/set")
        with pytest.raises(InvalidRequestError, match="neither a file here nor a data set"):
            preview("--data org/other")
        said = preview("--data org/set:fr --validation-data org/set:fr")
        assert "[user]fr/train-0.jsonl" in said and "Validating on the 1 example" in said
        assert [name for name, *_ in hub.sent] == ["fr/train-0.jsonl", "fr/test-0.jsonl"]
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "[user]fr/test-0.jsonl" in preview("--data org/set:fr/test")


def test_a_template_from_a_file_or_a_model(preview, tmp_path):
    write(tmp_path, "a.jsonl")
    template = PLAIN.replace("[", "<").replace("]", ">")
    (tmp_path / "t.jinja").write_text(template, encoding="utf-8-sig")
    (tmp_path / "other").mkdir()
    Opener(tmp_path / "other", template)
    for source in ("t.jinja", "other", "other/tokenizer_config.json"):
        assert "\n<user>a.jsonl" in preview(f"--data a.jsonl --chat-template {source}")
    with pytest.raises(InvalidRequestError, match="has no chat template"):
        preview("--data a.jsonl --chat-template a.jsonl")


def test_a_job_of_the_first_release_resumes_on_the_rows_that_it_had(tmp_path):
    row = {"instruction": "i", "question": "q", "answer": "  x", "label": False, "cot": "hm"}
    (tmp_path / "a.jsonl").write_text(lines(row, {"text": "\tyz"}))
    settings = read_settings({"model": "o/m", "data": str(tmp_path / "a.jsonl")})
    digest = (
        "34e2861d5b9433d90979192b46f38db40e82374a5db2cdea1bc7c8425ca964cd"  # From that release.
    )
    data = dataset_for(settings, Opener(tmp_path).model, {}, tmp_path, lambda _: None, digest)
    assert data.digest == digest and data.example == f"[user]i{END}\n[assistant]«x{END}»"
