"""A stand-in for the model hub on loopback, which counts bytes and injects faults.

Like the real one, it redirects downloads to another origin, under links that can expire.
"""

import hashlib
import json
import re
import threading
from collections import deque
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

PAGE_FILES = 4


class StandInHub:
    """A hub and its CDN. Each item of `faults` breaks one download:

    ("status", code, headers), ("cut" or "stall", bytes to send first), ("expire",) or ("shift",).
    """

    def __init__(self):
        self.faults = deque()
        self.ignore_ranges = False
        self.token = None  # If set, every repository is gated.
        self.sent = []  # (file, start, length) of each download, as far as it was sent.
        self.requests = []  # ("hub" or "cdn", path, Authorization header)
        self.tags = {}  # A search finds these repositories by their tags, in this order.
        self.search_status = 200
        self._closed = threading.Event()
        self._newest = {}
        self._commits = {}
        self._link_age = 0
        self._servers = [self._serve("hub", self._answer), self._serve("cdn", self._download)]
        self.url, self._cdn = (f"http://127.0.0.1:{s.server_port}" for s in self._servers)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._closed.set()
        for server in self._servers:
            server.shutdown()
            server.server_close()

    @property
    def sent_bytes(self):
        return sum(length for _, _, length in self.sent)

    def environment(self, cache: Path):
        """The variables that make a node fetch from this hub, and not from a real cache."""
        return {"HF_ENDPOINT": self.url, "HF_HUB_CACHE": cache, "HF_HUB_OFFLINE": None}

    def publish(self, repo, folder: Path):
        """Make the folder's files the repository's newest commit, which is returned.

        A data set's name begins with datasets/.
        """
        files = {
            p.relative_to(folder).as_posix(): p for p in sorted(folder.rglob("*")) if p.is_file()
        }
        commit = hashlib.sha1(f"{repo} {len(self._commits)}".encode()).hexdigest()
        self._newest[repo.lower()] = commit
        self._commits[commit] = files
        return commit

    def _serve(self, origin, answer):
        requests = self.requests

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def handle(self):
                with suppress(ConnectionError):
                    super().handle()

            def do_GET(self):
                requests.append((origin, self.path, self.headers.get("Authorization")))
                url = urlsplit(self.path)
                answer(self, unquote(url.path), parse_qs(url.query))

            do_HEAD = do_GET

            def reply(self, status, headers=(), body=b"", length=None):
                self.send_response(status)
                self.send_header("Content-Length", str(len(body) if length is None else length))
                for name, value in dict(headers).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server

    def _answer(self, http, path, query):
        if path == "/api/models":
            found = [{"id": repo} for repo, tags in self.tags.items() if {*query["filter"]} <= tags]
            return http.reply(self.search_status, body=json.dumps(found).encode())
        if re.fullmatch(r"/api/datasets/[^/]+/[^/]+", path):
            path += "/revision/main"
        match = re.fullmatch(
            r"(?:/api(?:/models)?)?/((?:datasets/)?[^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)",
            path,
        )
        if match is None or match[1].lower() not in self._newest:
            return http.reply(401, {"X-Error-Code": "RepoNotFound"})
        repo, action, revision, file = match.groups()
        if action == "revision":
            facts = {"id": repo, "sha": self._newest[repo.lower()]}
            return http.reply(200, body=json.dumps(facts).encode())
        if revision == "main":
            revision = self._newest[repo.lower()]
        if revision not in self._commits:
            return http.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if action == "tree":
            files = list(self._commits[revision].items())
            first = int(query.get("cursor", [0])[0])
            end = first + PAGE_FILES
            page = [
                {"type": "file", "path": name, "size": p.stat().st_size, "oid": revision}
                for name, p in files[first:end]
            ]
            link = {"Link": f'<{self.url}{path}?cursor={end}>; rel="next"'}
            return http.reply(200, link if end < len(files) else {}, json.dumps(page).encode())
        if self.token and http.headers.get("Authorization") != f"Bearer {self.token}":
            return http.reply(401, {"X-Error-Code": "GatedRepo"})
        link = f"{self._cdn}/{revision}/{quote(file)}?age={self._link_age}"
        if http.command == "HEAD":  # How huggingface_hub begins a download.
            data = self._commits[revision][file].read_bytes()
            facts = {"X-Linked-Etag": hashlib.sha256(data).hexdigest(), "X-Linked-Size": len(data)}
            link = link.replace("127.0.0.1", "localhost")  # Or it would take it for the hub.
            return http.reply(302, {"Location": link, "X-Repo-Commit": revision, **facts})
        return http.reply(302, {"Location": link})

    def _download(self, http, path, query):
        fault, *details = self.faults.popleft() if self.faults else (None,)
        self._link_age += fault == "expire"
        if int(query["age"][0]) < self._link_age:
            http.reply(403)
        elif fault == "status":
            http.reply(*details)
        else:
            self._send_file(http, path, details[0] if details else None, fault == "shift")
            if fault == "stall":
                self._closed.wait()

    def _send_file(self, http, path, cut_after, shift):
        _, commit, name = path.split("/", 2)
        file = self._commits[commit][name]
        size = file.stat().st_size
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", http.headers.get("Range", ""))
        if wanted and not self.ignore_ranges:
            start, end = int(wanted[1]) + shift, min(int(wanted[2]) + 1, size)
            http.reply(
                206, {"Content-Range": f"bytes {start}-{end - 1}/{size}"}, length=end - start
            )
        else:
            start, end = 0, size
            http.reply(200, length=size)
        if cut_after is not None:
            end = min(end, start + cut_after)
            http.close_connection = True
        record = [name, start, 0]
        self.sent.append(record)
        with file.open("rb") as source:
            source.seek(start)
            while piece := source.read(min(1 << 16, end - start - record[2])):
                record[2] += len(piece)  # First, so that a client that has it finds it counted.
                http.wfile.write(piece)
