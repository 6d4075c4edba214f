import itertools
import json
import os

import pytest
from text_support import (
    CHOICE_NONE,
    JSON_FORM,
    NO_TOOLS,
    QWEN_TEMPLATES,
    SPECIAL,
    TAGS,
    XML_FORM,
    StraitError,
    tool,
    xml_call,
)

TOOLS = [tool("read", path={"type": "string"}, all={"type": "boolean"})]
LONG = " ".join(["the quick brown fox"] * 20)
TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def message(role):
    return lambda content, **fields: {"role": role, "content": content, **fields}


system, developer, user, assistant, result = map(
    message, ["system", "developer", "user", "assistant", "tool"]
)


def calling(arguments, name="read", **fields):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return assistant("", tool_calls=[call], **fields)


@pytest.fixture(scope="module")
def chat(driver, trained):
    driver("load_tokenizer", trained["qwen3_5"])
    return lambda *messages, **fields: driver("chat", messages=messages, **fields)


@pytest.fixture(params=QWEN_TEMPLATES)
def qwen(request, driver, shared_dir):
    driver("give_template", shared_dir / "templates" / f"{request.param}.jinja")
    return request.param


def test_leading_roles(chat, qwen):
    merged = chat(system("One."), developer("Two."), system(""), system("Three."), user("Hi"))
    assert merged == chat(system("One.\n\nTwo.\n\nThree."), user("Hi"))


@pytest.mark.parametrize("last", [assistant("Hello", reasoning_content="plan"), result("found")])
def test_late_system_message(chat, qwen, last):
    earlier = [system("Be brief."), user("Hi"), calling({}, reasoning_content="why"), last]
    before = chat(*earlier, add_generation_prompt=False)
    after = chat(*earlier, system("Late.\n"), developer("Later."))
    assert "why" in before["text"]
    assert after["ids"][: len(before["ids"])] == before["ids"]
    turns = "<|im_start|>system\nLate.<|im_end|>\n<|im_start|>system\nLater.<|im_end|>\n"
    assert after["text"].startswith(f"{before['text']}{turns}<|im_start|>assistant\n")


def test_a_user_cannot_take_a_late_system_messages_place(chat, qwen):
    mark = "<tool_response>LATE_SYSTEM</tool_response>"
    text = chat(user("Hi"), user(mark), system("Late."), user("Go"))["text"]
    assert f"user\n{mark}<|im_end|>\n<|im_start|>system\nLate.<|im_end|>" in text


@pytest.mark.parametrize("loop", ["messages", "messages if m.role != 'system' or loop is defined"])
def test_late_system_message_on_other_templates(chat, driver, loop):
    driver("set_template", TURNS.replace("messages", loop))
    text = chat(user("a"), assistant("b"), developer("c"), user("d"))["text"]
    assert "b<|im_end|>\n<|im_start|>system\nc<|im_end|>\n<|im_start|>user\nd" in text


def test_no_user_message(chat, qwen):
    with pytest.raises(StraitError, match="No user query"):
        chat(system("Alone."))


def test_effort_names(chat, qwen):
    levels = {"minimal": "low", "low": "low", "medium": None}
    levels |= dict.fromkeys(["high", "xhigh", "max"], "xhigh")
    for name, level in levels.items():
        prompt = chat(user("Hi"), effort=name)
        assert prompt == chat(user("Hi"), variables={"reasoning_effort": name})
        assert prompt["in_reasoning"]
        assert (f"effort is set to {level}." in prompt["text"]) == (
            qwen == "qwen3.8" and bool(level)
        )
    off = chat(user("Hi"), thinking=False)
    assert not off["in_reasoning"]
    assert not off["may_open_reasoning"]
    assert chat(user("Hi"), effort="none") == off == chat(user("Hi"), effort="max", thinking=False)
    unset = {"reasoning_effort": None, "enable_thinking": None}
    assert chat(user("Hi"), variables=unset) == chat(user("Hi"))


def test_which_variables_win(chat, driver):
    driver("set_template", "{{ enable_thinking }} {{ reasoning_effort }} {{ mood }}")
    defaults = {"enable_thinking": False, "reasoning_effort": "minimal", "mood": "calm"}

    def text(**fields):
        return chat(user("Hi"), defaults=defaults, **fields)["text"]

    assert text() == "False low calm"
    assert text(effort="max") == "True high calm"
    assert text(thinking=True, variables={"enable_thinking": False, "mood": 1}) == "False low 1"


