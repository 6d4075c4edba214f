"""What the Messages and Responses APIs must both do."""

import copy
import json
import random
import socket

import pytest
from agent_support import (
    CHAT_TOOLS,
    MESSAGES,
    RESPONSES,
    assert_same_prompt,
    chat_result,
    chat_turn,
    say,
    thought,
    xml_call,
)
from served_hybrid import CONTEXT
from server_support import NAN_LOGPROB, parse_events


@pytest.fixture(params=[MESSAGES, RESPONSES], ids=["messages", "responses"])
def api(request):
    return request.param


# The smallest models think only when asked.
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}

# Long enough to be worth caching.
QUESTION = "Which of these files can go? " + "a.txt b.txt c.txt " * 5


def test_real_model_answers_as_it_does_in_a_chat(api, smollm2_server):
    question = "What is the capital of France?"
    chat = smollm2_server.chat(question, temperature=0, max_tokens=8)
    reply = api.ask(smollm2_server, question, limit=8, temperature=0)
    assert reply.parts == [("answer", chat.choices[0].message.content)]
    assert "Paris" in reply.parts[0][1]
    assert reply.prompt_tokens == chat.usage.prompt_tokens
    assert reply.reply_tokens == chat.usage.completion_tokens


def test_sampling_fields_act_as_in_a_chat(api, hybrid_server):
    sampling = {"seed": 5, "temperature": 0.8, "top_k": 30, "top_p": 0.9}
    chat = hybrid_server.chat("Hi", max_tokens=24, reasoning_effort="none", **sampling)
    reply = api.ask(hybrid_server, limit=24, effort="none", **sampling)
    assert reply.parts == [("answer", chat.choices[0].message.content)]


def test_chunking(api, scripted):
    """Every byte is a token here, so the stream may part anywhere, inside characters too."""
    text = '    "naïve" \\ 😀\u2028</parameter> x\n'
    calls = xml_call("write", path="007", text=text) + "\n" + xml_call("wait", seconds=5)
    script = thought(f"Voilà <b>€</b>\n\n{calls}", "Réfléchis 🤔")
    with scripted.script(script):
        whole = api.ask(scripted, tools=api.tools)
        streamed = api.accumulate(scripted, tools=api.tools)
        events = api.events(scripted, tools=api.tools)
    assert whole.parts == [
        ("reasoning", "Réfléchis 🤔"),
        ("answer", "Voilà <b>€</b>"),
        ("write", {"path": "007", "text": text}),
        ("wait", {"seconds": 5}),
    ]
    assert whole.ending in ("tool_use", "completed")
    assert whole.reply_tokens == len(scripted.encode(script)) + 1
    assert 0 <= whole.reasoning_tokens - len("Réfléchis 🤔".encode()) <= 2
    for name in ["parts", "ending", "prompt_tokens", "reply_tokens", "reasoning_tokens"]:
        assert getattr(streamed, name) == getattr(whole, name)
    assert "</think>" not in str(events) and "<function" not in str(events)


def test_long_argument(api, scripted):
    text = "".join(f"line {number:04}\n" for number in range(500))
    with scripted.script(thought(xml_call("write", path="a", text=text))):
        events = api.events(scripted, tools=api.tools)
    deltas = api.argument_deltas(events)
    assert json.loads("".join(deltas)) == {"path": "a", "text": text}
    assert len(deltas) > 1
    opening = [event.get("item") or event.get("content_block") or {} for event in events]
    named = [part.get("name") for part in opening].index("write")
    assert not api.argument_deltas(events[: named + 1])


def test_cut_off_call(api, scripted):
    script = thought(xml_call("wait", seconds=1) + "\n" + xml_call("write", path="a" * 50))
    fields = {"tools": api.tools, "limit": len(scripted.encode(script)) - 40}
    with scripted.script(script):
        reply = api.ask(scripted, **fields)
        events = api.events(scripted, **fields)
    assert reply.ending == api.cut_off
    assert reply.calls == [("wait", {"seconds": 1})]
    assert "aaaa" in "".join(api.argument_deltas(events))
    closing = [e for e in events if e["type"].endswith(("block_stop", "output_item.done"))]
    assert [event.get("index", event.get("output_index")) for event in closing] == [0, 1]
    if api is MESSAGES:
        assert events[-2]["delta"]["stop_reason"] == "max_tokens"
    else:
        assert events[-1]["response"]["incomplete_details"] == {"reason": "max_output_tokens"}


