import json
import random
from dataclasses import dataclass, field
from typing import Any

import pytest
from text_support import CHOICE_NONE, JSON_FORM, NO_TOOLS, XML_FORM, random_text, tool, xml_call
from tokenizers import Tokenizer

REASONING, ANSWER, START, ARGUMENTS, END = range(5)
STRING = {"type": "string"}
TOOLS = [
    tool("write", path=STRING, text=STRING, lines={"type": "array"}, count={"type": "integer"}),
    tool("ping"),
]
PING = xml_call("ping")


@dataclass
class Reply:
    reasoning: str = ""
    answer: str = ""
    calls: list[tuple[str, Any]] = field(default_factory=list)
    broken: list[tuple[str, str]] = field(default_factory=list)


def join(result):
    reply, name, arguments = Reply(), "", ""
    for _, kind, text in [*result["pieces"], (0, None, "end")]:
        assert bool(text) != (kind == END)
        assert name or kind not in (ARGUMENTS, END)
        if kind == ARGUMENTS:
            arguments += text
            continue
        if kind == END:
            reply.calls.append((name, json.loads(arguments, parse_constant=pytest.fail)))
        elif name:
            reply.broken.append((name, arguments))
        name, arguments = (text if kind == START else ""), ""
        reply.reasoning += text if kind == REASONING else ""
        reply.answer += text if kind == ANSWER else ""
    assert result["whole_calls"] == len(reply.calls)
    assert result["broken"] or not reply.broken
    return reply


@pytest.fixture(scope="module")
def byte_ids(trained):
    tokenizer = Tokenizer.from_file(str(trained["qwen3_5"] / "tokenizer.json"))
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    hidden = [byte for byte in range(256) if byte not in printable]
    letters = {byte: byte for byte in printable} | {b: 256 + n for n, b in enumerate(hidden)}
    return [tokenizer.token_to_id(chr(letters[byte])) for byte in range(256)]


@pytest.fixture(scope="module")
def run(driver, trained):
    driver("load_tokenizer", trained["qwen3_5"])
    return lambda *runs, tools=TOOLS, **options: driver("parse", runs=runs, tools=tools, **options)


@pytest.fixture
def parse(run, byte_ids):
    """The reply, which must be the same whole, cut in two anywhere, and byte by byte."""

    def parse_every_way(text, cuts=True, **options):
        halves = [[text[:at], text[at:]] for at in range(1, len(text) if cuts else 0)]
        single_bytes = [byte_ids[byte] for byte in text.encode()]
        whole, *others = map(join, run([text], single_bytes, *halves, **options))
        assert all(other == whole for other in others)
        return whole

    return parse_every_way


