import subprocess

import pytest


@pytest.fixture(scope="session")
def run_score(bin_dir):
    def run(folder, tokens, *options):
        ids = ",".join(map(str, tokens))
        command = [bin_dir / "strait", "score", folder, "--token-ids", ids, "--json", *options]
        return subprocess.run(command, capture_output=True, text=True, timeout=300)

    return run
