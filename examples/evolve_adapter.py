"""Evolve a LoRA adapter that makes SmolLM2-135M likelier to answer with a plain Yes or No.

    potluck evolve examples/evolve_adapter.py --out yes-no
    potluck run ./yes-no "Can pigs fly?"

The reward is the log-probability of the right answer, which one pass through the model
gives. Any other number will do: call `model.generate`, and score the text with a parser, a test
suite or another model.

Four generations raise the reward, but not yet so far that the likeliest answer changes.
"""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

# A short run in large steps, for a CPU. A longer one overshoots unless --lr is lower.
SETTINGS = {"generations": 4, "population": 12, "sigma": 0.15}
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANSWERS = {
    "Is fire hot?": "Yes",
    "Can pigs fly?": "No",
    "Do fish swim?": "Yes",
    "Is snow black?": "No",
}

tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
questions = tokenizer.apply_chat_template(
    [[{"role": "user", "content": question}] for question in ANSWERS],
    add_generation_prompt=True,
    tokenize=False,
)
replies = [f"{answer}.{tokenizer.eos_token}" for answer in ANSWERS.values()]  # Three tokens each.
texts = [question + reply for question, reply in zip(questions, replies, strict=True)]
chats = tokenizer(texts, padding=True, return_tensors="pt")


def build():
    # PEFT freezes the base, so only the adapter evolves.
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    lora = LoraConfig(
        r=1,
        lora_alpha=4,
        target_modules=["o_proj"],
        layers_to_transform=[26, 27, 28, 29],
        task_type="CAUSAL_LM",
    )
    return get_peft_model(base, lora)


def fitness(model, seed):
    logits = model(**chats.to(model.device), logits_to_keep=4).logits[:, :-1]
    return logits.log_softmax(-1).gather(2, chats.input_ids[:, -3:, None]).sum() / len(ANSWERS)
