"""Small random models of nearly every architecture, from llama.cpp's own generator.

A model's name is its architecture and then `-dense` or `-moe`. It has no tokenizer.
"""

from pathlib import Path

from tests.support.llama_source import run_program

LAYERS = 6  # Enough for every kind of layer, and for stages that are neither first nor last.

_CODE = Path(__file__).with_name("generator.cpp").read_text(encoding="utf-8")


def model_names():
    done = run_program(_CODE)
    assert done.returncode == 0, done.stderr
    return sorted(done.stdout.split())


def architecture_of(name):
    return name.rpartition("-")[0]


def generated_model(name, folder, layers=LAYERS):
    """An architecture that refuses so many layers gets the generator's own number."""
    path, (architecture, _, kind) = Path(folder, f"{name}.gguf"), name.rpartition("-")
    for at_least in (layers, 0):
        done = run_program(_CODE, architecture, kind, at_least, path)
        if done.returncode == 0:
            return path
    raise AssertionError(f"The generator can't write {name}:\n{done.stderr[-2000:]}")
