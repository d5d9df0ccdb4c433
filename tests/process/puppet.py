"""A child that does as each message says."""

import os
import subprocess
import sys
import time

from potluck.process.child import Parent

parent = Parent()
while True:
    command = parent.inbox.get()[1].decode()
    if command == "beat":
        parent.start_heartbeat()
    elif command == "fail":
        print("the cause", file=sys.stderr, flush=True)
        os._exit(3)
    elif command == "hang":
        time.sleep(3600)
    elif command == "spin":
        until = time.monotonic() + 2
        while time.monotonic() < until:
            pass
    elif command == "grow":
        held = b"x" * (300 << 20)
        time.sleep(3600)
    elif command == "fork":
        command = str(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(3600)"]).pid)
    parent.send_bytes(command.encode())
