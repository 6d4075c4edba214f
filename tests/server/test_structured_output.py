"""Answer formats, forced calls and thinking budgets, through the official client."""

import json
import re
import select
from contextlib import ExitStack

import openai
import pytest

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["admin", "guest"]},
    },
    "required": ["name", "age", "role"],
}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [
    tool("dial", code={"type": "string", "pattern": "^00[0-9]$"}, loud={"type": "boolean"}),
    tool("greet", person=PERSON),
]
DIAL = (
    "<tool_call>\n<function=dial>\n<parameter=code>\n007\n</parameter>\n"
    "<parameter=loud>\ntrue\n</parameter>\n</function>\n</tool_call>"
)


def json_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def check_person(person):
    assert list(person) == ["name", "age", "role"]
    assert len(person["name"]) <= 12
    assert person["age"] in range(121)
    assert person["role"] in ("admin", "guest")


def check_calls(choice):
    for call in choice.message.tool_calls:
        arguments = json.loads(call.function.arguments)
        if call.function.name == "greet":
            check_person(arguments["person"])
        else:
            assert re.fullmatch("00[0-9]", arguments["code"])
            assert isinstance(arguments["loud"], bool)
    assert not choice.message.content
    return [call.function.name for call in choice.message.tool_calls]


@pytest.mark.parametrize("template", ["own", "json"])
def test_a_random_model_makes_the_calls_that_are_forced(scripted_with, template):
    server = scripted_with(template)
    fields = {"tools": TOOLS, "n": 4, "seed": 1, "max_tokens": 600, "thinking_token_budget": 4}
    named = {"type": "function", "function": {"name": "greet"}}
    with server.script([], end=False):
        required = server.chat("Go", tool_choice="required", parallel_tool_calls=False, **fields)
        greetings = server.chat("Go", tool_choice=named, **fields)
    for choice in required.choices:
        assert len(check_calls(choice)) == 1
        assert choice.finish_reason == "tool_calls"
    assert [check_calls(choice) for choice in greetings.choices] == [["greet"]] * 4


def test_forced_calls_have_bare_strings(templated):
    with templated.script(f"{DIAL}\n{DIAL}"):
        reply = templated.chat(
            "Go", tools=TOOLS, tool_choice="required", return_token_ids=True, **NO_THINKING
        )
    assert templated.decode(reply.choices[0].token_ids) == f"{DIAL}\n{DIAL}<|im_end|>"
    assert check_calls(reply.choices[0]) == ["dial", "dial"]


@pytest.mark.parametrize("template", ["own", "json"])
def test_a_strict_tool_binds_a_call_that_the_model_chooses(scripted_with, template):
    server = scripted_with(template)
    strict = [{**entry, "function": entry["function"] | {"strict": True}} for entry in TOOLS]
    fields = {"tools": strict, "parallel_tool_calls": False, "n": 4, "seed": 1, "max_tokens": 600}
    with server.script("Why\n</think>\n\n<tool_call>", end=False):
        choices = server.chat("Go", **fields).choices
    assert [len(check_calls(choice)) for choice in choices] == [1] * 4
    with server.script("Why\n</think>\n\nNo call."):
        assert server.chat("Go", **fields).choices[0].message.content == "No call."


def test_other_tools_and_text_stay_free_beside_a_strict_one(scripted):
    tools = [tool("find", count={"type": "integer"}), tool("wait")]
    tools[1]["function"]["strict"] = True
    find = (
        "<tool_call>\n<function=find>\n<parameter=-i>\nyes\n</parameter>\n</function>\n</tool_call>"
    )
    with scripted.script(f"First.\n\n{find}\n{find}"):
        message = scripted.chat("Go", tools=tools, **NO_THINKING).choices[0].message
    assert message.content == "First."
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == [
        {"-i": "yes"}
    ] * 2


def test_a_forced_call_takes_optional_arguments_in_any_order(scripted):
    dial = tool("dial", loud={"type": "boolean"}, code={"type": "string"})
    dial["function"]["parameters"]["required"] = ["code"]
    with scripted.script(DIAL):
        reply = scripted.chat("Go", tools=[dial], tool_choice="required", **NO_THINKING)
    [call] = reply.choices[0].message.tool_calls
    assert json.loads(call.function.arguments) == {"code": "007", "loud": True}