def json_call(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def test_reasoning_answer_and_calls_lose_their_framing(parse):
    write = xml_call("write", path="é/中.txt", count="2")
    reply = parse(f"plan 👩\n</think>\n\nOn it.\n\n{write}\n{PING}\n", in_reasoning=True)
    calls = [("write", {"path": "é/中.txt", "count": 2}), ("ping", {})]
    assert reply == Reply("plan 👩", "On it.", calls)


def test_text_after_a_call(parse):
    assert parse(f"Before.\n\n{PING}\nAfter. ").answer == "Before.\nAfter. "
    assert parse(f"{PING}\n\nAfter.").answer == "After."


def test_the_model_opens_its_own_block(parse):
    text = f"<think>\nplan\n</think>\n\n{PING}"
    assert parse(text, may_open_reasoning=True) == Reply("plan", "", [("ping", {})])
    assert parse("<think>plan</think>").answer == "<think>plan</think>"


def test_reasoning_tokens_can_be_counted(run):
    [result] = run(["a", "\n", "</think>", "\n\n", "b"], in_reasoning=True)
    assert result["reasoning_steps"] == 3


def test_call_inside_think(parse):
    reply = parse(f"Not {PING} yet.\n\n{PING}\n{xml_call('write', count='1')}\n", in_reasoning=True)
    assert reply == Reply(f"Not {PING} yet.", "", [("ping", {}), ("write", {"count": 1})])


@pytest.mark.parametrize(
    "reasoning",
    [
        "I could use <tool_call> here, but no.",
        f"It looks like\n{PING}\nbut I will not.",
        "Say <tool_call>\n<function=write>\n<parameter=text>\nand so on",
        xml_call("undeclared"),
    ],
)
def test_call_only_mentioned(parse, reasoning):
    assert parse(reasoning, in_reasoning=True) == Reply(reasoning)
    assert parse(f"{reasoning}\n</think>\n\nNo.", in_reasoning=True) == Reply(reasoning, "No.")


def test_a_call_in_a_closed_block_is_reasoning(parse):
    assert parse(f"{PING}\n</think>\n\nNo.", in_reasoning=True) == Reply(PING, "No.")


def test_no_room_to_answer(parse):
    for reasoning in ["Let me see", f"So: {PING}"]:
        assert parse(reasoning, in_reasoning=True, cut_off=True) == Reply(reasoning)


NULL = {"type": "null"}
DEFINITIONS = {
    "Point": {"type": "object"},
    "a/b c": STRING,
    "Loop": {"$ref": "#/$defs/Loop"},
    "Tree": {"anyOf": [{"$ref": "#/$defs/Tree"}, STRING]},
}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (STRING, "007", "007"),
        (STRING, "5", "5"),
        (STRING, '{"a": 1}', '{"a": 1}'),
        (STRING, "null", "null"),
        ({"anyOf": [{"type": "integer"}, NULL]}, "5", 5),
        ({"oneOf": [{"type": "integer"}, NULL]}, "None", None),
        ({"type": "boolean"}, "True", True),
        ({"type": "boolean"}, " false ", False),
        ({"type": "number"}, "-1.5e3", -1500.0),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "number"}, "nan", "nan"),
        ({"type": "integer"}, "five", "five"),
        ({"type": "integer"}, "", ""),
        ({"type": ["string", "integer"]}, "5", 5),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "null and void", "null and void"),
        ({"type": ["string", "null"]}, "[1]", "[1]"),
        ({"type": "string", "nullable": True}, "None", None),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"anyOf": [{"enum": ["None", "All"]}, NULL]}, "None", "None"),
        ({"const": "true"}, "true", "true"),
        ({"allOf": [{"description": ""}, STRING]}, "5", "5"),
        ({"$ref": "#/$defs/Point"}, '{"x":1,\n"y":[]}', {"x": 1, "y": []}),
        ({"$ref": "#/$defs/a~1b%20c"}, "5", "5"),
        ({"$ref": "#/$defs/Loop"}, "5", 5),
        ({"$ref": "#/$defs/Tree"}, "5", "5"),
        ({"$ref": "#/$defs/Missing"}, "[5]", [5]),
        ({"type": "object"}, "{'a': [True, None,], 'b\\'': '\"'}", {"a": [True, None], "b'": '"'}),
        ({"type": "array"}, '["a\nb", "\\d\\u12"]', ["a\nb", "\\d\\u12"]),
        ({"type": "array"}, r'["\ud83d\ude00\ud83d \ude00"]', ["😀\ufffd \ufffd"]),
        ({"type": "array"}, "[1, 2", "[1, 2"),
        ({"type": "array"}, "[1] and more", "[1] and more"),
        ({"type": "array"}, "[" * 70 + "]" * 70, "[" * 70 + "]" * 70),
        ({}, '{"a": 1}', {"a": 1}),
        ({}, "['a']", "['a']"),
        ({}, '"quoted"', '"quoted"'),
    ],
)
def test_argument_types(parse, schema, text, value):
    declared = tool("f", x=schema)
    declared["function"]["parameters"]["$defs"] = DEFINITIONS
    [(_, arguments)] = parse(xml_call("f", x=text), tools=[declared], cuts=False).calls
    assert json.dumps(arguments) == json.dumps({"x": value})


def test_parameters_behind_references_that_fan_out(parse):
    levels: dict[str, object] = {
        f"n{n}": {"anyOf": [{"$ref": f"#/$defs/n{n + 1}"}] * 9} for n in range(25)
    }
    levels["n25"] = {"properties": {"x": STRING}, "additionalProperties": {"$ref": "#/$defs/text"}}
    schema = {"$ref": "#/$defs/n0", "$defs": {**levels, "text": STRING}}
    tools = [{"function": {"name": "f", "parameters": schema}}]
    assert parse(xml_call("f", x="1", y="2"), tools=tools).calls == [("f", {"x": "1", "y": "2"})]