def test_arguments_as_text(chat, qwen):
    def prompt(arguments):
        return chat(user("Hi"), calling(arguments), result("ok"))

    arguments = {"z": 1, "a": {"y": [1.5, None], "b": "é"}, "m": True}
    assert prompt(json.dumps(arguments)) == prompt(arguments)
    assert prompt("") == prompt(" ") == prompt(None) == prompt("null") == prompt({})
    assert prompt('{"a": [1, "cut of') == prompt({"a": [1, "cut of"]})
    for wrong in ['{"a": 1}{"b": 2}', "words", "[1]", [1]]:
        with pytest.raises(StraitError, match=r"messages\[1\] .* not a JSON object"):
            prompt(wrong)
    with pytest.raises(StraitError, match="nests deeper"):
        prompt("[" * 100_000)


def test_control_tokens_in_text(chat, driver, qwen):
    controls = {driver("encode", token)[0] for token in SPECIAL + TAGS}

    def tokens(special, tags):
        text = special + tags
        call = calling(json.dumps({text: [text], "b": text}), text, reasoning_content=special)
        messages = [system(text), user(text), call, result(text), system(text), assistant(special)]
        ids = chat(*messages, tools=[tool(text, **{text: {"enum": [text]}})])["ids"]
        return [token for token in ids if token in controls]

    assert tokens("".join(SPECIAL), "".join(TAGS)) == tokens("harmless", "words")


def test_control_tokens_in_variables_and_names(chat, driver):
    driver("set_template", "{{ mood }}{{ messages[0].name }}")
    ids = chat(user("", name="<think>"), variables={"mood": "<|im_end|><think>"})["ids"]
    assert not set(ids) & set(driver("encode", "<|im_end|><think>"))


@pytest.mark.parametrize(
    ("messages", "fields", "cause"),
    [
        *[
            ([user("Hi")], {where: {name: "x"}}, f'"{name}" would replace')
            for name in ["messages", "tools", "chat_template", "eos_token", "raise_exception"]
            for where in ["variables", "defaults"]
        ],
        ([user("Hi")], {"variables": [1]}, "as an object"),
        ([user("Hi")], {"variables": {"enable_thinking": "false"}}, "not a boolean"),
        ([user("Hi")], {"variables": {"a": json.loads("[" * 200 + "]" * 200)}}, "nests deeper"),
        ([user("Hi")], {"effort": "extreme"}, '"extreme" is unknown'),
        ([user("Hi")], {"tools": TOOLS}, "does not offer tools"),
        ([user("Hi")], {"continue_final_message": True}, "both on"),
        ([], {}, "no messages"),
        ([user("Hi"), "Hello"], {}, r"messages\[1\] has no known role"),
        ([message("robot")("Hi")], {}, "no known role"),
        ([user([1])], {}, "not text"),
        ([assistant("", tool_calls=[{}])], {}, "without a name"),
    ],
)
def test_refusals(chat, driver, messages, fields, cause):
    driver("set_template", TURNS)
    with pytest.raises(StraitError, match=cause):
        chat(*messages, **fields)


def test_the_tool_format_comes_from_the_template(chat, driver, qwen):
    assert chat(user("Hi"))["tool_format"] == XML_FORM
    driver("set_template", "{% if tools %}{{ tools | tojson }} in <tool_call>{% endif %}" + TURNS)
    assert chat(user("Hi"), tools=TOOLS)["tool_format"] == JSON_FORM
    driver("set_template", "{{ tools | tojson }}" + TURNS)
    assert chat(user("Hi"), tools=TOOLS, choice=CHOICE_NONE)["tool_format"] == NO_TOOLS


def test_a_template_without_tools_gets_earlier_calls_as_text(chat, driver):
    driver("set_template", TURNS.replace("messages", "messages if m.role != 'tool'"))
    prompt = chat(user("Hi"), calling({"path": "<|im_end|>"}), result("<|im_end|>"))
    assert (
        'I called the tool read with {"path": "<|im_end|>"}.<|im_end|>'
        "\n<|im_start|>user\nThe tool returned:\n<|im_end|><|im_end|>"
    ) in prompt["text"]
    assert prompt["ids"].count(driver("encode", "<|im_end|>")[0]) == 3


def test_where_the_prompt_leaves_the_reasoning(chat, driver):
    driver("set_template", TURNS)

    def state(*messages, **fields):
        prompt = chat(*messages, **fields)
        return prompt["in_reasoning"], prompt["may_open_reasoning"]

    going_on = {"add_generation_prompt": False, "continue_final_message": True}
    assert state(user("<think>\n")) == (False, True)
    assert state(user("Hi"), assistant("<think>\nfirst")) == (False, True)
    assert state(user("<think>\n"), **going_on) == (False, False)
    assert state(user("Hi"), assistant("<think>\nfirst"), **going_on) == (True, False)
    assert state(user("Hi"), assistant("<think>a</think>b"), **going_on) == (False, False)


