"""A private network of hosts, each a Linux network namespace, with delay, jitter, loss and cuts.

A host's `eth0` is a tap device plugged into `switch.py`; nothing leads to the machine's own
network. Namespaces and taps have no names outside and live only while their descriptors are open,
so they can't collide or be left behind, even by a killed test run.
"""

import ctypes
import json
import os
import shutil
import struct
import subprocess
import sys
import threading
from concurrent.futures import Future
from pathlib import Path

import httpx

MTU = 65000  # Few, large frames keep the switch from taking CPU time from what is measured.
MAX_HOSTS = 250

_CLONE_NEWNET = 0x40000000
_TUNSETIFF = 0x400454CA
_TAP_WITHOUT_HEADER = 0x1002


def _libc(name, *args):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*args) < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{name}: {os.strerror(code)}")


def _in_new_thread(function):
    """A namespace belongs to a thread, so a throwaway one keeps the caller's unchanged."""
    result = Future()

    def run():
        try:
            result.set_result(function())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return result.result()


def _new_namespace():
    """Returns the descriptors of a namespace and of its tap device."""
    _libc("unshare", _CLONE_NEWNET)
    tap = os.open("/dev/net/tun", os.O_RDWR)
    _libc("ioctl", tap, _TUNSETIFF, struct.pack("16sH22x", b"eth0", _TAP_WITHOUT_HEADER))
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY), tap


class _HostTransport(httpx.HTTPTransport):
    """Sends each HTTP request from inside a host's namespace."""

    def __init__(self, host):
        super().__init__()
        self._host = host

    def handle_request(self, request):
        send = super().handle_request
        return self._host.call(lambda: send(request))


class Host:
    """One machine of a `Network`: a namespace with one interface."""

    def __init__(self, network, port, namespace):
        self._network = network
        self._port = port
        self._namespace = namespace
        self.ip("link set lo up", f"link set eth0 mtu {MTU} up")
        self.set_address(f"10.77.0.{port + 1}")

    def wrap(self, argv):
        """The command line that runs `argv` on this host, under the same process id."""
        return ["nsenter", f"--net=/proc/{os.getpid()}/fd/{self._namespace}", *map(str, argv)]

    def call(self, function):
        """Returns `function()`, run on this host. The sockets that it makes stay there."""

        def enter_and_call():
            _libc("setns", self._namespace, _CLONE_NEWNET)
            return function()

        return _in_new_thread(enter_and_call)

    def transport(self):
        """Makes an `httpx.Client` connect from this host, to its loopback for example."""
        return _HostTransport(self)

    def set_address(self, address):
        self.ip(
            "address flush dev eth0",
            f"address add {address}/24 broadcast + dev eth0",
            "route replace default dev eth0",
        )
        self.address = address

    def cut(self):
        """Silently drops everything to and from this host."""
        self._network._set_port("cut", self._port, True)

    def reconnect(self):
        self._network._set_port("cut", self._port, False)

    def set_loss(self, share):
        """Drops this share of the frames to and from this host."""
        self._network._set_port("loss", self._port, share)

    def ip(self, *commands):
        argv = self.wrap(["ip", "-4", "-batch", "-"])
        subprocess.run(argv, input="\n".join(commands) + "\n", text=True, check=True)


class Network:
    """Hosts on one switch. Leaving the `with` block ends every process that runs on them."""

    def __init__(self, count, delay_ms=0, jitter_ms=0):
        assert 0 < count <= MAX_HOSTS
        self.hosts = []
        self._count = count
        self._first_delay = (delay_ms, jitter_ms)
        self._settings = {"cut": [False] * count, "loss": [0.0] * count}
        self._lock = threading.Lock()
        self._descriptors = []
        self._switch = None

    @staticmethod
    def available():
        if sys.platform != "linux" or not (shutil.which("ip") and shutil.which("nsenter")):
            return False
        try:
            for descriptor in _in_new_thread(_new_namespace):
                os.close(descriptor)
        except OSError:
            return False
        return True

    def __enter__(self):
        try:
            for _ in range(self._count):
                self._descriptors += _in_new_thread(_new_namespace)
            namespaces, taps = self._descriptors[::2], self._descriptors[1::2]
            script = Path(__file__).with_name("switch.py")
            self._switch = subprocess.Popen(
                [sys.executable, "-I", script, json.dumps([taps, namespaces])],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                pass_fds=self._descriptors,
                start_new_session=True,  # It has to outlive a Ctrl-C to clean up.
            )
            self.hosts = [Host(self, port, namespace) for port, namespace in enumerate(namespaces)]
            self.set_delay(*self._first_delay)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if self._switch is not None:
            self._switch.communicate(timeout=30)
        while self._descriptors:
            os.close(self._descriptors.pop())

    def set_delay(self, delay_ms, jitter_ms=0):
        """One way between any two hosts, give or take up to `jitter_ms`.

        With a list, a delay for each host, the larger of a pair's two counts.
        """
        delays = [delay_ms] * self._count if isinstance(delay_ms, int | float) else list(delay_ms)
        assert len(delays) == self._count
        self._settings.update(delay_ms=delays, jitter_ms=jitter_ms)
        self._apply()

    def _set_port(self, setting, port, value):
        self._settings[setting][port] = value
        self._apply()

    def _apply(self):
        with self._lock:
            print(json.dumps(self._settings), file=self._switch.stdin, flush=True)
            if not self._switch.stdout.readline():
                raise RuntimeError("The network's switch has stopped.")
