"""How replies are sampled and ended, whichever API asks for them."""

import json
import shutil

import pytest
from served_hybrid import VOCABULARY
from server_support import DEVICE_FAILURE, NAN_LOGPROB

COMPLETIONS = "/v1/completions"
PRESET = {"temperature": 0.5, "top_k": 4, "repetition_penalty": 1.25, "max_new_tokens": 40}
NEUTRAL = {"temperature": 1, "top_k": 0, "repetition_penalty": 1}


def sample(server, **fields):
    fields = {"seed": 1, "max_tokens": 40, "ignore_eos": True, "return_token_ids": True} | fields
    return server.chat("Hello", **fields).choices[0].token_ids


@pytest.fixture
def preset_model(hybrid_model, tmp_path):
    folder = shutil.copytree(hybrid_model, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(PRESET))
    return folder


def test_without_a_preset_the_temperature_is_1(hybrid_server):
    assert sample(hybrid_server) == sample(hybrid_server, **NEUTRAL)
    assert sample(hybrid_server) != sample(hybrid_server, temperature=0)


def test_the_models_preset_is_shown_and_gives_way(start_server, hybrid_server, preset_model):
    server = start_server("--dtype", "float32", model=preset_model)
    assert "temperature 0.5, repetition_penalty 1.25, top_k 4, max_new_tokens 40" in server.log()
    preset = sample(hybrid_server, temperature=0.5, top_k=4, repetition_penalty=1.25)
    assert sample(server, max_tokens=None) == preset
    assert sample(server, **NEUTRAL) == sample(hybrid_server) != preset
    greedy = NEUTRAL | {"temperature": 0}
    assert sample(server, **greedy, seed=2) == sample(hybrid_server, **greedy)
    assert len(sample(server, max_tokens=50)) == 50


def test_flags_replace_the_preset(start_server, hybrid_server, preset_model):
    plain = start_server("--dtype", "float32", "--generation-config", "vllm", model=preset_model)
    assert sample(plain) == sample(hybrid_server)
    overrides = json.dumps({"top_k": 2, "repetition_penalty": None})
    server = start_server(
        "--generation-config", preset_model, "--override-generation-config", overrides
    )
    assert sample(server) == sample(hybrid_server, temperature=0.5, top_k=2)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ('{"temperature": "hot"}', "give a number"),
        ('{"top_p": 2}', "out of range"),
        ('{"temprature": 1}', "temprature"),
        ("[1]", "JSON object"),
    ],
)
def test_bad_overrides_stop_the_start(start_server, overrides, cause):
    with pytest.raises(AssertionError, match=cause):
        start_server("--override-generation-config", overrides)


def test_a_servers_seed_repeats_its_replies(start_server):
    first, second = (start_server("--seed", 7) for _ in range(2))
    replies = [sample(first, seed=None) for _ in range(2)]
    assert replies[0] != replies[1]
    assert [sample(second, seed=None) for _ in range(2)] == replies


def test_the_choices_of_a_seeded_request_differ_and_repeat(hybrid_server):
    def texts(prompt, n):
        response = hybrid_server.complete(prompt, n=n, seed=3, ignore_eos=True)
        return [choice.text for choice in response.choices]

    three = texts("a", 3)
    assert len(set(three)) == 3
    assert texts(["b", "a"], 2)[2:] == three[:2]


def test_a_large_max_tokens_is_cut_to_the_room_left(start_server):
    server = start_server("--max-model-len", 256)
    response = server.complete("a" * 200, max_tokens=32000, ignore_eos=True)
    assert (response.usage.total_tokens, response.choices[0].finish_reason) == (256, "length")


def test_a_loop_is_ended_only_on_request(scripted):
    sentence = "It goes round. "
    detection = {"min_pattern_size": 2, "max_pattern_size": 32, "min_count": 4}
    with scripted.script("Well. " + sentence * 100):
        whole = scripted.complete("a", max_tokens=2000).choices[0]
        response = scripted.complete("a", max_tokens=2000, repetition_detection=detection)
    assert whole.text.count(sentence) == 100
    [cut] = response.choices
    assert cut.text == "Well" + ". It goes round" * 4
    assert response.usage.completion_tokens == len(cut.text)
    assert (cut.finish_reason, cut.stop_reason) == ("repetition", "repetition_detected")


