"""Flash-Next through `generate` and the server."""

import random

from byte_tokenizer import END_OF_TEXT, save_byte_tokenizer
from cli_support import Strait
from random_models import RandomModel


def prose(letters, seed):
    return "".join(random.Random(seed).choices("abcdefghij", k=letters))


def test_a_cached_prefix_changes_no_reply(start_server, bin_dir, tmp_path):
    config = {"vocab_size": 262, "eos_token_id": END_OF_TEXT}
    model = RandomModel("qwen4_exp", config, nested=True, fused_experts=False).save(tmp_path)
    save_byte_tokenizer(model)
    server = start_server("--dtype", "float32", model=model)

    def complete(prompt, **fields):
        response = server.complete(prompt, max_tokens=24, temperature=0, logprobs=0, **fields)
        return response.choices[0], response.usage.prompt_tokens_details.cached_tokens

    # The third request starts from the state after the common part: within a block, and with an
    # end token in its n-grams.
    common = prose(148, 0) + "<|endoftext|>a"
    prompts = [common + letter + prose(30, 1) for letter in "xyz"]
    *_, (warm, cached) = map(complete, prompts)
    assert cached == 150
    cold, cached = complete(prompts[-1], cache_salt="apart")
    assert cached == 0
    assert warm.text == cold.text
    pairs = zip(warm.logprobs.token_logprobs, cold.logprobs.token_logprobs, strict=True)
    assert max(abs(a - b) for a, b in pairs) < 1e-4

    options = "--raw", "--prompt", prompts[-1], "--max-tokens", 24, "--dtype", "float32"
    assert Strait(bin_dir / "strait").out("generate", model, *options).strip() == warm.text.strip()
