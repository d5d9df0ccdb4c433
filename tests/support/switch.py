"""An Ethernet switch that delays and loses frames: the process behind `network.Network`.

Each port is a host's tap device. Frames from one host to another never overtake each other.
Settings arrive as JSON lines on stdin, each answered by an empty line. When stdin closes, however
its owner ended, the switch ends whatever still runs on its hosts and exits.
"""

import contextlib
import heapq
import itertools
import json
import os
import random
import select
import signal
import sys
import time
from pathlib import Path

MAX_FRAME_BYTES = 1 << 16
MAX_QUEUED_FRAMES = 8192


class Switch:
    """Learns each port's MAC address, and delivers each frame after its delay."""

    def __init__(self, taps):
        self.taps = taps
        self.delay_ms = [0.0] * len(taps)
        self.loss = [0.0] * len(taps)
        self.cut = [False] * len(taps)
        self.jitter_ms = 0.0
        self.port_of_mac = {}
        self.last_due = {}
        self.queue = []
        self.order = itertools.count()
        self.random = random.Random(0)

    def run(self):
        port_of_tap = {tap: port for port, tap in enumerate(self.taps)}
        while True:
            wait_s = max(0.0, self.queue[0][0] - time.monotonic()) if self.queue else None
            # Unlike poll and epoll, select doesn't round its timeout up to a millisecond.
            for ready in select.select([sys.stdin, *self.taps], [], [], wait_s)[0]:
                if ready is not sys.stdin:
                    self.accept(port_of_tap[ready], os.read(ready, MAX_FRAME_BYTES))
                elif line := sys.stdin.readline():
                    vars(self).update(json.loads(line))
                    print(flush=True)
                else:
                    return
            self.deliver()

    def accept(self, source, frame):
        now = time.monotonic()
        self.port_of_mac[frame[6:12]] = source
        known = self.port_of_mac.get(frame[:6])
        for target in range(len(self.taps)) if known is None else (known,):
            if target == source or self.drops(source) or self.drops(target):
                continue
            delay_ms = max(self.delay_ms[source], self.delay_ms[target])
            delay_ms += self.random.uniform(-self.jitter_ms, self.jitter_ms)
            due = max(now + delay_ms / 1000, self.last_due.get((source, target), now))
            if len(self.queue) < MAX_QUEUED_FRAMES:
                self.last_due[source, target] = due
                heapq.heappush(self.queue, (due, next(self.order), target, frame))

    def drops(self, port):
        return self.cut[port] or self.random.random() < self.loss[port]

    def deliver(self):
        while self.queue and self.queue[0][0] <= time.monotonic():
            _, _, target, frame = heapq.heappop(self.queue)
            with contextlib.suppress(OSError):  # The host's interface is down.
                os.write(self.taps[target], frame)


def end_processes(namespaces):
    """Kills the processes in these namespaces. They are held open, so their ids can't be reused."""
    ours = [os.fstat(namespace) for namespace in namespaces]
    for link in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            theirs = (link / "ns/net").stat()
            if any(os.path.samestat(theirs, namespace) for namespace in ours):
                os.kill(int(link.name), signal.SIGKILL)


def main():
    taps, namespaces = json.loads(sys.argv[1])
    # A real network doesn't slow down when its hosts' cores are busy.
    with contextlib.suppress(OSError):
        os.nice(-20)
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    try:
        Switch(taps).run()
    finally:
        end_processes(namespaces)


if __name__ == "__main__":
    main()
