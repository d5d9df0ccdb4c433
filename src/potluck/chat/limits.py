"""What a template and a prompt may take."""

from potluck.core.errors import BadModelError, InvalidRequestError
from potluck.core.units import MIB

MAX_TEMPLATE_CHARS = 1 << 18
MAX_PROMPT_CHARS = 1 << 23
# For one request: compiling the template, rendering it and checking its schemas.
MAX_CPU_S = 5.0
MAX_MEMORY_BYTES = 512 * MIB


def check_template(length: int) -> None:
    if length > MAX_TEMPLATE_CHARS:
        raise BadModelError(
            f"The model's chat template is over {MAX_TEMPLATE_CHARS:,} characters long. "
            "Use another copy of the model."
        )


def check_prompt(length: int) -> None:
    if length > MAX_PROMPT_CHARS:
        raise InvalidRequestError(
            f"The prompt is over {MAX_PROMPT_CHARS:,} characters long. Shorten it."
        )
