"""Converted sentence-transformers models give the tokens and vectors that transformers gives."""

import json
import shutil
from contextlib import closing

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from potluck.core.errors import BadModelError
from potluck.engine.ranking import pair_text
from potluck.models.convert import describe
from potluck.models.files import Folder
from tests.support.embedding_models import RERANKER, encoder_of, minilm_folder
from tests.support.real_models import convert_folder
from tests.support.safetensors_models import edit_json, write_json

TEXTS = [
    "The cat sat on the mat.",
    "SHOUTING and CamelCase",
    "Crème brûlée à Zürich, señor; cafe\u0301 Tiếng Việt",
    "東京は日本の首都です。中文句子",
    "한국어 문장입니다",
    "Привет, мир! Γειά",
    "def f(x):\n\treturn x**2  # $5, 50% 😀 don't",
    "a [SEP] b\x00\u200b",
    "",
    "A long text goes on and on. " * 60,
]
POOLING = "1_Pooling/config.json"
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cafe", "Cafe", "Café", "café", "##s", "!"]


def theirs(folder, texts, limit, pool=lambda states: states.mean(0)):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModel.from_pretrained(folder)
    tokens = tokenizer(texts, truncation=True, max_length=limit).input_ids
    with torch.no_grad():
        vectors = [pool(model(torch.tensor([ids])).last_hidden_state[0]).numpy() for ids in tokens]
    return tokens, np.array(vectors) / np.linalg.norm(vectors, axis=1, keepdims=True)


def ours(folder, texts, quant, target):
    with closing(encoder_of(convert_folder(folder, quant, target / "model.gguf"))) as encoder:
        tokens = [encoder.truncated(encoder.vocabulary.tokenize(text, True)) for text in texts]
        alone = np.concatenate([encoder.embed([ids]) for ids in tokens])
        return tokens, alone, encoder.embed(tokens[:-1])


def distance(vectors, expected):
    return np.linalg.norm(vectors - expected, axis=1).max()


@pytest.fixture(scope="module")
def minilm():
    return theirs(minilm_folder(), TEXTS, 256)


@pytest.mark.parametrize(("quant", "tolerance"), [("F16", 0.005), ("Q8_0", 0.1)])
def test_minilm(quant, tolerance, minilm, tmp_path):
    tokens, alone, batched = ours(minilm_folder(), TEXTS, quant, tmp_path)
    assert tokens == minilm[0] and len(tokens[-1]) == 256
    assert distance(alone, minilm[1]) < tolerance
    assert distance(batched, alone[:-1]) < tolerance


def test_a_cross_encoder_scores_as_transformers_does(tmp_path):
    folder, query = minilm_folder(RERANKER), "How many people live in Zürich?"
    documents = ["Zürich has 440,000 inhabitants.", "Berlin is known for its museums.", TEXTS[3]]
    pairs = [(query, each) for each in [*documents, TEXTS[-1] * 2]] + [(TEXTS[-1] * 2, TEXTS[-1])]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    given = [tokenizer(*pair, truncation=True, return_tensors="pt") for pair in pairs]
    with torch.no_grad():
        expected = [float(model(**each).logits) for each in given]
    with closing(encoder_of(convert_folder(folder, "F16", tmp_path / "model.gguf"))) as encoder:
        tokens = [encoder.vocabulary.tokenize(pair_text(*pair), True) for pair in pairs]
        assert tokens == [each.input_ids[0].tolist() for each in given]
        scores = np.concatenate(
            [encoder.embed(tokens[:3]), *(encoder.embed([t]) for t in tokens[3:])]
        )
    assert scores[:, 0] == pytest.approx(expected, abs=0.02)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    config = transformers.BertConfig(
        vocab_size=16,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=48,
        max_position_embeddings=20,
    )
    torch.manual_seed(0)
    model = transformers.BertModel(config)
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=float("LayerNorm.weight" in name), std=0.2)
    model.save_pretrained(folder)
    (folder / "1_Pooling").mkdir()
    write_json(folder / POOLING, {"pooling_mode_mean_tokens": True, "include_prompt": True})
    write_modules(folder, "Transformer", "Pooling")
    write_tokenizer(folder)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "bert")


def write_tokenizer(folder, **options):
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    transformers.BertTokenizer(vocabulary, **options).save_pretrained(folder)


def write_modules(folder, *kinds):
    modules = [
        {"type": f"sentence_transformers.models.{kind}", "path": f"{index}_{kind}" if index else ""}
        for index, kind in enumerate(kinds)
    ]
    write_json(folder / "modules.json", modules)


@pytest.mark.parametrize(
    ("pooling", "row", "options"),
    [
        ({"pooling_mode_cls_token": True}, 0, {"do_lower_case": False}),
        ({"pooling_mode": "lasttoken"}, -1, {"strip_accents": False}),
        ({"pooling_mode": ["cls"]}, 0, {"do_lower_case": False, "strip_accents": True}),
    ],
)
def test_other_poolings_and_normalizers(pooling, row, options, folder):
    write_json(folder / POOLING, pooling)
    write_tokenizer(folder, model_max_length=12, **options)
    texts = ["Cafés cafe! Cafe x", "café! " * 20]
    expected = theirs(folder, texts, 12, lambda states: states[row])
    tokens, vectors, _ = ours(folder, texts, "F32", folder)
    assert tokens == expected[0]
    assert distance(vectors, expected[1]) < 0.005


def test_older_tensor_names(folder):
    expected = describe(Folder(folder), "Q8_0").header
    weights = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): value
        for name, value in load_file(folder / "model.safetensors").items()
    }
    weights["bert.embeddings.position_ids"] = np.arange(20)
    weights["cls.predictions.bias"] = np.zeros(16, np.float32)
    save_file(weights, folder / "model.safetensors")
    assert describe(Folder(folder), "Q8_0").header == expected


def tokenizer_edit(part, **changes):
    def spoil(folder):
        path = folder / "tokenizer.json"
        edit_json(path, **{part: json.loads(path.read_text(encoding="utf-8"))[part] | changes})

    return spoil


SPOILS = {
    "not a sentence-transformers": lambda f: (f / "modules.json").unlink(),
    "chooses among labels": lambda f: (
        (f / POOLING).unlink(),
        edit_json(f / "config.json", architectures=["BertForSequenceClassification"]),
    ),
    "Pooling, Dense": lambda f: write_modules(f, "Transformer", "Pooling", "Dense"),
    "1_Pooling/config.json is missing": lambda f: (f / POOLING).unlink(),
    "mean_tokens and max_tokens": lambda f: edit_json(f / POOLING, pooling_mode_max_tokens=True),
    "gelu": lambda f: edit_json(f / "config.json", hidden_act="relu"),
    "3 heads": lambda f: edit_json(f / "config.json", num_attention_heads=3),
    "no place for": lambda f: edit_json(f / "config.json", num_hidden_layers=1),
    "lacks the token '<s>'": lambda f: edit_json(f / "tokenizer_config.json", cls_token="<s>"),
    "Unigram": tokenizer_edit("model", type="Unigram"),
    "usual ones": tokenizer_edit("normalizer", handle_chinese_chars=False),
}


@pytest.mark.parametrize("message", SPOILS)
def test_what_would_give_other_vectors_is_refused(message, folder):
    SPOILS[message](folder)
    with pytest.raises(BadModelError, match=message):
        describe(Folder(folder), "Q8_0")
