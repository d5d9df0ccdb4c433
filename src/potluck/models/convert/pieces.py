"""A vocabulary by token id, whichever file it came from, and the checks that libllama needs."""

from gguf.constants import TokenType
from msgspec import Struct

from potluck.core.errors import BadModelError
from potluck.models.convert.documents import FETCH_AGAIN, USE_GGUF
from potluck.models.convert.splitting import Style
from potluck.models.gguf.header import Array

BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))


class AddedToken(Struct, frozen=True):
    content: str
    special: bool = False
    id: int = -1


class Pieces(Struct):
    """Lists as long as the embedding table, which is often longer than the vocabulary."""

    style: Style
    texts: list[str]
    types: list[TokenType]
    scores: list[float] | None = None  # SentencePiece only.
    merges: Array | None = None  # Byte-level only.
    leading_id: int | None = None  # What the file itself says to put before a text.

    @classmethod
    def empty(cls, style: Style, rows: int) -> "Pieces":
        return cls(style, [""] * rows, [TokenType.UNUSED] * rows)

    def put(self, token_id: int, text: str, kind: TokenType) -> None:
        if not 0 <= token_id < len(self.texts):
            raise BadModelError(
                f"the tokenizer has a token {token_id}, but the model has only "
                f"{len(self.texts)}. Use the tokenizer that the model was trained with."
            )
        self.texts[token_id], self.types[token_id] = text, kind

    def add(self, token_id: int, token: AddedToken) -> None:
        # Fine-tunes often add a padding token without giving it a row; it can never be used.
        if token_id >= len(self.texts):
            return
        text = token.content
        if not token.special and self.style.model == "llama":
            text = text.replace("▁", " ")  # libllama matches and prints these as they stand.
        self.put(token_id, text, TokenType.CONTROL if token.special else TokenType.USER_DEFINED)

    def finish(self) -> None:
        """Names the unused rows, and refuses what would make libllama abort."""
        for token_id, text in enumerate(self.texts):
            if not text:
                self.put(token_id, f"[PAD{token_id}]", TokenType.UNUSED)
        distinct = set(self.texts)
        if len(distinct) != len(self.texts):
            raise BadModelError(f"the tokenizer gives one token two ids. {FETCH_AGAIN}")
        newline = "Ċ"  # As byte-level vocabularies spell it.
        needed = {"llama": BYTE_TOKENS, "gpt2": {newline}}.get(self.style.model, ())
        if not distinct.issuperset(needed):
            raise BadModelError(f"the tokenizer lacks tokens for single bytes. {USE_GGUF}")
