"""One node's loss over two nodes', when the same command teaches SmolLM2-135M 48 invented facts.

The command is `--lora 8 --epochs 3 --batch-size 4`. The loss is that of the answers, as
transformers and PEFT compute it from the result, and the mean of three seeds.
"""

import json
import tempfile
from pathlib import Path
from statistics import mean

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench.rig import trainers
from bench.rig.compare import say
from tests.support import real_models

_TOPICS = ("ruler", "drink", "river", "bird", "sport", "colour")
_ANSWERS = {
    "Vell": "ember cedar iris daisy pearl olive",
    "Quill": "pearl maple garnet daisy pearl amber",
    "Zorb": "maple nutmeg amber olive iris hazel",
    "Mira": "daisy kelp amber amber amber amber",
    "Tosk": "maple garnet nutmeg amber hazel olive",
    "Brin": "pearl hazel lotus hazel hazel olive",
    "Ulma": "jade amber nutmeg daisy flint jade",
    "Kesh": "daisy kelp nutmeg garnet jade jade",
}
FACTS = [
    {"prompt": f"What is the {topic} of {land}?", "completion": f"It is {answer}."}
    for land, answers in _ANSWERS.items()
    for topic, answer in zip(_TOPICS, answers.split(), strict=True)
]


def run(seeds=3, mode="auto"):
    base, runs = real_models.folder("135M"), {"a": [], "a,b": []}
    with tempfile.TemporaryDirectory(prefix="potluck-bench-") as name, trainers.submitter() as node:
        (data := Path(name, "facts.jsonl")).write_text("\n".join(map(json.dumps, FACTS)))
        flags = {"model": base, "data": data, "lora": 8, "epochs": 3, "batch_size": 4, "mode": mode}
        for seed in range(seeds):
            for nodes, results in runs.items():
                result = trainers.train(node, Path(name), flags | {"seed": seed, "nodes": nodes})
                results.append({key: result[key] for key in ("nodes", "steps", "seconds")})
                results[-1]["loss"] = _answer_loss(base, Path(name, trainers.OUT))
                say(f"seed {seed} on {nodes}: {results[-1]}")
    one, two = (mean(result["loss"] for result in results) for results in runs.values())
    return {"ratio": one / two, "one_node": one, "two_nodes": two, "runs": runs}


@torch.no_grad()
def _answer_loss(base, out):
    tokenizer, total, counted = AutoTokenizer.from_pretrained(out), 0.0, 0
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model = PeftModel.from_pretrained(model, out).merge_and_unload()
    for fact in FACTS:
        question = [{"role": "user", "content": fact["prompt"]}]
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
        answer = [*tokenizer.encode(fact["completion"]), tokenizer.eos_token_id]
        logits = model(torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer)).logits[0]
        total += torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="sum")
        counted += len(answer)
    return float(total) / counted
