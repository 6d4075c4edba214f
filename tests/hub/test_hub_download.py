import base64
import fcntl
import json
import os
import pty
import random
import resource
import shutil
import signal
import ssl
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import pytest
from caps import MIB, run_capped
from mock_hub import REPO, MockHub, Reply, Server, TunnelHandler, hash_of

INDEX = "model.safetensors.index.json"
SHARD = "part 1+a.safetensors"
GET_SHARD = "GET /files/part"
CONFIG_FILES = {"config.json": b'{"a": 1}', "generation_config.json": b"{}"}
TEXT_FILES = CONFIG_FILES | {
    "tokenizer.json": b'{"b": 2}',
    "tokenizer_config.json": b"{}",  # shares a blob with generation_config.json
    "chat_template.jinja": b"",
    INDEX: json.dumps({"weight_map": {"x": SHARD, "y": SHARD, "z": "sub/2.safetensors"}}).encode(),
    SHARD: random.Random(1).randbytes(300_000),
    "sub/2.safetensors": random.Random(2).randbytes(1000),
}
OTHER_FILES = dict.fromkeys(["pytorch_model.bin", "onnx/model.onnx", "extra.safetensors"], b"no")


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Client:
    """Runs hub_fetch with nothing of the caller's environment."""

    def __init__(self, program, home, endpoint):
        self.program = program
        self.env = {"HOME": str(home), "HF_ENDPOINT": endpoint}
        self.cache = home / ".cache/huggingface/hub"
        self.folder = self.cache / "models--acme--tiny"
        self.blob = self.folder / "blobs" / hash_of(SHARD, TEXT_FILES[SHARD])
        self.partial = self.blob.with_suffix(".incomplete")

    def start(self, files="text", repo=REPO, revision="main", stderr=subprocess.PIPE, **options):
        command = [self.program, files, repo, revision]
        return subprocess.Popen(
            command, env=self.env, stdout=subprocess.PIPE, stderr=stderr, text=True, **options
        )

    def fetch(self, *args, **options):
        process = self.start(*args, **options)
        out, self.log = process.communicate(timeout=60)
        assert process.returncode == 0, self.log
        return Path(out.strip())

    def error(self, *args, **options):
        process = self.start(*args, **options)
        _, log = process.communicate(timeout=60)
        assert process.returncode == 1, log
        (line,) = [line for line in log.splitlines() if not line.startswith("Downloading ")]
        return line


@pytest.fixture
def hub():
    mock = MockHub(TEXT_FILES | OTHER_FILES)
    yield mock
    mock.stop()


@pytest.fixture
def client(bin_dir, tmp_path, hub):
    return Client(bin_dir / "hub_fetch", tmp_path, hub.hub.url)


def shard_ranges(hub):
    return [headers["Range"] for _, path, headers in hub.store.requests if "/part" in path]


def cut_at(size):
    return lambda reply: replace(reply, cut_at=size)


def answer(status, headers=None, body=b""):
    return lambda _: Reply(status, headers or {}, body)


def with_header(name, value):
    return lambda reply: replace(reply, headers=reply.headers | {name: value})


def test_takes_exactly_what_is_needed(client):
    assert contents(client.fetch("config")) == CONFIG_FILES
    assert contents(client.fetch("text")) == TEXT_FILES
    assert "\r" not in client.log and "\x1b" not in client.log


def test_weights_without_an_index(client, hub):
    hub.files = CONFIG_FILES | {"tokenizer.json": b"{}", "model.safetensors": b"weights"}
    assert contents(client.fetch()) == hub.files


def test_a_cached_model_costs_one_silent_request(client, hub):
    snapshot = client.fetch()
    hub.hub.requests.clear()
    assert client.fetch() == snapshot
    assert (len(hub.hub.requests), client.log) == (1, "")


@pytest.mark.parametrize("revision", ["refs/pr/1", "a" * 40])
def test_revisions(client, hub, revision):
    hub.revision = "refs/pr/1"
    snapshot = client.fetch(revision=revision)
    client.env["HF_HUB_OFFLINE"] = "1"
    assert client.fetch(revision=revision) == snapshot


def test_a_new_commit_reuses_blobs_and_takes_over_only_when_whole(client, hub):
    old = client.fetch()
    hub.commit = "b" * 40
    hub.files["config.json"] = b'{"a": 2}'
    client.fetch("config")
    assert (client.folder / "refs/main").read_text() == old.name
    assert contents(client.fetch()) == TEXT_FILES | {"config.json": b'{"a": 2}'}
    assert (client.folder / "refs/main").read_text() == hub.commit
    assert shard_ranges(hub) == [None]


