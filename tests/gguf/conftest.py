from copy import deepcopy

import pytest
from cli_support import Strait
from gguf_files import convert
from random_models import RandomModel


@pytest.fixture(scope="session")
def strait(bin_dir):
    return Strait(bin_dir / "strait")


@pytest.fixture(scope="session")
def converted_hybrid(tmp_path_factory):
    folder = RandomModel("qwen3_5_moe").save(tmp_path_factory.mktemp("hybrid"))
    return convert(folder, {"": "BF16"})


@pytest.fixture
def hybrid_file(converted_hybrid):
    """Not written yet, so that a test can alter it."""
    return deepcopy(converted_hybrid)
