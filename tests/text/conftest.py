import subprocess
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from text_support import FAMILIES, Driver, train_tokenizer


@pytest.fixture(scope="session")
def driver(bin_dir):
    pipe = subprocess.PIPE
    with subprocess.Popen([bin_dir / "text_driver"], stdin=pipe, stdout=pipe) as process:
        yield Driver(process)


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
