import json
import os
import re
import shutil
import signal
import socket
import struct
import subprocess

import pytest
from raw_http import (
    COMPLETIONS,
    ENDLESS,
    SHORT,
    connect,
    failed_start,
    head,
    post,
    read_response,
    read_to_end,
)
from server_support import DEVICE_FAILURE, PATIENCE, wait_for


def dummy_model(**changes):
    return ["--load-format", "dummy", "--hf-overrides", json.dumps(changes)]


# The whole context would take terabytes of cache.
LONG_CONTEXT = dummy_model(
    max_position_embeddings=2**26, num_attention_heads=64, num_key_value_heads=64, head_dim=128
)


def test_the_start_says_what_was_planned(hybrid_server):
    for line in ["model: hybrid", "limits: context 131072", "memory: ", "sampling: temperature"]:
        assert line in hybrid_server.log()


def test_a_busy_port_fails_before_the_model_is_looked_at(bin_dir):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, message = failed_start(bin_dir, "/absent", "--port", taken.getsockname()[1])
    assert code == 1 and "already in use" in message and "--port" in message


def test_memory_at_start_shrinks_the_defaults_and_says_so(start_server):
    server = start_server(*LONG_CONTEXT)
    context = server.get("/v1/models").json()["data"][0]["max_model_len"]
    assert context < 2**26 and re.search(f"notice: .*{context}", server.log())
    assert server.post(COMPLETIONS, SHORT).status_code == 200


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        ([*LONG_CONTEXT, "--max-model-len", "64M"], "lower --max-model-len"),
        (
            dummy_model(
                hidden_size=2**15, intermediate_size=2**17, num_hidden_layers=256, layer_types=None
            ),
            "use a smaller model",
        ),
    ],
)
def test_memory_at_start_names_what_does_not_fit(bin_dir, hybrid_model, words, remedy):
    code, message = failed_start(bin_dir, hybrid_model, *words)
    assert code == 1 and "does not fit: it needs" in message and remedy in message


def test_a_slow_start_answers_503_and_ends_on_a_signal(bin_dir, tmp_path):
    # The model comes from a hub that never answers.
    with socket.create_server(("127.0.0.1", 0)) as hub:
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "HF_HOME": str(tmp_path)}
        command = [bin_dir / "strait", "serve", "org/model", "--port=0", "--device=cpu"]
        with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as process:
            try:
                assert process.stderr
                listening = next(line for line in process.stderr if "listening on" in line)
                port = int(listening.rpartition(":")[2])
                for request in [head("/health", method="GET"), post(COMPLETIONS, SHORT)]:
                    with connect(port, request) as connection:
                        status, body = read_response(connection)
                        assert status == 503 and b"still loading" in body
                process.terminate()
                assert process.wait(PATIENCE) == 0
            finally:
                process.kill()


def test_a_start_needs_no_compiler_and_writes_no_cache(start_server, tmp_path):
    places = ["PATH", "HOME", "TMPDIR", "XDG_CACHE_HOME"]
    server = start_server(env=dict.fromkeys(places, str(tmp_path)))
    assert server.post(COMPLETIONS, SHORT).status_code == 200
    assert os.listdir(tmp_path) == []


def safetensors(entry):
    header = json.dumps({"model.norm.weight": {"dtype": "F32"} | entry}).encode()
    return struct.pack("<Q", len(header)) + header + bytes(128)


def gguf(tensors, keys, rest=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + rest + bytes(64)


HOSTILE_FILES = {
    "header.safetensors": struct.pack("<Q", 2**63) + b"{}",
    "offsets.safetensors": safetensors({"shape": [32], "data_offsets": [2**40, 2**40 + 128]}),
    "shape.safetensors": safetensors({"shape": [2**31, 2**31, 2**31], "data_offsets": [0, 128]}),
    "tensors.gguf": gguf(2**62, 0),
    "keys.gguf": gguf(0, 2**62),
    "string.gguf": gguf(0, 1, struct.pack("<Q", 2**64 - 1)),
}


@pytest.mark.parametrize("name", HOSTILE_FILES)
def test_a_hostile_model_file_is_a_clean_error(bin_dir, hybrid_model, tmp_path, name):
    folder = shutil.copytree(hybrid_model, tmp_path / "model")
    file = folder / ("model." + name.split(".")[1])
    file.write_bytes(HOSTILE_FILES[name])
    code, message = failed_start(bin_dir, file if file.suffix == ".gguf" else folder)
    assert code == 1 and file.name in message


def refuses_connections(port):
    try:
        connect(port).close()
    except ConnectionError:
        return True
    return False


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_requests_finish(start_server, number):
    server = start_server("--max-num-seqs", 1)
    idle = connect(server.port)
    with server.open(COMPLETIONS, ENDLESS):
        server.until(lambda now: now["num_requests_running"] == 1)
        whole, stream = (server.open(COMPLETIONS, SHORT | {"stream": s}) for s in [False, True])
        server.until(lambda now: now["num_requests_waiting"] == 2)
        server.process.send_signal(number)
        assert read_to_end(idle) == b""
        assert refuses_connections(server.port) and server.process.poll() is None
    assert b'"completion_tokens":3' in read_to_end(whole)
    assert b"[DONE]" in read_to_end(stream)
    assert server.process.wait(PATIENCE) == 0


def test_a_second_signal_ends_it_at_once(start_server):
    server = start_server()
    with server.open(COMPLETIONS, ENDLESS):
        server.until(lambda now: now["num_requests_running"] == 1)
        server.process.terminate()
        wait_for(lambda: "stopping" in server.log())
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 128 + signal.SIGTERM


def test_an_engine_fault_fails_requests_then_health_then_the_process(start_server):
    server = start_server(scripted=True)
    with server.script([65, DEVICE_FAILURE]), connect(server.port) as connection:
        # Sent together, since the port does not stay open for long.
        connection.sendall(post(COMPLETIONS, SHORT) + head("/health", method="GET"))
        statuses = re.findall(rb"HTTP/1.1 (\d+)", read_to_end(connection))
    assert statuses == [b"500", b"503"]
    assert server.process.wait(PATIENCE) == 1
    assert "as scripted" in server.log().splitlines()[-1]
