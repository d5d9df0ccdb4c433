"""What is asked of a contender, and what comes back."""

from msgspec import Struct


class Work(Struct, frozen=True):
    prompts: tuple[str, ...]  # All sent at once.
    tokens: int
    temperature: float = 0.0
    seed: int = 1
    # Only where nothing is guessed: text past the end is repetitive, and too easy to guess.
    ignore_eos: bool = False


class Answer(Struct, frozen=True):
    """Times count from when the work was sent."""

    prompt_tokens: int
    tokens: int
    first_s: float
    last_s: float
    text: str
    disk_bytes: int = 0  # Read between the first token and the last.

    @property
    def tokens_per_s(self):
        assert self.tokens > 1, f"The answer {self.text!r} is too short to time."
        return (self.tokens - 1) / (self.last_s - self.first_s)


def decode_speed(answers):
    (answer,) = answers
    return answer.tokens_per_s


def prompt_speed(answers):
    (answer,) = answers
    return answer.prompt_tokens / answer.first_s


def total_speed(answers):
    """Tokens made for all requests over the whole time, reading the prompts included."""
    return sum(answer.tokens for answer in answers) / max(answer.last_s for answer in answers)
