import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


@pytest.fixture(scope="session")
def bin_dir():
    return Path(os.environ.get("STRAIT_BUILD", ROOT / "build")).resolve() / "bin"


@pytest.fixture(scope="session")
def shared_dir():
    """Real configs and chat templates: other people's data, kept beside the checkout."""
    folder = ROOT.parent / "shared"
    if not folder.is_dir():
        pytest.skip(f"needs the real configs and templates in {folder}")
    return folder
