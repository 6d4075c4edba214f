import json
import random

import jinja2
import pytest
from text_support import QWEN_TEMPLATES, SPECIAL, TAGS, StraitError, random_text
from transformers import PreTrainedTokenizerFast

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
        rendered += 1
    assert rendered > 100


def with_calls_as_text(message):
    parts = [message["content"]]
    for call in message.get("tool_calls", []):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        parts.append(f"I called the tool weather with {arguments}.")
    return message | {"content": "\n".join(filter(None, parts))}


def compare_prompts(driver, reference, shown=dict, **variables):
    rng = random.Random(1)
    for _ in range(40):
        messages = random_conversation(rng, plain=True)
        ending = rng.choice(["add_generation_prompt", "continue_final_message", None])
        if ending == "continue_final_message" and "<think>" in messages[-1]["content"]:
            continue  # transformers refuses a message that the template takes apart
        options = {"add_generation_prompt": False, **({ending: True} if ending else {})}
        ids = reference.apply_chat_template(
            list(map(shown, messages)), return_dict=False, **options, **variables
        )
        assert driver("chat", messages=messages, **options, **variables)["ids"] == ids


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
    reference = with_template(source)
    compare_conversations(driver, reference)
    compare_prompts(driver, reference, tools=[WEATHER])


def test_smollm2(driver, smollm2):
    driver("load_tokenizer", smollm2)
    driver("load_template", smollm2)
    reference = PreTrainedTokenizerFast.from_pretrained(smollm2)
    compare_conversations(driver, reference, plain=True)
    compare_prompts(driver, reference, shown=with_calls_as_text)


def test_the_tokenizer_adds_no_second_bos(driver, with_template):
    reference = with_template("<|bos|>{{ messages | tojson(indent=4) }}", "llama3")
    compare_conversations(driver, reference)
    assert control_tokens(driver, reference, HELLO) == ["<|bos|>"]
    assert driver("encode", "Hi")[1:] == driver("encode", "Hi", add_special=False)


def control_tokens(driver, reference, messages):
    prompt = driver("chat", messages=messages)
    assert reference.decode(prompt["ids"]) == prompt["text"]
    tokens = reference.convert_ids_to_tokens(prompt["ids"])
    assert tokens == [driver("name", id=token) for token in prompt["ids"]]
    return [token for token in tokens if token in SPECIAL + TAGS]


@pytest.mark.parametrize(
    "expression",
    [
        "m.content",
        "m.content | upper | lower",
        "m | tojson",
        "m",
        "m.content[::-1][::-1]",
        "m.name",
        "m.content.split('_') | join('_')",
        "m.content | indent",
        "'{}'.format(m.content)",
        "'<' + m.content[1:]",
    ],
)
def test_text_stays_text_through_any_expression(driver, with_template, expression):
    reference = with_template("{% set m = messages[0] %}{{ " + expression + " }}<|endoftext|>")
    messages = [{"role": "user", "name": "<|im_start|>", "content": "<|im_end|>"}]
    assert control_tokens(driver, reference, messages) == ["<|endoftext|>"]


def test_a_template_may_spell_a_token_from_the_role(driver, with_template):
    reference = with_template("{{ '<' + messages[0].role + '_call>' }}")
    assert control_tokens(driver, reference, [{"role": "tool"}]) == ["<tool_call>"]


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


def test_a_users_own_template(driver, tmp_path):
    def rendered(given):
        driver("give_template", given)
        return driver("render", messages=HELLO, variables=None)

    (tmp_path / "own.jinja").write_bytes(b"\xef\xbb\xbffile\r\n")
    (tmp_path / "own.json").write_text('{"chat_template": "json"}')
    assert rendered(tmp_path / "own.jinja") == "file"
    assert rendered(tmp_path / "own.json") == "json"
    (tmp_path / "own.jinja").write_text("{% if true %}a\n{% endif %} \n\n\n")
    assert rendered(tmp_path / "own.jinja") == "a\n"
    assert rendered("{{ messages[0].content }}" + "!" * 5000) == "Hello" + "!" * 5000
    with pytest.raises(StraitError, match="neither a file nor Jinja"):
        rendered(tmp_path / "missing.jinja")
    with pytest.raises(StraitError, match="cannot be read"):
        rendered(tmp_path)