def test_broken_call_is_text(api, scripted):
    broken = "<tool_call>\n<function=write>\nand so on"
    with scripted.script(thought(broken)):
        reply = api.ask(scripted, tools=api.tools)
        events = api.events(scripted, tools=api.tools)
    assert reply.parts[1:] == [("answer", broken)]
    assert sum(e["type"].endswith(("block_stop", "output_item.done")) for e in events) == 2


def test_no_room_to_answer(api, scripted):
    with scripted.script(thought("Yes.", "x" * 40)):
        reply = api.ask(scripted, limit=16)
        api.events(scripted, limit=16)
    assert (reply.parts, reply.ending) == ([("reasoning", "x" * 16)], api.cut_off)


def test_forced_tools(api, scripted):
    def calls(script, *choice):
        with scripted.script(thought(script)):
            events = api.events(scripted, tools=api.tools, limit=200, **api.choice(*choice))
        opened = [e for e in events if e["type"].endswith(("block_start", "output_item.added"))]
        parts = [event.get("item") or event["content_block"] for event in opened]
        return [part["name"] for part in parts if "name" in part]

    both = xml_call("write", path="a") + "\n" + xml_call("wait", seconds=1)
    assert calls(both, "auto") == calls(both, "required") == ["write", "wait"]
    assert calls(both, "auto", False) == ["write"]
    assert calls(both, "none") == []
    assert set(calls(both, "wait")) == {"wait"}
    assert calls("I would rather not.", "required")
    assert "absent" in api.refusal(scripted, tools=api.tools, **api.choice("absent"))


def test_strict_tools_are_those_of_a_chat(api, scripted):
    function = CHAT_TOOLS[0]["function"] | {"strict": True}
    chat = {"messages": [say("user", "Hi")], "tools": [CHAT_TOOLS[0] | {"function": function}]}
    assert_same_prompt(scripted, chat, api, tools=[api.tools[0] | {"strict": True}])


def test_thinking_budget(api, scripted):
    with scripted.script("x" * 60):
        reply = api.ask(scripted, limit=200, **api.budget(32))
    (first, reasoning), (second, answer) = reply.parts
    assert (first, second) == ("reasoning", "answer")
    assert reasoning in ("x" * 31, "x" * 32) and set(answer) == {"x"}


def test_schema_after_thinking(api, scripted):
    with scripted.script(thought("Maybe.")):
        reply = api.ask(scripted, limit=100, **api.schema({"enum": ["yes", "no"]}))
    assert reply.parts[0] == ("reasoning", "Hm.")
    assert json.loads(reply.parts[1][1]) in ("yes", "no")
    assert "format.schema" in api.refusal(scripted, **api.schema({"type": "strung"}))


def test_late_system_message(api, templated):
    messages = [say("user", QUESTION), say("assistant", "All."), say("system", "Be brief.")]
    messages.append(say("user", "Sure?"))
    assert_same_prompt(templated, {"messages": messages}, api, messages)
    prompt = templated.chat(messages, max_tokens=1, return_prompt_text=True).prompt_text
    assert prompt.index("All.") < prompt.index("Be brief.") < prompt.index("Sure?")


@pytest.mark.parametrize("template", ["own", "qwen3.8"])
def test_effort_names(api, scripted_with, template):
    for effort in ["none", "minimal", "low", "medium", "high", "xhigh", "max", None]:
        chat = {"messages": [say("user", QUESTION)], "reasoning_effort": effort}
        assert_same_prompt(scripted_with(template), chat, api, QUESTION, effort=effort)


def test_reasoning_echo(templated):
    turn = chat_turn("Wait.", ("wait", {"seconds": 1}), reasoning="I should wait.")
    chat = {"messages": [say("user", QUESTION), turn, chat_result("ok")], "tools": CHAT_TOOLS}

    blocks = [
        {"type": "thinking", "thinking": "I should wait.", "signature": "any"},
        {"type": "redacted_thinking", "data": "opaque"},
        {"type": "text", "text": "Wait."},
        {"type": "tool_use", "id": "c", "name": "wait", "input": {"seconds": 1}},
    ]
    result = {"type": "tool_result", "tool_use_id": "c", "content": "ok"}
    messages = [say("user", QUESTION), say("assistant", blocks), say("user", [result])]
    assert_same_prompt(templated, chat, MESSAGES, messages, tools=MESSAGES.tools)

    summary = [{"type": "summary_text", "text": "I should wait."}]
    content = [{"type": "reasoning_text", "text": "I should wait."}]
    gist = [{"type": "summary_text", "text": "Waiting"}]
    for shown, raw in [(summary, None), (gist, content)]:
        items = [
            say("user", QUESTION),
            {"type": "reasoning", "summary": shown, "content": raw, "encrypted_content": None},
            say("assistant", [{"type": "output_text", "text": "Wait."}]),
            {"type": "function_call", "call_id": "c", "name": "wait", "arguments": '{"seconds":1}'},
            {"type": "function_call_output", "call_id": "c", "output": "ok"},
        ]
        assert_same_prompt(templated, chat, RESPONSES, items, tools=RESPONSES.tools)


