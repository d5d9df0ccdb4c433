"""Has Codex, Claude Code, opencode and Open WebUI each complete a turn with a tool call.

`make test-clients` installs them and runs this, in a network namespace with only loopback. The
model is small and the CPU slow, so each agent gets a short system prompt and few tools. With
--record, the requests that they send, with those settings and with their defaults, are kept for
test_recorded.py. Long texts in them are replaced, so only their form is kept.
"""

import argparse
import fcntl
import json
import os
import re
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx

from tests.product.asking import eventually, load
from tests.product.browsing import chromium
from tests.support.nodes import Nodes

MODEL = "ibm-granite/granite-4.0-350m"
RECORDED = Path(__file__).with_name("recorded")
SECRET = "marmalade"
SYSTEM = "You are a coding agent. Use your tools, and then answer briefly."
TIMEOUT_S = 900
TRIES = 5  # No client sets a temperature, and at 1 so small a model often gets a call wrong.
_LONGEST_KEPT = 60
_LOOPBACK_UP = 0x8914, struct.pack("16sh22x", b"lo", 0x49)


class Relay(BaseHTTPRequestHandler):
    """Passes requests on to the node, and notes them. With `refuses`, it only notes them."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        noted = {"path": self.path, "body": json.loads(body or "{}"), "status": 400}
        if self.command == "POST":
            self.server.seen.append(noted)
            if self.server.refuses:
                self.send_error(400)
                return
        http = self.server.node.http
        with http.stream(self.command, self.path, content=body, timeout=TIMEOUT_S) as response:
            noted["status"] = response.status_code
            self.send_response(response.status_code)
            self.send_header("content-type", response.headers.get("content-type", ""))
            self.end_headers()
            with suppress(ConnectionError):
                for chunk in response.iter_bytes():
                    self.wfile.write(chunk)

    do_GET = do_HEAD = do_POST

    def log_message(self, *_):
        pass


class Clients:
    """Each method runs one client, and gives what it showed its user."""

    def __init__(self, installed, folder, url, brief):
        self._installed, self._folder, self._url, self._brief = installed, folder, url, brief
        (folder / "notes.txt").write_text(f"The password is {SECRET}.\n")
        (folder / "system.md").write_text(SYSTEM)
        self._env = {"PATH": os.environ["PATH"], "HOME": str(folder), "PWD": str(folder)}

    def _run(self, program, *arguments, **env):
        command = [self._installed / "node_modules" / program, *arguments]
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
        done = subprocess.run(
            command, cwd=self._folder, env=self._env | env, timeout=TIMEOUT_S, **options
        )
        assert not (self._brief and done.returncode), done.stdout + done.stderr
        return done.stdout

    def codex(self):
        settings = ['model_provider="potluck"', 'model_providers.potluck.name="Potluck"']
        settings.append(f'model_providers.potluck.base_url="{self._url}/v1"')
        if self._brief:
            settings += [f'model_instructions_file="{self._folder}/system.md"']
            settings += ["features.multi_agent=false", "features.goals=false"]
            settings += ['approval_policy="never"', "skills.include_instructions=false"]
        flags = [word for setting in settings for word in ("-c", setting)]
        prompt = 'Call exec_command with exactly {"cmd": "cat notes.txt"}.'
        return self._run(".bin/codex", "exec", "-m", MODEL, *flags, "--skip-git-repo-check", prompt)

    def claude_code(self):
        flags = ["--tools", "Read", "--system-prompt", SYSTEM] if self._brief else []
        return self._run(
            "@anthropic-ai/claude-code-linux-x64/claude",
            *("-p", f"Read the file {self._folder}/notes.txt. What is the password?", *flags),
            ANTHROPIC_BASE_URL=self._url,
            ANTHROPIC_AUTH_TOKEN="unused",
            ANTHROPIC_MODEL=MODEL,
            ANTHROPIC_DEFAULT_HAIKU_MODEL=MODEL,
            CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
        )

    def opencode(self):
        provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{self._url}/v1"}}
        config = {"provider": {"potluck": provider | {"models": {MODEL: {}}}}}
        if self._brief:
            agent = {"prompt": SYSTEM, "permission": {"*": "deny", "read": "allow"}}
            config["agent"] = {"build": agent}
        (self._folder / "opencode.json").write_text(json.dumps(config))
        prompt = f"Read the file {self._folder}/notes.txt. What is the password?"
        program = "opencode-linux-x64/bin/opencode"
        return self._run(program, "run", "-m", f"potluck/{MODEL}", "--title", "Notes", prompt)

    def open_webui(self):
        env = {"OPENAI_API_BASE_URL": f"{self._url}/v1", "OPENAI_API_KEY": "unused"}
        env |= {"DATA_DIR": str(self._folder), "OFFLINE_MODE": "true", "WEBUI_AUTH": "false"}
        for name in ("OLLAMA_API", "TITLE_GENERATION", "TAGS_GENERATION", "FOLLOW_UP_GENERATION"):
            env[f"ENABLE_{name}"] = "false"
        others = "memory chats notes knowledge channels tasks automations calendar code_interpreter"
        tools = {"builtinTools": dict.fromkeys(others.split(), False)}
        env["DEFAULT_MODEL_METADATA"] = json.dumps(tools if self._brief else {})
        command = [self._installed / "open-webui/bin/open-webui", "serve", "--host", "127.0.0.1"]
        with running(command, self._folder, self._env | env), chromium() as browser:
            eventually(lambda: answers("http://127.0.0.1:8080/health"), 300)
            page = browser.new_page()
            page.goto("http://127.0.0.1:8080/")
            page.get_by_role("button", name=re.compile("Okay")).click()  # Its list of changes.
            page.locator("#chat-input").fill("What is the current timestamp? Use your tool.")
            page.keyboard.press("Enter")
            done = page.locator(".regenerate-response-button")
            done.wait_for(state="attached", timeout=TIMEOUT_S * 1000)
            return page.locator(".chat-assistant").last.inner_text()


@contextmanager
def running(command, folder, env):
    with (folder / "log.txt").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
    try:
        yield
    finally:
        process.kill()
        process.wait()


def answers(url):
    with suppress(httpx.HTTPError):
        return httpx.get(url, trust_env=False).is_success
    return False


def form_of(value, folder):
    if isinstance(value, dict):
        return {name: form_of(item, folder) for name, item in value.items()}
    if isinstance(value, list):
        return [form_of(item, folder) for item in value]
    if isinstance(value, str) and (len(value) > _LONGEST_KEPT or " " in value or folder in value):
        return "{}" if value.startswith("{") else "Text."
    return value


def one_turn(name, installed, node, brief):
    with (
        tempfile.TemporaryDirectory() as folder,
        ThreadingHTTPServer(("127.0.0.1", 0), Relay) as relay,
    ):
        relay.node, relay.seen, relay.refuses = node, [], not brief
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{relay.server_port}"
        try:
            shown = getattr(Clients(installed, Path(folder), url, brief), name.replace("-", "_"))()
        finally:
            relay.shutdown()
        if brief:
            last = json.dumps(relay.seen[-1]["body"])
            print(
                f"{name}: {[each['status'] for each in relay.seen]} {shown.strip()!r}", flush=True
            )
            assert {each["status"] for each in relay.seen} == {200} and shown.strip()
            if ("current_iso" if name == "open-webui" else SECRET) not in last:
                body = relay.seen[-1]["body"]
                turns = json.dumps(body.get("input", body.get("messages")))
                print(f"No call of its worked: {turns[-600:]}")
                return None
        largest = max(relay.seen, key=lambda each: len(json.dumps(each["body"])))
        return {"path": largest["path"], "body": form_of(largest["body"], folder)}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("installed", type=Path)
    parser.add_argument(
        "names", nargs="*", default=["codex", "claude-code", "opencode", "open-webui"]
    )
    parser.add_argument("--record", action="store_true")
    options = parser.parse_args()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("Run this with `unshare --net`, so that no client can reach the network.")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, *_LOOPBACK_UP)
    with tempfile.TemporaryDirectory() as root, Nodes(root) as nodes:
        node = nodes.start("a", threads=None, env={"HF_HUB_OFFLINE": 1})
        nodes.wait_ready()
        load(node, MODEL, context=16384)
        for name in options.names:
            for kind in ("turn", "default") if options.record else ("turn",):
                installed, brief = options.installed.absolute(), kind == "turn"
                tries = (one_turn(name, installed, node, brief) for _ in range(TRIES))
                sent = next(filter(None, tries), None) or sys.exit(f"{name} never ran its tool.")
                if options.record:
                    (RECORDED / f"{name}-{kind}.json").write_text(json.dumps(sent) + "\n")


if __name__ == "__main__":
    main()
