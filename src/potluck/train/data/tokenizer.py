"""A model's tokenizer, with the first token, end tokens and templates that serving would use."""

from pathlib import Path

import tokenizers

from potluck.chat.protocol import Templates, check_template
from potluck.core.errors import BadModelError
from potluck.models.convert.tokenizer import read_tokenizer_config
from potluck.models.files import Folder

_SLOW_FILES = ("tokenizer.model", "vocab.json")


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        stated = read_tokenizer_config(Folder(folder))
        self._inner = inner = _load(folder)
        inner.no_padding()
        inner.no_truncation()
        for token_id, token in sorted(stated.added.items()):
            if inner.token_to_id(token.content) is None and token_id == inner.get_vocab_size():
                inner.add_tokens([tokenizers.AddedToken(token.content, normalized=False)])

        def ids(*tokens: str | int | None) -> list[int]:
            found = (inner.token_to_id(one) if isinstance(one, str) else one for one in tokens)
            return [one for one in found if one is not None and one >= 0 and inner.id_to_token(one)]

        self.ends = ids(*stated.ends)  # The first ends a text.
        if not self.ends:
            raise BadModelError(
                "The model's tokenizer names no end token. Set eos_token in tokenizer_config.json."
            )
        probe = inner.encode("a")
        leading = probe.ids[:1] if probe.sequence_ids[:1] == [None] else []
        bos = ids(*leading, *stated.beginnings)[:1]
        self.beginning = bos if (leading if stated.add_bos is None else stated.add_bos) else []
        check_template(max(map(len, stated.templates.values()), default=0))
        self.templates = Templates(
            stated.templates.get("default"),
            "".join(str(inner.id_to_token(one)) for one in bos),
            str(inner.id_to_token(self.ends[0])),
            stated.templates.get("tool_use"),
        )

    def encode(self, texts: list[str]) -> list[list[int]]:
        """With nothing added."""
        return [one.ids for one in self._inner.encode_batch_fast(texts, add_special_tokens=False)]

    def begun(self, tokens: list[int]) -> list[int]:
        """Many templates write the first token themselves."""
        return tokens if tokens[:1] == self.beginning else self.beginning + tokens


def _load(folder: Path) -> tokenizers.Tokenizer:
    path = folder / "tokenizer.json"
    if not path.exists() and not any((folder / name).exists() for name in _SLOW_FILES):
        raise BadModelError(
            f"{folder} has no tokenizer.json or tokenizer.model. Copy a tokenizer's files there."
        )
    try:
        if path.exists():
            return tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
        from transformers import AutoTokenizer  # Seconds and hundreds of megabytes.

        return AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, local_files_only=True
        ).backend_tokenizer
    except Exception as error:  # The library raises no narrower class.
        raise BadModelError(
            f"The tokenizer in {folder} can't be loaded ({str(error)[:200]}). "
            "Download or export the model again."
        ) from error
