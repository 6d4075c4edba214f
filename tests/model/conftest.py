import json
import subprocess

import pytest


@pytest.fixture(scope="session")
def saved_model(tmp_path_factory):
    """Saves a RandomModel once, and gives its folder."""
    folders = {}

    def save(model):
        if repr(model) not in folders:
            folders[repr(model)] = model.save(tmp_path_factory.mktemp("floats"))
        return folders[repr(model)]

    return save


@pytest.fixture(scope="session")
def inspect_values(bin_dir):
    def run(model, *options):
        command = [bin_dir / "strait", "inspect", model, "--json", *options]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)["values"]

    return run
