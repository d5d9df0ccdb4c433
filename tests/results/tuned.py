"""Small models and adapters, made by transformers and peft themselves."""

import peft
import torch
import transformers

from tests.models.convert.test_logits import TOKENS, TOLERANCE, random_model
from tests.support.reference import Reference
from tests.support.safetensors_models import END, write_byte_tokenizer, write_json

TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


def save_model(folder, case="llama3-rope", **options):
    random_model(case).save_pretrained(folder, **options)
    write_byte_tokenizer(folder)
    settings = {"eos_token": END, "tokenizer_class": "PreTrainedTokenizerFast"}
    write_json(folder / "tokenizer_config.json", settings)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def load_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).eval()


def save_adapter(folder, base, seed=1, rows=None, **settings):
    """Returns the adapted model as peft loads it again."""

    def start():
        model = load_model(base)
        if rows:
            model.resize_token_embeddings(rows, mean_resizing=False)
        return model

    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings
    model = peft.get_peft_model(start(), peft.LoraConfig(**settings))
    torch.manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return peft.PeftModel.from_pretrained(start(), folder).eval()


def logits(model):
    with torch.no_grad():
        return model(torch.tensor([TOKENS])).logits[0, -1]


def assert_runs_like(path, model):
    """The GGUF file on stock libllama."""
    expected = logits(model).numpy()
    with Reference(path) as reference:
        assert abs(reference.logits(TOKENS, 0) - expected).max() < TOLERANCE * expected.std()