@pytest.mark.parametrize(
    ("variable", "below"),
    [("HF_HUB_CACHE", ""), ("HF_HOME", "hub"), ("XDG_CACHE_HOME", "huggingface/hub")],
)
def test_cache_location(client, tmp_path, variable, below):
    client.env[variable] = "~/elsewhere"
    assert client.fetch("config").parents[2] == tmp_path / "elsewhere" / below


def test_huggingface_hub_reads_our_cache(client):
    snapshot = client.fetch()
    for name in TEXT_FILES:
        path = huggingface_hub.hf_hub_download(
            REPO, name, cache_dir=client.cache, local_files_only=True
        )
        assert Path(path) == snapshot / name
    assert not huggingface_hub.scan_cache_dir(client.cache).warnings


def test_we_read_huggingface_hubs_cache(client, hub):
    # huggingface_hub tells the store from the hub by host name alone.
    hub.store.url = hub.store.url.replace("127.0.0.1", "localhost")
    for name in TEXT_FILES:
        huggingface_hub.hf_hub_download(
            REPO, name, cache_dir=client.cache, endpoint=hub.hub.url, token=False
        )
    hub.hub.requests.clear()
    client.env["HF_HUB_OFFLINE"] = "Yes"
    assert contents(client.fetch()) == TEXT_FILES
    assert not hub.hub.requests


def test_a_deleted_blob_is_missed_offline_and_restored_online(client):
    client.fetch()
    client.blob.unlink()
    client.env["HF_HUB_OFFLINE"] = "1"
    assert SHARD in client.error()
    del client.env["HF_HUB_OFFLINE"]
    assert contents(client.fetch()) == TEXT_FILES


def test_without_a_connection(client, hub):
    snapshot = client.fetch("config")
    hub.stop()
    assert client.fetch("config") == snapshot
    assert "Using the cached" in client.log
    assert "connection to 127.0.0.1 failed" in client.error("text")


def test_a_silent_hub_does_not_hold_up_a_cached_model(client, hub):
    snapshot = client.fetch()
    release = threading.Event()
    hub.spoil("GET /api", lambda reply: replace(reply, cut_at=0, hold=release))
    assert client.fetch() == snapshot
    assert "Using the cached" in client.log
    release.set()


def test_resumes_for_as_long_as_it_advances(client, hub):
    hub.spoil(GET_SHARD, cut_at(1000), times=6)
    assert contents(client.fetch()) == TEXT_FILES
    assert shard_ranges(hub) == [None] + [f"bytes={n * 1000}-" for n in range(1, 7)]


def test_a_server_without_ranges(client, hub):
    hub.spoil(GET_SHARD, cut_at(1000))
    hub.spoil(GET_SHARD, answer(200, body=TEXT_FILES[SHARD]))
    assert contents(client.fetch()) == TEXT_FILES
    assert len(shard_ranges(hub)) == 2


def test_a_killed_download_looks_partial_and_resumes(client, hub):
    release = threading.Event()
    hub.spoil(GET_SHARD, lambda reply: replace(reply, cut_at=100_000, hold=release))
    with client.start() as process:
        wait_until(lambda: client.partial.exists() and client.partial.stat().st_size == 100_000)
        process.kill()
    release.set()
    assert not client.blob.exists()
    assert SHARD not in contents(client.folder / "snapshots" / hub.commit)
    assert contents(client.fetch()) == TEXT_FILES
    assert shard_ranges(hub) == [None, "bytes=100000-"]


@pytest.mark.parametrize("size", [10, 300_000, 400_000])
def test_damaged_leftovers_are_replaced(client, size):
    client.partial.parent.mkdir(parents=True)
    client.partial.write_bytes(bytes(size))
    assert contents(client.fetch()) == TEXT_FILES


@pytest.mark.parametrize("name", ["config.json", SHARD])
def test_wrong_bytes_never_enter_the_cache(client, hub, name):
    hub.spoil(f"GET /files/{name[:4]}", lambda r: replace(r, body=r.body[::-1]), times=2)
    assert f"{name} of {REPO} does not match its hash" in client.error()
    assert name not in contents(client.folder / "snapshots" / hub.commit)
    assert not client.blob.with_name(hash_of(name, TEXT_FILES[name])).exists()


