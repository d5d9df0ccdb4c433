"""A real node corrects its figures from an answer, and keeps them."""

import json

import pytest

from tests.product.asking import eventually, load, placements, say, succeed
from tests.support.nodes import Nodes
from tests.support.real_models import gguf_path


def test_an_answer_corrects_the_prediction_for_good(tmp_path):
    model = str(gguf_path("135M", "Q8_0"))

    def predicted():
        (plan,) = succeed(a, "plan", model, "--context", 512)["placements"]
        return plan["predicted"]["tokens_per_s"]

    def restart():
        a.restart()
        nodes.wait_ready()

    with Nodes(tmp_path, cache=tmp_path / "cache") as nodes:
        a = nodes.start("a", flags=["--no-restore"])
        nodes.wait_ready()
        # The probe is made to have found the machine very busy.
        (probe,) = nodes.cache.glob("speed-*.json")
        record = json.loads(probe.read_text())
        record["data"][1]["q8"]["decode_bytes_per_s"] /= 200
        probe.write_text(json.dumps(record))
        restart()
        probed = predicted()
        load(a, model, context=512, speculate=False)
        assert "Measured" not in a.cli("status").stdout
        say(a, model, max_tokens=16, extra={"ignore_eos": True})
        eventually((a.home / "calibration.json").exists)
        assert (corrected := predicted()) == pytest.approx(4 * probed, rel=0.05)  # At most so much.
        measured = placements(a)[0]["activity"]["measured_tokens_per_s"]
        assert f"Measured: {measured:.1f} tokens/s" in a.cli("status").stdout
        restart()
        assert predicted() == corrected
        (a.home / "calibration.json").write_text("{")
        restart()
        assert predicted() == probed
