"""Starts `strait serve` and talks to it, taking as little of the server's processor as it can."""

import asyncio
import json
import re
import subprocess
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any

Json = dict[str, Any]


class Server:
    def __init__(self, pid: int, log: str) -> None:
        self.pid = pid
        self.port, self.context, self.sequences = (
            int(re.findall(pattern, log)[0])
            for pattern in [r"ready on .*:(\d+)", r"limits: context (\d+)", r", sequences (\d+)"]
        )

    @asynccontextmanager
    async def open(
        self, path: str, body: bytes | None
    ) -> AsyncIterator[tuple[int, asyncio.StreamReader]]:
        """The status and the rest of the response. Leaving the context drops the request."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        try:
            method, data = ("GET", b"") if body is None else ("POST", body)
            head = f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
            writer.write(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
            yield int((await reader.readuntil(b"\r\n\r\n")).split()[1]), reader
        finally:
            writer.close()

    async def fetch(self, path: str, body: Json | None = None) -> tuple[bytes, float]:
        """A response that must be a 200, and the seconds that it took."""
        data = None if body is None else json.dumps(body).encode()
        start = time.perf_counter()
        async with self.open(path, data) as (status, reader):
            text = await reader.read()
        if status != 200:
            raise SystemExit(f"{path} gave {status}: {text.decode()}")
        return text, time.perf_counter() - start

    async def metrics(self) -> dict[str, float]:
        """By name, less its prefix. Of a metric with several series, the last."""
        text, _ = await self.fetch("/metrics")
        series = re.findall(r"^vllm:(\w+)\{.*\} (\S+)", text.decode(), re.M)
        return {name: float(value) for name, value in series}

    async def requests_in_engine(self) -> int:
        metrics = await self.metrics()
        return int(metrics["num_requests_running"] + metrics["num_requests_waiting"])

    def resident_mib(self) -> float:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(re.findall(r"VmRSS:\s*(\d+)", status)[0]) / 1024


@contextmanager
def start_server(command: list[str], log: Path) -> Iterator[Server]:
    with (
        log.open("wb") as sink,
        subprocess.Popen([*command, "--port", "0"], stderr=sink) as process,
    ):
        try:
            while "ready on" not in log.read_text():
                if process.poll() is not None:
                    raise SystemExit(log.read_text())
                time.sleep(0.05)
            yield Server(process.pid, log.read_text())
        finally:
            if process.poll() is not None:
                print(f"The server ended with {process.returncode}:", log.read_text()[-1000:])
            process.kill()
