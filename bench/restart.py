"""The time to prefill a conversation of 3,000 tokens, over its next turn's time to the first token
after all three nodes have been stopped and started again. Loading the model isn't counted."""

from bench.rig.conversation import conversation
from bench.rig.models import Size


def run(model: Size = "360M"):
    with conversation(model) as chat:
        chat.turn(40)
        chat.restart()
        chat.messages.append({"role": "user", "content": "Now sum that up in one sentence."})
        arrivals, usage = chat.turn(4)
        return chat.against_prefill("first_token_s", arrivals[0]) | {"usage": usage}
