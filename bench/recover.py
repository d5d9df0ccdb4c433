"""The time to prefill a conversation of 3,000 tokens, over the pause in its answer when the node
with a quarter of the layers is killed."""

from bench.rig.conversation import conversation
from bench.rig.models import Size


def run(model: Size = "360M"):
    with conversation(model) as chat:
        return chat.against_prefill("pause_s", chat.longest_pause_s(40, chat.nodes[1].kill))
