"""Short names, Modelfiles, and the order in which defaults apply."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from potluck.control.short_names import matches
from potluck.core.aliases import Alias, Parameters, parse_modelfile
from potluck.core.errors import InvalidRequestError
from potluck.core.requests import ChatRequest, Generation, Message, Sampling
from potluck.serving.defaults import defaults_of, with_defaults

GRANITE, QWEN = "ibm-granite/granite-4.0-350m", "unsloth/Qwen3-8B-GGUF:UD-Q4_K_XL"
SMALL, LARGE = "/m/Phi-4.Q4_K_M.gguf", "C:\\m\\Phi-4-Q8_0-00001-of-00002.gguf"
HERE = [(GRANITE, "Q8_0"), (QWEN, "Q4_K_M"), (SMALL, "Q4_K_M"), (LARGE, "Q8_0")]
HERE += [("llama3.2:1b", "Q8_0"), ("gemma3", "Q4_K_M"), (f"{GRANITE}:F16", "F16")]
SUGGESTED = [("other/granite-4.0-350m", ""), ("ggml-org/gpt-oss-20b-GGUF", "")]


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("Granite-4.0-350M", [GRANITE]),
        ("granite-4.0-350m:q8_0", [GRANITE]),
        ("granite-4.0-350m-f16.gguf", [f"{GRANITE}:F16"]),
        ("granite-4.0-350m:q4_k_m", [f"{GRANITE}:Q4_K_M"]),
        ("qwen3-8b", [QWEN]),
        ("qwen3-8b-gguf:ud-q4_k_xl", [QWEN]),
        ("phi-4", [SMALL, LARGE]),
        ("phi-4:q8_0", [LARGE]),
        ("PHI-4.Q4_K_M.GGUF", [SMALL]),
        ("phi-4:q2_k", []),
        ("gpt-oss-20b", ["ggml-org/gpt-oss-20b-GGUF"]),
        ("LLAMA3.2:1B", ["llama3.2:1b"]),
        ("llama3.2", []),
        ("gemma3:27b", []),
        ("granite", []),
    ],
)
def test_short_names(text, meant):
    assert matches(text, HERE, SUGGESTED) == meant


def test_a_modelfile_is_read_and_written_back():
    text = (
        '\ufeff# A tutor\r\nfrom "my model.gguf"\r\n\r\nPARAMETER temperature 0.3 \r\n'
        'PARAMETER num_ctx 8192\r\nparameter stop "User: "\r\nPARAMETER stop <end>\r\n'
        'SYSTEM """Say "hi".\r\n# Rules\r\nFROM now on, be "brief""""\r\nLICENSE """\r\nMIT\r\n"""'
    )
    parameters = Parameters(temperature=0.3, num_ctx=8192, stop=("User: ", "<end>"))
    alias = Alias("a", "my model.gguf", 'Say "hi".\n# Rules\nFROM now on, be "brief"', parameters)
    assert parse_modelfile("a", text) == alias == parse_modelfile("a", alias.modelfile())


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("SYSTEM hi", "FROM MODEL"),
        ("FROM a\nFROM b", "one model"),
        ('FROM a\nTEMPLATE """x\ny"""\nADAPTER b\nMESSAGE user hi', "TEMPLATE, ADAPTER, MESSAGE "),
        ("FROM a\nPARAMETER mirostat 1", "mirostat"),
        ("FROM a\nPARAMETER top_p 2", "top_p"),
        ("FROM a\nPARAMETER temperature nan", "temperature"),
        ('FROM a\nSYSTEM """open\nPARAMETER seed 1', "Close them"),
        pytest.param("FROM a\n" + "#" * 300_000, "at most", id="long"),
    ],
)
def test_a_modelfile_is_refused_with_the_cause(text, named):
    with pytest.raises(InvalidRequestError, match=named):
        parse_modelfile("a", text)


def test_the_request_wins_then_the_alias_then_ollamas_manifest_then_the_author():
    author = {"temperature": 0.4, "top_p": 0.4, "min_p": 0.4, "repeat_penalty": 1.4, "top_k": 4}
    ollama = {"temperature": 0.3, "top_p": 0.3, "min_p": 0.3, "top_k": "many", "num_gpu": 1}
    ollama |= {"system": "Ollama's", "stop": ["x"]}
    header = SimpleNamespace(sampling=lambda: author)
    own = defaults_of(SimpleNamespace(name="org/m", header=header, defaults=ollama))
    alias = Alias(
        "a", "org/m", "Mine", Parameters(temperature=0.2, top_p=0.2, num_ctx=512, seed=-1)
    )
    hi, unset = Message("user", "Hi"), ("top_p", "min_p", "repeat_penalty", "top_k", "seed")
    request = ChatRequest("a", (hi,), Generation(Sampling(0.1, seed=9)), unset=unset)
    full = with_defaults(request, alias.over(own))
    assert full.generation.sampling == Sampling(0.1, 4, 0.2, 0.3, repeat_penalty=1.4, seed=9)
    assert (full.model, full.context, full.stop) == ("org/m", 512, ("x",))
    assert full.messages == (Message("system", "Mine"), hi)
    assert with_defaults(request, own).messages[0].content == "Ollama's"
    told = replace(request, messages=(Message("system", "Own"), hi))
    assert with_defaults(told, alias).messages == told.messages
