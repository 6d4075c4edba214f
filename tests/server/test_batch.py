"""`strait batch`, on the servers' random hybrid."""

import json
import os
import pty
import re
import resource
import signal
import subprocess
from contextlib import contextmanager, suppress

import pytest
from server_support import DEVICE_FAILURE, NAN_LOGPROB, PATIENCE, wait_for

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Grüß dich 👋"}]


def request(name, url=COMPLETIONS, **fields):
    body = {"max_tokens": 4, "temperature": 0} | fields
    if url == COMPLETIONS:
        body = {"prompt": f"Grüß 👋 {name}", "ignore_eos": True} | body
    line = {"custom_id": name, "method": "POST", "url": url, "body": body}
    return json.dumps(line, ensure_ascii=False)


def requests(count, **fields):
    """Of uneven lengths, so that they finish out of order."""
    return [request(f"r{i}", **{"max_tokens": 12 - i % 12} | fields) for i in range(count)]


def texts(results):
    return [(r["custom_id"], r["response"]["body"]["choices"][0]["text"]) for r in results]


class Batch:
    def __init__(self, bin_dir, model, folder):
        self.program, self.model = bin_dir / "strait", model
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"

    def write(self, lines):
        self.input.write_text("".join(line + "\n" for line in lines))

    def command(self, *flags):
        words = [self.program, "batch", "--model", self.model, "-i", self.input, "-o", self.output]
        words += ["--device=cpu", "--threads=1", "--dtype=float32", "--max-model-len=4096"]
        return [str(word) for word in (*words, "--served-model-name=hybrid", *flags)]

    def attempt(self, *flags, **options):
        return subprocess.run(
            self.command(*flags), capture_output=True, text=True, timeout=PATIENCE, **options
        )

    def run(self, *flags, **options):
        done = self.attempt(*flags, **options)
        assert done.returncode == 0 and done.stdout == "", done.stderr
        self.log = done.stderr
        return self.results()

    def error(self, *flags, **options):
        done = self.attempt(*flags, **options)
        last = done.stderr.splitlines()[-1]
        assert done.returncode > 0 and re.fullmatch("strait: .+; .+", last), done.stderr
        return last

    def refusal(self, *flags):
        """The message of a run that must leave the output as it is."""
        before = self.output.read_bytes()
        message = self.error(*flags)
        assert self.output.read_bytes() == before
        return message

    def lines(self):
        return self.output.read_bytes().splitlines(keepends=True) if self.output.exists() else []

    def results(self):
        return [json.loads(line) for line in self.lines()]

    @contextmanager
    def running(self, *flags, until_lines):
        with subprocess.Popen(self.command(*flags), stderr=subprocess.PIPE, text=True) as process:
            try:
                wait_for(lambda: len(self.lines()) >= until_lines or process.poll() is not None)
                process.send_signal(signal.SIGSTOP)
                assert process.poll() is None, "the run has ended too soon"
                yield process
            finally:
                process.kill()


@pytest.fixture
def batch(bin_dir, hybrid_model, tmp_path):
    return Batch(bin_dir, hybrid_model, tmp_path)


def without_stamps(value):
    if isinstance(value, list):
        return [without_stamps(item) for item in value]
    if not isinstance(value, dict):
        return value
    stamps = re.compile("id|created.*|completed_at|cache.*|input_tokens|max_model_len")
    return {key: without_stamps(item) for key, item in value.items() if not stamps.fullmatch(key)}


