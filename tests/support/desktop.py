"""A private D-Bus session, with a power manager that records who keeps the machine awake."""

import contextlib
import itertools
import subprocess
import threading

from jeepney import HeaderFields, MessageType, new_method_return
from jeepney.bus_messages import message_bus
from jeepney.io.blocking import open_dbus_connection

_CONFIG = """<busconfig><listen>unix:path={}</listen><policy context="default">
<allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy></busconfig>"""


class Desktop:
    """`inhibitors` holds the cookies of org.freedesktop.PowerManagement that are in force."""

    def __init__(self, folder):
        self._folder = folder
        self.inhibitors = set()

    def __enter__(self):
        self._folder.mkdir()
        config = self._folder / "bus.conf"
        config.write_text(_CONFIG.format(self._folder / "bus"))
        argv = ["dbus-daemon", f"--config-file={config}", "--print-address"]
        self._daemon = subprocess.Popen(argv, stdout=subprocess.PIPE, text=True)
        address = self._daemon.stdout.readline().strip()
        self.env = {"DBUS_SESSION_BUS_ADDRESS": address, "XDG_SESSION_DESKTOP": "test"}
        bus = open_dbus_connection(address)
        bus.send_and_get_reply(message_bus.RequestName("org.freedesktop.PowerManagement"))
        threading.Thread(target=self._serve, args=[bus], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._daemon.terminate()
        self._daemon.communicate()

    def _serve(self, bus):
        with bus, contextlib.suppress(OSError):
            for cookie in itertools.count(1):
                call = bus.receive()
                if call.header.message_type != MessageType.method_call:
                    continue
                if call.header.fields[HeaderFields.member] == "Inhibit":
                    self.inhibitors.add(cookie)
                    bus.send(new_method_return(call, "u", (cookie,)))
                else:
                    self.inhibitors.remove(*call.body)
                    bus.send(new_method_return(call))
