"""Tool calls, from what a scripted model writes to what the client gets."""

import json

import pytest
from openai_support import (
    CHAT,
    NO_THINKING,
    call_markup,
    calls_of,
    join_calls,
    prompt_ids,
    say,
    scripted_choice,
    tool,
)

STRING = {"type": "string"}
TOOLS = [tool("write", path=STRING, text=STRING), tool("wait")]


def written(server, **arguments):
    """The arguments that the client gets when the model calls `write` with these."""
    choice = scripted_choice(server, call_markup("write", **arguments), tools=TOOLS, **NO_THINKING)
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    [(name, parsed)] = calls_of(choice)
    assert name == "write"
    return parsed


def test_chunking(scripted):
    # Every byte is a token here, so the parser meets every split.
    calls = call_markup("write", path="né/😀.txt", text='"<€>"') + "\n" + call_markup("wait")
    choice = scripted_choice(scripted, f"Hm, ü.\n</think>\n\nVoilà 😀\n\n{calls}", tools=TOOLS)
    assert (choice.message.reasoning, choice.message.content) == ("Hm, ü.", "Voilà 😀")
    assert calls_of(choice) == [("write", {"path": "né/😀.txt", "text": '"<€>"'}), ("wait", {})]
    assert len({call.id for call in choice.message.tool_calls}) == 2
    assert choice.finish_reason == "tool_calls"


def test_calls_in_the_json_form(scripted_with):
    output = '<tool_call>\n{"name": "write", "arguments": {"path": "a"}}\n</tool_call>'
    choice = scripted_choice(scripted_with("json"), output, tools=TOOLS, **NO_THINKING)
    assert calls_of(choice) == [("write", {"path": "a"})]


def test_a_reply_can_be_sent_back_as_the_client_gathered_it(scripted):
    output = "Why.\n</think>\n\n" + call_markup("write", path="a", text="b")
    messages = [say("user", "Go.")]
    client = scripted.openai.chat.completions
    with (
        scripted.script(output),
        client.stream(model="hybrid", messages=messages, tools=TOOLS) as s,
    ):
        message = s.get_final_completion().choices[0].message
    result = say("tool", "Done.", tool_call_id=message.tool_calls[0].id)
    reply = scripted.chat(
        [*messages, message, result], tools=TOOLS, max_tokens=1, return_prompt_text=True
    )
    assert f"<think>\n{output}<|im_end|>" in reply.prompt_text


def test_call_inside_think(scripted):
    choice = scripted_choice(scripted, "I will wait.\n" + call_markup("wait"), tools=TOOLS)
    assert (calls_of(choice), choice.finish_reason) == ([("wait", {})], "tool_calls")
    assert choice.message.reasoning.strip() == "I will wait."


@pytest.mark.parametrize("mention", ["<tool_call>", call_markup("wait")])
def test_call_only_mentioned(scripted, mention):
    reasoning = f"I could write {mention} but will not."
    choice = scripted_choice(scripted, reasoning + "\n</think>\n\nNo.", tools=TOOLS)
    assert (choice.message.reasoning, choice.message.content) == (reasoning, "No.")
    assert (calls_of(choice), choice.finish_reason) == ([], "stop")


def test_argument_types(scripted):
    typed = tool(
        "set",
        code=STRING,
        count={"anyOf": [{"type": "integer"}, {"type": "null"}]},
        on={"type": "boolean"},
        place={"$ref": "#/$defs/Place"},
    )
    typed["function"]["parameters"]["$defs"] = {"Place": {"type": "object"}}
    output = call_markup("set", code="007", count="5", on="True", place='{"x": 1}')
    [(_, arguments)] = calls_of(scripted_choice(scripted, output, tools=[typed], **NO_THINKING))
    assert json.dumps(arguments) == '{"code": "007", "count": 5, "on": true, "place": {"x": 1}}'


def test_argument_order(scripted):
    assert written(scripted, text="b", path="a") == {"path": "a", "text": "b"}


def test_whitespace(scripted):
    assert written(scripted, text="    indented\n") == {"text": "    indented\n"}


def test_tags_in_a_value(scripted):
    text = "a </parameter> b\nc </tool_call> d\n</parameter> e </function>"
    assert written(scripted, text=text, path="a") == {"text": text, "path": "a"}


def streamed_deltas(server, output, **fields):
    body = {"messages": [say("user", "Go.")], "tools": TOOLS} | NO_THINKING | fields
    with server.script(output):
        choices = [data["choices"][0] for _, data in server.events(CHAT, body)[:-1]]
    return [choice["delta"] for choice in choices], choices[-1]["finish_reason"]


def test_long_argument(scripted):
    text = "".join(f"line {number:04}\n" for number in range(500))
    deltas, _ = streamed_deltas(scripted, call_markup("write", text=text))
    first, *rest = (delta["tool_calls"][0]["function"] for delta in deltas if "tool_calls" in delta)
    assert first == {"name": "write", "arguments": ""}
    assert json.loads("".join(piece["arguments"] for piece in rest)) == {"text": text}
    # Where the pieces are cut depends on how quickly they are read.
    assert max(len(piece["arguments"]) for piece in rest) < len(text)


def test_cut_off_call(scripted):
    whole = call_markup("wait") + "\n"
    output = whole + call_markup("write", path="a")
    start, end = len(scripted.encode(whole)), len(scripted.encode(output))
    for limit in range(start + 1, end):
        with scripted.script(output):
            [choice] = scripted.chat("Go.", tools=TOOLS, max_tokens=limit, **NO_THINKING).choices
        assert (choice.finish_reason, calls_of(choice)) == ("length", [("wait", {})])
        assert not choice.message.content

        deltas, finish_reason = streamed_deltas(scripted, output, max_tokens=limit)
        assert finish_reason == "length"
        for _, arguments in join_calls(deltas)[1:]:
            with pytest.raises(json.JSONDecodeError):
                json.loads(arguments)


def test_a_conversation_goes_on_after_a_streamed_call_was_cut_off(scripted):
    output = call_markup("write", path='a "b"\n', text="é")
    gathered = ""
    for limit in range(1, len(scripted.encode(output))):
        calls = join_calls(streamed_deltas(scripted, output, max_tokens=limit)[0])
        for name, gathered in calls:
            call = {"id": "1", "function": {"name": name, "arguments": gathered}}
            history = [say("user", "Go."), say("assistant", "", tool_calls=[call])]
            assert "<function=write>" in scripted.decode(prompt_ids(scripted, history))
    assert "é" in gathered


def test_a_call_that_the_model_breaks_off_is_not_complete(scripted):
    output = "<tool_call>\n<function=write>\n<parameter=path>\na"
    with scripted.script(output):
        [choice] = scripted.chat("Go.", tools=TOOLS, **NO_THINKING).choices
    assert (choice.finish_reason, calls_of(choice), choice.message.content) == ("stop", [], output)
    deltas, finish_reason = streamed_deltas(scripted, output)
    assert (finish_reason, join_calls(deltas)) == ("stop", [["write", '{"path": "a']])
