"""Embedding models: which files are one, and what the pinned libllama needs to run them."""

from gguf.constants import PoolingType

from potluck.models.gguf.header import Header, Single

MAX_INPUT_TOKENS = 8192  # Read in one pass, an input takes memory by the square of its length.

CANNOT_CHAT = (
    "This is an embedding model, so it can't chat or complete text. Send it to /v1/embeddings, "
    "or choose a chat model."
)

# These have neither a cache nor an output matrix.
BERTS = frozenset(
    {
        "bert",
        "eurobert",
        "jina-bert-v2",
        "jina-bert-v3",
        "modern-bert",
        "neo-bert",
        "nomic-bert",
        "nomic-bert-moe",
    }
)
# These keep no cache, whatever their keys say.
ENCODERS = BERTS | {"gemma-embedding", "gemma-embedding2"}


def pooling(header: Header) -> int:
    return header.get_int("{arch}.pooling_type", PoolingType.NONE.value)


def embeds(header: Header) -> bool:
    """Whether the model turns a text into one vector."""
    return pooling(header) in (PoolingType.MEAN, PoolingType.CLS, PoolingType.LAST)


def is_causal(header: Header) -> bool:
    key = header.find("{arch}.attention.causal")
    return header.architecture not in ENCODERS and (not isinstance(key, Single) or bool(key.value))
