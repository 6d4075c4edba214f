import os
import subprocess
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from text_support import Driver

ROOT = Path(__file__).resolve().parent.parent


@pytest.fixture(scope="session")
def bin_dir():
    return Path(os.environ.get("STRAIT_BUILD", ROOT / "build")).resolve() / "bin"


@pytest.fixture(scope="session")
def driver(bin_dir):
    pipe = subprocess.PIPE
    with subprocess.Popen([bin_dir / "text_driver"], stdin=pipe, stdout=pipe) as process:
        yield Driver(process)


@pytest.fixture(scope="session")
def shared_dir():
    """Real configs and chat templates: other people's data, kept beside the checkout."""
    folder = ROOT.parent / "shared"
    if not folder.is_dir():
        pytest.skip(f"needs the real configs and templates in {folder}")
    return folder


@pytest.fixture(scope="session")
def smollm2():
    files = ["*config.json", "tokenizer.json", "model.safetensors"]
    return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)


@pytest.fixture(scope="session")
def run_score(bin_dir):
    def run(folder, tokens, *options):
        ids = ",".join(map(str, tokens))
        command = [bin_dir / "strait", "score", folder, "--token-ids", ids, "--json", *options]
        return subprocess.run(command, capture_output=True, text=True, timeout=300)

    return run