def test_results_take_the_order_of_their_calls(api, scripted):
    calls = [("wait", {"seconds": 1}), ("wait", {"seconds": 2})]
    with scripted.script(thought("\n".join(xml_call(name, **values) for name, values in calls))):
        echo = api.echo(api.ask(scripted, tools=api.tools), ["one", "two"])
    if api is MESSAGES:
        echo[-1]["content"].reverse()
    else:
        echo[-2:] = reversed(echo[-2:])
    turn = chat_turn("", *calls, reasoning="Hm.")
    chat = {"messages": [say("user", "Hi"), turn, chat_result("one"), chat_result("two")]}
    assert_same_prompt(scripted, chat, api, [say("user", "Hi"), *echo])


def test_tool_loop_computes_only_new_tokens(api, templated):
    turns = [
        thought("First this.\n\n" + xml_call("write", path="a", text="é\n  x\n"), "Plan it."),
        thought(xml_call("wait", seconds=2) + "\n" + xml_call("wait", seconds=3)),
        thought(xml_call("wait")),
        thought("Done."),
    ]
    history = [say("system", "Be careful."), say("user", QUESTION)]
    computed = 0
    for number, turn in enumerate(turns):
        # What Claude Code and Codex add.
        if api is MESSAGES:
            header = {"type": "text", "text": f"x-anthropic-billing-header: cch={number};"}
            fields: dict = {"system": [header], "thinking": {"type": "adaptive"}}
        else:
            fields = {"reasoning": {"summary": "auto"}, "store": False, "extra_body": THINKING}
        with templated.script(turn):
            reply = api.accumulate(templated, history, tools=api.tools, **fields)
        assert reply.cached_tokens >= computed
        # The end token is never fed to the model.
        computed = reply.prompt_tokens + reply.reply_tokens - 1
        history += api.echo(reply, ["fine"] * len(reply.calls))
    assert reply.parts[-1] == ("answer", "Done.")


@pytest.mark.parametrize("stream", [False, True])
def test_context_overflow(api, scripted, stream):
    framing = api.ask(scripted, "x", limit=1).prompt_tokens - 1
    response = api.post(scripted, "x" * (CONTEXT - framing), stream=stream)
    assert response.status_code == 400
    error = response.json()["error"]
    assert error["type"] == "invalid_request_error"
    if api is RESPONSES:
        assert error["code"] == "context_length_exceeded"
    else:
        assert error["message"].startswith(
            f"prompt is too long: {CONTEXT} tokens > {CONTEXT - 1} maximum"
        )


def test_media_urls(api, scripted):
    with socket.create_server(("127.0.0.1", 0)) as mock:
        mock.setblocking(False)
        for url in [f"http://127.0.0.1:{mock.getsockname()[1]}/a", f"file://{__file__}"]:
            if api is MESSAGES:
                source = {"type": "url", "url": url}
                parts = [{"type": kind, "source": source} for kind in ("image", "document")]
                result = {"type": "tool_result", "tool_use_id": "c", "content": parts}
                in_result = say("user", [result])
            else:
                parts = [{"type": "input_image", "image_url": url}]
                parts.append({"type": "input_file", "file_url": url})
                in_result = {"type": "function_call_output", "call_id": "c", "output": parts}
            for message in [say("user", parts[:1]), say("user", parts[1:]), in_result]:
                assert "send text only" in api.refusal(scripted, [message])
        with pytest.raises(BlockingIOError):
            mock.accept()


def test_failure_ends_a_stream_with_an_event(api, scripted):
    # A failure before the stream has begun gets a status instead, so this one comes late.
    with scripted.script([*scripted.encode(thought("x" * 3000)), NAN_LOGPROB], [NAN_LOGPROB]):
        last = api.events(scripted)[-1]
        assert api.refusal(scripted, status=500)
    if api is MESSAGES:
        assert last["error"]["type"] == "api_error"
    else:
        assert last["type"] == "response.failed"
        assert last["response"]["error"]["code"] == "server_error"