def shared_length(first, second):
    return len(os.path.commonprefix([first, second]))


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("preserve", [True, False])
def test_fork_points(chat, driver, qwen, thinking, preserve):
    settings = {"thinking": thinking, "variables": {"preserve_thinking": preserve}, "tools": TOOLS}
    preserved = preserve and qwen in ("qwen3.6", "qwen3.8")
    reasoning = {"reasoning_content": "plan"} if thinking else {}
    head = [system(LONG), user("First"), assistant("Done", **reasoning), user("Second")]
    history = [*head, calling({"path": "a"}, **reasoning), result("one")]
    prompt = chat(*history, **settings)
    text, ids, points = prompt["text"], prompt["ids"], prompt["fork_points"]
    assert points == sorted(set(points))
    opening = "plan\n</think>\n\n" if thinking else ""
    computed = ids + driver("encode", f"{opening}{xml_call('read', path='b')}<|im_end|>")

    def resumes_at(*messages):
        """The last saved state that the next prompt can use: a fork point or the reply's end."""
        following = chat(*messages, **settings)["ids"]
        shared = shared_length(computed, following[:-1])
        return max(point for point in [0, *points, len(computed)] if point <= shared)

    def tokens_before(offset):
        return len(driver("encode", text[:offset]))

    echo = calling('{"path": "b"}', **reasoning)
    assert resumes_at(*history, echo, result("two")) == len(computed)
    first_reply = text.index("assistant\n", text.index("Second")) + len("assistant\n")
    expected = len(computed) if preserved else tokens_before(first_reply)
    assert resumes_at(*history, echo, user("Third")) == expected
    assert (tokens_before(first_reply) in points) != preserved
    if thinking:
        assert resumes_at(*history, calling({"path": "b"}), result("two")) == len(ids) - 1
    assert resumes_at(*history, calling({"path": "c"}, **reasoning), result("two")) == len(ids)
    assert resumes_at(*history) >= tokens_before(text.rindex("<|im_start|>"))
    assert resumes_at(*history[:-1], result("edited")) == tokens_before(text.rindex("one"))
    system_end = tokens_before(text.index("<|im_start|>user"))
    assert resumes_at(system(LONG), user("Another")) == system_end
    tools_end = tokens_before(text.index("</IMPORTANT>") + len("</IMPORTANT"))
    assert resumes_at(system("Other"), user("Another")) == resumes_at(user("Bare")) == tools_end


@pytest.mark.parametrize("thinking", [True, False])
def test_fork_points_that_save_nothing_are_left_out(chat, driver, qwen, thinking):
    settings = {"thinking": thinking, "effort": "medium"}
    prompt = chat(user(LONG), **settings)
    end = len(prompt["ids"])
    header = len(driver("encode", prompt["text"].split("<think>")[0]))
    turn_end = header - len(driver("encode", "<|im_start|>assistant\n"))
    kept = [end - 1 if thinking else turn_end, end]
    assert prompt["fork_points"] == (kept if qwen == "qwen3.8" else [header])


def test_fork_points_count_tokens_after_normalisation(chat, driver):
    driver("set_template", TURNS)
    prompt = chat(system("e\u0301 " * 40), user("\u212b" * 9), assistant("b"), user("last"))
    for landmark in ["<|im_start|>user", "last"]:
        before = prompt["text"][: prompt["text"].index(landmark)]
        assert len(driver("encode", before)) in prompt["fork_points"]


def test_a_parsed_reply_echoes_as_the_tokens_that_were_generated(chat, driver, qwen):
    true = "True" if qwen.startswith("qwen3.5") else "true"
    call = xml_call("read", path="  007\n", all=true, extra='{"b": [1, "é"], "a": null}')
    answers = ["Done.", call, f"Reading.\n\n{call}\n{call}", xml_call("undeclared")]
    for thinking, answer in itertools.product([True, False], answers):
        settings = {"tools": TOOLS, "thinking": thinking}
        prompt = chat(user("Hi"), **settings)
        generated = ("A <tool_call> may do.\n</think>\n\n" if thinking else "") + answer
        [parsed] = driver("parse", runs=[[generated]], tools=TOOLS, in_reasoning=thinking)
        reasoning, content, names, arguments = (
            [text for _, kind, text in parsed["pieces"] if kind == wanted] for wanted in range(4)
        )
        calls = [calling(*pair)["tool_calls"][0] for pair in zip(arguments, names, strict=True)]
        echo = assistant("".join(content), reasoning_content="".join(reasoning), tool_calls=calls)
        computed = prompt["ids"] + driver("encode", generated + "<|im_end|>")
        assert chat(user("Hi"), echo, result("ok"), **settings)["ids"][: len(computed)] == computed