def test_argument_order(parse):
    [(_, arguments)] = parse(xml_call("write", count="1", extra="2", path="3")).calls
    assert list(arguments.items()) == [("count", 1), ("extra", 2), ("path", "3")]


@pytest.mark.parametrize(
    "value",
    [
        "    indented\n",
        "\n\n",
        "",
        'tab\t "quote" back\\slash \x01\r',
        "a </parameter> b </tool_call> c </function> <tool_call> </think>",
        "ends with </parameter>",
        "x = '</parameter><parameter=path>' + '</parameter></function></tool_call>'",
        "a\n</parameter>\nb\n</parameter>\n</function>\nc\n</function>\n</tool_call>\nd",
    ],
)
def test_whitespace_and_tags_in_a_value(parse, value):
    reply = parse(xml_call("write", text=value, path="p"))
    assert reply == Reply(calls=[("write", {"text": value, "path": "p"})])


@pytest.mark.parametrize(
    "text",
    [
        "<tool_call><function=write><parameter=path>p</parameter></function></tool_call>",
        "<tool_call>\n<function=write>\n<parameter=path>\np</parameter>\n</function>\n</tool_call>",
        xml_call("write", path="p").replace("\n</tool_call>", ""),
        xml_call("write", path="p").replace("\n</function>", ""),
        xml_call("write", path="p").replace("\n</parameter>", ""),
    ],
)
def test_loose_framing(parse, text):
    assert parse(text) == Reply(calls=[("write", {"path": "p"})])


@pytest.mark.parametrize(
    ("text", "form"),
    [
        (xml_call("undeclared", a="1"), XML_FORM),
        ("<tool_call>\n<function=ping>\nnonsense\n</function>\n</tool_call>", XML_FORM),
        ("a < b, <tool_call> and <tool_c", XML_FORM),
        (json_call('{"name": "undeclared", "arguments": {}}'), JSON_FORM),
        (json_call('{"arguments": {}, "name": "undeclared"}'), JSON_FORM),
        (json_call('{"name": "ping", "arguments": 5}'), JSON_FORM),
    ],
)
def test_what_is_no_call_stays_text(parse, text, form):
    assert parse(f"See:\n\n{text}\n", tool_format=form) == Reply(answer=f"See:\n\n{text}\n")


def test_a_call_that_goes_wrong_follows_as_text(parse):
    text = "<tool_call>\n<function=write>\n<parameter=text>\nnever closed"
    assert parse(text) == Reply(answer=text, broken=[("write", '{"text": "never closed')])
    text = json_call('{"name": "write", "arguments": {"count": 1 2}}')
    reply = parse(text, tool_format=JSON_FORM)
    assert reply == Reply(answer=text, broken=[("write", '{"count": 1')])


@pytest.mark.parametrize(
    ("body", "call"),
    [
        ('{"name": "write", "arguments": {"text": "</tool_call>}"}}', {"text": "</tool_call>}"}),
        ('{"arguments":{"count":1},"name":"write"}', {"count": 1}),
        ('{"name": "write", "parameters": {"count": 1}', {"count": 1}),
        ('{ "name" : "write" }', {}),
    ],
)
def test_the_json_form(parse, body, call):
    text = f"Now.\n{json_call(body)}\n{json_call(body)}"
    assert parse(text, tool_format=JSON_FORM) == Reply("", "Now.", [("write", call)] * 2)
    reply = parse(text, tool_format=JSON_FORM, in_reasoning=True)
    assert reply == Reply("Now.", "", [("write", call)] * 2)


LONG = "line of text\n" * 2000


@pytest.mark.parametrize(
    ("text", "form"),
    [
        (xml_call("write", text=LONG), XML_FORM),
        (xml_call("write", undeclared=LONG), XML_FORM),
        (xml_call("write", lines=json.dumps([{"new": LONG}])), XML_FORM),
        (json_call(json.dumps({"name": "write", "arguments": {"text": LONG}})), JSON_FORM),
    ],
    ids=["string", "untyped", "nested", "json"],
)
def test_long_argument(run, text, form):
    chunks = [text[at : at + 5] for at in range(0, len(text), 5)]
    [result] = run(chunks, tool_format=form)
    step, *first = result["pieces"][0]
    assert first == [START, "write"]
    assert step < 15
    assert max(len(text) for _, _, text in result["pieces"]) < 300
    assert json.dumps(LONG) in json.dumps(join(result).calls)


