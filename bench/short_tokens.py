"""`overhead` on SmolLM2-135M, whose token is as short as a GPU's, and at the API's defaults."""

from bench import overhead


def run(quick=False):
    return overhead.run("135M", quick, temperature=1.0, tokens=256)
