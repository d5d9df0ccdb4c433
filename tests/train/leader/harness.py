"""Whole training jobs in one process: the real leader, with workers that are threads."""

import random
from pathlib import Path

import msgspec
from safetensors.torch import load_file

from potluck.client.options import training_spec
from potluck.jobs.out import claim
from potluck.jobs.protocol import COMMANDS
from potluck.train import protocol
from potluck.train.leader import lead
from potluck.train.worker import work
from tests.support.channels import ThreadLeaderContext, node_resources
from tests.support.safetensors_models import write_byte_tokenizer, write_json

CONFIG = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 128,
    "vocab_size": 272,
    "tie_word_embeddings": True,
}

# Threads share torch's global generator, so this draws from its own.
TASK = """
import threading, time, torch

def build():
    model = torch.nn.Sequential(torch.nn.Linear(8, 40), torch.nn.Tanh(), torch.nn.Linear(40, 1))
    random = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data = torch.randn(parameter.shape, generator=random) / 4
    return model

def batches(seed):
    random = torch.Generator().manual_seed(seed)
    for _ in range(7):
        x = torch.randn(16, 8, generator=random)
        yield x, x[:, :1] - x[:, 1:2]

def loss(model, batch):
    return torch.nn.functional.mse_loss(model(batch[0]), batch[1])

def validate(model):
    return loss(model, next(batches(1)))
"""


def write_model(folder, **changes):
    """A configuration to train from scratch."""
    folder.mkdir(exist_ok=True)
    write_json(folder / "config.json", CONFIG | changes)
    write_byte_tokenizer(folder)
    return folder / "config.json"


def write_text(path, lines=400):
    words = ["soup", "bread", "salad", "cake", "stew", "pie"]
    draw = random.Random(0).choice
    path.write_text("".join(f"Bring {draw(words)} and {draw(words)}.\n" for _ in range(lines)))
    return path


def resources(names):
    return [node_resources(name, is_submitter=not index) for index, name in enumerate(names)]


class RecordingContext(ThreadLeaderContext):
    """`before(context, node, command)` is called as each command is sent, and may replace it."""

    def __init__(self, names, before=None):
        super().__init__(work, resources(names))
        self.commands = []
        self.digests = []
        self._before = before

    def send(self, to, topic, body):
        if topic == COMMANDS:
            node, command = to.partition("/")[0], protocol.command_decoder.decode(body)
            self.commands.append((node, command))
            if self._before and (other := self._before(self, node, command)):
                body = msgspec.msgpack.encode(other)
        super().send(to, topic, body)

    def sent(self, kind, node=None):
        return [c for to, c in self.commands if isinstance(c, kind) and node in (None, to)]

    def worker(self, node):
        return next(address for address, (where, _) in self.workers.items() if where == node)

    @property
    def notes(self):
        return "\n".join(self.statuses[-1].notes)


def at(count, kind, node, action):
    """A `before` that acts as the node is sent its `count`th command of that kind."""

    def before(context, to, command):
        if to == node and isinstance(command, kind) and len(context.sent(kind, node)) == count:
            return action(context)
        return None

    return before


def stop(context):
    context.stopping = True


def train(context, out, *, resume=False, **settings):
    spec = training_spec(out, settings, resume=resume, overwrite=False)
    claim(spec)
    with context:
        return lead(spec, context)


def weights(out):
    (file,) = Path(out).glob("*.safetensors")
    return load_file(file)


def distance(out, other):
    ours, theirs = weights(out), weights(other)
    assert ours.keys() == theirs.keys()
    return max(float((ours[name] - theirs[name]).abs().max()) for name in ours)
