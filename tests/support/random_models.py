"""GGUF models of any size with random weights, for the architectures in blueprints.py."""

import itertools
import math
import string
import zlib
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType, TokenType, quants

from potluck.models.gguf.format import write_gguf
from potluck.models.gguf.header import Array, Header, Single, TensorInfo
from tests.support.blueprints import VARIANTS, Blueprint

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_POOL_VALUES = 1 << 20  # A larger tensor repeats this many values, so that it is quick to write.


def random_model(path, variant="llama", *, seed=0, **options):
    """Write a model and return its header. The options are those of `random_header`."""
    header = random_header(variant, **options)
    write_gguf(Path(path), header, lambda tensor: random_weights(tensor, seed))
    return header


def random_header(
    variant="llama",
    *,
    layers=4,
    width=64,
    heads=4,
    kv_heads=2,
    head_size=None,
    feed_forward=96,
    vocabulary=384,
    context=4096,
    quant="F32",
    tied=None,
    tokenizer=True,
    template=CHAT_TEMPLATE,
    keys=None,
):
    """`variant` is a name in VARIANTS, or a function that edits a Blueprint as those do.

    `quant` is F32, F16, Q8_0, Q4_0 or Q4_K. `keys` go in without the architecture's prefix.

    A 7B Llama is `layers=32, width=4096, heads=32, kv_heads=32, feed_forward=11008,
    vocabulary=32000, quant="Q4_K"`.
    """
    plan = Blueprint(layers, width, heads, kv_heads, head_size or width // heads, feed_forward)
    plan.keys |= {"context_length": context, "vocab_size": vocabulary}
    (variant if callable(variant) else VARIANTS[variant])(plan)
    plan.shared |= {"token_embd.weight": (width, vocabulary), "output_norm.weight": (width,)}
    if not (plan.tied if tied is None else tied):
        plan.shared["output.weight"] = (width, vocabulary)

    values = {"general.architecture": plan.architecture, "general.name": "random"}
    for key, value in (plan.keys | (keys or {})).items():
        if value is not None:
            values[f"{plan.architecture}.{key}"] = value
    values |= _tokenizer(vocabulary, template) if tokenizer else {"tokenizer.ggml.model": "none"}

    shapes = dict(plan.shared)
    for index, block in enumerate(plan.blocks):
        shapes |= {f"blk.{index}.{name}": dims for name, dims in block.items()}
    tensors = tuple(TensorInfo(n, dims, _type(n, dims, quant)) for n, dims in shapes.items())
    return Header({key: _value(value) for key, value in values.items()}, tensors)


def _tokenizer(vocabulary, template):
    """SentencePiece with byte fallback, so that it can spell any text."""
    special = ["<unk>", "<s>", "<|im_end|>", "<|im_start|>"]
    tokens = special + [f"<0x{byte:02X}>" for byte in range(256)]
    types = [TokenType.UNKNOWN] + [TokenType.CONTROL] * 3 + [TokenType.BYTE] * 256
    assert vocabulary > len(tokens), "a tokenizer needs a vocabulary of more than 260"
    letters = "▁" + string.ascii_lowercase
    words = ("".join(w) for n in range(1, 6) for w in itertools.product(letters, repeat=n))
    tokens += itertools.islice(words, vocabulary - len(tokens))
    types += [TokenType.NORMAL] * (vocabulary - len(types))
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": [-float(rank) for rank in range(vocabulary)],
        "tokenizer.ggml.token_type": [int(kind) for kind in types],
        "tokenizer.ggml.unknown_token_id": 0,
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.ggml.add_space_prefix": False,
        "tokenizer.chat_template": template,
    }


def _value(value):
    if isinstance(value, list):
        return Array.of(GGUFValueType.get_type(value[0]), value)
    if type(value) is int:
        return Single(int(GGUFValueType.UINT32), value)
    if type(value) is float:
        value = float(np.float32(value))
    return Single(int(GGUFValueType.get_type(value)), value)


def _type(name, dims, quant):
    kind = GGMLQuantizationType[quant]
    is_matrix = len(dims) > 1 and name.endswith(".weight")
    if not is_matrix or "gate_inp" in name or "conv1d" in name:
        return int(GGMLQuantizationType.F32)
    return int(GGMLQuantizationType.F16 if dims[0] % GGML_QUANT_SIZES[kind][0] else kind)


def random_weights(tensor, seed):
    """Weights keep a signal's size from layer to layer, so that a mistake in any one shows."""
    random = np.random.default_rng([seed, zlib.crc32(tensor.name.encode())])
    count = min(math.prod(tensor.dims), _POOL_VALUES)
    spread = 1 / math.sqrt(tensor.dims[0])
    if tensor.type == GGMLQuantizationType.Q4_K:
        pool = _q4_k_blocks(random, count // 256, spread)
    else:
        if tensor.name.endswith(".bias"):
            values = random.normal(0, 0.2, count)
        elif tensor.name.endswith("ssm_a"):
            values = -random.uniform(0.1, 1, count)
        elif len(tensor.dims) == 1:
            values = random.uniform(0.6, 1.6, count)
        else:
            values = random.standard_normal(count, np.float32) * spread
        pool = quants.quantize(values.astype(np.float32), GGMLQuantizationType(tensor.type))
    data = pool.tobytes()
    for start in range(0, tensor.nbytes, len(data)):
        yield data[: tensor.nbytes - start]


def _q4_k_blocks(random, count, spread):
    """Random nibbles, centred on zero, with every sub-block's scale and minimum at one."""
    step = spread / 4.6  # The standard deviation of a uniform nibble.
    blocks = random.integers(0, 256, (count, 144), np.uint8)
    blocks[:, :4] = np.array([step, 7.5 * step], np.float16).view(np.uint8)
    blocks[:, 4:16] = [1] * 8 + [0x11] * 4
    return blocks
