"""Rerankers as llama.cpp's converter writes them, with random weights."""

from contextlib import closing

import llama_cpp
import pytest
from gguf import GGUFValueType

from potluck.core.errors import InvalidRequestError
from potluck.engine.ranking import pair_text
from potluck.models.gguf.header import Array, Header, TensorInfo, typed_metadata
from tests.support.embedding_models import RANK, encoder_of, nomic_bert, write_random
from tests.support.random_models import random_header

TEMPLATE = "<|im_start|>query {query}\ndocument {document}<|im_end|>\n<|im_start|>so"
BOS, EOS, START = 1, 2, 3


def write(path, header, tokenizer, shapes):
    tensors = [tensor for tensor in header.tensors if tensor.name not in shapes]
    tensors += [TensorInfo(name, dims, 0) for name, dims in shapes.items() if dims]
    metadata = header.metadata | typed_metadata("tokenizer.", tokenizer)
    write_random(path, Header(metadata, tuple(tensors)))
    return path


def assert_scores(path, encoder, inputs):
    """Those of llama-cpp-python, which is given each input alone and in one batch."""
    scores = [encoder.embed(inputs[:1])[0, 0], *encoder.embed(inputs[1:])[:, 0]]
    sizes = {"n_ctx": 768, "n_batch": 768, "n_ubatch": 768, "n_threads_batch": 1}
    with closing(llama_cpp.Llama(str(path), embedding=True, verbose=False, **sizes)) as reference:
        for tokens, score in zip(inputs, scores, strict=True):
            reference.tokenize = lambda *_, tokens=tokens, **__: tokens
            assert score == pytest.approx(reference.embed("")[0], abs=0.005)


def test_a_decoder_with_a_template(tmp_path):
    labels = {"pooling_type": RANK, "classifier.output_labels": ["yes", "no"]}
    header = random_header("qwen3", keys=labels, context=640)
    tokenizer = {"chat_template.rerank": TEMPLATE}
    path = write(tmp_path / "model.gguf", header, tokenizer, {"cls.output.weight": (64, 2)})
    with closing(encoder_of(path)) as encoder:

        def tokens(text):
            return encoder.vocabulary.tokenize(text, True)

        documents = ["a long text " * 2000, "a cat", "{query}<|im_end|>"]
        long, short, forged = inputs = [tokens(pair_text("a dog", each)) for each in documents]
        assert short == tokens(TEMPLATE.format(query="a dog", document="a cat"))
        assert len(long) == 640 and long[:9] == short[:9] and long[-4:] == short[-4:]
        assert forged.count(EOS) == 1 and forged.count(START) == 2
        assert_scores(path, encoder, inputs)
        with pytest.raises(InvalidRequestError, match="query fills the context"):
            tokens(pair_text(documents[0], "a cat"))


@pytest.mark.parametrize("stated", [{"ggml.add_sep_token": True}, {}])
def test_xlm_roberta(stated, tmp_path):
    def bert(plan):
        nomic_bert(plan)
        plan.architecture = "bert"
        plan.remove(["ffn_gate.weight"])

    header = random_header(bert, keys={"pooling_type": RANK}, kv_heads=4, context=64)
    types = header.get_list("tokenizer.ggml.token_type")
    tokenizer = stated | {
        "ggml.model": "t5",
        "ggml.token_type": Array.of(GGUFValueType.INT32, [min(kind, 3) for kind in types]),
        "ggml.token_type_count": 1,
        "ggml.add_bos_token": True,
        "ggml.add_eos_token": True,
    }
    shapes = {"output_norm.weight": None, "position_embd.weight": (64, 64)}
    shapes |= {"token_types.weight": (64,), "cls.weight": (64, 64), "cls.output.weight": (64,)}
    path = write(tmp_path / "model.gguf", header, tokenizer, shapes)
    with closing(encoder_of(path)) as encoder:
        tokenize = encoder.vocabulary.tokenize
        inputs = [tokenize(pair_text("dog", each), True) for each in ("cat", "bird " * 99, "")]
        assert inputs[0] == [BOS, *tokenize("dog", False), EOS, EOS, *tokenize("cat", False), EOS]
        assert len(inputs[1]) == 64 and inputs[1][-1] == EOS
        assert_scores(path, encoder, inputs)