def test_a_long_array_that_goes_wrong_is_kept_as_a_string(parse):
    start = '[{"a": "' + "x" * 300
    for ending in ["", '", "b', '", "b": ', '", "b": tru}]', '"},', '"}] more', "\\ud83d\\u"]:
        reply = parse(xml_call("write", lines=start + ending, count="1"), cuts=False)
        assert reply.calls == [("write", {"lines": start + ending, "count": 1})]


@pytest.mark.parametrize(
    ("text", "form"),
    [
        (xml_call("write", path="p", count="12"), XML_FORM),
        (json_call('{"name": "write", "arguments": {"path": "p"}}'), JSON_FORM),
    ],
)
def test_cut_off_call(run, text, form):
    runs = [["Now.\n\n" + text[:end]] for end in range(len("<tool_call>"), len(text))]
    for result in run(*runs, cut_off=True, tool_format=form):
        reply = join(result)
        assert (reply.answer, reply.calls, result["broken"]) == ("Now.", [], True)
        assert "<" not in str(reply.broken)


@pytest.mark.parametrize(
    "options", [{"tools": []}, {"choice": CHOICE_NONE}, {"tool_format": NO_TOOLS}]
)
def test_without_tools_markup_is_text(parse, options):
    assert parse(f"a\n\n{PING}\n", **options) == Reply(answer=f"a\n\n{PING}\n")


def test_a_constrained_answer_is_untouched(parse):
    answer = f'\n {{"a": "{PING}"}} \n'
    options = {"in_reasoning": True, "constrained": True}
    assert parse(f"plan\n</think>\n\n{answer}", **options) == Reply("plan", answer)
    assert parse(f"plan\n</think>\n\n{PING}", **options) == Reply("plan", "", [("ping", {})])


def random_value(rng, depth=0):
    markup = ["</parameter>", "</tool_call>", "<function=f>", "\\", '"', "True", "[", "{"]
    makers = {
        "string": lambda: random_text(rng, markup),
        "integer": lambda: rng.randrange(-(10**12), 10**12),
        "number": lambda: rng.random() * 10 ** rng.randrange(-30, 30),
        "boolean": lambda: rng.random() < 0.5,
        "null": lambda: None,
        "array": lambda: [random_value(rng, depth + 1)[1] for _ in range(rng.randrange(4))],
        "object": lambda: {random_text(rng): random_value(rng, depth + 1)[1] for _ in range(2)},
    }
    name = rng.choice(list(makers)[: 7 if depth < 2 else 5])
    return name, makers[name]()


def test_random_arguments_come_back(parse):
    rng = random.Random(0)
    for _ in range(100):
        typed = {key: random_value(rng) for key in rng.sample("abcdé", rng.randrange(5))}
        values = {key: value for key, (_, value) in typed.items()}
        tools = [tool("f", **{key: {"type": name} for key, (name, _) in typed.items()})]
        escape = rng.random() < 0.5
        bare = {
            key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=escape)
            for key, value in values.items()
        }
        body = json.dumps({"name": "f", "arguments": values}, ensure_ascii=escape)
        for text, form in [(xml_call("f", **bare), XML_FORM), (json_call(body), JSON_FORM)]:
            reply = parse(text, tools=tools, tool_format=form, cuts=False)
            assert reply == Reply(calls=[("f", values)])


def test_damaged_replies_do_not_depend_on_chunking(parse):
    rng = random.Random(1)
    forms = {
        XML_FORM: xml_call("write", lines='[1, {"a": "b"}]', text="t"),
        JSON_FORM: json_call('{"name": "write", "arguments": {"lines": [1, "\\u00e9"]}}'),
    }
    for _ in range(200):
        form = rng.choice(list(forms))
        text = f"a\n{forms[form]}\n{forms[form]}"
        for _ in range(2):
            at = rng.randrange(len(text) + 1)
            damage = rng.choice(["", " ", "\n", '"', "<", "}", "</think>", "</parameter>"])
            text = text[:at] + damage + text[at + rng.choice([0, 1, 12]) :]
        flags = {name: rng.random() < 0.3 for name in ["in_reasoning", "cut_off", "constrained"]}
        parse(text, tool_format=form, cuts=False, **flags)
