"""A model hub on loopback. Like the real one, it redirects large files to a second server."""

import hashlib
import json
import re
import select
import socket
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPO = "acme/tiny"


def is_large(name):
    return name.endswith((".safetensors", ".gguf"))


def hash_of(name, data):
    if is_large(name):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


@dataclass
class Reply:
    status: int
    headers: dict
    body: bytes = b""
    cut_at: int | None = None  # send only so many bytes of the body
    hold: threading.Event | None = None  # then keep the connection open until this is set


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: "Server"

    def do_GET(self):
        self.server.requests.append((self.command, self.path, self.headers))
        reply = self.server.answer(self)
        self.send_response(reply.status)
        for name, value in {"Content-Length": len(reply.body), **reply.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(reply.body[: reply.cut_at])
        if reply.hold:
            reply.hold.wait(30)
        self.close_connection = reply.cut_at is not None

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    def __init__(self, answer, handler=Handler, tls=None):
        super().__init__(("127.0.0.1", 0), handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.answer = answer
        self.requests = []
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, client_address):
        """Clients hang up in mid-reply on purpose."""

    def stop(self):
        self.shutdown()
        self.server_close()


class MockHub:
    def __init__(self, files, tls=None):
        self.files = files
        self.commit = "a" * 40
        self.revision = "main"
        self.faults = []
        self.hub = Server(lambda request: self._spoil(request, self._hub_reply(request)), tls=tls)
        self.store = Server(lambda request: self._spoil(request, self._content(request)), tls=tls)

    def stop(self):
        self.hub.stop()
        self.store.stop()

    def spoil(self, pattern, change, times=1):
        """Lets `change` alter the replies to the next requests that match "METHOD PATH"."""
        self.faults += [(pattern, change)] * times

    def _spoil(self, request, reply):
        for fault in self.faults:
            if re.search(fault[0], f"{request.command} {request.path}"):
                self.faults.remove(fault)
                return fault[1](reply)
        return reply

    def _hub_reply(self, request):
        path = urlsplit(request.path).path
        if match := re.fullmatch(f"/api/models/{REPO}/revision/([^/]+)", path):
            if unquote(match[1]) not in (self.revision, self.commit):
                return Reply(404, {"X-Error-Code": "RevisionNotFound"})
            listing = {"sha": self.commit, "siblings": [{"rfilename": n} for n in self.files]}
            return Reply(200, {}, json.dumps(listing).encode())
        if path.startswith("/files/"):
            return self._content(request)
        if match := re.fullmatch(f"/{REPO}/resolve/[^/]+/(.+)", path):
            return self._redirect(match[1])
        return Reply(401, {})

    def _redirect(self, quoted_name):
        name = unquote(quoted_name)
        headers = {"X-Repo-Commit": self.commit}
        if name not in self.files:
            return Reply(404, headers | {"X-Error-Code": "EntryNotFound"})
        if not is_large(name):
            return Reply(307, headers | {"Location": f"/files/{quoted_name}"})
        headers["Location"] = f"{self.store.url}/files/{quoted_name}?Expires=1&Signature=a~b_"
        headers["X-Linked-Etag"] = f'"{hash_of(name, self.files[name])}"'
        headers["X-Linked-Size"] = str(len(self.files[name]))
        return Reply(302, headers)

    def _content(self, request):
        name = unquote(urlsplit(request.path).path.removeprefix("/files/"))
        data = self.files[name]
        etag = "opaque" if is_large(name) else hash_of(name, data)
        headers = {"ETag": f'W/"{etag}"', "X-Repo-Commit": self.commit}
        if match := re.fullmatch(r"bytes=(\d+)-", request.headers.get("Range", "")):
            headers["Content-Range"] = f"bytes {match[1]}-{len(data) - 1}/{len(data)}"
            return Reply(206, headers, data[int(match[1]) :])
        return Reply(200, headers, data)


class TunnelHandler(Handler):
    """An HTTP proxy for https addresses on loopback."""

    def do_CONNECT(self):
        self.server.requests.append((self.command, self.path, self.headers))
        port = int(self.path.rpartition(":")[2])
        with socket.create_connection(("127.0.0.1", port)) as upstream:
            self.send_response(200)
            self.end_headers()
            peers = {self.connection: upstream, upstream: self.connection}
            while True:
                source = select.select(list(peers), [], [])[0][0]
                if not (data := source.recv(65536)):
                    break
                peers[source].sendall(data)
        self.close_connection = True
