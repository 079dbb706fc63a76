"""A Hugging Face hub on loopback, with as much of its API as downloads need."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote

import huggingface_hub

_API = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?")
_FILE = re.compile(r"/([^/]+/[^/]+)/(resolve)/([^/]+)/(.*)")


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        self.num_requests = 0
        self.downloaded = []  # the files that were fetched whole

    def publish(self, repo, files, revision="main"):
        """`files` has paths by their names there."""
        content = {name: path.read_bytes() for name, path in files.items()}
        commit = hashlib.sha1(repr(content).encode()).hexdigest()
        self.repos.setdefault(repo, {}).update(dict.fromkeys((revision, commit), (commit, content)))


@contextlib.contextmanager
def serving(monkeypatch, cache):
    """This process's hub client uses it, and an empty cache."""
    with FakeHub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        constants = {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": template}
        for name, value in (
            constants | {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": False}
        ).items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr(huggingface_hub.list_repo_files.__self__, "endpoint", hub.url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        try:
            yield hub
        finally:
            hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.num_requests += 1
        path = self.path.partition("?")[0]
        if not (match := _API.fullmatch(path) or _FILE.fullmatch(path)):
            return self._reply(404)
        repo, action, revision, name = (unquote(each or "") for each in match.groups())
        if repo not in self.server.repos:
            return self._reply(404, {"X-Error-Code": "RepoNotFound"})
        if (found := self.server.repos[repo].get(revision or "main")) is None:
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = found
        if action == "resolve":
            return self._send_file(commit, name, files.get(name))
        if action == "paths-info":
            form = self.rfile.read(int(self.headers["Content-Length"])).decode()
            files = {each: files[each] for each in parse_qs(form)["paths"] if each in files}
        listed = [
            {"type": "file", "path": each, "size": len(data), "oid": _etag(data)}
            for each, data in files.items()
            if each.startswith(name)
        ]
        info = {"id": repo, "sha": commit, "siblings": [{"rfilename": each} for each in files]}
        return self._reply(
            200, {}, json.dumps(info if action in ("", "revision") else listed).encode()
        )

    do_HEAD = do_POST = do_GET

    def _send_file(self, commit, name, data):
        if data is None:
            return self._reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        headers = {"X-Repo-Commit": commit, "ETag": _etag(data)}
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self._reply(206, headers, data[int(part[1]) : int(part[2]) + 1])
        self.server.downloaded += [name] * (self.command == "GET")
        return self._reply(200, headers, data)

    def _reply(self, status, headers=(), body=b""):
        self.send_response(status)
        for header in (dict(headers) | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def log_message(self, *arguments):
        pass


def _etag(data):
    return hashlib.sha1(data).hexdigest()
