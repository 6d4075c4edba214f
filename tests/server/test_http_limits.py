import json
import select
import socket
import time
from contextlib import ExitStack

import pytest
from caps import capped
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
from server_support import PATIENCE, wait_for

BODY_LIMIT = 1024
HEALTH = head("/health", method="GET")


@pytest.fixture(scope="module")
def small(start_shared_server):
    return start_shared_server(
        "--max-body-size", "1K", "--max-num-seqs", 1, "--max-num-queued-reqs", 2
    )


@pytest.fixture(scope="module")
def impatient(start_shared_server):
    server = start_shared_server("--client-timeout", 0.3)
    server.http.headers["Connection"] = "close"  # or its idle connection would time out too
    return server


@pytest.fixture(autouse=True)
def under_caps(request):
    with ExitStack() as stack:
        for name in {"hybrid_server", "small", "impatient"} & set(request.fixturenames):
            stack.enter_context(capped(request.getfixturevalue(name).process))
        yield


def tokenize_with(server, value):
    return server.post("/tokenize", content=f'{{"prompt": "a", "extra": {value}}}')


@pytest.mark.parametrize(
    ("limit", "make", "words"),
    [
        (128, lambda depth: "[" * (depth - 1) + "]" * (depth - 1), "128 levels"),
        (4096, lambda keys: json.dumps(dict.fromkeys(range(keys))), "4096 keys, in extra"),
        (2_000_000, lambda values: "[" + "0," * (values - 4) + "0]", "2000000 JSON values"),
    ],
    ids=["depth", "keys", "values"],
)
def test_limits_on_json(hybrid_server, limit, make, words):
    assert tokenize_with(hybrid_server, make(limit)).status_code == 200
    response = tokenize_with(hybrid_server, make(limit + 1))
    assert response.status_code == 400 and words in response.json()["error"]["message"]


def test_an_oversized_request_leaves_others_running(hybrid_server):
    with hybrid_server.open(COMPLETIONS, ENDLESS):
        hybrid_server.until(lambda now: now["num_requests_running"] == 1)
        for change in [{"n": 10**9}, {"prompt": [2**31]}, {"prompt": [-1]}, {"logprobs": 10**6}]:
            assert hybrid_server.post(COMPLETIONS, SHORT | change).status_code == 400
        assert hybrid_server.post(COMPLETIONS, content=b'{"a":' * 10**6).status_code == 400
        for length in [(32 << 20) + 1, 2**63]:
            assert exchange(hybrid_server, head(COMPLETIONS, f"Content-Length: {length}"))[0] == 413
        assert hybrid_server.metrics()["num_requests_running"] == 1
    hybrid_server.idle()


def test_the_limit_on_headers(hybrid_server):
    def status(size):
        return exchange(hybrid_server, head("/health", "Cookie: " + "x" * size, method="GET"))[0]

    room = (32 << 10) - len(head("/health", "Cookie: ", method="GET"))
    assert [status(room), status(room + 1), status(10**6)] == [200, 431, 431]
    assert exchange(hybrid_server, head("/health", *["a: b"] * 10**4, method="GET"))[0] == 431
    assert exchange(hybrid_server, b"GET /" + b"x" * 10**5)[0] == 431


@pytest.mark.parametrize(
    "ending", [b"1;" + b"x" * 10**5, b"0\r\n" + b"a: b\r\n" * 10**5], ids=["extension", "trailers"]
)
def test_chunk_extensions_and_trailers_are_limited_too(hybrid_server, ending):
    assert exchange(hybrid_server, head(COMPLETIONS, "Transfer-Encoding: chunked") + ending)[0] in (
        400,
        431,
    )


@pytest.mark.parametrize("chunked", [False, True])
def test_the_limit_on_a_body(small, chunked):
    def send(size):
        body = json.dumps(SHORT).encode().ljust(size)
        return small.post(COMPLETIONS, content=iter([body]) if chunked else body)

    assert send(BODY_LIMIT).status_code == 200
    # The client sends all of the last before it reads, and still gets the response.
    for size in [BODY_LIMIT + 1, 20 << 20]:
        response = send(size)
        assert response.status_code == 413 and "--max-body-size" in response.text


