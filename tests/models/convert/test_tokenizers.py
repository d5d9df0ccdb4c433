"""libllama, given our metadata, tokenises as the checkpoint's own tokenizer does."""

import argparse
import inspect
import io
import json
import unicodedata

import pytest
import sentencepiece
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import GemmaTokenizer, Qwen3_5Tokenizer
from transformers.convert_slow_tokenizer import generate_merges

from tests.engine.chain import vocabulary_of
from tests.models.convert.families import random_model
from tests.models.convert.texts import TEXTS
from tests.support import real_models
from tests.support.safetensors_models import edit_json, write_json, write_llama

ROWS = 1600
CHANGING_CASE = "вП"
CORPUS = [
    *[*TEXTS, CHANGING_CASE] * 20,
    *inspect.getsource(argparse).splitlines(keepends=True)[:900],
]
CODE = "".join(CORPUS[-200:]).lstrip()
UNMERGED = "qzxj"  # In the vocabulary, but no merge leads to it.
SPECIAL = ["<unk>", "<s>", "</s>"]
MARKED = "so<s>user says</s>\n<s><think>so</think></s>"

# Spelled out as the published files do, not imported: the converter's copy is under test.
ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
WORDS = ENDINGS + r"|[^\r\n\p{L}\p{N}]?\p{L}+"
REST = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LEAD = r"[^\r\n\p{L}\p{N}]?"
LLAMA3 = WORDS + r"|\p{N}{1,3}|" + REST
QWEN2 = WORDS + r"|\p{N}|" + REST
TEKKEN = (
    rf"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
O200K = (
    rf"{LEAD}{UPPER}*{LOWER}+{ENDINGS}?|{LEAD}{UPPER}+{LOWER}*{ENDINGS}?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def split_by(pattern, behavior="isolated", invert=False):
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(pattern), behavior, invert), as_bytes]
    )


def metaspace(scheme):
    return pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
QWEN_35 = Qwen3_5Tokenizer().backend_tokenizer
GEMMA = GemmaTokenizer().backend_tokenizer
BYTE_LEVEL = {  # Normalizer, pre-tokenizer, ignore_merges, and whether <s> leads.
    "gpt2": (None, GPT2, False, False),
    "smollm": (None, pre_tokenizers.Sequence([pre_tokenizers.Digits(True), GPT2]), False, False),
    "llama3": (None, split_by(LLAMA3), True, True),
    "llama3-merging": (None, split_by(LLAMA3), False, True),
    "qwen2": (normalizers.NFC(), split_by(QWEN2), False, False),
    "tekken": (None, split_by(TEKKEN), True, True),
    "granite-4": (None, split_by(LLAMA3, "removed", invert=True), False, False),
    "qwen3.5": (QWEN_35.normalizer, QWEN_35.pre_tokenizer, False, False),
    "o200k": (None, split_by(O200K, "removed", invert=True), False, False),
}
MARK_SPACES = normalizers.Replace(" ", "▁")
SENTENCEPIECE = {
    "llama2": (normalizers.Sequence([normalizers.Prepend("▁"), MARK_SPACES]), None),
    "no-prefix": (MARK_SPACES, None),
    "first": (None, metaspace("first")),
    "always": (None, metaspace("always")),
    "never": (None, metaspace("never")),
    "gemma": (GEMMA.normalizer, GEMMA.pre_tokenizer),
}


def lead_with_bos(tokenizer):
    special = [("<s>", tokenizer.token_to_id("<s>"))]
    template = processors.TemplateProcessing(single="<s> $A", special_tokens=special)
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])


def train_byte_level(style):
    normalizer, pre_tokenizer, ignore_merges, bos = BYTE_LEVEL[style]
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    # Merges learnt across every boundary, so that splitting in the wrong place changes the ids.
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=ROWS - 50,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=SPECIAL,
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    saved = json.loads(tokenizer.to_str())
    saved["model"]["vocab"][UNMERGED] = tokenizer.get_vocab_size()
    tokenizer = Tokenizer.from_str(json.dumps(saved))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    tokenizer.add_tokens(["<think>", "</think>"])
    if bos:
        lead_with_bos(tokenizer)
    return tokenizer


