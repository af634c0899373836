"""A stand-in for the Hub on loopback, serving one folder as one model."""

import hashlib
import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

COMMIT = "1" * 40


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = self.path.partition("?")[0]
        files = {file.name: file.read_bytes() for file in hub.folder.iterdir()}
        tags = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        name = path.rpartition("/")[2]
        hub.requests.append(path)
        if hub.name not in path:
            self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in path:
            tree = [{"type": "file", "path": one, "size": len(files[one]), "oid": tags[one]} for one in files]
            self.answer(200, json.dumps(tree).encode())
        elif path.startswith("/api/"):
            about = {"id": hub.name, "sha": COMMIT, "siblings": [{"rfilename": one} for one in files]}
            self.answer(200, json.dumps(about).encode())
        elif name in files:
            stalls = hub.stalls and name == "model.safetensors"
            self.answer(200, files[name], {"ETag": f'"{tags[name]}"', "X-Repo-Commit": COMMIT}, stalls)
        else:
            self.answer(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})

    do_HEAD = do_GET

    def answer(self, status, body, headers=(), stalls=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if stalls else body)
            if stalls:
                self.server.stalled.set()
                self.server.closing.wait()

    def log_message(self, *_):
        pass


@contextmanager
def local_hub(folder, home, name="own/tiny"):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.name = name
        hub.folder = folder
        hub.requests = []
        hub.stalls = False
        hub.stalled = threading.Event()
        hub.closing = threading.Event()
        hub.env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(home), "HF_TOKEN": ""}
        hub.env |= {"HF_HUB_CACHE": str(home / "hub"), "HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.closing.set()
            hub.shutdown()


@contextmanager
def hub_in_this_process(folder, home, name="own/tiny"):
    """The Hub's client reads the environment only on import, so this patches its settings too."""
    from huggingface_hub import constants

    with local_hub(folder, home, name) as hub:
        settings = {
            "ENDPOINT": hub.env["HF_ENDPOINT"],
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.env["HF_ENDPOINT"] + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": hub.env["HF_HUB_CACHE"],
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        with mock.patch.multiple(constants, **settings), mock.patch.dict(os.environ, hub.env):
            yield hub
