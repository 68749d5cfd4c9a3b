"""A Hub on loopback: the listing and download routes, serving local folders."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants


def digest(name, content):
    if name.endswith(".safetensors"):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}  # (repository, branch or commit) -> (commit, {name: content})
        self.requests = []  # (method, path, first byte)
        self.tokens = set()
        self.gated = set()
        self.blocked = set()  # repositories that a mirror's policy keeps out
        self.damaged = set()  # file names that arrive with a wrong byte
        self.cut_after = None  # bytes of a weight file after which the line drops and stays down

    def serve(self, monkeypatch):
        """Start answering, and point huggingface_hub here. Leaving the `with` block stops it."""
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()
        monkeypatch.setattr(constants, "ENDPOINT", self.url)
        template = self.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 60)  # whatever the environment has chosen
        monkeypatch.setenv("HF_TOKEN", "hf_test")

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def publish(self, repository, folder, commit="a" * 40, branch="main"):
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        self.revisions[repository, commit] = self.revisions[repository, branch] = commit, files
        return files

    def downloads(self):
        return [(path.split("/", 5)[5], start) for method, path, start in self.requests if method == "FILE"]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        is_api = path.startswith("/api/")
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
        self.server.requests.append(("FILE" if self.command == "GET" and not is_api else self.command, path, start))
        self.server.tokens.add(self.headers.get("Authorization"))
        owner, name, route, revision, file = (path.removeprefix("/api/models") + "/////").split("/", 5)[1:]
        repository = f"{owner}/{name}"
        if repository in self.server.blocked:
            return self._send(403, {})
        if repository in self.server.gated:
            return self._send(403, {"X-Error-Code": "GatedRepo"})
        if (found := self.server.revisions.get((repository, unquote(revision)))) is None:
            known = any(repository == other for other, _ in self.server.revisions)
            return self._send(404, {"X-Error-Code": "RevisionNotFound" if known else "RepoNotFound"})
        if not is_api:
            return self._file(file.rstrip("/"), start, *found)
        return self._tree(found[1]) if route == "tree" else self._info(repository, *found)

    do_HEAD = do_GET

    def _info(self, repository, commit, files):
        """Without sizes or hashes, as mirrors answer."""
        siblings = [{"rfilename": name} for name in files]
        self._send(200, {}, json.dumps({"id": repository, "sha": commit, "siblings": siblings}).encode())

    def _tree(self, files):
        entries = [{"type": "directory", "path": "text", "oid": "0" * 40}]
        for name, content in files.items():
            lfs = {"oid": digest(name, content), "size": len(content), "pointerSize": 130}
            entry = {"type": "file", "path": name, "size": len(content), "oid": digest("", content)}
            entries.append(entry | ({"lfs": lfs} if name.endswith(".safetensors") else {}))
        self._send(200, {}, json.dumps(entries).encode())

    def _file(self, name, start, commit, files):
        content = files[name]
        headers = {"X-Repo-Commit": commit, "ETag": f'"{digest(name, content)}"'}
        if name in self.server.damaged:
            content = content[:-1] + b"?"
        cut = self.server.cut_after if name.endswith(".safetensors") else None
        if cut and start:
            return self._send(502, {})
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        return self._send(206 if start else 200, headers, content[start:], cut)

    def _send(self, status, headers, body=b"", cut=None):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:cut])

    def log_message(self, *_):
        pass
