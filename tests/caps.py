"""Caps on memory and time, which the kernel enforces. A process that passes one fails its test."""

import os
import re
import resource
import subprocess
from contextlib import contextmanager
from pathlib import Path

MIB = 1 << 20
MEMORY = 1024 * MIB
CPU_SECONDS = 20
PATIENCE = 120


def run_capped(command, memory=MEMORY, **options):
    """Runs a program that may map so much private memory, and gives its output as text."""
    limits = ["prlimit", f"--data={memory}", f"--cpu={CPU_SECONDS}", "--core=0"]
    return subprocess.run(
        [*limits, *map(str, command)], capture_output=True, text=True, timeout=PATIENCE, **options
    )


def data_bytes(pid):
    [kib] = re.findall(r"VmData:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kib) << 10


def cpu_seconds(pid):
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) // os.sysconf("SC_CLK_TCK")


@contextmanager
def capped(process, memory=MEMORY):
    """Meanwhile a running process may take so much more memory than it has."""
    caps = {
        resource.RLIMIT_DATA: data_bytes(process.pid) + memory,
        resource.RLIMIT_CPU: cpu_seconds(process.pid) + CPU_SECONDS,
    }
    before = {kind: resource.prlimit(process.pid, kind) for kind in caps}
    for kind, cap in caps.items():
        resource.prlimit(process.pid, kind, (cap, before[kind][1]))
    try:
        yield
    finally:
        if process.poll() is None:
            for kind, limits in before.items():
                resource.prlimit(process.pid, kind, limits)
