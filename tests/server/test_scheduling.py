"""Requests beside each other: batches, priorities, drops and preemptions change no reply."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from served_hybrid import CONTEXT

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"

# It holds its place for far longer than any test takes.
ENDLESS = {"prompt": "Go on", "ignore_eos": True, "max_tokens": CONTEXT}


def random_ids(count, seed):
    return random.Random(seed).choices(range(256), k=count)


def seeded(seed, prompt=None, max_tokens=64, **fields):
    prompt = prompt or random_ids(100 + 7 * seed, seed)
    common = {"ignore_eos": True, "return_token_ids": True}
    return {"prompt": prompt, "seed": seed, "max_tokens": max_tokens} | common | fields


def tokens(server, body):
    return server.complete(**body).choices[0].token_ids


def await_load(server, running, waiting=0):
    return server.until(
        lambda now: (now["num_requests_running"], now["num_requests_waiting"]) == (running, waiting)
    )


def assert_nothing_held(server):
    assert server.idle()["kv_cache_usage_perc"] == 0


def read_until(connection, text):
    seen = b""
    while text not in seen:
        data = connection.recv(4096)
        assert data, seen
        seen += data
    return seen


@pytest.fixture(scope="module")
def cold(start_shared_server):
    return start_shared_server("--no-enable-prefix-caching", "--max-num-seqs", 1)


@pytest.fixture(scope="module")
def one_seat_server(start_shared_server):
    return start_shared_server("--max-num-seqs", 1, "--max-saved-states", 256)


@pytest.fixture
def one_seat(one_seat_server):
    yield one_seat_server
    assert_nothing_held(one_seat_server)


@pytest.fixture
def threads():
    with ThreadPoolExecutor(32) as pool:
        yield pool


def test_a_seeded_reply_is_the_same_alone_cached_and_in_a_crowd(hybrid_server, cold, threads):
    body = seeded(1, random_ids(700, 1), cache_salt="crowd")
    alone = tokens(cold, body)
    assert tokens(cold, body | {"seed": 2}) != alone
    assert tokens(hybrid_server, body) == alone

    with ExitStack() as crowd:
        for seed in range(24):
            other = ENDLESS | {"prompt": random_ids(50 + seed, seed), "priority": 1}
            crowd.enter_context(hybrid_server.open(COMPLETIONS, other))
        hybrid_server.until(
            lambda now: now["num_requests_running"] + now["num_requests_waiting"] == 24
        )
        cached = hybrid_server.complete(**body)
        assert cached.usage.prompt_tokens_details.cached_tokens > 0
        assert cached.choices[0].token_ids == alone
        assert tokens(hybrid_server, body | {"cache_salt": "uncached in a crowd"}) == alone
    assert_nothing_held(hybrid_server)


def test_a_slot_keeps_nothing_of_the_request_before(one_seat, start_server):
    second = seeded(3, [5], logprobs=1, repetition_penalty=1.5, presence_penalty=1)
    fresh = start_server().complete(**second).choices[0]
    one_seat.complete(**seeded(4, logit_bias={"7": 5}, frequency_penalty=1, max_tokens=200))
    reused = one_seat.complete(**second).choices[0]
    assert reused.token_ids == fresh.token_ids
    assert reused.logprobs.token_logprobs == fresh.logprobs.token_logprobs


@pytest.mark.parametrize("stream", [False, True])
class TestDropping:
    def test_while_queued(self, one_seat, stream):
        with one_seat.open(COMPLETIONS, ENDLESS):
            before = await_load(one_seat, 1)
            with one_seat.open(COMPLETIONS, ENDLESS | {"stream": stream, "n": 3}):
                await_load(one_seat, 1, waiting=3)
            await_load(one_seat, 1)
        assert one_seat.idle()["prompt_tokens_total"] == before["prompt_tokens_total"]

    def test_in_prefill_keeps_what_was_computed(self, one_seat, stream):
        body = {"prompt": random_ids(CONTEXT - 1, stream), "stream": stream}
        before = one_seat.metrics()
        for _ in ["first try", "retry"]:
            with one_seat.open(COMPLETIONS, body):
                await_load(one_seat, 1)
            after = one_seat.idle()
        assert after["generation_tokens_total"] == before["generation_tokens_total"]
        assert after["prefix_cache_hits_total"] > before["prefix_cache_hits_total"]

    def test_in_decode_keeps_the_prompt(self, one_seat, stream):
        messages = [{"role": "user", "content": f"{stream} " * 200}]
        before = one_seat.metrics()["generation_tokens_total"]
        with one_seat.open(CHAT, {"messages": messages, "ignore_eos": True, "stream": stream}):
            one_seat.until(lambda now: now["generation_tokens_total"] > before)
        assert one_seat.idle()["generation_tokens_total"] - before < CONTEXT / 2
        usage = one_seat.chat(messages, max_tokens=1).usage
        assert usage.prompt_tokens_details.cached_tokens >= usage.prompt_tokens - 2


def test_a_stream_flows_beside_a_long_prefill_whose_client_is_kept_alive(start_server):
    server = start_server("--stream-keep-alive", 0.05)
    with server.complete(**ENDLESS, stream=True) as stream:
        next(stream)
        with server.open(COMPLETIONS, {"prompt": "long " * 20_000, "stream": True}) as waiting:
            before = await_load(server, 2)["generation_tokens_total"]
            assert b"data:" not in read_until(waiting, b"\n: ")
            after = server.until(lambda now: now["generation_tokens_total"] > before + 20)
            assert after["time_to_first_token_seconds_count"] == 1
    assert_nothing_held(server)


def test_the_more_urgent_start_first_and_equals_in_order(start_server, threads):
    server = start_server("--max-num-seqs", 1, scripted=True)
    replies = []
    with server.open(COMPLETIONS, ENDLESS | {"priority": -9}) as holder:
        server.until(lambda now: now["generation_tokens_total"] > 0)
        for priority in [5, 0, -3, 0]:
            replies.append(threads.submit(server.complete, "Which?", priority=priority))
            await_load(server, 1, waiting=len(replies))
        with server.script("1", "2", "3", "4"):
            holder.close()
            assert [reply.result().choices[0].text for reply in replies] == ["4", "2", "1", "3"]


def test_an_urgent_request_preempts_and_the_other_goes_on_unchanged(one_seat, cold):
    body = seeded(5, max_tokens=CONTEXT)
    before = one_seat.metrics()
    with one_seat.complete(**body, stream=True) as stream:
        seen = next(stream).choices[0].token_ids
        assert tokens(one_seat, seeded(6, priority=-1)) == tokens(cold, seeded(6))
        after = one_seat.metrics()
        while len(seen) < after["generation_tokens_total"] - before["generation_tokens_total"] + 50:
            seen += next(stream).choices[0].token_ids
    assert after["num_preemptions_total"] == before["num_preemptions_total"] + 1
    assert seen == tokens(cold, body | {"max_tokens": len(seen)})


def test_a_full_queue_refuses_and_recovers(start_server):
    server = start_server("--max-num-seqs", 1, "--max-num-queued-reqs", 2)
    with server.open(COMPLETIONS, ENDLESS | {"n": 3}):
        await_load(server, 1, waiting=2)
        assert server.post(COMPLETIONS, {"prompt": "a"}).status_code == 429
    server.idle()
    assert server.post(COMPLETIONS, {"prompt": "a"}).status_code == 200


def test_a_random_schedule_gives_each_request_what_it_gets_alone(start_server, cold, threads):
    small = ["--max-num-seqs", 3, "--max-saved-states", 4, "--prefix-cache-gib", 0.0002]
    server = start_server(*small, "--max-num-batched-tokens", 48)
    chance = random.Random(0)
    known = [random_ids(200, seed) for seed in range(3)]
    extras: list[dict] = [{}, {"top_k": 5}, {"frequency_penalty": 0.5}, {"min_tokens": 1}]

    def next_body():
        start = chance.choice(known[-12:])
        start = start[: chance.choice([len(start), chance.randrange(len(start))])][:1000]
        seed = chance.randrange(1 << 30)
        prompt = start + random_ids(chance.randint(1, 150), seed)
        fields = chance.choice(extras)
        return seeded(seed, prompt, chance.randint(1, 300), priority=chance.randint(0, 3), **fields)

    # Timing decides which requests meet, so it goes on until some have been preempted.
    waves = 0
    while waves < 6 or server.metrics()["num_preemptions_total"] < 5:
        waves += 1
        assert waves < 200
        replies, intruders = [], []
        for _ in range(16):
            body, action = next_body(), chance.random()
            if action < 0.3:
                changes = {"priority": chance.randint(-2, 3), "stream": chance.random() < 0.5}
                intruders.append(server.open(COMPLETIONS, body | changes | {"max_tokens": CONTEXT}))
            else:
                replies.append((body, threads.submit(tokens, server, body)))
            if action > 0.8 and intruders:
                server.metrics()  # a round trip, in which the requests so far arrive
                intruders.pop(0).close()
        for intruder in intruders:
            intruder.close()
        for body, reply in replies:
            assert reply.result() == tokens(cold, body)
            known.append(body["prompt"] + reply.result())

    assert_nothing_held(server)
    assert server.metrics()["prefix_cache_hits_total"] > 0
