import re
import socket
import subprocess
from pathlib import Path

import pytest
from raw_http import (
    COMPLETIONS,
    SHORT,
    connect,
    exchange,
    failed_start,
    head,
    read_response,
)

KEYS = ["first-secret", "second-secret"]
BEARER = {"Authorization": f"Bearer {KEYS[0]}"}
PAGE = "https://chat.example"
ROUTES = [
    *[("GET", path) for path in ["/v1/models", "/v1/models/x", "/metrics", "/version", "/ping"]],
    *[("POST", f"/v1/{path}") for path in ["chat/completions", "completions", "responses"]],
    *[("POST", path) for path in ["/v1/messages", "/v1/messages/count_tokens"]],
    *[("POST", path) for path in ["/tokenize", "/detokenize", "/ping", "/invocations"]],
    *[("GET", path) for path in ["/", "/health/", "//health", "/health/../metrics", "/%68ealth"]],
    ("GET", "/metrics?/health"),
    ("HEAD", "/metrics"),
    ("OPTIONS", COMPLETIONS),
]


@pytest.fixture(scope="module")
def guarded(start_shared_server):
    return start_shared_server(
        *["--api-key", *KEYS, "--allowed-origins", f'["{PAGE}"]', "--allow-credentials"],
        *["--allowed-hosts", "proxy.example"],
        env={"VLLM_API_KEY": "overruled"},
    )


def test_default_exposure_is_the_loopback_alone(hybrid_server):
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    listening = [row[1] for row in rows if row[3] == "0A"]
    port = f":{hybrid_server.port:04X}"
    assert [address for address in listening if address.endswith(port)] == ["0100007F" + port]
    assert "warning" not in hybrid_server.log()


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:1", "127.0.0.1:80", "[::1]:8000"])
def test_a_local_host_is_served(hybrid_server, host):
    assert hybrid_server.get("/version", headers={"Host": host}).status_code == 200


@pytest.mark.parametrize(
    "host", ["evil.example", "localhost.evil.example", "127.0.0.1.evil.example:80", "192.0.2.1"]
)
def test_a_foreign_host_is_refused(hybrid_server, host):
    response = hybrid_server.post(COMPLETIONS, SHORT, headers={"Host": host})
    assert response.status_code == 403 and "--allowed-hosts" in response.text


@pytest.mark.parametrize("origin", [PAGE, "null", "http://localhost:3000", "http://127.0.0.1"])
def test_a_foreign_origin_is_refused(hybrid_server, origin):
    asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    for response in [
        hybrid_server.post(COMPLETIONS, SHORT, headers={"Origin": origin}),
        hybrid_server.http.options(COMPLETIONS, headers=asking),
    ]:
        assert response.status_code == 403 and "--allowed-origins" in response.text
        assert "Access-Control-Allow-Origin" not in response.headers


def test_the_servers_own_origin_is_served(hybrid_server):
    assert hybrid_server.get("/version", headers={"Origin": hybrid_server.url}).status_code == 200


def test_an_allowed_host_is_served(guarded):
    assert guarded.get("/health", headers={"Host": "Proxy.example:443"}).status_code == 200
    assert guarded.get("/health", headers={"Host": "other.example"}).status_code == 403


def test_an_allowed_origin_can_read_replies_streams_and_errors(guarded):
    origin = {"Origin": PAGE}
    asking = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "x-api-key",
    }
    preflight = guarded.http.options(COMPLETIONS, headers=origin | asking)
    assert preflight.headers["Access-Control-Allow-Headers"] == "x-api-key"
    assert "POST" in preflight.headers["Access-Control-Allow-Methods"]
    for response, status in [
        (preflight, 204),
        (guarded.post(COMPLETIONS, SHORT, headers=origin | BEARER), 200),
        (guarded.post(COMPLETIONS, SHORT | {"stream": True}, headers=origin | BEARER), 200),
        (guarded.post(COMPLETIONS, SHORT, headers=origin), 401),
    ]:
        assert response.status_code == status
        assert response.headers["Access-Control-Allow-Origin"] == PAGE
        assert response.headers["Access-Control-Allow-Credentials"] == "true"
    assert guarded.get("/health", headers={"Origin": PAGE + ".evil.example"}).status_code == 403


