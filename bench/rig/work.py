"""What is asked of a contender, and what comes back."""

from msgspec import Struct


class Work(Struct, frozen=True):
    """Requests to time: one for each prompt."""

    prompts: tuple[str, ...]  # All sent at once.
    tokens: int
    temperature: float = 0.0
    seed: int = 1
    # This is only for runs without speculation, since text past the end is too easy to draft.
    ignore_eos: bool = False


class Response(Struct, frozen=True):
    """The outcome of one request. Times count from when the work was sent."""

    prompt_tokens: int
    tokens: int
    first_s: float
    last_s: float
    text: str
    disk_bytes: int = 0  # Read between the first token and the last.

    @property
    def tokens_per_s(self):
        assert self.tokens > 1, f"The response {self.text!r} is too short to time."
        return (self.tokens - 1) / (self.last_s - self.first_s)


def decode_speed(responses):
    (response,) = responses
    return response.tokens_per_s


def prompt_speed(responses):
    (response,) = responses
    return response.prompt_tokens / response.first_s


def total_speed(responses):
    """Tokens made for all requests over the whole time, prefill included."""
    return sum(response.tokens for response in responses) / max(
        response.last_s for response in responses
    )
