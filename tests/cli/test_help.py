import re
import shlex

import pytest

COMMANDS = ["chat", "generate", "serve", "batch", "score", "inspect", "bench"]


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)])
def test_help_has_examples_that_parse(strait, command):
    text = strait.out(*command, "--help")
    examples = re.findall(r"^  (?:\w+=\S+ )?strait ([^<#\n]*)", text.split("Examples:")[1], re.M)
    assert len(examples) >= 2
    for example in examples:
        words = shlex.split(example)
        assert command in ([], words[:1])
        known = strait.out(words[0], "--help")
        for flag in [word for word in words if word.startswith("-")]:
            assert re.search(rf"\s{flag}\b", known.split("Examples:")[0]), example


@pytest.mark.parametrize(
    ("line", "suggestion"),
    [
        ("generate MODEL --promt Hi", "--prompt"),
        ("generate --pormpt=Hi", "--prompt"),
        ("generate MODEL -prompt Hi", "--prompt"),
        ("chat --temp 0", "--temperature"),
        ("chat --max_tokens 5", "--max-tokens"),
        ("chat --no-thinkng", "--no-thinking"),
        ("inspect MODEL --JSON", "--json"),
        ("serve MODEL --prot 1", "--port"),
        ("serve MODEL --max-model-length 9", "--max-model-len"),
        ("batch MODEL --ouput x", "--output"),
        ("--verison", "--version"),
        ("serv MODEL --port 1", "serve"),
        ("benchmark", "bench"),
        ("chat --zebra", None),
        ("serve MODEL -i x", None),
        ("dance", None),
    ],
)
def test_a_mistyped_word_gets_a_suggestion(strait, line, suggestion):
    code, _, message = strait.run(*line.split())
    assert code == 2 and re.search("is not a (flag|command)", message)
    assert re.findall(r"did you mean (.*)\?", message) == ([suggestion] if suggestion else [])


def test_the_model_has_no_flag(strait):
    assert "with no flag" in strait.error("chat", "--model", "x")
