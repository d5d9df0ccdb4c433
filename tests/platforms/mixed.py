"""A cluster of a native node and an emulated one, against the whole model in libllama."""

from tests.engine.chain import vocabulary_of
from tests.product.asking import eventually, load, placements, say
from tests.product.test_recovery import MONTHS, interrupted
from tests.support.reference import Reference

SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
TOKENS = 24


class Whole:
    """A model's path, and its greedy answer to `MONTHS`."""

    def __init__(self, path):
        self.path, vocabulary = str(path), vocabulary_of(path)
        turns = f"<|im_start|>system\n{SYSTEM}<|im_end|>\n<|im_start|>user\n{MONTHS}<|im_end|>\n"
        prompt = vocabulary.tokenize(f"{turns}<|im_start|>assistant\n", False)
        with Reference(path) as reference:
            tokens = [int(reference.logits(prompt).argmax())]
            for position in range(len(prompt), len(prompt) + TOKENS - 1):
                tokens.append(int(reference.logits(tokens[-1:], position).argmax()))
        self.text = b"".join(map(vocabulary.piece, tokens)).decode()


def check_both_orders(native, other, whole, layers):
    """`other` holds that many layers, first as the first stage and then as the head."""
    for split in ([f"{other.name}={layers}", native.name], [native.name, f"{other.name}={layers}"]):
        load(native, whole.path, split=split, context=512)
        stages = placements(native)[0]["stages"]
        assert [stage["node"] for stage in stages] == [each.partition("=")[0] for each in split]
        assert say(native, whole.path, MONTHS, max_tokens=TOKENS) == whole.text


def check_a_kill(native, whole, kill):
    (before,) = placements(native)
    assert interrupted(native, whole.path, MONTHS, 4, kill, max_tokens=TOKENS) == whole.text
    eventually(lambda: before["id"] not in [each["id"] for each in placements(native)])