def test_results_are_the_servers_in_the_inputs_order(batch, hybrid_server):
    choice = {"choice": ["yes", "no"]}
    lines = [
        request("long", max_tokens=60, n=2),
        request("chat", CHAT, messages=HELLO, model="hybrid"),
        request("grammar", structured_outputs=choice, ignore_eos=False),
        request("responses", "/v1/responses", input="Hi", max_output_tokens=16, max_tokens=None),
        request("messages", "/v1/messages", messages=HELLO),
        request("tokens", "/tokenize", prompt="Hi", max_tokens=None, temperature=None),
        request(7),
    ]
    batch.write(lines)
    results = batch.run()
    assert len({result["id"] for result in results}) == len(lines)
    for line, result in zip(map(json.loads, lines), results, strict=True):
        assert (result["custom_id"], result["error"]) == (line["custom_id"], None)
        assert result["response"]["status_code"] == 200
        served = hybrid_server.post(line["url"], line["body"]).json()
        assert without_stamps(result["response"]["body"]) == without_stamps(served)
    assert "7 succeeded and 0 failed" in batch.log
    assert sorted(os.listdir(batch.input.parent)) == ["in.jsonl", "out.jsonl"]


def test_a_bad_line_gets_its_own_error(batch):
    cases = [
        ('{"custom_id": "cut', None, 400, "the line stops being UTF-8 JSON"),
        ("[1]", None, 400, "the line is a JSON array"),
        ('{"url": "/v1/completions"}', None, 400, "custom_id is missing"),
        (request(["list"]), None, 400, "custom_id is a list"),
        (request("good"), "good", 400, "custom_id is that of another line"),
        (request("get").replace("POST", "GET"), "get", 400, "method is"),
        (request("url", "/v1/embeddings"), "url", 400, 'url is "/v1/embeddings"'),
        (request("ping", "/ping"), "ping", 400, 'url is "/ping"'),
        ('{"custom_id": "bare", "url": "/v1/completions"}', "bare", 400, "body is missing"),
        (request("hot", temperature=-1), "hot", 400, "temperature is -1"),
        (request("other", model="gpt-4o"), "other", 404, '"gpt-4o" does not exist'),
        (request("long", prompt="x" * 5000), "long", 400, "4096"),
        (request("huge", prompt="x" * 600_000), None, 413, "--max-body-size"),
        ("[" * 200, None, 400, "128 levels"),
    ]
    batch.write([request("good"), "", *(case[0] for case in cases), request("last", stream=True)])
    first, *failures, last = batch.run("--max-body-size=10k")
    assert [name for name, _ in texts([first, last])] == ["good", "last"]
    for line, (result, (_, name, status, cause)) in enumerate(zip(failures, cases, strict=True), 3):
        assert (result["custom_id"], result["response"]["status_code"]) == (name, status)
        assert result["error"]["line"] == line and cause in result["error"]["message"]
        assert result["response"]["body"]["error"]["message"] == result["error"]["message"]
    assert "2 succeeded and 14 failed" in batch.log and "is on line 3:" in batch.log

    before = batch.lines()
    batch.run("--max-body-size=10k")
    assert batch.lines() == before


def test_a_line_may_be_as_long_as_the_limit(batch):
    batch.write([request("a"), request("bb", prompt="Grüß 👋 a")])
    results = batch.run("--max-body-size", len(request("a").encode()))
    assert [result["response"]["status_code"] for result in results] == [200, 413]


def test_failed_requests_run_again(batch):
    batch.write([request("a", model="gpt-4o"), request("b", model="gpt-4o", top_p=2)])
    assert "every request failed" in batch.error()
    assert [bool(r["error"]) for r in batch.run("--served-model-name=gpt-4o")] == [False, True]
    kept = batch.lines()[0]
    batch.write([request("a", model="gpt-4o"), request("b")])
    assert [r["error"] for r in batch.run()] == [None, None] and batch.lines()[0] == kept


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_files_saved_on_windows(batch, encoding):
    # The reader's blocks end inside characters of these.
    lines = [request(f"{i}", user="👋é" * 50_000) for i in range(4)]
    batch.write(lines)
    clean = texts(batch.run())
    batch.input.write_bytes(("\ufeff" + "\r\n\r\n".join(lines)).encode(encoding))
    batch.run()
    assert "resuming: 4 of 4" in batch.log and "model:" not in batch.log
    batch.output.unlink()
    assert texts(batch.run()) == clean


