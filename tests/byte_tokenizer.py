"""A tokenizer whose ids a test can count in its head."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

END_OF_TEXT = 257


def save_byte_tokenizer(folder, special=(), added=()):
    """Each byte is its own id and, as in Qwen's vocabulary, a blank line is one token.

    Qwen's turn and think tokens come next, and then the `special` and the other `added` ones.
    """
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    stand_ins = iter(sorted(sign for sign in alphabet if ord(sign) > 255))
    pieces = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
    vocabulary = {piece: i for i, piece in enumerate([*pieces, "ĊĊ"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("Ċ", "Ċ")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens(list(added))
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer
