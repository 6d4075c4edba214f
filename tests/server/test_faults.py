"""Numbers that are none, memory that runs out, and clients that do not read."""

import json
import shutil
import socket

import httpx
import numpy as np
import pytest
from caps import MIB, capped, data_bytes, run_capped
from raw_http import COMPLETIONS, ENDLESS, SHORT, post
from safetensors.numpy import save_file
from served_hybrid import random_tensors
from server_support import PATIENCE


@pytest.fixture
def damaged(hybrid_model, tmp_path):
    """The model with one bad number in a row of a matrix."""

    def save(name, row, value):
        folder = shutil.copytree(hybrid_model, tmp_path / "damaged")
        tensors = random_tensors()
        tensors[name][row, 0] = value
        save_file(tensors, folder / "model.safetensors")
        return folder

    return save


SAMPLERS = [{"temperature": 0}, {"temperature": 1}, {"top_k": 5, "top_p": 0.5, "logprobs": 3}]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("rows", [0, 100, 265, slice(None)], ids=str)
def test_a_nan_among_the_logits_gives_no_text(start_server, damaged, rows, dtype):
    server = start_server("--dtype", dtype, model=damaged("lm_head.weight", rows, np.nan))
    for sampler in SAMPLERS:
        response = server.post(COMPLETIONS, SHORT | sampler)
        assert response.status_code == 500 and "not a finite number" in response.text
        assert '"text"' not in server.post(COMPLETIONS, SHORT | sampler | {"stream": True}).text


@pytest.mark.parametrize("flags", [[], ["--kv-cache-dtype", "fp8"]])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_nan_in_one_sequence_reaches_its_logits_and_no_other(start_server, damaged, value, flags):
    model = damaged("model.embed_tokens.weight", ord("!"), value)
    server = start_server("--dtype", "bfloat16", "--max-num-seqs", 2, *flags, model=model)
    sound = SHORT | {"temperature": 0, "max_tokens": 20, "logit_bias": {ord("!"): -100}}
    expected = server.post(COMPLETIONS, sound).json()["choices"]
    for prompt in ["!", "Hi!" + "a" * 100, "Hi" * 100 + "!"]:
        assert server.post(COMPLETIONS, sound | {"prompt": prompt}).status_code == 500
        assert (
            server.post(COMPLETIONS, sound | {"cache_salt": prompt}).json()["choices"] == expected
        )
    assert server.get("/health").status_code == 200


@pytest.mark.parametrize("command", [["generate", "--prompt=a"], ["score", "--token-ids=1,2"]])
def test_a_nan_fails_a_command(bin_dir, damaged, command):
    model = damaged("lm_head.weight", 100, np.nan)
    result = run_capped([bin_dir / "strait", *command, model, "--device=cpu", "--threads=1"])
    assert (result.returncode, result.stdout) == (1, "") and "finite" in result.stderr


def test_a_command_under_any_cap_on_memory_succeeds_or_says_why(bin_dir, hybrid_model):
    command = [bin_dir / "strait", "generate", hybrid_model, "--prompt=a", "--max-tokens=2"]
    command += ["--device=cpu", "--threads=3", "--max-model-len=1024"]
    for memory in range(4 * MIB, 200 * MIB, 2 * MIB):
        result = run_capped(command, memory)
        if result.returncode == 0:
            break
        assert result.returncode == 1 and "memory" in result.stderr, (memory, result.stderr)
    assert result.returncode == 0 and memory > 16 * MIB


def test_a_server_that_lacks_memory_to_start_says_so(bin_dir, hybrid_model, start_server):
    flags = ["--threads", "2", "--max-model-len", "1024"]
    command = [bin_dir / "strait", "serve", hybrid_model, "--port=0", "--device=cpu", *flags]
    needed = data_bytes(start_server(*flags, "--dtype", "bfloat16").process.pid)
    for memory in range(4 * MIB, needed - 4 * MIB, 4 * MIB):
        result = run_capped(command, memory)
        assert result.returncode == 1, (memory, result.stderr)
        assert "memory" in result.stderr.splitlines()[-1], (memory, result.stderr)


def statuses_as_memory_grows(server, path, body):
    """Each try has a MiB more, until it succeeds or the server ends. 0 is a lost connection."""
    assert server.post(COMPLETIONS, SHORT).status_code == 200
    content = json.dumps(body)
    statuses: list[int] = []
    while 200 not in statuses:
        with capped(server.process, (len(statuses) + 1) * MIB):
            try:
                statuses.append(server.post(path, content=content).status_code)
            except httpx.TransportError:
                statuses.append(0)
        try:
            assert server.post(COMPLETIONS, SHORT).status_code == 200
        except httpx.TransportError:
            server.process.wait(PATIENCE)
            break
    assert set(statuses) <= {0, 200, 503}, server.log()
    return statuses


LONG_ECHO = {"prompt": "a" * 2000, "max_tokens": 0, "echo": True, "return_token_ids": True}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {"prompt": "a", "unused": "a" * (8 * MIB)}),
        ("/tokenize", {"prompt": "a b " * (MIB // 4)}),
        (COMPLETIONS, LONG_ECHO | {"n": 64}),
    ],
    ids=["body", "prompt", "response"],
)
def test_a_request_that_memory_runs_out_on_fails_alone(start_server, path, body):
    statuses = statuses_as_memory_grows(start_server(), path, body)
    assert 503 in statuses and statuses[-1] == 200


def test_a_lack_of_memory_that_cannot_be_caught_ends_the_server_with_a_message(start_server):
    server = start_server()
    # To free a list, the JSON library takes as much memory again.
    assert statuses_as_memory_grows(server, "/detokenize", {"tokens": [97] * 1_000_000})[-1] == 0
    assert server.process.returncode == 1 and "out of memory" in server.log().splitlines()[-1]


@pytest.mark.parametrize(
    "body",
    [ENDLESS | {"stream": True}, LONG_ECHO | {"n": 8}],
    ids=["stream", "whole"],
)
def test_a_client_that_never_reads_holds_up_neither_others_nor_the_end(start_server, body):
    server = start_server("--client-timeout", 0.5)
    server.http.headers["Connection"] = "close"
    with socket.socket() as deaf, capped(server.process, 256 * MIB):
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        deaf.connect(("127.0.0.1", server.port))
        deaf.sendall(post(COMPLETIONS, body | {"logprobs": 20}))
        assert deaf.recv(12, socket.MSG_PEEK | socket.MSG_WAITALL) == b"HTTP/1.1 200"
        assert server.post(COMPLETIONS, SHORT).status_code == 200
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
