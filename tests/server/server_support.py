"""Starts real servers on the loopback address, and talks to them."""

import inspect
import json
import os
import re
import socket
import subprocess
import time
from contextlib import contextmanager
from functools import cached_property

import httpx
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer

PATIENCE = 120

# In a scripted reply, these stand for a failure in place of a token.
DEVICE_FAILURE = -1
NAN_LOGPROB = -2


def wait_for(check, describe=str):
    """The first true result of `check`."""
    deadline = time.monotonic() + PATIENCE
    while not (result := check()):
        assert time.monotonic() < deadline, describe()
        time.sleep(0.01)
    return result


def parse_events(text):
    """Server-sent events as (name, data). Data other than [DONE] is JSON; comments are left out."""
    events = []
    for block in text.split("\n\n"):
        fields = dict(line.split(": ", 1) for line in block.split("\n") if line[:1] not in ":")
        if data := fields.get("data"):
            events.append((fields.get("event"), data if data == "[DONE]" else json.loads(data)))
    return events


class Server:
    """A server on a free port, ready when the constructor returns. It keeps files in `scratch`."""

    def __init__(self, command, folder, scratch, flags=(), env=None):
        self.folder = folder
        self.template = "own"
        self._log = scratch / "log"
        self._script = scratch / "script"
        self._scripts = 0

        flags = [str(flag) for flag in flags]
        for flag, value in [("--port", "0"), ("--threads", "1"), ("--device", "cpu")]:
            if flag not in flags:
                flags += [flag, value]
        env = {"SCRIPT_FILE": str(self._script)} | (env or {})
        self.key = env.get("VLLM_API_KEY")
        if "--api-key" in flags:
            self.key = flags[flags.index("--api-key") + 1]
        inherited = {name: value for name, value in os.environ.items() if "API_KEY" not in name}
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*command, folder, *flags], stdout=log, stderr=log, env=inherited | env
            )
        try:
            self.port = int(wait_for(self._announced_port, self.log))
            self.url = f"http://127.0.0.1:{self.port}"
            # Without `verify`, so that no client spends time on loading certificates.
            self.http = httpx.Client(
                base_url=self.url, timeout=PATIENCE, trust_env=False, verify=False
            )
            wait_for(lambda: self.get("/health").status_code == 200, self.log)
        except BaseException as error:
            self.process.kill()
            self.process.wait()
            error.add_note(self.log())
            raise

    def _announced_port(self):
        assert self.process.poll() is None, "the server has ended"
        found = re.search(r"ready on http://\S+:(\d+)", self.log())
        return found and found[1]

    def stop(self):
        """Ends the server, unless the test has. One that has crashed fails the test."""
        crashed = (self.process.poll() or 0) < 0
        self.http.close()
        self.process.kill()
        self.process.wait()
        if crashed and self.process.returncode != -9:
            raise AssertionError(f"signal {-self.process.returncode}:\n{self.log()}")

    def log(self):
        return self._log.read_text(errors="replace")

    @cached_property
    def _credentials(self):
        return {"Authorization": f"Bearer {self.key}"} if self.key else {}

    @cached_property
    def model(self):
        return self.get("/v1/models", headers=self._credentials).json()["data"][0]["id"]

    def _client(self, module, kind, url):
        http = module.DefaultHttpxClient(trust_env=False, verify=False)
        key = self.key or "none"
        return kind(base_url=url, api_key=key, max_retries=0, timeout=PATIENCE, http_client=http)

    # Each client takes a while to import, and many tests need only one.
    @cached_property
    def openai(self):
        import openai

        return self._client(openai, openai.OpenAI, self.url + "/v1")

    @cached_property
    def anthropic(self):
        import anthropic

        return self._client(anthropic, anthropic.Anthropic, self.url)

    # These four send no key unless they are given the header.
    def get(self, path, **options):
        return self.http.get(path, **options)

    def post(self, path, body=None, **options):
        return self.http.post(path, json=body, **options)

    def events(self, path, body, **options):
        response = self.post(path, body | {"stream": True}, **options)
        assert response.status_code == 200, response.text
        return parse_events(response.text)

    def open(self, path, body):
        """A socket on which the request has been sent. Closing it drops the request."""
        data = json.dumps(body).encode()
        connection = socket.create_connection(("127.0.0.1", self.port), PATIENCE)
        connection.sendall(
            f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1:{self.port}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n".encode()
            + data
        )
        return connection

    def _create(self, create, **fields):
        known = inspect.signature(create).parameters
        extra = {name: fields.pop(name) for name in list(fields) if name not in known}
        return create(**{"model": self.model, "extra_body": extra} | fields)

    def chat(self, messages, **fields):
        """Through the official client. A string is a user's message; vLLM's fields may be given."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        return self._create(self.openai.chat.completions.create, messages=messages, **fields)

    def complete(self, prompt, **fields):
        return self._create(self.openai.completions.create, prompt=prompt, **fields)

    def metrics(self):
        """Values by name without "vllm:", summed over labels, and by (name, a label's value)."""
        values: dict = {}
        text = self.get("/metrics", headers=self._credentials).text
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                name = sample.name.removeprefix("vllm:")
                for key in [name, *((name, label) for label in sample.labels.values())]:
                    values[key] = values.get(key, 0) + sample.value
        return values

    def until(self, check):
        """Waits for metrics that pass the check, and returns them."""
        return wait_for(lambda: check(now := self.metrics()) and now, self.metrics)

    def idle(self):
        return self.until(
            lambda now: now["num_requests_running"] == now["num_requests_waiting"] == 0
        )

    @cached_property
    def tokenizer(self):
        return Tokenizer.from_file(str(self.folder / "tokenizer.json"))

    def encode(self, text):
        return self.tokenizer.encode(text).ids

    def decode(self, ids):
        return self.tokenizer.decode(ids, skip_special_tokens=False)

    @contextmanager
    def script(self, *replies, end=True):
        """On a scripted server: what the next replies to start say, the last one over and over.

        Each is text or token ids, and gets <|im_end|> if `end` is set. Masks and bans win
        over a token of the script. Past its script a reply is the model's own.
        """
        ending = self.encode("<|im_end|>") if end else []
        lines = [[*(self.encode(r) if isinstance(r, str) else r), *ending] for r in replies]
        self._scripts += 1
        draft = self._script.with_suffix(".new")
        draft.write_text("\n".join(" ".join(map(str, line)) for line in [[self._scripts], *lines]))
        draft.replace(self._script)
        try:
            yield
        finally:
            self._script.unlink(missing_ok=True)
