"""Runs each fuzz target: on its seeds, or under libFuzzer for $FUZZ_SECONDS (`./run fuzz`)."""

import os
import subprocess

import pytest
from fuzz_seeds import SEEDS, save_fixtures


@pytest.fixture(scope="module")
def workshop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    save_fixtures(folder)
    return folder


def libfuzzer_arguments(kept, seeds, seconds):
    """Findings are kept with the corpus, so that they come up again until they are fixed."""
    kept.mkdir(parents=True, exist_ok=True)
    return [
        f"-max_total_time={seconds}",
        f"-artifact_prefix={kept}/",
        "-timeout=30",  # past Strait's own limits on a template and a grammar
        "-entropic_scale_per_exec_time=1",
        "-print_final_stats=1",
        "-print_funcs=0",
        "-verbosity=0",
        kept,
        seeds,
    ]


@pytest.mark.parametrize("target", SEEDS)
def test_target(bin_dir, workshop, tmp_path, target):
    seeds = tmp_path / "seeds"
    seeds.mkdir()
    for index, seed in enumerate(SEEDS[target](tmp_path)):
        (seeds / str(index)).write_bytes(seed)
    arguments = sorted(seeds.iterdir())
    assert arguments
    if seconds := os.environ.get("FUZZ_SECONDS"):
        arguments = libfuzzer_arguments(bin_dir.parent / "corpus" / target, seeds, seconds)
    env = os.environ | {"FUZZ_TARGET": target}
    assert subprocess.run([bin_dir / "fuzz", *arguments], cwd=workshop, env=env).returncode == 0
