"""The MTP head's logits against PyTorch. A wrongly wired head still gives the right text."""

import json
import subprocess
from dataclasses import replace

import pytest
import quantised_writers as writers
import torch
from draft_heads import DraftHead, narrowed, save_with_draft_head
from gguf_files import convert
from quantised_models import DENSE, FLASH, MOE, PROJECTIONS, RELEASES, Release
from random_models import RandomModel, random_tokens

PROMPT = random_tokens(60)


@pytest.fixture
def check_drafts(bin_dir):
    def check(model, exact, narrow=narrowed, tokens=PROMPT):
        prompt = " ".join(map(str, tokens))
        result = subprocess.run(
            [bin_dir / "write_drafts", model], input=prompt, capture_output=True, text=True
        )
        assert result.returncode == 0 and not result.stderr, result.stderr
        rounds = [json.loads(line) for line in result.stdout.splitlines()]
        lengths = [len(each["tokens"]) for each in rounds]
        assert len({b - a for a, b in zip(lengths, lengths[1:], strict=False)}) > 1
        head = DraftHead(exact)
        matrix = narrow(head.trunk.lm_head.weight.detach())
        for each in rounds:
            expected = head.inputs_of_the_lm_head(each["tokens"], each["drafts"]) @ matrix.T
            torch.testing.assert_close(torch.tensor(each["logits"]), expected, atol=1e-3, rtol=0)

    return check


@pytest.mark.parametrize(
    "model",
    [
        RandomModel("qwen3_5", {"tie_word_embeddings": True}),
        RandomModel("qwen3_5_moe"),
        RandomModel("qwen3_next", fused_experts=False),
        RandomModel("qwen4_exp"),
    ],
    ids=lambda model: model.family,
)
def test_floats(check_drafts, tmp_path, model):
    folder = save_with_draft_head(model, tmp_path)
    check_drafts(folder, folder)


def test_a_vocabulary_with_rare_tokens(check_drafts, tmp_path):
    folder = save_with_draft_head(RandomModel("qwen3_5", {"vocab_size": 2100}), tmp_path)
    check_drafts(folder, folder, tokens=[8 * token for token in PROMPT])


@pytest.mark.parametrize(
    "release",
    [
        replace(RELEASES["qwen_fp8-moe"], model=replace(MOE, nested=False)),
        replace(RELEASES["plain_nvfp4-flash"], model=replace(FLASH, nested=False)),
        Release(
            DENSE,
            {f"{PROJECTIONS}|mtp.fc|lm_head": writers.fp8_blocks},
            {"quant_method": "fp8", "weight_block_size": [128, 128]},
        ),
        RELEASES["awq_g64-dense"],
    ],
    ids=["fp8", "nvfp4", "fp8_with_the_heads", "awq"],
)
def test_quantised(check_drafts, tmp_path, release):
    release.save(tmp_path, save_with_draft_head(release.model, tmp_path / "floats"))
    check_drafts(tmp_path / "stored", tmp_path / "exact")


@pytest.mark.parametrize(
    ("family", "types", "narrow"),
    [("qwen3_5_moe", {"": "Q8_0"}, narrowed), ("qwen3_5", {"": "Q4_0"}, torch.clone)],
    ids=["q8_0", "q4_0"],
)
def test_gguf(check_drafts, tmp_path, family, types, narrow):
    model = RandomModel(
        family, {"linear_value_head_dim": 32, "shared_expert_intermediate_size": 64}
    )
    folder = save_with_draft_head(model, tmp_path)
    check_drafts(convert(folder, types).write(tmp_path / "model.gguf"), folder, narrow)
