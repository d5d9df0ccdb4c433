"""The time to prefill a conversation of 3,000 tokens, over the pause in its answer when the node
with a quarter of the layers is paused."""

from concurrent.futures import ThreadPoolExecutor

from bench.rig.conversation import conversation
from bench.rig.models import Size
from potluck import Client


def run(model: Size = "360M"):
    with conversation(model) as chat, Client(chat.nodes[0].url) as client:
        with ThreadPoolExecutor(1) as pool:
            pause_s = chat.longest_pause_s(150, lambda: pool.submit(client.pause, "b"))
        assert "b" not in {stage["node"] for stage in chat.stages()}
        return chat.against_prefill("pause_s", pause_s)
