"""HTTP written by hand, for what a client library would not send."""

import json
import os
import socket
import subprocess
from http.client import HTTPResponse

from server_support import PATIENCE

COMPLETIONS = "/v1/completions"
SHORT = {"prompt": "Hi", "max_tokens": 3, "ignore_eos": True}
ENDLESS = {"prompt": "Hi", "max_tokens": 130_000, "ignore_eos": True}


def connect(port, data=b"", host="127.0.0.1"):
    connection = socket.create_connection((host, port), PATIENCE)
    connection.sendall(data)
    return connection


def head(path, *lines, method="POST", version="1.1"):
    return "\r\n".join(
        [f"{method} {path} HTTP/{version}", "Host: localhost", *lines, "\r\n"]
    ).encode()


def post(path, body, *lines, version="1.1"):
    data = json.dumps(body).encode()
    return head(path, f"Content-Length: {len(data)}", *lines, version=version) + data


def begin_response(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response


def read_response(connection):
    response = begin_response(connection)
    return response.status, response.read()


def read_to_end(connection):
    with connection, connection.makefile("rb") as stream:
        return stream.read()


def exchange(server, data):
    with connect(server.port, data) as connection:
        return read_response(connection)


def failed_start(bin_dir, *words, env=None):
    """The exit code and the last line of a server that must not start."""
    inherited = {name: value for name, value in os.environ.items() if "API_KEY" not in name}
    result = subprocess.run(
        [bin_dir / "strait", "serve", "--port=0", "--device=cpu", "--threads=1", *map(str, words)],
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        env=inherited | (env or {}),
    )
    *log, last = result.stderr.splitlines()
    assert last.startswith("strait: ") and not any("ready on" in line for line in log)
    return result.returncode, last