def test_a_waiting_stream_gets_events(start_server):
    server = start_server("--max-num-seqs", 1, "--stream-keep-alive", 0.02, scripted=True)
    endless = {"prompt": "x", "max_tokens": CONTEXT, "ignore_eos": True}
    for api, sign in [(MESSAGES, "ping"), (RESPONSES, "response.in_progress")]:
        with server.script(thought("Yes.")), server.open("/v1/completions", endless) as blocker:
            server.until(lambda now: now["num_requests_running"] == 1)
            text = ""
            request = api.body(server, stream=True)
            with server.http.stream("POST", api.path, json=request) as response:
                for chunk in response.iter_text():
                    text += chunk
                    if text.count(f"event: {sign}\n") >= 3:
                        blocker.close()
        events = [data for _, data in parse_events(text)]
        api.check_stream(events)
        assert [event["type"] for event in events].count(sign) >= 3
        assert events[-1]["type"] in ("message_stop", "response.completed")
        server.idle()


def test_unknown_model(api, scripted):
    assert scripted.model in api.refusal(scripted, model="another", status=404)


def full_request(api):
    """A valid request in which every field is one that the server reads."""

    def text(kind):
        return [{"type": kind, "text": "a"}]

    shared = {"stream": False, "temperature": 1, "top_p": 1, "top_k": 1, "model": "hybrid"}
    if api is MESSAGES:
        call = {"type": "tool_use", "id": "c", "name": "f", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "c", "is_error": True}
        return shared | {
            "max_tokens": 1,
            "system": text("text"),
            "messages": [
                say("user", "a"),
                say("assistant", [{"type": "thinking", "thinking": "a"}, *text("text"), call]),
                say("user", [result | {"content": text("text")}]),
            ],
            "tools": [{"type": "custom", "name": "f", "description": "a", "input_schema": {}}],
            "tool_choice": {"type": "tool", "name": "f", "disable_parallel_tool_use": True},
            "thinking": {"type": "enabled", "budget_tokens": 1},
            "output_config": {"effort": "low"},
            "stop_sequences": ["a"],
        }
    grammar = {"type": "grammar", "syntax": "regex", "definition": "a"}
    member = {"type": "custom", "name": "g", "description": "a", "format": grammar}
    call = {"call_id": "c", "name": "g", "namespace": "n", "status": "completed"}
    return shared | {
        "max_output_tokens": 1,
        "instructions": "a",
        "input": [
            say("user", text("input_text")) | {"type": "message"},
            {"type": "reasoning", "summary": text("summary_text"), "content": text("text")},
            {"type": "function_call", "call_id": "b", "name": "f", "arguments": "{}"},
            {"type": "custom_tool_call", "input": "a"} | call,
            {"type": "custom_tool_call_output", "call_id": "c", "output": text("input_text")},
        ],
        "tools": [
            {"type": "function", "name": "f", "parameters": {}},
            {"type": "namespace", "name": "n", "description": "a", "tools": [member]},
        ],
        "tool_choice": {
            "type": "allowed_tools",
            "mode": "auto",
            "tools": [{"type": "function", "name": "f"}],
        },
        "parallel_tool_calls": True,
        "reasoning": {"effort": "low", "summary": "auto"},
        "text": {"format": {"type": "text"}},
        "include": ["message.output_text.logprobs"],
        "top_logprobs": 1,
        "store": True,
        "metadata": {},
        "truncation": "auto",
    }


def places(value):
    """Each (container, key) at any depth."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def test_wrong_types_are_refused(api, scripted):
    request = full_request(api)
    assert scripted.post(api.path, request).status_code == 200
    for container, key in places(request):
        right = container[key]
        for wrong in [True, 1.5, "a", [7], {"type": 7}]:
            same_kind = type(wrong) is type(right) or (wrong == 1.5 and type(right) is int)
            # A string may stand for a list of texts, or for a block.
            if same_kind or (wrong == "a" and isinstance(right, list | dict)):
                continue
            container[key] = wrong
            response = scripted.post(api.path, request)
            assert response.status_code == 400, (key, wrong, response.text)
            assert isinstance(key, int) or key in response.json()["error"]["message"]
        container[key] = right


def test_mangled_requests_never_give_a_server_error(api, scripted):
    generator = random.Random(0)
    oddities: list = [None, "", "a", "\0", -1, 2**70, 1e300, [], [None], [[]], {}, {"type": "text"}]
    for _ in range(300):
        request = full_request(api)
        for _ in range(generator.randint(1, 3)):
            everywhere = list(places(request))
            container, key = generator.choice(everywhere)
            other, other_key = generator.choice(everywhere)
            container[key] = copy.deepcopy(generator.choice([*oddities, *[other[other_key]] * 6]))
        request |= {"max_tokens" if api is MESSAGES else "max_output_tokens": 1}
        response = scripted.post(api.path, request)
        assert response.status_code in (200, 400, 404), (request, response.text)
