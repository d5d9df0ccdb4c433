"""The training baseline: transformers' llama in a plain loop, under PyTorch's DDP over gloo.

It takes only the rows, the initial weights and Muon from Potluck. As a program, it is one rank.
"""

import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.nn.parallel import DistributedDataParallel

from bench.rig import prose
from potluck.train.data import open_dataset
from potluck.train.initial import InitialWeights
from potluck.train.model.section import product_type
from potluck.train.rows import IGNORED
from potluck.train.worker.muon import ADAMW_BETAS, Muon

_UNTIMED_STEPS = 2  # DDP arranges its buckets anew in its second.
_EVALUATED_ROWS = 16


def train(folder, steps, seed, lr, warmup, schedule, rows=prose.BATCH_ROWS):
    """`rows` are this rank's in each step."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    data, model = _dataset(folder, seed), _new_model(seed)
    assert steps * ranks * rows <= data.rows_per_epoch, "The text is too short for so many steps."
    shared = DistributedDataParallel(model, gradient_as_bucket_view=True) if ranks > 1 else model
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.01},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimiser = torch.optim.AdamW(groups, lr, betas=ADAMW_BETAS, fused=True)
    muon = Muon(model.parameters(), prose.CONFIG["vocab_size"], 0.01, "auto")
    rates = transformers.get_scheduler(schedule, optimiser, warmup, steps)
    ended_at = []
    for step in range(steps):
        batch = data.rows((step * ranks + rank) * rows, rows)
        (_summed_loss(shared, batch) / batch.counted).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        muon.step(rates.get_last_lr()[0])
        optimiser.step()
        optimiser.zero_grad()
        rates.step()
        ended_at.append(time.perf_counter())
    step_tokens, timed = ranks * rows * prose.LENGTH, ended_at[_UNTIMED_STEPS - 1 :]
    return {
        "validation_loss": _mean_loss(model, data.validation),
        "tokens": steps * step_tokens,
        "tokens_per_s": (len(timed) - 1) * step_tokens / (timed[-1] - timed[0]),
        "parameters": model.num_parameters(),
    }


def judge(folder, seed, out):
    """The validation loss of the model that a job has written to `out`."""
    model = transformers.AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    return _mean_loss(model, _dataset(folder, seed).validation)


def _dataset(folder, seed):
    return open_dataset(
        folder / prose.TEXT,
        folder,
        length=prose.LENGTH,
        max_length=prose.LENGTH,
        validation=prose.VALIDATION,
        seed=seed,
        scratch=folder / "scratch",
    )


def _new_model(seed):
    model = transformers.LlamaForCausalLM(transformers.AutoConfig.for_model(**prose.CONFIG))
    initial = InitialWeights(prose.CONFIG, seed)
    for name, parameter in model.named_parameters():
        parameter.detach().copy_(initial.tensor(name))
    return model


def _summed_loss(model, rows):
    tokens, targets, positions = (
        torch.tensor(array).long() for array in (rows.tokens, rows.targets, rows.positions)
    )
    mixed = product_type(torch.device("cpu"), "auto") == torch.bfloat16
    with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
        logits = model(tokens, position_ids=positions, use_cache=False).logits
    return torch.nn.functional.cross_entropy(
        logits.flatten(0, 1).float(), targets.flatten(), ignore_index=IGNORED, reduction="sum"
    )


@torch.no_grad()
def _mean_loss(model, rows):
    starts = range(0, len(rows), _EVALUATED_ROWS)
    losses = (_summed_loss(model, rows[start : start + _EVALUATED_ROWS]) for start in starts)
    return float(sum(losses)) / rows.counted


if __name__ == "__main__":
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    print(json.dumps(train(Path(sys.argv[1]), **json.loads(sys.argv[2]))))
    dist.destroy_process_group()
