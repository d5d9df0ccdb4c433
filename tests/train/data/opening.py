"""Datasets from small files, read back as text."""

import json
from itertools import groupby

import numpy as np
from tokenizers import Tokenizer, decoders

from potluck.train.data import open_dataset
from potluck.train.rows import IGNORED
from tests.support.safetensors_models import END, edit_json, write_byte_tokenizer

PLAIN = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def lines(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def chat(*contents):
    roles = ("user", "assistant")
    return [{"role": roles[n % 2], "content": text} for n, text in enumerate(contents)]


class Opener:
    """With a tokenizer of single bytes, unless it is given a model's folder."""

    def __init__(self, folder, template=PLAIN, model=None):
        self.folder, self.model = folder, model or folder
        if model is None:
            write_byte_tokenizer(folder)
            edit_json(folder / "tokenizer_config.json", chat_template=template)
            decoder = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
            edit_json(folder / "tokenizer.json", decoder=decoder)

    def open(self, content, name="data.jsonl", **options):
        path = self.folder / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        usual = {"length": None, "max_length": 2048, "validation": None, "seed": 0}
        return open_dataset(path, self.model, scratch=self.folder / "scratch", **usual | options)

    def shown(self, content, name="data.jsonl", **options):
        """Each example's text, with what is learnt in «» and the end token as $."""
        dataset = self.open(content, name, **options)
        tokenizer = Tokenizer.from_file(str(self.model / "tokenizer.json"))
        tokenizer.decoder = decoders.ByteLevel()
        texts = []
        for tokens, targets in examples(epoch(dataset)):
            following = [*tokens[1:], None]
            text = tokenizer.decode(tokens[:1], skip_special_tokens=False)
            pairs = zip(following, targets, strict=True)
            for learnt, run in groupby(pairs, lambda pair: pair[1] != IGNORED):
                ids = [pair[learnt] for pair in run if pair[learnt] is not None]
                part = tokenizer.decode(ids, skip_special_tokens=False)
                text += f"«{part}»" if learnt else part
            texts.append(text.replace(END, "$"))
        return sorted(texts)


def epoch(dataset, number=0):
    return dataset.rows(number * dataset.rows_per_epoch, dataset.rows_per_epoch)


def examples(rows):
    """Tokens and targets between position resets, padding aside."""
    starts = np.flatnonzero(rows.positions.ravel() == 0)[1:]
    parts = (np.split(array.ravel(), starts) for array in (rows.tokens, rows.targets))
    return [(a.tolist(), b.tolist()) for a, b in zip(*parts, strict=True) if (b != IGNORED).any()]
