"""The shape of a chat's reply, and the fields that steer it."""

import json

import pytest
from openai_support import CHAT, NO_THINKING, chat, say, scripted_choice


def test_a_real_model_answers(smollm2_server):
    reply = chat(smollm2_server, "What is the capital of France?", max_completion_tokens=10)
    assert "Paris" in reply.choices[0].message.content
    assert reply.choices[0].message.reasoning is None
    assert reply.model == "smollm2"


def test_reasoning_is_apart_and_counted(scripted):
    with scripted.script("why\n</think>\n\nbecause"):
        reply = chat(scripted, "Hi", request_id="mine")
    [choice] = reply.choices
    assert (choice.message.reasoning, choice.message.content) == ("why", "because")
    assert (choice.finish_reason, choice.stop_reason) == ("stop", None)
    assert reply.id == "chatcmpl-mine"
    assert reply.usage.completion_tokens == len(scripted.encode("why\n</think>\n\nbecause")) + 1
    assert 3 <= reply.usage.completion_tokens_details.reasoning_tokens <= 5


def test_reasoning_can_be_left_out(scripted):
    choice = scripted_choice(scripted, "why\n</think>\n\nbecause", include_reasoning=False)
    assert (choice.message.reasoning, choice.message.content) == (None, "because")


def test_no_room_to_answer(scripted):
    choice = scripted_choice(scripted, "Let me think about this at some length.", max_tokens=16)
    assert (choice.message.reasoning, choice.message.content) == ("Let me think abo", "")
    assert choice.finish_reason == "length"


def test_max_completion_tokens_wins(scripted):
    choice = scripted_choice(scripted, "abcdef", max_tokens=2, max_completion_tokens=4)
    assert choice.message.reasoning == "abcd"


def test_a_stop_names_itself(scripted):
    def ending(**fields):
        choice = scripted_choice(scripted, "one, two; three", **NO_THINKING, **fields)
        assert choice.finish_reason == "stop"
        return choice.message.content, choice.stop_reason

    assert ending(stop="two") == ("one, ", "two")
    assert ending(stop=["three", "wo;"], include_stop_str_in_output=True) == ("one, two;", "wo;")
    assert ending(stop_token_ids=[ord(";")]) == ("one, two", ord(";"))


def test_any_text_survives_the_wire(scripted):
    text = 'a"\\/\b\f\r\t\x00\x1f\x7f\x85\u2028\u2029é€😀\n\ndata: [DONE]\n\nz'
    assert scripted_choice(scripted, text, **NO_THINKING).message.content == text


def test_bytes_that_are_no_character(scripted):
    choice = scripted_choice(scripted, [0x61, 0xFF, 0x62], logprobs=True, **NO_THINKING)
    assert choice.message.content == "a\ufffdb"
    assert (choice.logprobs.content[1].token, choice.logprobs.content[1].bytes) == ("\ufffd", [255])


def test_choices_differ_and_share_one_prompt(hybrid_server):
    fields = {"temperature": 1, "seed": 5, "max_tokens": 12, "ignore_eos": True}
    reply = chat(hybrid_server, "Hi", n=3, return_token_ids=True, **fields)
    assert len({tuple(choice.token_ids) for choice in reply.choices}) == 3
    assert reply.usage.prompt_tokens == len(reply.prompt_token_ids)
    assert reply.usage.completion_tokens == 36


def test_logprobs_are_those_of_the_score_command(scripted, run_score):
    fields = {"logprobs": True, "top_logprobs": 3, "prompt_logprobs": 0, "return_token_ids": True}
    reply = chat(scripted, "Hi", max_tokens=6, ignore_eos=True, **fields)
    [choice] = reply.choices
    scored = run_score(
        scripted.folder, reply.prompt_token_ids + choice.token_ids, "--dtype", "float32"
    )
    of_prompt = [
        entries[str(token)]["logprob"]
        for token, entries in zip(
            reply.prompt_token_ids[1:], reply.prompt_logprobs[1:], strict=True
        )
    ]
    of_reply = [entry.logprob for entry in choice.logprobs.content]
    assert of_prompt + of_reply == pytest.approx(json.loads(scored.stdout)["logprobs"], abs=1e-3)
    for entry in choice.logprobs.content:
        top = [other.logprob for other in entry.top_logprobs]
        assert len(top) == 3 and top == sorted(top, reverse=True) and top[0] >= entry.logprob


def test_biases_and_lists_of_tokens_steer_the_reply(hybrid_server):
    def answer(**fields):
        reply = chat(hybrid_server, "Hi", max_tokens=4, **NO_THINKING, **fields)
        return reply.choices[0].message.content

    assert answer(logit_bias={"120": 100}) == "xxxx"
    assert answer(allowed_token_ids=[120, 121], logit_bias={"120": -100}) == "yyyy"
    assert answer(logit_bias={"120": 100, "121": 50}, bad_words=["xx"]) == "xyxy"


@pytest.mark.parametrize(
    "form",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": [7]}}}},
        {"structured_outputs": {"json": {"const": [7]}}},
        {"structured_outputs": {"regex": r"\[7\]"}},
        {"structured_outputs": {"choice": ["[7]"]}},
        {"structured_outputs": {"grammar": 'root ::= "[7]"'}},
        {"guided_json": '{"const": [7]}'},
        {"guided_regex": r"\[7\]"},
        {"guided_choice": ["[7]"]},
        {"guided_grammar": 'root ::= "[7]"'},
    ],
)
def test_each_spelling_of_a_format_binds(hybrid_server, form):
    reply = hybrid_server.chat("Hi", max_tokens=40, temperature=0, **NO_THINKING, **form)
    assert json.loads(reply.choices[0].message.content) == [7]


def test_usage_reports_cached_tokens(hybrid_server):
    def usage(salt):
        return hybrid_server.chat("word " * 60, max_tokens=1, cache_salt=salt).usage

    first, again, other = usage("usage"), usage("usage"), usage("other usage")
    assert first.prompt_tokens_details.cached_tokens == 0
    assert 256 <= again.prompt_tokens_details.cached_tokens < again.prompt_tokens
    assert other.prompt_tokens_details.cached_tokens == 0


def test_a_stream_has_usage_only_as_asked(hybrid_server):
    body = {"messages": [say("user", "Hi")], "max_tokens": 5, "ignore_eos": True}

    def chunks(**options):
        *events, (_, last) = hybrid_server.events(CHAT, body | {"stream_options": options})
        assert last == "[DONE]"
        return [data for _, data in events]

    assert all(chunk["choices"] and "usage" not in chunk for chunk in chunks())
    running = chunks(include_usage=True, continuous_usage_stats=True)
    counts = [chunk["usage"]["completion_tokens"] for chunk in running]
    assert counts == sorted(counts) and (counts[0], counts[-2], counts[-1]) == (0, 5, 5)


def test_a_loop_ends_with_its_own_reason(scripted):
    detection = {"max_pattern_size": 8, "min_count": 3}
    with scripted.script("again " * 20):
        [choice] = scripted.chat("Hi", repetition_detection=detection).choices
    assert (choice.finish_reason, choice.stop_reason) == ("repetition", "repetition_detected")


def test_the_last_message_can_be_continued_and_echoed(scripted):
    messages = [say("user", "Count."), say("assistant", "one, two")]
    with scripted.script(", three"):
        reply = chat(
            scripted, messages, continue_final_message=True, echo=True, return_prompt_text=True
        )
    assert reply.prompt_text.endswith("one, two")
    assert reply.choices[0].message.content == "one, two, three"
