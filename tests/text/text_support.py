"""The driver's protocol, awkward text, and small tokenizers shaped like the real ones."""

import json
import random

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as pre
from tokenizers.trainers import BpeTrainer

QWEN_TEMPLATES = ["qwen3.5", "qwen3.5-small", "qwen3.6", "qwen3.8"]
# As ToolFormat and ToolUse::Choice number them.
NO_TOOLS, XML_FORM, JSON_FORM = range(3)
CHOICE_NONE = 1


class StraitError(Exception):
    pass


class Driver:
    def __init__(self, process):
        self.process = process

    def __call__(self, op, text="", **fields):
        request = json.dumps({"op": op, "text": str(text), **fields})
        self.process.stdin.write(request.encode() + b"\n")
        self.process.stdin.flush()
        reply = json.loads(self.process.stdout.readline())
        if "error" in reply:
            assert "\n" not in reply["error"]
            raise StraitError(reply["error"])
        return reply["result"]


def tool(name, /, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def xml_call(name, /, **values):
    parameters = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def word_pattern(letters, digits):
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{digits}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


FAMILIES = {
    "qwen2": word_pattern(r"\p{L}", r"\p{N}"),
    "qwen3_5": word_pattern(r"\p{L}\p{M}", r"\p{N}"),
    "llama3": word_pattern(r"\p{L}", r"\p{N}{1,3}"),
    "smollm2": None,
}
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|image_pad|>", "<|bos|>"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]

FRAGMENTS = [
    *["the", "quick", "brown", "fox", "Don't", "I'LL", "we've", "it'ſ", "HTTPServer", "a_b"],
    *["0", "7", "42", "1234567", "3.14", "½", "²³", "٣٤", "Ⅷ"],
    *["中文分词", "こんにちは", "한국어", "हिन्दी", "ภาษาไทย", "العربية", "Привет", "café"],
    *[
        "e\u0301",
        "a\u0323\u0307",
        "\u0307\u0323",
        "\u1112\u1161\u11ab",
        "\u11a7",
        "\u212b",
        "\u0338",
    ],
    *["👩\u200d👩\u200d👧", "🇳🇴", "❤\ufe0f", "\ufffd", "\ufeff", "\x00", "\x1c", "\x7f"],
    *[" ", " ", " ", "  ", "    ", "\t", "\n", "\n\n", "\r\n", " \n ", "\x0b", "\x85", "\xa0"],
    *["\u180e", "\u2028", "\u3000", "\u200b"],
    *["def f(x):\n    return x**2\n", "if (a<b) {\n\t\tb->c[0];\n}", '{"k": "v\\n"}', "...", "'"],
    *["<", "<|", "|>", ">"],
]


def random_text(rng, extra=(), length=20):
    def fragment():
        if rng.random() < 0.9:
            return rng.choice([*FRAGMENTS, *extra])
        return chr(rng.randrange(*rng.choice([(0, 0x500), (0x500, 0xD800), (0xE000, 0x20000)])))

    return "".join(fragment() for _ in range(rng.randrange(length)))


def train_tokenizer(family):
    tokenizer = Tokenizer(models.BPE(ignore_merges=family == "llama3"))
    pattern = FAMILIES[family]
    first = pre.Split(Regex(pattern), "isolated") if pattern else pre.Digits(individual_digits=True)
    byte_level = pre.ByteLevel(add_prefix_space=False, use_regex=pattern is None)
    tokenizer.pre_tokenizer = pre.Sequence([first, byte_level])
    tokenizer.decoder = decoders.ByteLevel()
    if family.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
    rng = random.Random(0)
    alphabet = pre.ByteLevel.alphabet()
    trainer = BpeTrainer(vocab_size=1500, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([random_text(rng) for _ in range(1000)], trainer)
    if family == "llama3":
        # With merges missing, some words are reached only through ignore_merges.
        description = json.loads(tokenizer.to_str())
        del description["model"]["merges"][::10]
        tokenizer = Tokenizer.from_str(json.dumps(description))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in TAGS])
    tokenizer.add_tokens([AddedToken("brownfox", normalized=True), AddedToken("<think>>")])
    if family == "llama3":
        bos = [("<|bos|>", tokenizer.token_to_id("<|bos|>"))]
        template = processors.TemplateProcessing(single="<|bos|> $A", special_tokens=bos)
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    return tokenizer
