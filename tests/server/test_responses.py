"""What is particular to OpenAI's Responses API."""

import json

import pytest
from agent_support import RESPONSES as API
from agent_support import assert_same_prompt, say, thought, xml_call

RULES = "You are a careful assistant. " * 4
PATCH = '*** Begin Patch\n+print("é\\n😀")\t\x01\n*** End Patch\n'
APPLY_PATCH = {
    "type": "custom",
    "name": "apply_patch",
    "description": "Edits files.",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}


def function(name):
    return {"type": "function", "name": name, "parameters": {"type": "object"}}


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": "Some tools.", "tools": list(tools)}


def test_codex_tools(scripted):
    tools = [
        function("read"),
        APPLY_PATCH,
        namespace("docs", function("read"), {"type": "custom", "name": "note"}),
        function("docs__read"),
        {"type": "web_search"},
    ]
    calls = [
        xml_call("read"),
        xml_call("apply_patch", input=PATCH),
        xml_call("docs__read"),
        xml_call("docs__note", input="007"),
        xml_call("docs__read_5"),
    ]
    with scripted.script(thought("\n".join(calls))):
        reply = API.accumulate(scripted, tools=tools)
        API.events(scripted, tools=tools)
    items = reply.body["output"][1:]
    assert [(i["type"], i.get("namespace"), i["name"], i.get("input")) for i in items] == [
        ("function_call", None, "read", None),
        ("custom_tool_call", None, "apply_patch", PATCH),
        ("function_call", "docs", "read", None),
        ("custom_tool_call", "docs", "note", "007"),
        ("function_call", None, "docs__read", None),
    ]
    assert len({item["call_id"] for item in items}) == len(items)
    assert scripted.log().count('"web_search"') == 1

    history = [say("user", "Hi"), *API.echo(reply, ["ok"] * len(calls))]
    following = API.ask(scripted, history, tools=tools, limit=1)
    assert following.cached_tokens >= reply.prompt_tokens + reply.reply_tokens - 1


@pytest.mark.parametrize(
    "arguments",
    [{"input": PATCH}, {"patch": PATCH}, {"path": "a", "input": PATCH}, {"input": PATCH, "n": 1}],
)
def test_custom_input_from_json_calls(scripted_with, arguments):
    """The model writes the escapes here, surrogate pairs among them."""
    server = scripted_with("json")
    call = json.dumps({"name": "apply_patch", "arguments": arguments})
    with server.script(thought(f"<tool_call>\n{call}\n</tool_call>")):
        events = API.events(server, tools=[APPLY_PATCH])
    assert API.read(events[-1]["response"]).calls == [("apply_patch", PATCH)]


def test_tool_choice_forms(scripted):
    tools = [function("read"), APPLY_PATCH, namespace("docs", function("find"))]

    def first_call(choice):
        with scripted.script(thought(xml_call("read"))):
            item = API.ask(scripted, tools=tools, tool_choice=choice, limit=60).body["output"][1]
        return item.get("namespace"), item["name"]

    patch = {"type": "custom", "name": "apply_patch"}
    assert first_call(patch) == (None, "apply_patch")
    assert first_call({"type": "function", "name": "find", "namespace": "docs"}) == ("docs", "find")
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [patch]}
    assert first_call(allowed) == (None, "apply_patch")
    assert "tool_choice" in API.refusal(scripted, tools=tools, tool_choice={"type": "web_search"})
    assert "tools[1].name" in API.refusal(scripted, tools=[APPLY_PATCH] * 2)


def test_tools_may_come_as_an_item(scripted):
    items = [{"type": "additional_tools", "role": "developer", "tools": [APPLY_PATCH]}]
    with scripted.script(thought(xml_call("apply_patch", input="x"))):
        assert API.ask(scripted, [*items, say("user", "Hi")]).calls == [("apply_patch", "x")]


def test_instructions_and_developer_messages(scripted):
    messages = [say("developer", "Be brief."), say("user", "Hi"), say("developer", "Now.")]
    chat = {"messages": [say("system", RULES), *messages]}
    items = [say(m["role"], [{"type": "input_text", "text": m["content"]}]) for m in messages]
    assert_same_prompt(scripted, chat, API, items, instructions=RULES)


@pytest.mark.parametrize(("summary", "place"), [(None, "content"), ("auto", "summary")])
def test_reasoning_goes_where_the_client_looks(scripted, summary, place):
    with scripted.script(thought("Yes.", "Why not?")):
        events = API.events(scripted, reasoning={"summary": summary})
    reply = API.read(events[-1]["response"])
    assert reply.parts == [("reasoning", "Why not?"), ("answer", "Yes.")]
    assert reply.body["output"][0][place][0]["text"] == "Why not?"


def test_a_cut_off_reply_can_be_sent_back(scripted):
    with scripted.script(thought(xml_call("write", path="a" * 50))):
        output = API.ask(scripted, tools=API.tools, limit=60).body["output"]
    assert output[-1]["status"] == "incomplete"
    history = [say("user", "Hi"), *output, say("user", "Go on.")]
    assert API.post(scripted, history, tools=API.tools, limit=1).status_code == 200


def test_logprobs_are_those_of_the_answer(scripted):
    answer = "Oui, très bien."
    fields = {"include": ["message.output_text.logprobs"], "top_logprobs": 2, "tools": API.tools}
    with scripted.script(thought(answer + "\n\n" + xml_call("wait"))):
        whole = API.ask(scripted, **fields).body["output"][1]["content"][0]["logprobs"]
        events = API.events(scripted, **fields)
    deltas = [event for event in events if event["type"] == "response.output_text.delta"]
    for entries in [whole, [entry for delta in deltas for entry in delta["logprobs"]]]:
        assert bytes(byte for entry in entries for byte in entry["bytes"]) == answer.encode()
        assert all(len(entry["top_logprobs"]) == 2 for entry in entries)
        assert all(e["logprob"] <= e["top_logprobs"][0]["logprob"] < 0 for e in entries)


def test_json_object(scripted):
    with scripted.script(thought("No JSON.")):
        reply = API.ask(scripted, limit=20, text={"format": {"type": "json_object"}})
    assert reply.parts[1][1].lstrip().startswith("{")


def test_settings_are_repeated(scripted):
    fields = {"instructions": "a\u2028b", "metadata": {"k": "v"}, "top_p": 0.5, "tools": API.tools}
    with scripted.script(thought("Yes.")):
        response = scripted.openai.responses.create(**API.body(scripted, store=True, **fields))
    assert response.output_text == "Yes."
    assert response.to_dict().items() >= (fields | {"store": False}).items()


def test_state_is_refused(scripted):
    for name, value in [("previous_response_id", "resp_1"), ("conversation", {"id": "c"})]:
        assert "send the whole history" in API.refusal(scripted, **{name: value})
    assert "background" in API.refusal(scripted, background=True)
    for item in [{"type": "item_reference", "id": "msg_1"}, {"id": "msg_1"}]:
        assert "input[0] is an item_reference" in API.refusal(scripted, [item])
