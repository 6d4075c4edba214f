import json
import re
import resource
import socket
from contextlib import ExitStack

import pytest
from raw_http import (
    COMPLETIONS,
    ENDLESS,
    SHORT,
    begin_response,
    connect,
    exchange,
    head,
    post,
    read_response,
    read_to_end,
)
from server_support import parse_events, wait_for


@pytest.fixture(scope="module")
def narrow(start_shared_server):
    """Runs one sequence, so that an endless reply holds up all others."""
    return start_shared_server("--max-num-seqs", 1, "--stream-keep-alive", 0.01)


def reply_tokens(body):
    return json.loads(body)["usage"]["completion_tokens"]


def test_a_connection_serves_request_after_request(hybrid_server):
    with connect(hybrid_server.port) as connection:
        for body in [SHORT, SHORT | {"stream": True}, {"prompt": 5.5}, SHORT]:
            connection.sendall(post(COMPLETIONS + "?beta=true", body))
            status, text = read_response(connection)
            assert status == (400 if body["prompt"] == 5.5 else 200)
        assert reply_tokens(text) == 3


def test_pipelined_requests_are_answered_in_order(hybrid_server):
    last = head("/version", "Connection: close", method="GET")
    text = read_to_end(connect(hybrid_server.port, post(COMPLETIONS, SHORT) + last))
    _, completion, version = text.split(b"HTTP/1.1 200 OK")
    assert b'"choices"' in completion and b'"version"' in version


def test_a_chunked_body_sent_byte_by_byte(hybrid_server):
    data = json.dumps(SHORT).encode()
    chunks = b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in [data[:5], data[5:], b""])
    with connect(hybrid_server.port) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for byte in head(COMPLETIONS, "Transfer-Encoding: chunked") + chunks:
            connection.sendall(bytes([byte]))
        assert reply_tokens(read_response(connection)[1]) == 3


def test_a_client_that_expects_it_is_told_to_continue(hybrid_server):
    data = json.dumps(SHORT).encode()
    request = head(COMPLETIONS, f"Content-Length: {len(data)}", "Expect: 100-continue")
    with connect(hybrid_server.port, request) as connection:
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(data)
        assert reply_tokens(read_response(connection)[1]) == 3


def test_an_http_1_0_stream_has_no_chunks_and_ends_with_the_connection(hybrid_server):
    request = post(COMPLETIONS, SHORT | {"stream": True}, "Connection: keep-alive", version="1.0")
    headers, body = read_to_end(connect(hybrid_server.port, request)).split(b"\r\n\r\n")
    assert b"chunked" not in headers and b"text/event-stream" in headers
    assert body.startswith(b"data: ") and parse_events(body.decode())[-1] == (None, "[DONE]")


def test_head_gives_the_headers_of_get(hybrid_server):
    length = len(hybrid_server.get("/version").content)
    text = read_to_end(connect(hybrid_server.port, head("/version", method="HEAD", version="1.0")))
    assert text.endswith(b"Content-Length: %d\r\n\r\n" % length)


def test_methods_and_paths(hybrid_server):
    options = hybrid_server.http.options(COMPLETIONS)
    assert (options.status_code, options.headers["Allow"]) == (204, "POST, OPTIONS")
    wrong = hybrid_server.get("/v1/messages")
    assert (wrong.status_code, wrong.headers["Allow"]) == (405, "POST, OPTIONS")
    assert wrong.json()["type"] == "error"  # as Anthropic's are
    missing = hybrid_server.post("/v1/embeddings", {})
    assert missing.status_code == 404 and "/v1/embeddings" in missing.json()["error"]["message"]
    assert hybrid_server.get("/v1/models/%68ybrid").json()["id"] == "hybrid"
    assert hybrid_server.get("/v1/models/%ff%").status_code == 404
    assert hybrid_server.get("/ping").status_code == hybrid_server.post("/ping").status_code == 200


@pytest.mark.parametrize(
    ("request_bytes", "expected"),
    [
        (b"\x16\x03\x01\x02\x00 the start of TLS\r\n\r\n", 400),
        (head(COMPLETIONS, "Content-Length: -1"), 400),
        (head(COMPLETIONS, "Content-Length: 2", "Content-Length: 3") + b"{} ", 400),
        (head(COMPLETIONS, "Content-Length: 2", "Transfer-Encoding: chunked") + b"{}", 400),
        (head(COMPLETIONS, "Transfer-Encoding: chunked") + b"xyz\r\n", 400),
        (head(COMPLETIONS, "Transfer-Encoding: gzip") + b"{}", 415),
        (post(COMPLETIONS, SHORT, "Content-Encoding: gzip"), 415),
        (head(COMPLETIONS), 400),
    ],
)
def test_a_malformed_request_gets_an_error_body(hybrid_server, request_bytes, expected):
    status, body = exchange(hybrid_server, request_bytes)
    assert status == expected and json.loads(body)["error"]["message"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (
            b'{"messages": [{"role": "user", "content": "\xff"}]}',
            "byte 43 (syntax error), in messages[0].content",
        ),
        (b'{"messages": [{}, {"content": "\\x"}]}', "in messages[1].content"),
        (b'{"a": 1,}', "after byte 8"),
        (b'{"a": [1e999]}', "a number is too large, in a[0]"),
        (b'{"a": "' + b"x" * 100_000, "incomplete JSON"),
        (b"[]", "array"),
        (b"{} {}", "more follows"),
    ],
    ids=range(7),
)
def test_bad_json_is_refused_with_its_place(hybrid_server, body, words):
    response = hybrid_server.post("/v1/chat/completions", content=body)
    assert response.status_code == 400 and len(response.content) < 400
    assert words in response.json()["error"]["message"]


