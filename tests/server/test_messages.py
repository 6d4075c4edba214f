"""What is particular to Anthropic's Messages API."""

import pytest
from agent_support import (
    CHAT_TOOLS,
    assert_same_prompt,
    chat_result,
    chat_turn,
    say,
    thought,
)
from agent_support import MESSAGES as API

RULES = "You are a careful assistant. " * 4


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}


def test_changing_header(scripted):
    chat = {"messages": [say("system", RULES), say("user", "Hi")]}
    for system in [
        RULES,
        [text("x-anthropic-billing-header: cc_version=2.1; cch=1;"), text(RULES)],
        [text("x-anthropic-billing-header: cc_version=2.1; cch=23;"), text(RULES)],
        "x-anthropic-billing-header: cch=4;\n" + RULES,
    ]:
        assert_same_prompt(scripted, chat, API, system=system, metadata={"user_id": "u"})


def test_tool_results(scripted):
    calls = [{"type": "tool_use", "id": id, "name": "wait", "input": {}} for id in "abc"]
    blocks = [
        text("Go on."),
        {"type": "tool_result", "tool_use_id": "a", "content": [text("12"), text("34")]},
        {"type": "tool_result", "tool_use_id": "b", "content": "no clock", "is_error": True},
        {"type": "tool_result", "tool_use_id": "c"},
    ]
    results = [chat_result(result) for result in ["12\n34", "Error: no clock", ""]]
    chat = [say("user", RULES), chat_turn("", *[("wait", {})] * 3), *results, say("user", "Go on.")]
    messages = [say("user", RULES), say("assistant", calls), say("user", blocks)]
    assert_same_prompt(scripted, {"messages": chat}, API, messages)
    assert "tool_result" in API.refusal(scripted, messages[:2])


def test_final_assistant_message_is_a_prefill(templated):
    messages = [say("user", RULES), say("assistant", "The answer is")]
    chat = {"messages": messages, "continue_final_message": True}
    assert_same_prompt(templated, chat, API, messages)
    with templated.script(" 42."):
        assert API.ask(templated, messages).parts == [("answer", " 42.")]
    empty = [messages[0], say("assistant", "")]
    assert_same_prompt(templated, {"messages": messages[:1]}, API, empty)


@pytest.mark.parametrize("template", ["own", "qwen3.5-small"])
def test_thinking_switch(scripted_with, template):
    for kind, enabled in [("adaptive", True), ("disabled", False), (None, None)]:
        variables = {"enable_thinking": enabled} if kind else {}
        chat = {"messages": [say("user", RULES)], "chat_template_kwargs": variables}
        thinking = kind and {"type": kind}
        assert_same_prompt(scripted_with(template), chat, API, RULES, thinking=thinking)


def test_server_tools_are_skipped(scripted):
    search = {"type": "web_search_20250305", "name": "web_search"}
    chat = {"messages": [say("user", "Hi")], "tools": CHAT_TOOLS}
    assert_same_prompt(scripted, chat, API, tools=[search, *API.tools])
    assert scripted.log().count("web_search_20250305") == 1


def test_stop_sequences(scripted):
    with scripted.script(thought("one, two. three")):
        for ask in [API.ask, API.accumulate]:
            reply = ask(scripted, stop_sequences=["zero", "two."])
            assert reply.parts[-1] == ("answer", "one, ")
            assert (reply.ending, reply.body["stop_sequence"]) == ("stop_sequence", "two.")
        reply = API.ask(scripted)
    assert (reply.ending, reply.body["stop_sequence"]) == ("end_turn", None)


def test_count_tokens(scripted):
    fields = {"system": RULES, "tools": API.tools, "thinking": {"type": "disabled"}}
    count = scripted.anthropic.messages.count_tokens(
        model=scripted.model, messages=[say("user", "Hi")], **fields
    )
    assert count.input_tokens == API.ask(scripted, limit=1, **fields).prompt_tokens


def test_no_tokens(scripted):
    for reply in [API.ask(scripted, limit=0), API.accumulate(scripted, limit=0)]:
        assert (reply.parts, reply.ending, reply.reply_tokens) == ([], "max_tokens", 0)


def test_claude_names_mean_the_served_model(scripted):
    assert API.ask(scripted, limit=1, model="claude-haiku-4-5").body["model"] == scripted.model


def test_a_full_context_is_a_stop_reason(start_server):
    server = start_server("--max-model-len", 128, "--api-key", "key", scripted=True)
    request = {"model": server.model, "messages": [say("user", "Hi")], "max_tokens": 1000}
    with server.script("x" * 200):
        message = server.anthropic.messages.create(**request)
    assert message.stop_reason == "model_context_window_exceeded"
    assert server.post(API.path, request).json()["error"]["type"] == "authentication_error"


def test_errors_have_the_official_shape(scripted):
    from anthropic.types import ErrorResponse

    for name, value, kind in [
        ("max_tokens", None, "invalid_request_error"),
        ("messages", [], "invalid_request_error"),
        ("mcp_servers", [{"type": "url"}], "invalid_request_error"),
        ("model", "another", "not_found_error"),
    ]:
        response = scripted.post(API.path, API.body(scripted) | {name: value})
        error = ErrorResponse.model_validate_json(response.text, strict=True).error
        assert error.type == kind
        assert name in error.message
