"""gpt-oss: windows on every other layer, and an output matrix that libllama insists on."""

from potluck.models.architectures.rule import SlidingRule


class GptOss(SlidingRule):
    """The rule for gpt-oss, in which every other layer has a sliding window."""

    period = 2
    ties_output = False
