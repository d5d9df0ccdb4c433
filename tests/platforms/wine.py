"""A Windows machine under Wine, with conda-forge's Python and PowerShell."""

import os
import pty
import re
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support import releases

# Wine 8 lacks this library, from which Rust's programs take random numbers.
RANDOM = """
#include <windows.h>
BOOLEAN NTAPI SystemFunction036(PVOID, ULONG);
__declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE to, SIZE_T size) {
  return SystemFunction036(to, size);
}
"""
# Python's own module crashes in Wine 8. Its callers know other ways.
NO_WMI = "def exec_query(query):\n    raise OSError('Wine has no WMI.')\n"
_CONTROL = re.compile(r"\x1b(\[[0-9;?]*[A-Za-z]|\][^\x07]*\x07)")


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


class Wine:
    """One prefix. Leaving the block ends its processes."""

    def __init__(self, folder):
        self.prefix = Path(folder)
        self.base = releases.conda("python-windows", "win-64", "python=3.12", "powershell")
        (self.base / "DLLs/_wmi.pyd").unlink(missing_ok=True)
        (self.base / "Lib/_wmi.py").write_text(NO_WMI)
        self.variables = {
            "WINEPREFIX": str(folder),
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": "ucrtbase=n,b",
            "WINEPATH": ";".join(map(windows_path, (self.base, self.base / "Library/bin"))),
            "LANG": "C.UTF-8",
            "PYTHONDONTWRITEBYTECODE": None,
            "POTLUCK_CACHE": None,
        }

    def __enter__(self):
        self.prefix.mkdir(exist_ok=True)
        self.run("winecfg", "-v", "win10")
        system = self.prefix / "drive_c/windows/system32"
        compiler = ["x86_64-w64-mingw32-gcc-posix", "-shared", "-x", "c", "-", "-ladvapi32", "-o"]
        subprocess.run(
            [*compiler, system / "bcryptprimitives.dll"], input=RANDOM.encode(), check=True
        )
        return self

    def __exit__(self, *_):
        subprocess.run(["wineserver", "--kill"], env=self.environment())

    def environment(self, **more):
        return {k: str(v) for k, v in (os.environ | self.variables | more).items() if v is not None}

    def start(self, *words, **variables):
        return Console(["wine", *map(str, words)], self.environment(**variables))

    def run(self, *words, status=0, **variables):
        """What the program prints."""
        console = self.start(*words, **variables)
        assert console.wait() == status and "Traceback" not in console.text, console.text
        return console.text

    def powershell(self, command, **more):
        return self.run(self.base / "powershell/pwsh.exe", "-NoProfile", "-c", command, **more)

    def processes(self, word):
        """Wine's server starts them, so they are found by their prefix and not by their parent."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if any(each.startswith(word) for each in process.cmdline()):
                    found += [process] * (process.environ().get("WINEPREFIX") == str(self.prefix))
        return found


class Console:
    """A program on a terminal, without which PowerShell doesn't start and Ctrl-C has no meaning."""

    def __init__(self, command, environment):
        self._terminal, inner = pty.openpty()
        wide = ["setsid", "--ctty", "--wait", "sh", "-c", 'stty cols 2000; exec "$@"', "-"]
        ends = {"stdin": inner, "stdout": inner, "stderr": inner}
        self.process = subprocess.Popen([*wide, *command], env=environment, **ends)
        os.close(inner)
        self._output = b""
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def text(self):
        """Wine's console writes a space as a move of the cursor."""
        text = re.sub(
            r"\x1b\[(\d*)C", lambda m: " " * int(m[1] or 1), self._output.decode(errors="replace")
        )
        return _CONTROL.sub("", text)

    def press_ctrl_c(self):
        os.write(self._terminal, b"\x03")

    def wait(self, timeout_s=900):
        status = self.process.wait(timeout_s)
        self._reader.join(0.5)
        return status

    def _read(self):
        with suppress(OSError):
            while data := os.read(self._terminal, 65536):
                self._output += data
