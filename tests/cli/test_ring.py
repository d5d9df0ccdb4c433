"""The picture that `status --watch` draws, for states that are hard to hold a real cluster in."""

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from potluck.cli.ring import picture
from potluck.core import views
from potluck.core.timing import Activity
from potluck.core.units import GIB
from potluck.core.views import Progress


def cluster(names=("attic", "den"), model="org/model", **changes):
    device = views.DeviceView("cpu", "A processor", "ram", 8 * GIB, 2 * GIB)
    stages = tuple(
        views.StageView(name, "cpu", (10 * i, 10 * i + 10), 2 * GIB, False, None, "ready")
        for i, name in enumerate(names)
    )
    placement = views.PlacementView(
        *(stages, 4096, "f16", views.Prediction(1, 10)),
        *("id", model, "ready", None, True, None, 2),
        activity=Activity(0, 0, 300, 1, 20.0, (0.03, 0.01), links_s=0.008, queued_s=0.002),
    )
    first, last = names[0], names[-1]
    return views.ClusterView(
        first,
        (),
        tuple(views.NodeView(name, name, (device,)) for name in names),
        (views.LinkView(first, last, 3.0, 125e5), views.LinkView(last, first, 5.0, 125e5)),
        (replace(placement, **changes),),
        (),
        events=tuple(views.Event(0, "joined", name, f"{name} joined.") for name in names),
    )


def drawn(view, width=100, height=None):
    return "\n".join(line.plain for line in picture(view, width, height))


def test_a_busy_ring_shows_where_the_time_goes():
    assert drawn(cluster()).splitlines()[1:11] == [
        "org/model: ready",
        "2 requests · 1 waiting · 20.0 tokens/s · context 300 of 4,096",
        "╭─► attic cpu  layers 0-9    2.0 GiB  ███████░░░░░  30.0 ms",
        "│   ▼ 3.0 ms",
        "│   den cpu    layers 10-19  2.0 GiB  ██░░░░░░░░░░  10.0 ms  head",
        "╰───╯ 5.0 ms",
        "A round trip takes 50.0 ms: 80% computing, 16% on links, 4% queued",
        "",
        "attic cpu  ███░░░░░░░░░  2.0 GiB of 8.0 GiB  this node",
        "den cpu    ███░░░░░░░░░  2.0 GiB of 8.0 GiB  3.0 ms, 100 Mbit/s",
    ]


def test_losses_and_recoveries_are_named():
    view = cluster(state="failed", error="den has gone.", activity=Activity())
    text = drawn(replace(view, nodes=view.nodes[:1], links=(), stuck={"big": "It needs 3 GiB."}))
    for words in ("model: failed", "den has gone.", "GiB  lost", "no link", "big: stuck", "3 GiB."):
        assert words in text

    first, head = view.placements[0].stages
    stages = (replace(first, state="loading", progress=Progress("copying", 1, 4)), head)
    view = cluster(state="loading", recovering=True, stages=stages)
    text = drawn(replace(view, nodes=(view.nodes[0], replace(view.nodes[1], leaving=True))))
    assert "model: recovering" in text and "copying 25%" in text and text.count("leaving") == 2


def test_a_small_window_keeps_the_end_of_a_path_and_the_latest_event():
    text = drawn(cluster("abcdefgh", "/a/long/way/down/to/the/file.gguf"), 30, 12)
    assert "the/file.gguf: ready" in text and "more lines" in text and text.endswith("h joined.")


NAMES = st.text("a 界\x1b\n\t[]", min_size=1, max_size=40)


@given(st.lists(NAMES, min_size=1, max_size=4), NAMES, st.integers(1, 120), st.integers(0, 30))
def test_any_names_fit_any_window_and_stay_text(names, model, width, height):
    view = replace(cluster(names, model, error=model), stuck={model: names[0]})
    lines = picture(view, width, height)
    assert len(lines) <= height
    assert all(line.cell_len <= width and line.plain.isprintable() for line in lines)
