"""A real node corrects its figures from an answer, and keeps them."""

import threading
import time
from contextlib import contextmanager

from tests.product.asking import eventually, load, placements, say, succeed
from tests.support.nodes import Nodes
from tests.support.real_models import gguf_path


def test_an_answer_corrects_the_prediction_for_good(tmp_path):
    model, options = str(gguf_path("135M", "Q8_0")), ("--context", 512)

    def predicted():
        return succeed(a, "plan", model, *options)["placements"][0]["predicted"]["tokens_per_s"]

    with Nodes(tmp_path) as nodes:
        a = nodes.start("a", flags=["--no-restore"])
        nodes.wait_ready()
        probed = predicted()
        load(a, model, context=512, speculate=False)
        assert "Measured" not in a.cli("status").stdout
        # While the stage is held up for most of each token, it is much slower than was probed.
        (stage,) = (child for child in a.children() if child.cmdline()[-1] == "potluck.stage")
        with held_up(stage):
            say(a, model, max_tokens=16, extra={"ignore_eos": True})
        eventually((a.home / "calibration.json").exists)
        assert (corrected := predicted()) < 0.7 * probed
        measured = placements(a)[0]["activity"]["measured_tokens_per_s"]
        assert f"Measured: {measured:.1f} tokens/s" in a.cli("status").stdout
        a.restart()
        nodes.wait_ready()
        assert predicted() == corrected
        a.stop()
        (a.home / "calibration.json").write_text("{")
        a.restart()
        nodes.wait_ready()
        assert predicted() == probed


@contextmanager
def held_up(process):
    def stutter():
        while not done.wait(0.002):
            process.suspend()
            time.sleep(0.02)
            process.resume()

    done = threading.Event()
    (thread := threading.Thread(target=stutter)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
