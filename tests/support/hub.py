"""A stand-in for the Hub on loopback: every model but `me/model` is gated, and uploads go to `files`.

With `outage` set to a status, every question gets that answer.
"""

import base64
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _reply(self, status, body, **headers):
        text = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {
            "Content-Length": len(text),
            "Content-Type": "application/json",
            **headers,
        }.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else text)

    def _own_repository(self):
        """Answers about the repository `me/model`."""
        hub, name = self.server, self.path.partition("/resolve/main/")[2]
        if not hub.created:
            return self._reply(404, {"error": "not found"}, X_Error_Code="RepoNotFound")
        if name:
            return self._reply(
                200, hub.files[name], X_Repo_Commit=str(hub.commits).zfill(40), ETag=hub.commits
            )
        if "/tree/" in self.path:
            return self._reply(
                200, [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in hub.files]
            )
        private = hub.created.get("private") or hub.created.get("visibility") == "private"
        return self._reply(200, {"id": "me/model", "private": private})

    def do_HEAD(self):
        if self.server.outage:
            return self._reply(self.server.outage, {"error": "not now"})
        if "/me/model" in self.path:
            return self._own_repository()
        return self._reply(401, {"error": "restricted"}, X_Error_Code="GatedRepo")

    def do_GET(self):
        if "whoami" not in self.path or self.server.outage:
            return self.do_HEAD()
        auth = {"accessToken": {"role": self.server.role}}
        return self._reply(200, {"name": "me", "orgs": [], "isPro": self.server.pays, "auth": auth})

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path.endswith("/repos/create"):
            hub.created = hub.created or json.loads(body)
            return self._reply(200, {"url": f"{hub.address}/me/{json.loads(body)['name']}"})
        if "/preupload/" in self.path:
            files = [
                {"path": file["path"], "uploadMode": "regular", "shouldIgnore": False}
                for file in json.loads(body)["files"]
            ]
            return self._reply(200, {"files": files})
        if "/commit/" in self.path and hub.refuses_uploads:
            return self._reply(403, {"error": "Private repository storage limit reached"})
        if "/commit/" in self.path:
            parts = [json.loads(line) for line in body.splitlines()]
            hub.commits += 1
            for part in (part for part in parts if part["key"] == "deletedFile"):
                del hub.files[part["value"]["path"]]
            hub.files |= {
                p["value"]["path"]: base64.b64decode(p["value"]["content"])
                for p in parts
                if p["key"] == "file"
            }
            return self._reply(
                200, {"commitUrl": f"{hub.address}/me/model/commit/{'0' * 40}", "commitOid": "0" * 40}
            )
        return self._reply(200, {})


@contextmanager
def fake_hub():
    """A process uses it when it is started with `variables` in its environment."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.address = f"http://127.0.0.1:{hub.server_port}"
        hub.variables = {"HF_ENDPOINT": hub.address, "HF_TOKEN": "hf_test", "HF_HUB_DISABLE_XET": "1"}
        hub.role, hub.refuses_uploads, hub.created, hub.files = "write", False, None, {}
        hub.outage, hub.pays, hub.commits = None, False, 0
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
