"""A node as a systemd unit."""

from pathlib import Path

import platformdirs

from potluck.cli.services import manager
from potluck.cli.services.definition import Service
from potluck.cli.services.manager import MARK, Manager, State, ask, tell
from potluck.core.errors import InvalidRequestError, UnavailableError

_UNIT = "potluck.service"
_STATES: dict[str, State] = {"running": "running", "dead": "stopped", "stop-sigterm": "running"}


class Systemd(Manager):
    @property
    def file(self) -> Path:
        if self.system:
            return manager.ROOT / "etc" / "systemd" / "system" / _UNIT
        return platformdirs.user_config_path() / "systemd" / "user" / _UNIT

    @property
    def log_command(self) -> str:
        return f"journalctl {'--unit' if self.system else '--user-unit'} potluck"

    def render(self, service: Service) -> str:
        program, *arguments = service.command
        if set(program) & set("\"'\\"):
            raise InvalidRequestError(
                f"systemd won't run {program}, since its path has a quote or a backslash. Install "
                "Potluck in another folder."
            )
        online = ["Wants=network-online.target", "After=network-online.target"]
        lines = [
            f"# {MARK}",
            "[Unit]",
            "Description=Potluck node",
            *(online if self.system else []),
            "",
            "[Service]",
            "Type=exec",
            *([f"User={self.user}"] if self.system else []),
            *(f"Environment={_quoted(f'{k}={v}')}" for k, v in service.environment.items()),
            "# The colon keeps each $ as it is.",
            f"ExecStart=:{' '.join(map(_quoted, [program, *arguments]))}",
            "Restart=on-failure",
            "RestartSec=5",
            "# Wrong settings.",
            "RestartPreventExitStatus=2",
            "# Stages have to outlive SIGTERM, to finish their answers.",
            "KillMode=mixed",
            f"TimeoutStopSec={service.stop_timeout_s}",
            "# The node recovers from the loss of a stage.",
            "OOMPolicy=continue",
            "",
            "[Install]",
            f"WantedBy={'multi-user' if self.system else 'default'}.target",
        ]
        return "\n".join([*lines, ""])

    def check(self) -> None:
        if ask(*self._systemctl, "show", "--property=Version") is not None:
            return
        if self.system or not (manager.ROOT / "run" / "systemd" / "system").exists():
            raise UnavailableError(
                "systemd doesn't run this machine. Have your init system or container run "
                "`potluck up`; `potluck service install --print` shows the command and its "
                "variables. In WSL2, set systemd=true under [boot] in /etc/wsl.conf."
            )
        raise UnavailableError(
            f"{self.user} has no systemd of their own here, as happens under su and sudo. Log in "
            "as that user, or use sudo and --system."
        )

    def state(self) -> State:
        answer = tell(*self._systemctl, "show", "--property=SubState", "--value", _UNIT)
        return _STATES.get(answer.strip(), "failed")

    def when_it_runs(self) -> str:
        if self.system or (manager.ROOT / "var/lib/systemd/linger" / self.user).exists():
            return f"It starts at boot, as {self.user}."
        return "It runs while you are logged in. After `loginctl enable-linger`, it starts at boot."

    def _start(self) -> None:
        tell(*self._systemctl, "daemon-reload")
        tell(*self._systemctl, "enable", _UNIT)
        tell(*self._systemctl, "restart", _UNIT)

    def _remove(self) -> None:
        tell(*self._systemctl, "disable", "--now", _UNIT)
        self.file.unlink()
        tell(*self._systemctl, "daemon-reload")

    @property
    def _systemctl(self) -> tuple[str, str]:
        return "systemctl", "--system" if self.system else "--user"


def _quoted(word: str) -> str:
    escaped = word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    return f'"{escaped}"'