@pytest.mark.parametrize(("encoding", "sign"), [("cp1252", "é"), ("utf-16", "\ud83d")])
def test_text_in_no_unicode_encoding_fails_only_its_line(batch, encoding, sign):
    lines = [request(name, prompt=text) for name, text in zip("abc", ["x", sign, "y"], strict=True)]
    batch.input.write_bytes("\n".join(lines).encode(encoding, "surrogatepass"))
    assert [bool(result["error"]) for result in batch.run()] == [False, True, False]


@pytest.mark.parametrize(
    "content",
    [b"", b"id,prompt\n1,Hi\n", b'{\n "custom_id": "a"\n}\n', request("a").encode("utf-16-le")],
)
def test_a_file_of_another_kind_is_refused_at_once(batch, content):
    batch.input.write_bytes(content)
    assert "one whole request a line" in batch.error() and not batch.output.exists()


def test_lone_carriage_returns_are_named(batch):
    batch.input.write_text("\r".join(requests(2)))
    assert "CR alone" in batch.error()


def test_a_killed_run_resumes_with_nothing_lost_or_doubled(batch):
    flags = ["--seed=5", "--max-num-seqs=4"]
    batch.write(requests(600, temperature=1, max_tokens=120, prompt="Hi"))
    whole = texts(batch.run(*flags))
    assert len({text for _, text in whole}) > 590
    batch.output.unlink()

    seen: set[bytes] = set()
    for _ in range(3):
        with batch.running(*flags, until_lines=len(seen) + 10):
            pass
        lines = {line for line in batch.lines() if line.endswith(b"\n")}
        assert seen < lines and len(lines) < len(whole)
        seen = lines
    assert texts(batch.run(*flags)) == whole and seen < set(batch.lines())
    assert f"resuming: {len(seen)} of 600" in batch.log


@pytest.mark.parametrize(
    ("keep", "tail", "done"),
    [(3, b"", 2), (60, b"", 2), (-2, b"", 2), (-1, b"", 3), (60, bytes(99), 2), (0, bytes(99), 2)],
)
def test_a_torn_last_line_is_written_again(batch, keep, tail, done):
    batch.write(requests(4))
    whole = texts(batch.run())
    lines = batch.lines()
    batch.output.write_bytes(lines[3] + lines[0] + lines[2][:keep] + tail)
    assert texts(batch.run()) == whole and f"resuming: {done} of 4" in batch.log
    assert (batch.lines()[0], batch.lines()[3]) == (lines[0], lines[3])


def test_an_output_that_an_editor_has_saved_resumes(batch):
    batch.write(requests(3))
    batch.run()
    lines = batch.lines()
    batch.output.write_bytes(b"\xef\xbb\xbf" + b"".join(lines).replace(b"\n", b"\r\n"))
    batch.run()
    assert batch.lines() == lines


def test_requests_may_be_added_and_moved_but_not_changed(batch):
    a, b, c = requests(3)
    batch.write([a, b])
    batch.run()
    before = batch.lines()
    batch.write([c, request("r1", prompt="new"), b, a])
    assert [bool(result["error"]) for result in batch.run()] == [False, True, False, False]
    assert batch.lines()[2:] == before[::-1]

    for lines in [[a, request("r1", prompt="new"), c], [a, c]]:
        batch.write(lines)
        assert re.search('line 3 .* "r1", whose request has changed', batch.refusal())
    batch.write([a, b])
    batch.output.write_bytes(before[0] * 2)
    assert "as an earlier line does" in batch.refusal()


@pytest.mark.parametrize("flag", ["--load-format=dummy", "--seed=1", "--chat-template={{ 1 }}"])
def test_another_setup_does_not_resume(batch, flag):
    batch.write(requests(1))
    batch.run()
    assert "another model, or from other flags" in batch.refusal(flag)