def test_a_stop_string_frees_the_engine_and_counts_exactly(scripted):
    with scripted.script("one, two", end=False):
        response = scripted.complete("a", stop=", ", ignore_eos=True, max_tokens=100_000)
    assert (response.choices[0].text, response.usage.completion_tokens) == ("one", 5)
    assert scripted.idle()["kv_cache_usage_perc"] == 0


def test_nothing_ends_a_reply_before_min_tokens(scripted):
    with scripted.script("a;b;c;d"):
        assert scripted.complete("a", stop=";", min_tokens=4).choices[0].text == "a;b;c"
        assert scripted.complete("a", min_tokens=12).usage.completion_tokens > 12


def test_a_prompt_can_be_echoed_without_a_reply(hybrid_server):
    for prompt, fields in [("abc", {}), ("abc", {"logprobs": 1}), ("a", {"logprobs": 1})]:
        response = hybrid_server.complete(prompt, echo=True, max_tokens=0, **fields)
        assert (response.choices[0].text, response.usage.completion_tokens) == (prompt, 0)


def test_a_prompt_can_be_cut_to_its_end(hybrid_server):
    response = hybrid_server.complete("abcdef", truncate_prompt_tokens=2, echo=True, max_tokens=0)
    assert (response.choices[0].text, response.usage.prompt_tokens) == ("ef", 2)


@pytest.mark.parametrize(
    ("field", "fields"),
    [
        ("n", {"n": 257}),
        ("prompt", {"prompt": ["a"] * 2049, "n": 2}),
        ("prompt", {"prompt": ["a" * 100_000] * 3, "n": 256}),
        ("prompt", {"prompt": [VOCABULARY]}),
        ("prompt", {"prompt": "a" * 8_000_000}),
        ("stop", {"stop": ["a" * 1025]}),
        ("stop_token_ids", {"stop_token_ids": [VOCABULARY]}),
        ("stop_token_ids", {"stop_token_ids": list(range(257))}),
        ("logit_bias", {"logit_bias": {str(VOCABULARY): 1}}),
        ("min_tokens", {"min_tokens": 9, "max_tokens": 8}),
        ("prompt_logprobs", {"prompt": "a" * 100_000, "prompt_logprobs": 20, "n": 8}),
    ],
)
def test_a_refusal_names_the_field(hybrid_server, field, fields):
    response = hybrid_server.post(COMPLETIONS, {"prompt": "a"} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)


def test_a_batch_job_gets_a_reply_to_each_prompt(hybrid_server):
    prompts = [f"prompt {number}" for number in range(600)]
    reply = hybrid_server.complete(prompts, echo=True, logprobs=1, max_tokens=0)
    assert [choice.text for choice in reply.choices] == prompts


def test_a_logprob_that_is_no_number_fails_only_its_request(scripted):
    with scripted.script([*b"ab", NAN_LOGPROB, *b"cd"], "fine"):
        response = scripted.post(COMPLETIONS, {"prompt": "a"})
        assert response.status_code == 500 and "finite" in response.text
        assert scripted.complete("a").choices[0].text == "fine"


def test_a_failed_device_fails_every_request_and_ends_the_server(start_server):
    server = start_server(scripted=True)
    with server.open(
        COMPLETIONS, {"prompt": "a", "ignore_eos": True, "max_tokens": 10**6}
    ) as other:
        server.until(lambda now: now["generation_tokens_total"] > 0)
        with server.script([DEVICE_FAILURE]):
            response = server.post(COMPLETIONS, {"prompt": "a"})
        assert response.status_code == 500 and "device has failed" in response.text
        assert other.recv(4096).startswith(b"HTTP/1.1 500")
    assert server.process.wait(120) == 1
