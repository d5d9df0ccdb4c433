"""A folder of models as Ollama lays it out, and a stand-in for its registry that serves one.

The routes, the Accept header and the redirect of a blob to another host follow Ollama's client, in
its server/images.go and server/download.go.
"""

import hashlib
import json
import re

from tests.support.hub import StandInHub

MANIFEST_TYPE = "application/vnd.docker.distribution.manifest.v2+json"


def add_to_ollama(root, place, host="registry.ollama.ai", **layers):
    """`place` is `user/model/tag`, and each layer is a file or bytes. Returns the blobs by kind."""
    (root / "blobs").mkdir(parents=True, exist_ok=True)
    blobs, listed = {}, []
    for kind, content in {"config": b"{}", "template": b"{{ .Prompt }}", **layers}.items():
        data = content if isinstance(content, bytes) else content.read_bytes()
        digest = hashlib.sha256(data).hexdigest()
        blobs[kind] = root / "blobs" / f"sha256-{digest}"
        blobs[kind].write_bytes(data)
        media_type = f"application/vnd.ollama.image.{kind}"
        listed.append({"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(data)})
    listed[0]["mediaType"] = "application/vnd.docker.container.image.v1+json"
    manifest = {"schemaVersion": 2, "mediaType": MANIFEST_TYPE, "config": listed[0]}
    file = root / "manifests" / host / place
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(manifest | {"layers": listed[1:]}))
    return blobs


class StandInRegistry(StandInHub):
    """It has the hub's counts and faults."""

    def __init__(self, root):
        super().__init__()
        self.root = root

    def _answer(self, http, path, query):
        if match := re.fullmatch(r"/v2/(\w+/[\w.-]+)/manifests/(\w[\w.-]*)", path):
            file = self.root / "manifests" / "registry.ollama.ai" / match[1] / match[2]
            if file.is_file() and http.headers["Accept"] == MANIFEST_TYPE:
                return http.reply(200, {"Content-Type": MANIFEST_TYPE}, file.read_bytes())
        elif match := re.fullmatch(r"/v2/\w+/[\w.-]+/blobs/sha256:(\w{64})", path):
            self._commits[match[1]] = {"data": self.root / "blobs" / f"sha256-{match[1]}"}
            link = f"{self._cdn}/{match[1]}/data?age={self._link_age}"
            return http.reply(307, {"Location": link})
        return http.reply(404, body=b'{"errors":[{"code":"MANIFEST_UNKNOWN"}]}')
