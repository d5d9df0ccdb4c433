from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from potluck.core.errors import BadModelError, InvalidRequestError, ModelNotFoundError
from potluck.models.inspection import select_variant
from potluck.models.names import canonical_name, parse_name

REPOSITORY = [
    "README.md",
    "mmproj-Q4_K_M.gguf",
    "mmproj-F16.gguf",
    "imatrix_unsloth.gguf",
    "Qwen3-8B-Q8_0.gguf",
    "Qwen3-8B.iq4_xs.GGUF",
    "Qwen3-8B-UD-Q4_K_XL.gguf",
    "Qwen3-8B-long-Q8_0.gguf",
    "Q4_K_M/Qwen3-8B-Q4_K_M-00002-of-00002.gguf",
    "Q4_K_M/Qwen3-8B-Q4_K_M-00001-of-00002.gguf",
    "BF16/model.gguf",
    "mtp-Q8_0.gguf",
]


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        (" Org/Repo-1.5:q8_0\n", "Org/Repo-1.5:Q8_0"),
        ("https://huggingface.co/Org/Repo/tree/main", "Org/Repo"),
        ("https://huggingface.co/Org/Repo/tree/main:q8_0", "Org/Repo:Q8_0"),
        ("hf.co/Org/Repo:q8_0", "Org/Repo:Q8_0"),
        ("https://hf.co/Org/Repo/?library=gguf", "Org/Repo"),
        ("https://hf.co/o/r/resolve/main/Q8/m-Q8_0-00001-of-00002.gguf", "o/r:M-Q8_0"),
        ("Llama3.2:latest", "llama3.2"),
        ("qwen3:8B-Q4_k_m", "qwen3:8b-q4_K_M"),
        ("https://ollama.com/library/qwen3:8b", "qwen3:8b"),
        ("registry.ollama.ai/user/model:tag", "registry.ollama.ai/user/model:tag"),
        ("/models//llama/:f16", "/models/llama:F16"),
        ("/models/llama3:8b//", "/models/llama3:8b/"),
        ("/a:b/model:v2.gguf", "/a:b/model:v2.gguf"),
        ("C:\\models\\x.gguf", "C:\\models\\x.gguf"),
        ("C:/models/llama:q4_k_m", "C:\\models\\llama:Q4_K_M"),
        ("\\\\nas\\share\\llama", "\\\\nas\\share\\llama"),
    ],
)
def test_canonical_names(text, canonical):
    assert canonical_name(text) == canonical


@pytest.mark.parametrize(
    "text",
    [
        "",
        "hf.co/org/repo/tree/dev",
        "x.gguf",
        "llama3:",
        "example.com/user/model:tag",
        "./x",
        "../x",
        "models/x.gguf",
        "a/b/c",
        "a/b:",
        "/a\0",
        "/" * 5000,
    ],
)
def test_what_is_no_name(text):
    with pytest.raises(InvalidRequestError, match="absolute path"):
        canonical_name(text)


@given(st.text("/\\:.aC_-gf ", max_size=12).map(lambda text: "/" + text) | st.text("/\\:.aC_"))
def test_a_canonical_name_means_what_the_original_does(text):
    name = None
    with suppress(InvalidRequestError):
        name = parse_name(text)
    assert name is None or parse_name(str(name)) == name


@pytest.mark.parametrize(
    ("tag", "parts"),
    [
        ("", sorted(REPOSITORY[8:10])),
        (":q4_k_m", sorted(REPOSITORY[8:10])),
        (":Q8_0", ["Qwen3-8B-Q8_0.gguf"]),
        (":qwen3-8b-long-q8_0", ["Qwen3-8B-long-Q8_0.gguf"]),
        (":IQ4_XS", ["Qwen3-8B.iq4_xs.GGUF"]),
        (":UD-Q4_K_XL", ["Qwen3-8B-UD-Q4_K_XL.gguf"]),
        (":Q4_K_XL", ["Qwen3-8B-UD-Q4_K_XL.gguf"]),
        (":bf16", ["BF16/model.gguf"]),
    ],
)
def test_a_tag_chooses_files(tag, parts):
    assert list(select_variant(parse_name(f"org/repo{tag}"), REPOSITORY).parts) == parts


def test_an_unknown_tag_lists_what_there_is():
    with pytest.raises(ModelNotFoundError, match=r"IQ4_XS, Q4_K_M, Q4_K_XL, Q8_0, QWEN3-8B-LONG"):
        select_variant(parse_name("org/repo:F16"), REPOSITORY)
    with pytest.raises(ModelNotFoundError, match=r"no quantisation Q3.*Q8_0"):
        select_variant(parse_name("org/repo:Q3"), ["config.json", "model.safetensors"])
    with pytest.raises(BadModelError, match="neither"):
        select_variant(parse_name("org/repo"), ["pytorch_model.bin", "mmproj-F16.gguf"])
