"""The limits on templates and tokenizers: each at its value, and one step past it."""

import json
import struct
import subprocess

import pytest
from byte_tokenizer import save_byte_tokenizer
from caps import MIB, capped
from test_model_limits import gguf_text
from text_support import Driver, StraitError, tool


@pytest.fixture
def driver(bin_dir):
    pipe = subprocess.PIPE
    command = [bin_dir / "text_driver"]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as process, capped(process):
        yield Driver(process)


def render(driver, source, **variables):
    driver("set_template", source)
    return driver("render", messages=[], variables=variables)


def length_of(expression):
    return "{{ (" + expression + ") | length }}"


def times(count, statement, first="''"):
    return (
        f"{{% set ns = namespace(x={first}) %}}"
        f"{{% for _ in range({count}) %}}{statement}{{% endfor %}}"
    )


def recursing(levels):
    """Each call is four levels: itself, its block, a print and a condition."""
    calls, rest = divmod(levels - 8, 4)
    macro = "{% macro m(n) %}{{ m(n - 1) if n else " + "-" * (rest + 1) + "n }}{% endmacro %}"
    return macro + f"{{{{ m({calls}) }}}}"


def weighing(size):
    """A list of texts. Each item counts 32 bytes more than its text."""
    quarter = 32 * MIB - 32
    return length_of(f"['a' * {quarter}] * 3 + ['a' * {size - 96 * MIB - 32}]")


TEMPLATE_LIMITS = {
    "source": (MIB, lambda size: "{{ 1 }}".ljust(size), "1 MiB"),
    "densest source": (MIB, lambda size: "{{1}}" * (size // 5) + "a" * (size % 5), "1 MiB"),
    # The template and the tag are two of the levels.
    "nesting": (200, lambda n: "{{" + "(" * (n - 2) + "1" + ")" * (n - 2) + "}}", "200 levels"),
    "recursion": (600, recursing, "600 levels"),
    "string": (32 * MIB, lambda size: length_of(f"'a' * {size}"), "32 MiB"),
    "output": (32 * MIB, lambda size: f"{{{{ 'a' * {size - 1} }}}}b", "32 MiB"),
    "weight": (128 * MIB, weighing, "128 MiB"),
    # The namespace is one of the levels.
    "values": (128, lambda depth: times(depth - 1, "{% set ns.x = [ns.x] %}"), "128 levels"),
    "items": (2**20, lambda count: length_of(f"[0] * {count}"), "1048576 items"),
    "range": (100_000, lambda count: length_of(f"range({count})"), "100000 numbers"),
}


@pytest.mark.parametrize("name", TEMPLATE_LIMITS)
def test_sizes_in_a_template(driver, name):
    most, source, words = TEMPLATE_LIMITS[name]
    render(driver, source(most))
    with pytest.raises(StraitError, match=words):
        render(driver, source(most + 1))


def test_the_depth_of_a_templates_input(driver):
    def nested(depth):
        return json.loads("[" * depth + "0" + "]" * depth)

    assert render(driver, "{{ a }}", a=nested(100)) == str(nested(100))
    with pytest.raises(StraitError, match="100 levels"):
        render(driver, "{{ a }}", a=nested(101))


@pytest.mark.parametrize(
    ("statement", "within", "past"),
    [
        ("{% set a = text %}", 1020, 1024),  # a MiB each
        ("{% set a = 0 %}" * 5000, 3000, 3400),  # 10,000 steps each
    ],
    ids=["text", "steps"],
)
def test_the_work_of_a_template(driver, statement, within, past):
    assert render(driver, times(within, statement) + "done", text="a" * MIB) == "done"
    with pytest.raises(StraitError, match="limit on work"):
        render(driver, times(past, statement), text="a" * MIB)


@pytest.mark.parametrize(
    "expression",
    [
        "(range(99999) | list) | unique",
        "([[0]] * 999999) | sum(start=[])",
        "([1] * 999999) | select('in', [0] * 999999)",
        "([{}] * 999999) | map(attribute='a' * 2 ** 24)",
        "('a' * 2 ** 24).find('a' * 2 ** 23 ~ 'b')",
        "('a' * 2 ** 24).rsplit('a' * 2 ** 23 ~ 'b')",
        "('a' * 2 ** 24).strip('b' * 2 ** 24 ~ 'a')",
    ],
)
def test_one_operation_cannot_outlast_the_limit_on_work(driver, expression):
    with pytest.raises(StraitError, match="limit on work"):
        render(driver, length_of(expression))


def test_a_map_of_maps_cannot_overflow_the_stack(driver):
    assert render(driver, "{{ 'a' | map(" + "'map', " * 2 + "'upper') | list }}") == "[[['A']]]"
    with pytest.raises(StraitError, match="16 arguments"):
        render(driver, "{{ 'a' | map(" + "'map'," * 100_000 + "'upper') }}")


def test_a_huge_template_file_is_not_read(driver, tmp_path):
    path = tmp_path / "chat_template.jinja"
    path.write_text("\ufeff" + "{% set a = 1 %}".ljust(MIB))
    driver("load_template", tmp_path)
    with path.open("a") as file:
        file.write(" " * 9)
        file.truncate(64 << 30)
    for op, name in [("load_template", tmp_path), ("give_template", path)]:
        with pytest.raises(StraitError, match="1 MiB"):
            driver(op, name)


def test_so_much_of_an_argument_is_held_back(driver, tmp_path):
    save_byte_tokenizer(tmp_path)
    driver("load_tokenizer", tmp_path)

    def is_sent(size):
        text = "<tool_call>\n<function=f>\n<parameter=a>\n" + "1" * size
        [run] = driver("parse", tools=[tool("f", a={"type": "integer"})], runs=[[text]])
        return any(step == 0 and "111" in piece for step, _, piece in run["pieces"])

    assert (is_sent(256), is_sent(257)) == (False, True)


def test_the_ids_of_a_tokenizer(driver, tmp_path):
    def load(size):
        model = {"vocab": {"a": size - 1}, "merges": []}
        description = {"model": model, "pre_tokenizer": {"type": "ByteLevel"}}
        (tmp_path / "tokenizer.json").write_text(json.dumps(description))
        return driver("load_tokenizer", tmp_path)

    assert load(2_097_152) == 2_097_152
    with pytest.raises(StraitError, match="outside 0 to"):
        load(2_097_153)


def test_the_tokens_of_a_gguf_file(driver, tmp_path):
    def text_key(name, value):
        return gguf_text("tokenizer.ggml." + name) + struct.pack("<I", 8) + gguf_text(value)

    def list_key(name, kind, count, items):
        return gguf_text("tokenizer.ggml." + name) + struct.pack("<IIQ", 9, kind, count) + items

    most = 2_097_152
    tokens = b"".join(b"\6\0\0\0\0\0\0\0%06x" % n for n in range(most + 1))

    def load(count):
        keys = [
            text_key("model", "gpt2"),
            text_key("pre", "gpt-2"),
            list_key("tokens", 8, count, tokens[: 14 * count]),
            list_key("token_type", 0, count, b"\1" * count),
            list_key("merges", 8, 0, b""),
        ]
        path = tmp_path / "model.gguf"
        path.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, len(keys)) + b"".join(keys))
        return driver("load_gguf", path)

    assert load(most) == most
    with pytest.raises(StraitError, match="over the limit"):
        load(most + 1)
