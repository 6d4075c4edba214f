import shutil

import pytest
from cli_support import HOSTILE, Strait, save_hybrid, save_tokenizer, script


@pytest.fixture(scope="session")
def strait(bin_dir):
    return Strait(bin_dir / "strait")


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    save_hybrid(folder)
    return folder


@pytest.fixture
def hybrid_copy(hybrid, tmp_path):
    return shutil.copytree(hybrid, tmp_path / "model")


@pytest.fixture(scope="session")
def thinker(hybrid, tmp_path_factory):
    """Thinks one word if it may, and then answers with text that attacks a terminal."""
    folder = shutil.copytree(hybrid, tmp_path_factory.mktemp("thinker") / "model")
    successors = {
        "\n": "Pondering",
        "Pondering": "</think>",
        "</think>": "\n\n",
        "\n\n": HOSTILE,
        HOSTILE: "<|im_end|>",
    }
    script(folder, save_tokenizer(folder), successors)
    return folder
