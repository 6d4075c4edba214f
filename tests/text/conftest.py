from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from text_support import FAMILIES, train_tokenizer


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A folder for each family, with a small tokenizer that has the family's pipeline."""
    folders = {family: tmp_path_factory.mktemp("tokenizer") for family in FAMILIES}
    for family, folder in folders.items():
        train_tokenizer(family).save(str(folder / "tokenizer.json"))
    return folders


@pytest.fixture(scope="session")
def smollm2():
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return Path(snapshot_download(model, allow_patterns=["tokenizer*.json"]))
