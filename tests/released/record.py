"""Records a release: `python -m tests.released.record NAME`, in a checkout of that release.

It writes releases/NAME/, which is never edited afterwards. The tests hold today's code to every
folder there.
"""

import sys
import tempfile
from pathlib import Path

from tests.released import declared, facts, samples, served, write_samples


def record(release):
    release.mkdir(parents=True)
    for part, describe in declared.PARTS.items():
        facts.write(release, part, describe())
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder).resolve()
        write_samples.write(release, scratch)
        record_served(release, samples.unpack(release, scratch / "served"))


def record_served(release, root):
    with samples.restored_cluster(root) as nodes:
        samples.settled(nodes.a, len(samples.read(root / "expected.json")["placed"]))
        facts.write(release, "routes", served.routes(nodes.a))
        facts.write(release, "metrics", served.metrics(nodes.b))
        facts.write(release, "variables", served.variables(nodes.b, root))
        facts.write(release, "outputs", served.outputs(nodes, root))
    with samples.lone_node(root) as node:
        results = {name: samples.resume(node, root, name) for name in samples.RESUMED}
    facts.write(release, "job_outputs", served.job_outputs(results))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    if (target := facts.RELEASES / sys.argv[1]).exists():
        sys.exit(f"{target} exists, and a release is recorded once. Choose another name.")
    record(target)
