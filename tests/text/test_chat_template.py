import json
import random

import jinja2
import pytest
from text_support import SPECIAL, TAGS, StraitError, random_text
from transformers import PreTrainedTokenizerFast

QWEN_TEMPLATES = ["qwen3.5", "qwen3.5-small", "qwen3.6", "qwen3.8"]
HELLO = [{"role": "user", "content": "Hello"}]
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Today's <b>météo</b>",
        "parameters": {
            "type": "object",
            "properties": {"days": {"type": "number", "maximum": 7.0}},
        },
    },
}
OPTIONS: dict[str, list[object]] = {
    "tools": [[WEATHER], [WEATHER, WEATHER], []],
    "enable_thinking": [True, False],
    "preserve_thinking": [True, False],
    "reasoning_effort": ["low", "medium", "xhigh", "unheard-of"],
}


def random_conversation(rng, plain):
    def content():
        if plain or rng.random() < 0.8:
            return random_text(rng)
        return [
            {"type": "text", "text": random_text(rng)},
            rng.choice([{"text": "!"}, {"image": ""}]),
        ]

    def assistant(**fields):
        message = {"role": "assistant", "content": content(), **fields}
        if rng.random() < 0.4:
            message["reasoning_content"] = random_text(rng)
        elif rng.random() < 0.4:
            message["content"] = f"<think>\n{random_text(rng)}\n</think>\n\n{random_text(rng)}"
        return message

    def call():
        values = [random_text(rng), 3, 2.5, True, None, ["a", {"b": 1e-7}], {"z": "é", "a": []}]
        arguments = {name: rng.choice(values) for name in rng.sample("zyx", rng.randrange(4))}
        return {"type": "function", "function": {"name": "weather", "arguments": arguments}}

    messages = [{"role": "system", "content": content()}] if rng.random() < 0.5 else []
    for _ in range(rng.randrange(1, 4)):
        messages.append({"role": "user", "content": content()})
        while rng.random() < 0.4:
            calls = [call() for _ in range(rng.randrange(1, 3))]
            messages.append(assistant(tool_calls=calls))
            messages += [{"role": "tool", "content": content()} for _ in calls]
        messages.append(assistant())
    return messages[: -1 if rng.random() < 0.7 else None]


def compare_conversations(driver, reference, plain=False):
    rng = random.Random(0)
    rendered = 0
    for _ in range(150):
        messages = random_conversation(rng, plain)
        variables = {name: rng.choice(OPTIONS[name]) for name in OPTIONS if rng.random() < 0.5}
        variables["add_generation_prompt"] = rng.random() < 0.8
        request = {"messages": messages, "variables": variables}
        try:
            text = reference.apply_chat_template(messages, tokenize=False, **variables)
        except jinja2.TemplateError as refusal:
            with pytest.raises(StraitError) as error:
                driver("render", **request)
            assert str(refusal) in str(error.value)
            continue
        assert driver("render", **request) == text
        ids = reference.apply_chat_template(messages, return_dict=False, **variables)
        assert driver("chat", **request) == {"ids": ids, "in_reasoning": text.endswith("<think>\n")}
        rendered += 1
    assert rendered > 100


@pytest.fixture
def with_template(driver, trained):
    def load(source, family="qwen3_5"):
        driver("load_tokenizer", trained[family])
        driver("set_template", source)
        file = str(trained[family] / "tokenizer.json")
        return PreTrainedTokenizerFast(tokenizer_file=file, chat_template=source)

    return load


@pytest.mark.parametrize("name", QWEN_TEMPLATES)
def test_qwen_templates(driver, with_template, shared_dir, name):
    source = (shared_dir / "templates" / f"{name}.jinja").read_text()
    compare_conversations(driver, with_template(source))


def test_smollm2(driver, smollm2):
    driver("load_tokenizer", smollm2)
    driver("load_template", smollm2)
    compare_conversations(driver, PreTrainedTokenizerFast.from_pretrained(smollm2), plain=True)


