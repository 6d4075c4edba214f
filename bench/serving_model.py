"""Gives a bare config.json the tokenizer and template that a server needs."""

import json
import shutil
from pathlib import Path
from pydoc_data.topics import topics

# Python's own help: English with code in it, and on every machine that can run this.
CORPUS = "\n".join(topics.values())

TEMPLATE = Path(__file__).resolve().parent.parent / "tests" / "server" / "chat_template.jinja"
QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TAGS = [f"<{end}{tag}>" for tag in ["tool_call", "tool_response", "think"] for end in ["", "/"]]


def train_tokenizer(vocabulary: int, folder: Path) -> None:
    """One in Qwen's style, filled up to the model's size, which the cost of sampling follows."""
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

    size = vocabulary - len(SPECIAL) - len(TAGS)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(QWEN_SPLIT), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([CORPUS], trainer)

    spec = json.loads(tokenizer.to_str())
    known = spec["model"]["vocab"]
    known |= {f"Ġw{index}": index for index in range(len(known), size)}
    tokenizer = Tokenizer.from_str(json.dumps(spec))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens(TAGS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))


def make_model_folder(config: Path, tokenizer: Path | None, folder: Path) -> None:
    folder.mkdir()
    shutil.copyfile(config, folder / "config.json")
    if tokenizer:
        for file in [*tokenizer.glob("tokenizer*.json"), *tokenizer.glob("chat_template.*")]:
            shutil.copyfile(file, folder / file.name)
        return
    keys = json.loads(config.read_text())
    train_tokenizer(keys.get("text_config", keys)["vocab_size"], folder)
    shutil.copyfile(TEMPLATE, folder / "chat_template.jinja")
