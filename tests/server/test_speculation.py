"""Drafts as clients meet them. A scripted server drafts at every step, so in other tests too."""

import json
import shutil

import pytest
from raw_http import failed_start
from safetensors.numpy import load_file, save_file
from served_hybrid import CONFIG

DRAFTS = "spec_decode_num_draft_tokens_total"
ACCEPTED = "spec_decode_num_accepted_tokens_total"
AT_PLACE = "spec_decode_num_accepted_tokens_per_pos_total"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
AS_CITY = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}


@pytest.fixture(scope="module")
def plain(start_shared_server):
    return start_shared_server("--no-speculative")


def counting(server, request):
    """The request's result, and what it added to each metric."""
    before = server.idle()
    result = request()
    return result, {name: value - before.get(name, 0) for name, value in server.idle().items()}


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        {"temperature": 3, "top_p": 0.98, "presence_penalty": 0.5, "min_tokens": 60},
        {"temperature": 3, "structured_outputs": {"regex": "([a-z]{1,6} ){60}"}},
    ],
    ids=["greedy", "sampled", "regex"],
)
def test_replies_are_those_of_plain_decoding(scripted, plain, fields):
    """Without a script, its tokens and drafts are the model's own."""

    def complete(server):
        return server.complete("Once upon", max_tokens=120, seed=7, logprobs=2, **fields).choices[0]

    expected = complete(plain)
    choice, added = counting(scripted, lambda: complete(scripted))
    assert (choice.text, choice.finish_reason) == (expected.text, expected.finish_reason)
    assert choice.logprobs.token_logprobs == pytest.approx(
        expected.logprobs.token_logprobs, abs=1e-3
    )
    assert added[DRAFTS] > 0 == plain.metrics()[DRAFTS]


def test_by_default_a_reply_drafts_once_it_can_bear_the_loss(hybrid_server):
    def drafts(tokens):
        fields = {"max_tokens": tokens, "ignore_eos": True, "temperature": 3, "seed": 7}
        return counting(hybrid_server, lambda: hybrid_server.complete("Once", **fields))[1][DRAFTS]

    assert drafts(8) == 0 < drafts(500)


def test_a_stop_string_may_fall_anywhere_in_a_round(scripted):
    text = "abcdefghijklmnop"
    with scripted.script(text):
        for at, stop in enumerate(text):
            assert scripted.complete("x", stop=stop, max_tokens=30).choices[0].text == text[:at]


@pytest.mark.parametrize("length", range(8, 14))
def test_drafts_pass_from_the_reasoning_into_a_schema(scripted, length):
    answer = '{"city": "Llanfairpwllgwyngyll"}'
    with scripted.script("r" * length + "</think>\n\n" + answer):
        reply, added = counting(scripted, lambda: scripted.chat("Where?", response_format=AS_CITY))
    message = reply.choices[0].message
    assert (message.reasoning, message.content) == ("r" * length, answer)
    assert added[ACCEPTED] > reply.usage.completion_tokens / 2
    assert added[AT_PLACE] == added[ACCEPTED] > added[AT_PLACE, "1"] >= added[AT_PLACE, "2"] > 0


@pytest.mark.parametrize("budget", range(30, 36))
def test_a_thinking_budget_cuts_a_round_short(scripted, budget):
    with scripted.script("r" * 60):
        reply, added = counting(
            scripted, lambda: scripted.chat("Go", thinking_token_budget=budget, max_tokens=200)
        )
    assert reply.choices[0].message.reasoning == "r" * budget
    assert reply.choices[0].message.content
    assert added[ACCEPTED] > budget / 2


def test_prompt_lookup_copies_from_the_context(start_server):
    server = start_server("--speculative-config", '{"method": "ngram"}', scripted=True)
    assert "MTP" not in server.log()
    passage = "The quick brown fox jumps over the lazy dog, and then it takes a long nap."
    with server.script(passage):
        assert server.complete(f"Repeat: {passage}", max_tokens=99).choices[0].text == passage
    assert server.metrics()[ACCEPTED] > 0.7 * len(passage)


@pytest.mark.parametrize(
    ("dropped", "notice"), [("mtp.", "there is no MTP head"), ("mtp.norm", "lack tensor")]
)
def test_a_model_runs_without_the_head_that_its_config_promises(
    start_server, hybrid_model, tmp_path, dropped, notice
):
    folder = shutil.copytree(hybrid_model, tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(CONFIG | {"mtp_num_hidden_layers": 1}))
    tensors = load_file(folder / "model.safetensors")
    kept = {name: tensor for name, tensor in tensors.items() if not name.startswith(dropped)}
    save_file(kept, folder / "model.safetensors")
    server = start_server("--speculative-config.method", "mtp", model=folder)
    assert notice in server.log()
    assert server.complete("x", max_tokens=5, ignore_eos=True).usage.completion_tokens == 5


def test_settings_that_do_not_apply_get_a_notice(start_server):
    config = {"method": "eagle3", "model": "some/drafter", "num_speculative_tokens": 15}
    log = start_server("--speculative-config", json.dumps(config)).log()
    for notice in ["in place of", '"model" has no effect', "cut to 7", "up to 7 by the MTP head"]:
        assert notice in log


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("[3]", "JSON object"),
        ('{"num_speculative_tokens": 0}', "positive whole number"),
        ('{"num_speculative_tokens": "3"}', "positive whole number"),
        ('{"method": 1}', "not a text"),
    ],
)
def test_a_bad_config_is_refused(bin_dir, hybrid_model, config, cause):
    assert cause in failed_start(bin_dir, hybrid_model, "--speculative-config", config)[1]