def test_retries_a_busy_hub(client, hub):
    hub.spoil("GET /api", answer(503))
    hub.spoil("HEAD .*part", answer(429, {"Retry-After": 1}))
    hub.spoil(GET_SHARD, answer(500))
    assert contents(client.fetch()) == TEXT_FILES
    assert not hub.faults


def test_waits_for_huggingface_hubs_lock(client):
    lock = client.cache / ".locks" / client.folder.name / f"{client.blob.name}.lock"
    lock.parent.mkdir(parents=True)
    with lock.open("w") as holder:
        fcntl.flock(holder, fcntl.LOCK_EX)
        process = client.start()
        assert any("Waiting" in line for line in process.stderr)
        assert not client.partial.exists()
    assert contents(Path(process.communicate(timeout=60)[0].strip())) == TEXT_FILES


def test_simultaneous_runs_download_once(client, hub):
    for process in [client.start() for _ in range(4)]:
        assert contents(Path(process.communicate(timeout=60)[0].strip())) == TEXT_FILES
    assert shard_ranges(hub) == [None]


def test_a_waiting_run_takes_over_from_one_that_is_killed(client, hub):
    release = threading.Event()
    hub.spoil(GET_SHARD, lambda reply: replace(reply, cut_at=100_000, hold=release))
    with client.start() as first:
        wait_until(lambda: client.partial.exists() and client.partial.stat().st_size == 100_000)
        second = client.start()
        assert any("Waiting" in line for line in second.stderr)
        first.kill()
    release.set()
    assert contents(Path(second.communicate(timeout=60)[0].strip())) == TEXT_FILES
    assert shard_ranges(hub) == [None, "bytes=100000-"]


def test_progress_on_a_terminal(client, hub):
    hub.spoil(GET_SHARD, cut_at(100_000))  # the pause before the retry outlasts a frame
    screen, terminal = pty.openpty()
    client.fetch(stderr=terminal)
    assert b" of 301.0 kB" in os.read(screen, 65536)
    os.close(screen)
    os.close(terminal)


@pytest.mark.parametrize("in_file", [False, True])
def test_only_the_hub_gets_the_token(client, hub, in_file):
    if in_file:
        client.cache.parent.mkdir(parents=True)
        (client.cache.parent / "token").write_bytes(b"secret\r\n")
    else:
        client.env["HF_TOKEN"] = "secret\n"
    client.fetch()
    assert {headers["Authorization"] for *_, headers in hub.hub.requests} == {"Bearer secret"}
    assert {headers["Authorization"] for *_, headers in hub.store.requests} == {None}


def test_proxy_variables(client, hub):
    proxy = Server(hub.hub.answer)
    client.env |= {"http_proxy": proxy.url, "NO_PROXY": f"example, {hub.store.url[7:]}"}
    assert contents(client.fetch()) == TEXT_FILES
    proxy.stop()
    assert proxy.requests and hub.store.requests and not hub.hub.requests


def test_tls_through_a_proxy_with_a_password(client, tmp_path):
    pem = tmp_path / "hub.pem"
    openssl = Path(sys.executable).with_name("openssl")
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=hub -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([openssl, *request.split(), "-keyout", pem, "-out", pem], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)
    hub, proxy = MockHub(TEXT_FILES, tls), Server(None, TunnelHandler)
    client.env["HF_ENDPOINT"] = hub.hub.url
    client.env["HTTPS_PROXY"] = proxy.url.replace("//", "//me:p%40ss@")
    assert "certificate of 127.0.0.1 is not trusted" in client.error()

    client.env["SSL_CERT_FILE"] = str(tmp_path / "absent.pem")
    assert "absent.pem; correct SSL_CERT_FILE" in client.error()
    del client.env["SSL_CERT_FILE"]
    subject = subprocess.check_output([openssl, "x509", "-hash", "-noout", "-in", pem], text=True)
    (tmp_path / f"{subject.strip()}.0").symlink_to(pem)
    client.env["SSL_CERT_DIR"] = str(tmp_path)
    hub.spoil("GET /api", answer(302, {"Location": proxy.url}))
    assert "unencrypted" in client.error()
    del client.env["SSL_CERT_DIR"]
    client.env["SSL_CERT_FILE"] = str(pem)
    assert contents(client.fetch()) == TEXT_FILES
    hub.stop()
    proxy.stop()
    password = "Basic " + base64.b64encode(b"me:p@ss").decode()
    assert {headers["Proxy-Authorization"] for *_, headers in proxy.requests} == {password}
    assert not any(headers["Proxy-Authorization"] for *_, headers in hub.hub.requests)