def test_a_reply_ends_after_one_call_when_parallel_calls_are_off(scripted):
    with scripted.script(f"Why\n</think>\n\n{DIAL}\n{DIAL}"):
        reply = scripted.chat("Go", tools=TOOLS, parallel_tool_calls=False)
    assert check_calls(reply.choices[0]) == ["dial"]


def test_tool_choice_none_bans_the_call(scripted):
    with scripted.script(DIAL):
        reply = scripted.chat(
            "Go", tools=TOOLS, tool_choice="none", return_token_ids=True, **NO_THINKING
        )
    assert not reply.choices[0].message.tool_calls
    assert scripted.encode("<tool_call>")[0] not in reply.choices[0].token_ids


@pytest.mark.parametrize("budget", [0, 32])
def test_the_thinking_budget_forces_the_closing_token(scripted, budget):
    with scripted.script("x" * 100):
        choice = scripted.chat(
            "Go", thinking_token_budget=budget, max_tokens=200, return_token_ids=True
        ).choices[0]
    assert choice.token_ids.index(scripted.encode("</think>")[0]) == budget
    assert (getattr(choice.message, "reasoning", None) or "") == "x" * budget
    assert re.fullmatch("x+", choice.message.content)
    assert choice.finish_reason == "stop"


def test_the_schema_applies_after_free_reasoning(scripted):
    with scripted.script("Not JSON {\n</think>\n\nNor is this"):
        choice = scripted.chat(
            "Go", response_format=json_schema(PERSON), seed=1, max_tokens=600
        ).choices[0]
    assert choice.message.reasoning == "Not JSON {"
    check_person(json.loads(choice.message.content))
    assert choice.finish_reason == "stop"


def test_a_streamed_answer_is_the_same_json(hybrid_server):
    fields = {"response_format": json_schema(PERSON), "thinking_token_budget": 8, "seed": 2}
    whole = hybrid_server.chat("Go", max_tokens=600, **fields).choices[0].message.content
    chunks = hybrid_server.chat("Go", max_tokens=600, stream=True, **fields)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole
    check_person(json.loads(whole))


def test_a_real_model_keeps_to_each_format(smollm2_server):
    def answer(prompt, **fields):
        choice = smollm2_server.chat(prompt, temperature=0, max_tokens=60, **fields).choices[0]
        assert choice.finish_reason == "stop"
        return choice.message.content

    check_person(json.loads(answer("Invent a user, as JSON.", response_format=json_schema(PERSON))))
    question = "What is the capital of France?"
    assert answer(question, structured_outputs={"choice": ["Rome", "Paris"]}) == "Paris"
    assert re.fullmatch(r"\d{4}", answer(question, structured_outputs={"regex": r"\d{4}"}))
    grammar = 'root ::= "It is " ("Rome" | "Paris")'
    assert answer(question, structured_outputs={"grammar": grammar}) == "It is Paris"


def test_slow_grammars_hold_up_no_other_request(start_server, smollm2):
    server = start_server(model=smollm2)
    with ExitStack() as stack:
        bodies = [{"prompt": "a", "guided_regex": f"{n}.{{1,1900}}"} for n in range(6)]
        slow = [stack.enter_context(server.open("/v1/completions", body)) for body in bodies]
        assert server.post("/tokenize", {"prompt": "a"}).status_code == 200
        assert select.select(slow, [], [], 0)[0] == []


def test_a_reply_that_no_token_can_continue_says_why(hybrid_server):
    fields = {"structured_outputs": {"regex": "ab"}, "allowed_token_ids": [ord("a")]}
    with pytest.raises(openai.BadRequestError, match="bad_words or allowed_token_ids"):
        hybrid_server.complete("Go", **fields)


def test_a_bad_schema_is_refused_with_its_place(hybrid_server):
    schema = {"type": "object", "properties": {"id": {"type": "string", "pattern": "(a"}}}
    with pytest.raises(openai.BadRequestError, match="#/properties/id/pattern") as refusal:
        hybrid_server.chat("Go", response_format=json_schema(schema), stream=True)
    assert refusal.value.param.startswith("response_format")
    assert ".cc" not in refusal.value.message + hybrid_server.log()