@pytest.mark.parametrize(
    "content",
    [b"notes", b"notes\n", bytes(9), b'{"id":"batch_req_1","custom_id":"r0","error":null}'],
)
def test_a_foreign_output_is_left_alone(batch, content):
    batch.write(requests(1))
    batch.output.write_bytes(content)
    assert "is not a result" in batch.refusal()


def test_paths_that_cannot_work(batch, tmp_path):
    assert "No such file" in batch.error()
    batch.write(requests(1))
    assert "No such file" in batch.error("-o", tmp_path / "missing" / "out")
    assert "regular file" in batch.error("-o", tmp_path)
    assert "regular file" in batch.error("-i", "-")
    assert "not a URL" in batch.error("-o", "http://127.0.0.1:1/out")
    batch.output.symlink_to(batch.input)
    assert "is the input too" in batch.refusal()


def test_sorting_keeps_a_link_and_permissions(batch, tmp_path):
    target = tmp_path / "private"
    target.touch(mode=0o600)
    batch.output.symlink_to(target)
    batch.write([request("slow", max_tokens=200), request("quick")])
    assert [name for name, _ in texts(batch.run())] == ["slow", "quick"]
    assert batch.output.is_symlink() and target.stat().st_mode & 0o777 == 0o600


def test_one_run_at_a_time_and_an_input_that_changes_under_it(batch):
    lines = requests(900, max_tokens=80, user="x" * 3000)
    batch.write(lines)
    with batch.running("--max-num-seqs=2", until_lines=1) as process:
        assert "another run is writing" in batch.refusal()
        batch.write(lines[:850] + lines[851:])
        process.send_signal(signal.SIGCONT)
        assert "has changed during the run" in process.communicate()[1]
    assert [name for name, _ in texts(batch.run())] == [f"r{i}" for i in range(900) if i != 850]


def test_a_full_disk_leaves_whole_lines(batch):
    batch.write(requests(40))
    message = batch.error(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5000,) * 2))
    assert "cannot write" in message and "resumes" in message
    written = batch.lines()
    assert len(batch.results()) >= 5
    assert len(batch.run()) == 40 and set(written) < set(batch.lines())


def test_a_nan_fails_its_request_and_a_fault_ends_the_run(batch, bin_dir, tmp_path):
    script = tmp_path / "script"
    batch.write([request(name) for name in "abc"])
    batch.program = bin_dir / "scripted_serve"
    env = os.environ | {"SCRIPT_FILE": str(script)}
    script.write_text(f"1\n65 {NAN_LOGPROB}\n66 66")
    assert sorted(r["response"]["status_code"] for r in batch.run(env=env)) == [200, 200, 500]
    script.write_text(f"1\n65 {DEVICE_FAILURE}")
    assert "the device has failed" in batch.error(env=env)
    assert [result["error"] for result in batch.results()] == [None] * 2
    assert [result["error"] for result in batch.run()] == [None] * 3


def test_a_short_queue_makes_requests_wait(batch):
    batch.write(requests(12, n=3))
    assert [r["error"] for r in batch.run("--max-num-queued-reqs=2")] == [None] * 12


def test_vllms_launch_line(batch):
    batch.write(requests(2, odd=1))
    flags = ["--enable-metrics", "--port=9", "--response-role=assistant", "--enforce-eager"]
    command = batch.command(*flags, "--output_file", batch.output, "-tp", "1")
    command[1] = "run-batch"
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert log.count("no effect") == 3 and log.count('"odd"') == 1 and len(batch.results()) == 2


def test_a_terminal_shows_a_bar(batch):
    batch.write(requests(50, max_tokens=200))
    screen, device = pty.openpty()
    shown = b""
    with subprocess.Popen(batch.command(), stderr=device), suppress(OSError):
        os.close(device)
        while piece := os.read(screen, 4096):
            shown += piece
    os.close(screen)
    assert re.search(rb"\r\[.{24}\] +\d+ of 50", shown)
    assert re.search(rb"\r\x1b\[K[^\r]*reply tokens", shown) and b"50 succeeded" in shown
