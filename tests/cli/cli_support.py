"""Runs the commands, on pipes or on a terminal, and builds models for them."""

import fcntl
import json
import os
import pty
import re
import select
import subprocess
import termios
from pathlib import Path

from byte_tokenizer import END_OF_TEXT, save_byte_tokenizer
from random_models import RandomModel
from safetensors.torch import load_file, save_file

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATIENCE = 120
HOSTILE = "safe\x1b]0;title\x07\x9b2J\rtext"

# As Qwen's templates do, it opens a think block in the prompt and leaves it out of the history.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n<think>"
    "{{ '\\n\\n</think>\\n\\n' if enable_thinking is false else '\\n' }}"
)


class Strait:
    def __init__(self, program):
        self.program = program

    def command(self, *arguments):
        return [str(part) for part in (self.program, *arguments)]

    def run(self, *arguments, stdin=""):
        data = stdin if isinstance(stdin, bytes) else stdin.encode()
        done = subprocess.run(
            self.command(*arguments), input=data, capture_output=True, timeout=PATIENCE
        )
        return done.returncode, done.stdout.decode(), done.stderr.decode()

    def both(self, *arguments, stdin=""):
        code, out, err = self.run(*arguments, stdin=stdin)
        assert code == 0, err
        return out, err

    def out(self, *arguments, stdin=""):
        return self.both(*arguments, stdin=stdin)[0]

    def json(self, *arguments, stdin=""):
        return json.loads(self.out(*arguments, "--json", stdin=stdin))

    def error(self, *arguments, stdin=""):
        """The message of a failure, which must be one line with a cause and a remedy."""
        code, out, err = self.run(*arguments, stdin=stdin)
        assert code > 0 and out == ""
        assert re.fullmatch(r"strait: .+; .+\n", err), err
        return err


class Terminal:
    """A program on a pseudo-terminal, which turns Ctrl-C into a signal as a real one does."""

    def __init__(self, command):
        self.screen, device = pty.openpty()
        termios.tcsetwinsize(device, (24, 100))
        self.process = subprocess.Popen(
            command,
            stdin=device,
            stdout=device,
            stderr=device,
            env=os.environ | {"TERM": "xterm"},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(device)
        self.unread = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.screen)

    def type(self, keys):
        os.write(self.screen, keys.encode())

    def until(self, pattern):
        while not (match := re.search(pattern.encode(), self.unread, re.DOTALL)):
            assert select.select([self.screen], [], [], PATIENCE)[0], self.unread
            self.unread += os.read(self.screen, 4096)
        seen, self.unread = self.unread[: match.end()], self.unread[match.end() :]
        return seen.decode(errors="replace")

    def until_reading(self):
        """The editor sees Ctrl-C only while it waits for a key, and not while it echoes one."""
        while Path(f"/proc/{self.process.pid}/stat").read_text().split()[2] != "S":
            select.select([], [], [], 0.01)

    def until_prompt(self):
        seen = self.until(r"\x1b\[\?2004h.*?> ")
        # Keys that come before the editor has taken over would be the terminal's to handle.
        while termios.tcgetattr(self.screen)[3] & termios.ICANON:
            select.select([], [], [], 0.01)
        return seen


def save_tokenizer(folder):
    return save_byte_tokenizer(folder, added=["Pondering", HOSTILE])


def save_hybrid(folder):
    config = {"vocab_size": 320, "eos_token_id": END_OF_TEXT, "num_hidden_layers": 4}
    RandomModel("qwen3_5_moe", config).save(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return save_tokenizer(folder)


def script(folder, tokenizer, successors):
    """Rewires a model so that each of these tokens is followed by its successor."""
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if re.search(r"o_proj|out_proj|down_proj|embed_tokens|lm_head|model\.norm", name):
            tensor.zero_()
    for axis, pair in enumerate(successors.items()):
        [token], [successor] = (tokenizer.encode(text).ids for text in pair)
        tensors["model.embed_tokens.weight"][token, axis] = 1
        tensors["lm_head.weight"][successor, axis] = 10
    save_file(tensors, folder / "model.safetensors")