@pytest.mark.parametrize("others", [0, 40])
def test_the_last_of_equal_keys_counts_after_a_byte_order_mark(hybrid_server, others):
    padding = "".join(f'"key{index}": 0, ' for index in range(others))
    body = '\ufeff{"prompt": "a", ' + padding + '"prompt": "bc"}'
    assert hybrid_server.post("/tokenize", content=body.encode()).json()["tokens"] == [98, 99]


def test_escapes_in_long_strings_and_keys_are_decoded(hybrid_server):
    text = 'a "\u00e9" \\ \n \0 \U0001f600 ' * 2000
    for ascii_only in [True, False]:
        body = json.dumps({text: 0, "prompt": text}, ensure_ascii=ascii_only).encode()
        assert (
            bytes(hybrid_server.post("/tokenize", content=body).json()["tokens"]) == text.encode()
        )


@pytest.mark.parametrize(
    "after", ["", "a", "\n", '"', "\\", "\u00e9", "\ud83d", "\U0001f600"], ids=range(8)
)
def test_half_a_surrogate_pair_becomes_a_replacement_character(hybrid_server, after):
    for text in [f"x\ud83d{after}", f"x\ude00{after}", f"\ud83d{after}" + "y" * 40]:
        tokens = hybrid_server.post("/tokenize", content=json.dumps({"prompt": text})).json()[
            "tokens"
        ]
        assert bytes(tokens).decode() == re.sub("[\ud800-\udfff]", "\ufffd", text)


def test_a_refused_stream_has_a_real_status(hybrid_server):
    response = hybrid_server.post(COMPLETIONS, {"prompt": [10**6], "stream": True})
    assert (response.status_code, response.headers["Content-Type"]) == (400, "application/json")


def test_a_waiting_stream_shows_life_and_then_runs(narrow):
    with narrow.open(COMPLETIONS, ENDLESS):
        narrow.until(lambda now: now["num_requests_running"] == 1)
        waiting = narrow.open(COMPLETIONS, SHORT | {"stream": True})
        response = begin_response(waiting)
        assert response.status == 200 and response.readline().startswith(b":")
    with waiting:
        assert response.read().endswith(b"data: [DONE]\n\n")


@pytest.mark.parametrize("stream", [False, True])
def test_leaving_cancels_a_request_that_runs_or_waits(narrow, stream):
    aborted = narrow.idle()["request_success_total", "abort"]
    body = ENDLESS | {"stream": stream}
    with narrow.open(COMPLETIONS, body):
        with narrow.open(COMPLETIONS, body):
            narrow.until(
                lambda now: now["num_requests_running"] == now["num_requests_waiting"] == 1
            )
        narrow.until(lambda now: now["num_requests_waiting"] == 0)
    assert narrow.idle()["request_success_total", "abort"] == aborted + 2


def test_leaving_at_once_leaves_nothing_running(narrow):
    dropped = narrow.log().count("dropped")
    for _ in range(50):
        narrow.open(COMPLETIONS, ENDLESS).close()
    wait_for(lambda: narrow.log().count("dropped") == dropped + 50, narrow.log)
    assert narrow.post(COMPLETIONS, SHORT).status_code == 200
    assert narrow.idle()["generation_tokens_total"] < ENDLESS["max_tokens"]


def test_a_thousand_streams_under_a_low_limit_on_files(start_server):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limits[1] < 2000:
        pytest.skip("needs a hard limit of 2,000 open files")
    with ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
        server = start_server("--max-num-seqs", 1)
        resource.setrlimit(resource.RLIMIT_NOFILE, (2000, limits[1]))

        with server.open(COMPLETIONS, ENDLESS):
            server.until(lambda now: now["num_requests_running"] == 1)
            body = SHORT | {"stream": True}
            streams = [stack.enter_context(server.open(COMPLETIONS, body)) for _ in range(1000)]
            server.until(lambda now: now["num_requests_waiting"] == 1000)
        assert all(read_response(stream)[1].endswith(b"[DONE]\n\n") for stream in streams)