@pytest.mark.parametrize(
    ("request_pattern", "change", "message"),
    [
        ("/api", answer(401), "is not on 127.0.0.1, or is private"),
        ("/api", answer(403), "forbids access"),
        ("/api", answer(404, {"X-Error-Code": "RevisionNotFound"}), "has no revision main"),
        ("/api", answer(429, {"Retry-After": 3600}), "limiting requests"),
        ("/api", answer(200, body=b"<html>Log in to this network"), "not a list of files"),
        ("/api", answer(200, body=b'{"sha": "../../x", "siblings": []}'), "no valid commit"),
        ("/api", answer(302, {"Location": "main"}), "without end"),
        ("HEAD", answer(401, {"X-Error-Code": "GatedRepo"}), "is gated"),
        ("HEAD .*part", with_header("X-Linked-Etag", "../../x"), "no hash and size"),
        ("HEAD .*part", with_header("X-Linked-Size", 10**18), "make room"),
        ("HEAD .*part", with_header("X-Linked-Size", 10), "more of part"),
        (GET_SHARD, answer(403), "refuses file part"),
    ],
)
def test_refusals_get_one_line(client, hub, request_pattern, change, message):
    hub.spoil(request_pattern, change, times=20)
    assert message in client.error()


@pytest.mark.parametrize(
    ("absent", "message"),
    [(INDEX, "no safetensors"), ("tokenizer.json", "no tokenizer.json"), (SHARD, f"no {SHARD}")],
)
def test_an_incomplete_repository_fails_before_the_weights(client, hub, absent, message):
    del hub.files[absent]
    assert message in client.error()
    assert not hub.store.requests


@pytest.mark.parametrize("name", ["../../../../x", "a/../../x", "{tmp}/x", "a\n"])
def test_shard_names_stay_in_the_cache(client, hub, tmp_path, name):
    name = name.format(tmp=tmp_path) + ".safetensors"
    hub.files |= {name: b"x", INDEX: json.dumps({"weight_map": {"x": name}}).encode()}
    assert "no safetensors file of that model" in client.error()
    assert not list(tmp_path.rglob("x.safetensors"))


def test_bad_names_ask_no_server(client, hub):
    for repo in ["", "../x", "a/b/c", "a--b/c", "a/b?c", "/a"]:
        assert "not the name of a model" in client.error(repo=repo)
    for revision in ["", "../x", "/x"]:
        assert "not a revision" in client.error(revision=revision)
    assert not hub.hub.requests


def test_a_failed_write_keeps_what_was_received(client, hub):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    assert "make room" in client.error(preexec_fn=limit_file_size)
    assert not client.blob.exists()
    assert contents(client.fetch()) == TEXT_FILES
    assert shard_ranges(hub) == [None, "bytes=50000-"]


def test_a_disk_that_fills_up_during_a_download(client, hub, tmp_path):
    # A file system of 1 MiB that only its holder has, and that others reach through /proc.
    script = f"mount -t tmpfs -o size=1m none {tmp_path} && echo mounted && read"
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script + " line"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not (holder.stdout and holder.stdout.readline()):
            pytest.skip("needs a mount namespace")
        disk = Path(f"/proc/{holder.pid}/root{tmp_path}")
        client = Client(client.program, disk, hub.hub.url)

        def fill(reply):
            (disk / "ballast").write_bytes(bytes(shutil.disk_usage(disk).free - 100_000))
            return reply

        hub.spoil(GET_SHARD, fill)
        assert "No space left" in client.error()
        kept = client.partial.stat().st_size
        assert kept > 0 and not client.blob.exists()
        assert "free; make room" in client.error()
        (disk / "ballast").unlink()
        assert contents(client.fetch()) == TEXT_FILES
        assert shard_ranges(hub) == [None, f"bytes={kept}-"]


def fetch_capped(client):
    result = run_capped([client.program, "text", REPO], env=client.env | {"PATH": os.defpath})
    return result.stderr if result.returncode else ""


def test_the_limit_on_a_list_of_files(client, hub):
    for size in [64 * MIB + 1, 64 * MIB]:
        hub.spoil("GET /api", lambda reply, size=size: replace(reply, body=reply.body.ljust(size)))
    assert "over 64 MiB" in fetch_capped(client)
    assert fetch_capped(client) == ""