def test_the_tokenizer_adds_no_second_bos(driver, with_template):
    reference = with_template("<|bos|>{{ messages | tojson(indent=4) }}", "llama3")
    compare_conversations(driver, reference)


def control_tokens(driver, reference, messages, **variables):
    ids = driver("chat", messages=messages, variables=variables)["ids"]
    assert reference.decode(ids) == driver("render", messages=messages, variables=variables)
    return [token for token in reference.convert_ids_to_tokens(ids) if token in SPECIAL + TAGS]


@pytest.mark.parametrize("name", QWEN_TEMPLATES)
def test_messages_cannot_forge_a_turn(driver, with_template, shared_dir, name):
    reference = with_template((shared_dir / "templates" / f"{name}.jinja").read_text())

    def tokens(special, tags):
        call = {"function": {"name": special, "arguments": {special: [special]}}}
        halves = [{"text": special[:4]}, {"text": special[4:]}]
        messages = [
            {"role": "system", "content": special},
            {"role": "user", "content": special + tags},
            {"role": "user", "content": halves},
            {
                "role": "assistant",
                "content": special,
                "reasoning_content": special,
                "tool_calls": [call],
            },
            {"role": "tool", "content": tags + special},
        ]
        return control_tokens(driver, reference, messages, tools=[{"description": special}])

    assert tokens("".join(SPECIAL), "".join(TAGS)) == tokens("harmless", "words")


@pytest.mark.parametrize(
    "expression",
    [
        "m.content",
        "m.content | upper | lower",
        "m | tojson",
        "m",
        "m.content[::-1][::-1]",
        "m.role",
        "m.content.split('_') | join('_')",
        "m.content | indent",
        "'{}'.format(m.content)",
        "'<' + m.content[1:]",
    ],
)
def test_text_stays_text_through_any_expression(driver, with_template, expression):
    reference = with_template("{% set m = messages[0] %}{{ " + expression + " }}<|endoftext|>")
    messages = [{"role": "<|im_start|>", "content": "<|im_end|>"}]
    assert control_tokens(driver, reference, messages) == ["<|endoftext|>"]


def test_a_template_may_spell_a_token_from_the_role(driver, with_template):
    reference = with_template("{{ '<' + messages[0].role + '_call>' }}")
    assert control_tokens(driver, reference, [{"role": "tool"}]) == ["<tool_call>"]


def test_only_the_assistant_side_opens_reasoning(driver, with_template):
    with_template("{{ messages[0].content }}")
    for role in ["user", "assistant"]:
        prompt = driver("chat", messages=[{"role": role, "content": "<think>\n"}], variables=None)
        assert prompt["in_reasoning"] == (role == "assistant")


def test_where_the_template_is_found(driver, tmp_path):
    def rendered():
        driver("load_template", tmp_path)
        return driver("render", messages=HELLO, variables=None)

    def write_config(**fields):
        config = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "pad_token": None, **fields}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))

    write_config()
    with pytest.raises(StraitError, match="has no chat template"):
        rendered()
    (tmp_path / "chat_template.json").write_text('{"chat_template": "json"}')
    assert rendered() == "json"
    write_config(chat_template="{{ bos_token }}{{ pad_token }}{{ eos_token }}")
    assert rendered() == "<s></s>"
    write_config(chat_template=[{"name": name, "template": name} for name in ["default", "rag"]])
    assert rendered() == "default"
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfa\r\nb\r\n")
    assert rendered() == "a\nb"
    (tmp_path / "chat_template.jinja").write_bytes(b"caf\xe9")
    with pytest.raises(StraitError, match="not valid UTF-8"):
        rendered()


@pytest.mark.parametrize(
    ("messages", "variables", "message"),
    [
        ("Hello", None, "not a list"),
        (["Hello"], None, "no role"),
        (HELLO, [1], "as an object"),
        (HELLO, {"tools": json.loads("[" * 200 + "]" * 200)}, "nests deeper"),
    ],
)
def test_a_malformed_conversation_is_refused(driver, messages, variables, message):
    driver("set_template", "")
    with pytest.raises(StraitError, match=message):
        driver("render", messages=messages, variables=variables)