def test_the_default_limit_on_a_body(hybrid_server):
    def status(size):
        return hybrid_server.post("/tokenize", content=b'{"prompt": "a"}'.ljust(size)).status_code

    assert [status(32 << 20), status((32 << 20) + 1)] == [200, 413]


def test_a_client_that_asks_first_is_spared_sending_a_large_body(small):
    request = head(COMPLETIONS, "Content-Length: 2000", "Expect: 100-continue")
    assert read_to_end(connect(small.port, request)).startswith(b"HTTP/1.1 413")


def test_the_limit_on_all_bodies(small):
    body = b'{"prompt": "a"}'.ljust(BODY_LIMIT)
    unfinished = head("/tokenize", f"Content-Length: {BODY_LIMIT}") + body[:-1]
    with ExitStack() as stack:
        held = [stack.enter_context(connect(small.port, unfinished)) for _ in range(9)]
        [refused] = select.select(held, [], [], PATIENCE)[0]
        assert read_response(refused)[0] == 429
        held.remove(refused)
        for connection in held:
            connection.sendall(body[-1:])
            assert read_response(connection)[0] == 200


def test_the_limit_on_the_queue(small):
    with ExitStack() as stack:
        with small.open(COMPLETIONS, ENDLESS):
            small.until(lambda now: now["num_requests_running"] == 1)
            waiting = [stack.enter_context(small.open(COMPLETIONS, SHORT)) for _ in range(2)]
            small.until(lambda now: now["num_requests_waiting"] == 2)
            response = small.post(COMPLETIONS, SHORT | {"stream": True})
            assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
        assert [read_response(connection)[0] for connection in waiting] == [200, 200]


def test_the_limit_on_connections(start_server):
    server = start_server("--max-connections", 3)  # the fixture's client has one
    request = post(COMPLETIONS, SHORT)
    with connect(server.port), connect(server.port, request) as third:
        assert read_response(third)[0] == 200
        with connect(server.port, request) as fourth:
            response = begin_response(fourth)
            assert (response.status, response.headers["Retry-After"]) == (429, "1")
        assert exchange(server, HEALTH)[0] == 200
    wait_for(lambda: exchange(server, request)[0] == 200)


def test_past_the_surplus_connections_wait(start_server):
    server = start_server("--max-connections", 1)  # which the fixture's client has
    with capped(server.process), ExitStack() as stack:
        surplus = [stack.enter_context(connect(server.port)) for _ in range(64)]
        waiting = connect(server.port, HEALTH)
        assert not select.select([waiting], [], [], 0.25)[0]
        surplus[-1].sendall(post(COMPLETIONS, SHORT))
        assert read_response(surplus[-1])[0] == 429
    with waiting:
        assert read_response(waiting)[0] == 200


def test_a_slow_body_that_keeps_the_rate_may_outlast_the_timeout(start_server):
    server = start_server("--client-timeout", 2)
    body = json.dumps(SHORT).encode().ljust(12 << 10)
    start = head(COMPLETIONS, f"Content-Length: {len(body)}")
    with capped(server.process), connect(server.port, start) as connection:
        for at in range(0, len(body), 1024):
            time.sleep(0.23)
            connection.sendall(body[at : at + 1024])
        assert read_response(connection)[0] == 200


def test_clients_that_stop_sending_are_timed_out(impatient):
    silent, idle, in_head, in_body = (
        connect(impatient.port, data)
        for data in [b"", HEALTH, HEALTH[:-4], post(COMPLETIONS, SHORT)[:-1]]
    )
    assert read_to_end(silent) == b""
    assert read_to_end(idle).count(b"HTTP/1.1") == 1
    assert read_to_end(in_head).startswith(b"HTTP/1.1 408")
    assert read_to_end(in_body).startswith(b"HTTP/1.1 408")


def test_a_trickle_is_timed_out(impatient):
    with connect(impatient.port, head(COMPLETIONS, "Content-Length: 1000000")) as connection:
        while not select.select([connection], [], [], 0.05)[0]:
            connection.sendall(b" ")
        assert read_response(connection)[0] == 408


def test_a_client_that_never_reads_is_dropped(impatient):
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect(("127.0.0.1", impatient.port))
        connection.sendall(post(COMPLETIONS, ENDLESS | {"stream": True, "logprobs": 20}))
        impatient.until(lambda now: now["request_success_total", "abort"] == 1)
        impatient.idle()
