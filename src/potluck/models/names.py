"""What MODEL means: a repository, an absolute path or a name of Ollama's, and a tag. No I/O.

A name may come from a member with another operating system, so both kinds of path are
understood everywhere.
"""

import re
from pathlib import PurePosixPath, PureWindowsPath

from msgspec import Struct

from potluck.core.errors import InvalidRequestError

MAX_NAME_CHARS = 4096
# This ends the stem of each file of a model that is in parts.
PART = r"-(\d{5})-of-(\d{5})"

_REPO = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_TAG = re.compile(r"\w[\w.+-]{0,199}", re.ASCII)
# The address of a repository on the hub, or of a GGUF file in it, as a browser shows them.
_HUB_PAGE = re.compile(
    r"(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/(?P<name>[^/?#]+/[^/?#]+)"
    r"(?:/|/tree/main/?(?::(?P<tag>[^/?#]+))?"
    rf"|/(?:blob|resolve)/main/(?:[^/]+/)*(?P<stem>[^/]+?)(?:{PART})?\.gguf)?(?:[?#].*)?",
    re.IGNORECASE,
)
OLLAMA_HOST = "registry.ollama.ai"
# Without the host, `user/model` is a repository on the hub.
_OLLAMA = re.compile(
    r"(?:(?:https?://)?(?:registry\.ollama\.ai|ollama\.com)/(?:(?P<user>\w[\w-]{0,79})/)?)?"
    r"(?P<model>\w[\w.-]{0,79})(?::(?P<tag>\w[\w.-]{0,79}))?",
    re.ASCII,
)


class ModelName(Struct, frozen=True):
    """A parsed model name. Its `str` is the canonical spelling."""

    source: str  # `org/repo`, an absolute path, `model` or `registry.ollama.ai/user/model`.
    tag: str  # It is empty for the default. Only Ollama's aren't in upper case.
    is_path: bool

    @property
    def is_ollama(self) -> bool:
        return not self.is_path and self.source.count("/") != 1

    @property
    def registry_path(self) -> str:
        """Where Ollama's registry keeps the model."""
        return self.source.partition("/")[2] or f"library/{self.source}"

    def __str__(self) -> str:
        return f"{self.source}:{self.tag}" if self.tag else self.source

    @property
    def identity(self) -> str:
        """The source as it is compared: the hub ignores letter case."""
        return self.source if self.is_path else self.source.lower()


def canonical_name(text: str) -> str:
    """One spelling for a model, so that `org/repo:q8_0` and `org/repo:Q8_0` are equal."""
    return str(parse_name(text))


def parse_name(text: str) -> ModelName:
    text = text.strip()
    if len(text) > MAX_NAME_CHARS or re.search(r"[\x00-\x1f\ud800-\udfff]", text):
        raise _not_a_name(text)
    if page := _HUB_PAGE.fullmatch(text):
        text = ":".join(filter(None, (page["name"], page["stem"] or page["tag"])))
    source, tag = _split_tag(text)
    for flavour, separator in ((PurePosixPath, "/"), (PureWindowsPath, "\\")):
        if flavour(source).is_absolute():
            path = str(flavour(source))
            # A folder called `llama3:8b` needs its last separator, or its end reads as a tag.
            if _split_tag(path.strip())[0] != path:
                path += separator
            return ModelName(path, tag, is_path=True)
    if (match := _OLLAMA.fullmatch(text.lower())) and not is_gguf(source):
        user, model = match["user"] or "library", match["model"]
        source = model if user == "library" else f"{OLLAMA_HOST}/{user}/{model}"
        # Ollama ignores letter case, and its library writes `8b-instruct-q4_K_M`.
        tag = re.sub(r"(?<=q\d)_k(_[sml])?\b", lambda k: k[0].upper(), match["tag"] or "")
        return ModelName(source, "" if tag == "latest" else tag, is_path=False)
    # `models/x.gguf` is far more often a relative path than a repository.
    if is_repository(source) and (tag or not is_gguf(source)):
        return ModelName(source, tag, is_path=False)
    raise _not_a_name(text)


def is_repository(text: str) -> bool:
    return bool(_REPO.fullmatch(text)) and ".." not in text


def is_gguf(file: str) -> bool:
    return file.lower().endswith(".gguf")


def is_relative_file(file: str) -> bool:
    """Whether a name from the hub or a peer stays inside its folder on every system."""
    return not re.search(r"[\\:\x00]", file) and all(part.strip(". ") for part in file.split("/"))


def _split_tag(text: str) -> tuple[str, str]:
    source, colon, tag = text.rpartition(":")
    if colon and _TAG.fullmatch(tag) and not is_gguf(tag):
        return source, tag.upper()
    return text, ""


def _not_a_name(text: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"{text[:200]!r} is not a model name. Give a repository on huggingface.co, as org/repo or "
        "org/repo:QUANT (such as HuggingFaceTB/SmolLM2-360M-Instruct), a name from Ollama's "
        "library (such as qwen3:8b), or the absolute path of a GGUF file or of a folder of "
        "safetensors."
    )
