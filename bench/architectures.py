"""The share of text-generating models that have a legal cut and equal the whole model at each.

llama.cpp's own generator writes the models, with six layers where an architecture allows that. Each
runs in its own process: at every single cut and in a chain of all cuts, with several sequences,
copies and trims, and with an f16 and a q8_0 cache. The logits must be equal bit for bit. A model
that is wrong or crashes fails the whole benchmark. One counts only if its logits also change when
any one tensor that crosses a cut is spoilt. Nothing is timed.

`--only` takes a regular expression for models' names. `--write-docs` rewrites the manual's list.
"""

import multiprocessing
import re
import tempfile
import textwrap
import traceback
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.rig import machine
from bench.rig.compare import say
from potluck.core.errors import BadModelError
from potluck.core.shape import ModelFile
from potluck.disk import replacing
from potluck.engine import native
from tests.engine.chain import Model
from tests.engine.equivalence import check_every_cut, contradicts_itself
from tests.support.generated_models import architecture_of, generated_model, model_names

TIMEOUT_S = 900
PAGE = Path(__file__).parents[1] / "docs" / "support.md"
MARKED = re.compile(r"(<!-- bench architectures -->\n).*?(?=<!-- end -->)", re.DOTALL)
ROWS = {
    "any cut": "Split before any layer",
    "some cuts": "Split before some layers",
    "unproven": "Split and equal, but the random weights hide a tensor that crosses a cut",
    "no cut": "Run whole, on one device",
    "refused": "Refused: libllama itself gives their logits for the wrong tokens",
    "not text": "Refused: diffusion models",
}


def run(only="", write_docs=False):
    if only and write_docs:
        raise SystemExit("The manual lists every architecture, so leave out --only.")
    names = [name for name in model_names() if re.search(only, name)]
    by_verdict = examine(names, _verdict)
    if failed := by_verdict["wrong"] + by_verdict["crashed"]:
        raise SystemExit(f"These are wrong or crashed: {', '.join(failed)}.")
    generating = len(names) - len(by_verdict["not text"])
    if not generating:
        raise SystemExit(f"No text-generating model's name matches {only!r}.")
    if write_docs:
        _write_docs(by_verdict)
    exact = len(by_verdict["any cut"]) + len(by_verdict["some cuts"])
    return {
        "ratio": exact / generating,
        "text_generating": generating,
        "exact_at_every_cut": exact,
        "with_some_illegal_cuts": by_verdict["some cuts"],
        "with_no_cut": by_verdict["no cut"],
        "unproven": by_verdict["unproven"],
        "refused": by_verdict["refused"],
        "not_text_generating": by_verdict["not text"],
    }


def examine(names, judge):
    """The names by verdict. `judge` gives a file's verdict and a detail, in a fresh process."""
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload([judge.__module__])
    by_verdict = defaultdict(list)
    with ThreadPoolExecutor(machine.core_count()) as pool:
        verdicts = pool.map(lambda name: _in_process(processes, name, judge), names)
        for name, verdict in zip(names, verdicts, strict=True):
            by_verdict[verdict].append(name)
    return by_verdict


def _in_process(processes, name, judge):
    with tempfile.TemporaryDirectory(prefix="potluck-bench-") as folder:
        ours, theirs = processes.Pipe(duplex=False)
        child = processes.Process(
            target=_judge, args=(judge, generated_model(name, folder), theirs)
        )
        child.start()
        theirs.close()
        try:
            verdict, detail = ours.recv() if ours.poll(TIMEOUT_S) else ("crashed", "It hangs.")
        except EOFError:
            child.join()
            verdict, detail = "crashed", f"Its process ended with {child.exitcode}."
        child.kill()
        child.join()
    say(f"{name}: {verdict}. {detail}")
    return verdict


def _judge(judge, path, parent):
    try:
        parent.send(judge(path))
    except Exception:
        parent.send(("wrong", traceback.format_exc()))


def _verdict(path):
    # libllama is asked, so that a model which Potluck refuses by mistake counts as wrong.
    absent = native.AbsentDevice()
    if native.Model(ModelFile(str(path), {}), native.DeviceMap.nowhere(absent)).diffuses:
        return "not text", ""
    try:
        model = Model(path)
    except BadModelError as error:
        return "refused" if contradicts_itself(path) else "wrong", str(error)
    cuts, kv_types = model.shape.cuts, [t for t in ("f16", "q8_0") if t in model.shape.kv_types]
    if unproven := [cut for kv_type in kv_types for cut in check_every_cut(model, kv_type)]:
        return "unproven", f"It is equal, but a tensor that crosses {unproven} changes nothing."
    verdict = "any cut" if len(cuts) == model.layers - 1 else "some cuts" if cuts else "no cut"
    return verdict, f"{model.layers} layers, cuts {list(cuts)}, caches {' and '.join(kv_types)}."


def _write_docs(by_verdict):
    """An architecture with a dense and an expert model is listed under the worse of the two."""
    worst = {architecture_of(name): each for each in ROWS for name in by_verdict[each]}
    paragraphs = []
    for verdict, title in ROWS.items():
        if names := sorted(name for name, each in worst.items() if each == verdict):
            text = f"**{title}** ({len(names)}): {', '.join(f'`{name}`' for name in names)}."
            paragraphs.append(textwrap.fill(text, 100, break_on_hyphens=False))
    body = "".join(f"\n{paragraph}\n" for paragraph in paragraphs)
    page = MARKED.sub(lambda found: f"{found[1]}{body}\n", PAGE.read_text(encoding="utf-8"))
    with replacing(PAGE) as file:
        file.write(page.encode())