def test_the_limit_on_an_index(client, hub):
    hub.files[INDEX] = TEXT_FILES[INDEX].ljust(100 * MIB + 1)
    assert "100 MiB" in fetch_capped(client) and not hub.store.requests
    hub.commit, hub.files[INDEX] = "b" * 40, hub.files[INDEX][:-1]
    assert fetch_capped(client) == ""


def test_the_limit_on_attempts(client, hub):
    hub.spoil("GET /api.*/doomed", answer(503), times=5)
    hub.spoil("GET /api.*/main", answer(503), times=4)
    with client.start(revision="doomed") as doomed:  # at the same time, since the pauses add up
        assert fetch_capped(client) == ""
        assert "HTTP 503" in doomed.stderr.read() and not hub.faults


def test_the_limit_on_a_pause(client, hub):
    for seconds in [61, 60]:
        hub.spoil("GET /api", answer(429, {"Retry-After": seconds}))
    assert "limiting requests" in fetch_capped(client)
    with client.start() as process:
        assert "a pause of 60 s" in process.stderr.readline()
        process.kill()


SPLIT = [f"BF16/Tiny-1.5B-BF16-0000{part}-of-00002.gguf" for part in (1, 2)]
GGUF_FILES = {
    name: name.encode()
    for name in [
        "config.json",
        *SPLIT,
        *(f"Tiny-1.5B-{tag}.gguf" for tag in ["Q4_K_M", "UD-Q4_K_M", "UD-Q6_K_XL"]),
        "tiny-1.5b.q8_0.gguf",
        "mmproj-BF16.gguf",
        "mmproj-F16.gguf",
        "MTP/mtp-Tiny-1.5B-Q8_0.gguf",
        "dflash-Tiny-1.5B-Q8_0.gguf",
        *(f"Tiny-1.5B-Q4_K_M-0000{part}-of-00002.gguf" for part in (1, 2)),
        "imatrix_tiny.gguf",
    ]
}
GGUF_TAGS = "one of BF16, Q4_K_M, UD-Q4_K_M, Q6_K_XL, q8_0"


@pytest.mark.parametrize(
    ("tag", "names"),
    [
        ("Q4_K_M", ["Tiny-1.5B-Q4_K_M.gguf"]),
        ("ud-q4_k_m", ["Tiny-1.5B-UD-Q4_K_M.gguf"]),
        ("Q6_K_XL", ["Tiny-1.5B-UD-Q6_K_XL.gguf"]),
        ("Q8_0", ["tiny-1.5b.q8_0.gguf"]),
        ("tiny-1.5b.q8_0.gguf", ["tiny-1.5b.q8_0.gguf"]),
        ("BF16", SPLIT),
    ],
)
def test_a_tag_takes_one_gguf_model(client, hub, tag, names):
    hub.files = GGUF_FILES
    snapshot = client.folder / "snapshots" / hub.commit
    assert client.fetch(f":{tag}") == snapshot / names[0]
    assert contents(snapshot) == {name: GGUF_FILES[name] for name in names}
    client.env["HF_HUB_OFFLINE"] = "1"
    assert client.fetch(f":{tag}") == snapshot / names[0]


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (":Q4_K", "no GGUF file tagged Q4_K;"),
        (":F16", "no GGUF file tagged F16;"),
        (":Tiny", "several GGUF files tagged Tiny;"),
        ("config", f"write {REPO}:TAG"),
        ("text", f"write {REPO}:TAG"),
    ],
)
def test_the_tags_are_listed_when_none_is_chosen(client, hub, request_, cause):
    hub.files = GGUF_FILES
    message = client.error(request_)
    assert cause in message and message.endswith(GGUF_TAGS)
    assert not hub.store.requests


def test_gguf_that_is_not_there(client, hub):
    assert "has no GGUF model" in client.error(":Q8_0")
    assert "is not a tag" in client.error(":")
    hub.files = {SPLIT[0]: b"half"}
    assert f"lacks {SPLIT[1]}" in client.error(":BF16")
    hub.files = GGUF_FILES
    client.fetch(":BF16").with_name(Path(SPLIT[1]).name).unlink()
    client.env["HF_HUB_OFFLINE"] = "1"
    assert SPLIT[1] in client.error(":BF16")
    assert "tagged Q8_0" in client.error(":Q8_0")