@pytest.fixture(scope="module")
def trained():
    """A SentencePiece model with Llama 2's settings."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=ROWS - 50,
        byte_fallback=True,
        character_coverage=0.995,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        split_digits=True,
        num_threads=1,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def as_tokenizer(trained, style):
    """The tokenizer.json that transformers derives from a SentencePiece model."""
    vocabulary = {trained.id_to_piece(i): i for i in range(trained.vocab_size())}
    scores = {text: trained.get_score(i) for text, i in vocabulary.items()}
    merges = generate_merges(vocabulary, scores)
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer, tokenizer.pre_tokenizer = SENTENCEPIECE[style]
    tokenizer.add_special_tokens(SPECIAL)
    lead_with_bos(tokenizer)
    return tokenizer


def converted(folder, tokenizer):
    write_llama(folder, rows=ROWS)
    edit_json(folder / "tokenizer_config.json", bos_token="<s>", eos_token="</s>")
    if isinstance(tokenizer, Tokenizer):
        tokenizer.save(str(folder / "tokenizer.json"))
    else:
        (folder / "tokenizer.json").unlink()
        (folder / "tokenizer.model").write_bytes(tokenizer.serialized_model_proto())
    return vocabulary_of(real_models.convert_folder(folder, "F16", folder / "model.gguf"))


def assert_alike(ours, theirs, texts):
    for text in texts:
        for add_special in (True, False):
            expected = theirs.encode(text, add_special_tokens=add_special).ids
            assert ours.tokenize(text, add_special) == expected, repr(text[:80])


@pytest.fixture(scope="module")
def smollm2():
    theirs = Tokenizer.from_file(str(real_models.folder("135M") / "tokenizer.json"))
    return vocabulary_of(real_models.gguf_path("135M", "F16")), theirs


def test_smollm2(smollm2):
    chat = "<|im_start|>user\n hi <|im_end|>\n<|im_start|><|endoftext|><|im_"
    assert_alike(*smollm2, [*TEXTS, chat, "  leading", " ", "e\u0301", CODE])


@pytest.mark.parametrize("style", BYTE_LEVEL)
def test_byte_level(style, tmp_path):
    theirs = train_byte_level(style)
    assert_alike(converted(tmp_path, theirs), theirs, [*TEXTS, MARKED, UNMERGED, "  leading", " "])


@pytest.mark.parametrize("style", SENTENCEPIECE)
def test_sentencepiece_in_tokenizer_json(style, trained, tmp_path):
    theirs = as_tokenizer(trained, style)
    marked = [] if style == "first" else [MARKED]
    assert_alike(converted(tmp_path, theirs), theirs, [*TEXTS, *marked, CODE])


def test_sentencepiece_model_alone(trained, tmp_path):
    write_json(tmp_path / "added_tokens.json", {"<extra>": ROWS - 50})
    ours = converted(tmp_path, trained)
    for text in [*TEXTS, "  leading", CODE]:
        assert ours.tokenize(text, True) == trained.encode(text, add_bos=True), text
    assert ours.tokenize("<extra>", False) == [ROWS - 50]


def test_phi3s_special_tokens_swallow_white_space(trained, tmp_path):
    theirs = as_tokenizer(trained, "llama2")
    stripping = [AddedToken(text, rstrip=True, special=True) for text in ("<|user|>", "<|end|>")]
    theirs.add_special_tokens(["<|endoftext|>", *stripping])
    random_model("phi3", vocab_size=ROWS).save_pretrained(tmp_path)
    theirs.save(str(tmp_path / "tokenizer.json"))
    ours = vocabulary_of(real_models.convert_folder(tmp_path, "F16", tmp_path / "m.gguf"))
    assert_alike(ours, theirs, ["<|user|>\nHello<|end|>\n<|user|>\n so<|endoftext|>\n"])


def test_known_difference_libllama_ignores_unmerged_o200k_tokens(tmp_path):
    merging = train_byte_level("o200k")
    theirs = Tokenizer.from_str(merging.to_str())
    theirs.model.ignore_merges = True  # As in gpt-oss's file.
    theirs.pre_tokenizer = split_by(O200K)
    ours = converted(tmp_path, theirs)
    assert ours.tokenize(UNMERGED, False) != theirs.encode(UNMERGED).ids
    assert_alike(ours, merging, [*TEXTS, UNMERGED])


def test_known_difference_libllama_does_not_compose_accents(tmp_path):
    theirs = train_byte_level("qwen2")
    ours = converted(tmp_path, theirs)
    text = "cafe\u0301"
    assert ours.tokenize(text, False) != theirs.encode(text).ids
    assert ours.tokenize(unicodedata.normalize("NFC", text), False) == theirs.encode(text).ids


def test_known_difference_libllama_sees_case_only_in_ascii(tmp_path):
    theirs = train_byte_level("tekken")
    tokens = converted(tmp_path, theirs).tokenize(CHANGING_CASE, False)
    assert tokens != theirs.encode(CHANGING_CASE, add_special_tokens=False).ids
    assert decoders.ByteLevel().decode(list(map(theirs.id_to_token, tokens))) == CHANGING_CASE


@pytest.mark.parametrize("text", ["</s>user", " leading"])
def test_known_difference_libllama_always_adds_the_space_prefix(text, trained, tmp_path):
    theirs = as_tokenizer(trained, "first")
    tokens = converted(tmp_path, theirs).tokenize(text, True)
    assert tokens != theirs.encode(text).ids
    assert tokens == as_tokenizer(trained, "llama2").encode(text).ids


def test_every_end_token_ends_an_answer(tmp_path):
    write_llama(tmp_path)
    write_json(tmp_path / "generation_config.json", {"eos_token_id": [10, 20, 257, 30, 40, 50]})
    ours = vocabulary_of(real_models.convert_folder(tmp_path, "F16", tmp_path / "m.gguf"))
    assert [token for token in range(ours.size) if ours.is_end(token)] == [10, 20, 30, 40, 50, 257]
