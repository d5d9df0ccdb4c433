"""Our ring and llama.cpp RPC side by side: the same hosts, links, threads and shares of layers."""

from contextlib import contextmanager

from bench.rig import baseline, machine, models
from bench.rig.compare import say
from bench.rig.models import CONTEXT
from bench.rig.ours import cluster, split_flag
from bench.rig.work import Work, decode_speed


@contextmanager
def ring_and_star(model, count, draft=None, flags=None):
    """Yields `(ours, rpc, set_delay)`. Loading happens first, while the links have no delay.

    Both sides get the `draft`. Potluck speculates only with one, unless it has `flags` of its own.
    """
    threads, counts = machine.core_count(), models.layer_counts(model, [1] * count)
    names = [f"n{index}" for index in range(count)]
    with machine.network(count) as net:
        members = {
            n: {"host": h, "threads": threads} for n, h in zip(names, net.hosts, strict=True)
        }
        with (
            cluster(members) as ours,
            baseline.rpc(model, threads, CONTEXT, net.hosts, counts, draft) as rpc,
        ):
            speculation = ("--draft", draft) if draft else ("--no-speculation",)
            ours.load(
                model, CONTEXT, split_flag(names, counts), *speculation if flags is None else flags
            )

            def set_delay(delay_ms, jitter_ms=0):
                say(f"{count} nodes, {delay_ms} ms one way, {jitter_ms} ms of jitter")
                net.set_delay(delay_ms, jitter_ms)
                # Lets both sides get used to the new links, and shows that the work crosses them.
                for contender in (ours, rpc):
                    responses = contender.generate(Work(("Count to twenty.",), 16))
                    least_s = count * (delay_ms - jitter_ms) / 1000
                    assert responses[0].first_s >= least_s, "The links' delay had no effect."
                assert 1 / decode_speed(responses) >= least_s, "RPC isn't using its servers."

            yield ours, rpc, set_delay
