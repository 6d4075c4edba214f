import re
import shutil

import pytest
from cli_support import PATIENCE, Terminal


def prompt_counts(text):
    return [(int(new), int(old)) for new, old in re.findall(r"(\d+) new and (\d+) cached", text)]


def test_a_piped_chat_remembers_and_reuses_its_cache(strait, smollm2):
    lines = "\ufeffWhat is the capital of France?\r\n\r\nAnd of Italy?"
    out, err = strait.both("chat", smollm2, "--max-tokens", 24, stdin=lines)
    assert re.search("Paris.*Rome", out, re.DOTALL)
    assert err.count("tok/s") == 2
    (first, _), (_, cached) = prompt_counts(err)
    assert cached > first


def test_ctrl_c_stops_a_reply_and_keeps_the_chat(strait, smollm2):
    with Terminal(strait.command("chat", smollm2)) as terminal:
        terminal.until_prompt()
        terminal.type("Write a very long story about a dragon.\r")
        terminal.until(r"dragon\..*?\w+ \w+ \w+")
        terminal.type("\x03")
        assert "[stopped]" in terminal.until_prompt()

        terminal.type("never sent")
        terminal.until("never sent")
        terminal.until_reading()
        terminal.type("\x03")
        terminal.until_prompt()

        terminal.type("Stop. What is the capital of France?\r")
        terminal.until("Paris")
        terminal.type("\x03")
        [(_, cached)] = prompt_counts(terminal.until("cached"))
        assert cached > 30

        terminal.until_prompt()
        terminal.type("\x04")
        assert terminal.process.wait(PATIENCE) == 0


def test_editing_history_and_pastes(strait, thinker):
    def prompt_length_after(keys):
        terminal.until_prompt()
        terminal.type("/clear\r")
        terminal.until_prompt()
        terminal.type(keys + "\r")
        [counts] = prompt_counts(terminal.until("cached"))
        return sum(counts)

    # The tokenizer has one token a byte.
    with Terminal(strait.command("chat", thinker)) as terminal:
        markup = prompt_length_after("x") - 1
        assert prompt_length_after("é世界\x7f") == markup + len("é世".encode())
        assert prompt_length_after("\x1b[A\x1b[A") == markup + len("é世".encode())
        assert prompt_length_after("\x1b[200~one\rtwo\x1b[201~") == markup + len("one\ntwo")


def test_a_full_context_loses_nothing(strait, thinker):
    with Terminal(strait.command("chat", thinker, "--max-model-len", 128)) as terminal:
        terminal.until_prompt()
        terminal.type("first\r")
        [(first, _)] = prompt_counts(terminal.until_prompt())
        terminal.type("long " * 30 + "\r")
        assert re.search("too long.*holds 128.*/clear", terminal.until_prompt())
        terminal.type("second\r")
        [(_, cached)] = prompt_counts(terminal.until_prompt())
        assert cached == first - len(["<think>", "\n"])


def test_a_piped_message_too_long_is_a_failure(strait, thinker):
    assert "too long" in strait.error("chat", thinker, "--max-model-len", 64, stdin="long " * 30)


def test_reasoning_is_apart_and_controls_are_defused(strait, thinker):
    out, err = strait.both("chat", thinker, stdin="hello\n")
    assert out == "safe␛]0;title␇�2Jtext\n"
    assert "[thinking]\nPondering\n[end of thinking]\n" in err
    out_without, err = strait.both("chat", thinker, "--no-thinking", stdin="hello\n")
    assert out_without == out and "thinking" not in err


@pytest.mark.parametrize("thinking", ["--thinking", "--no-thinking"])
@pytest.mark.parametrize("template", ["qwen3.5-small", "qwen3.5", "qwen3.6", "qwen3.8"])
def test_a_hybrid_never_reads_a_turn_twice(strait, hybrid_copy, shared_dir, template, thinking):
    shutil.copy(shared_dir / "templates" / f"{template}.jinja", hybrid_copy / "chat_template.jinja")
    lines = "long " * 60 + "\nsecond\nthird\n"
    _, err = strait.both("chat", hybrid_copy, thinking, "--max-tokens", 12, stdin=lines)
    counts = prompt_counts(err)
    assert len(counts) == 3
    think_block = len(["<think>", "\n\n", "</think>", "\n\n"])
    for before, (_, cached) in zip(counts, counts[1:], strict=False):
        assert cached >= sum(before) - think_block