def test_an_exposed_server_warns_and_still_refuses_pages(start_server):
    server = start_server("--host", "0.0.0.0")
    assert re.search("warning: .*--api-key", server.log())
    named = {"Host": "gpu-box.example"}
    assert server.get("/version", headers=named).status_code == 200
    rebound = named | {"Origin": "http://gpu-box.example"}
    assert server.get("/version", headers=rebound).status_code == 403
    for address in ["192.0.2.1:8000", "[2001:db8::1]:8000"]:  # which no page can rebind
        for origin, status in [(f"http://{address}", 200), ("http://192.0.2.2:8000", 403)]:
            own = {"Host": address, "Origin": origin}
            assert server.get("/version", headers=own).status_code == status


def test_with_a_key_the_own_page_may_have_any_name(start_server):
    server = start_server("--allowed-hosts", "*", "--api-key", KEYS[0])
    own = {"Host": "gpu-box.example", "Origin": "https://gpu-box.example"}
    assert server.get("/version", headers=own).status_code == 401
    assert server.get("/version", headers=own | BEARER).status_code == 200
    assert server.get("/version", headers=own | BEARER | {"Origin": PAGE}).status_code == 403


def test_ipv6(bin_dir, hybrid_model):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("needs an IPv6 loopback address")
    command = [bin_dir / "strait", "serve", hybrid_model, "--host=::1", "--port=0", "--threads=1"]
    with subprocess.Popen([*command, "--device=cpu"], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            ready = next(line for line in process.stderr if "ready on http://[::1]:" in line)
            port = int(ready.rpartition(":")[2])
            with connect(port, head("/health", method="GET"), host="::1") as connection:
                assert read_response(connection)[0] == 200
        finally:
            process.kill()


def test_open_routes_are_health_alone(guarded):
    assert guarded.get("/health").status_code == 200
    for method, path in ROUTES:
        with connect(guarded.port, head(path, method=method)) as connection:
            assert connection.recv(12) == b"HTTP/1.1 401", (method, path)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (BEARER, 200),
        ({"Authorization": f"bearer  {KEYS[1]}"}, 200),
        ({"x-api-key": KEYS[1]}, 200),
        ({"x-api-key": "placeholder"} | BEARER, 200),
        ({"Authorization": KEYS[0]}, 401),
        ({"Authorization": "Bearer"}, 401),
        ({"x-api-key": KEYS[0][:-1]}, 401),
        ({"x-api-key": KEYS[0] + "x"}, 401),
        ({"x-api-key": "overruled"}, 401),
        ({"x-api-key": ""}, 401),
    ],
)
def test_keys(guarded, headers, status):
    assert guarded.post(COMPLETIONS, SHORT, headers=headers).status_code == status


def test_the_key_is_checked_before_the_body_comes(guarded):
    status, body = exchange(guarded, head("/v1/messages", "Content-Length: 999999999"))
    assert status == 401 and b"authentication_error" in body


def test_the_key_may_come_from_the_environment(start_server):
    server = start_server(env={"VLLM_API_KEY": KEYS[0]})
    assert server.get("/version").status_code == 401
    assert server.get("/version", headers=BEARER).status_code == 200


@pytest.mark.parametrize(
    ("words", "env", "cause"),
    [
        (["--api-key", ""], {}, "--api-key is empty"),
        (["--api-key="], {}, "--api-key is empty"),
        (["--api-key", "--enforce-eager"], {}, "--api-key needs a value"),
        ([], {"VLLM_API_KEY": ""}, "VLLM_API_KEY is empty"),
        (["--api-key", "secret\r"], {}, "line end"),
        (["--apikey", "secret"], {}, "--apikey is not a flag"),
        (["--api-key=one", "secret"], {}, "stray word"),
    ],
)
def test_a_key_that_cannot_work_stops_the_start(bin_dir, hybrid_model, words, env, cause):
    code, message = failed_start(bin_dir, hybrid_model, *words, env=env)
    assert code == 2 and cause in message and "secret" not in message


def test_the_log_holds_no_key_and_no_raw_text(guarded):
    guarded.post(COMPLETIONS + f"?key={KEYS[1]}", SHORT | {"prompt": "private"}, headers=BEARER)
    guarded.post(COMPLETIONS, content=b'{"private": ?}', headers=BEARER)
    guarded.post(COMPLETIONS, SHORT | {"odd\nforged\x1b[2J": 1}, headers=BEARER)
    exchange(guarded, head("/\x9b2J", method="GET"))
    guarded.get(f"/{KEYS[0]}/v1/models")
    guarded.get("/health")
    log = guarded.log()
    assert not re.search("secret|private|\x1b|\x9b", log)
    assert all(re.match(r"\d{4}-\d\d-\d\d ", line) for line in log.splitlines())
