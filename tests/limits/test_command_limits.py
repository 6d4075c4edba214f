"""The limits on a command's input and options: each at its value, and one step past it."""

import json

import pytest
from caps import MIB, run_capped
from served_hybrid import save_served_hybrid


@pytest.fixture(scope="module")
def strait(bin_dir, tmp_path_factory):
    """The error that a command has for the options, or an empty string."""
    model = save_served_hybrid(tmp_path_factory.mktemp("limits") / "hybrid")

    def run(command, *options, **settings):
        words = [bin_dir / "strait", command, model, "--device=cpu", "--threads=1", *options]
        result = run_capped(words, **settings)
        assert result.returncode >= 0
        return result.stderr if result.returncode else ""

    return run


@pytest.mark.parametrize(
    ("flag", "within", "past"),
    [
        ("temperature", [0, 100], [-0.001, 100.001]),
        ("top-k", [-1], [-2]),
        ("top-p", [1e-6, 1], [0, 1.001]),
        ("min-p", [0, 1], [-0.001, 1.001]),
        ("repetition-penalty", [0.01, 100], [0.0099, 100.001]),
        ("presence-penalty", [-2, 2], [-2.001, 2.001]),
        ("frequency-penalty", [-2, 2], [-2.001, 2.001]),
        ("seed", [0], [-1]),
        ("stop", ["a" * 1024], ["a" * 1025]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_sampling_options(strait, flag, within, past):
    def generate(value):
        return strait("generate", "--prompt=a", "--max-tokens=2", f"--{flag}={value}")

    assert not any(map(generate, within))
    assert all(flag in generate(value) for value in past)


def test_the_number_of_stop_strings(strait):
    def generate(count):
        stops = [f"--stop=end{number}" for number in range(count)]
        return strait("generate", "--prompt=a", "--max-tokens=2", *stops)

    assert generate(64) == ""
    assert "at most 64" in generate(65)


def test_the_number_of_drafts(bin_dir, tmp_path):
    model = save_served_hybrid(tmp_path / "hybrid")

    def notices(count):
        config = json.dumps({"num_speculative_tokens": count})
        command = [bin_dir / "strait", "inspect", model, "--speculative-config", config]
        return run_capped(command, check=True).stderr

    assert notices(7) == ""
    assert "cut to 7" in notices(8)


# Running so much input would take hours. At the limit, it gets as far as the next check.


def test_a_prompt_on_standard_input(strait):
    assert "prompt is too long" in strait("generate", input="a" * (16 * MIB))
    assert "limit of 16" in strait("generate", input="a" * (16 * MIB + 1))


def test_a_file_to_score(strait, tmp_path):
    def score(size):
        with (tmp_path / "zeros").open("wb") as file:
            file.truncate(size)
        return strait("score", "--file", tmp_path / "zeros")

    assert "not text" in score(1024 * MIB)
    assert "limit of 1" in score(1024 * MIB + 1)


def test_the_tokens_of_a_benchmark(strait):
    def bench(input_length):
        sizes = [f"--input-len={input_length}", "--output-len=1", "--concurrency=100"]
        return strait("bench", *sizes, "--max-model-len=2000000")

    assert "--max-model-len" in bench(999_999)
    assert "limit of 100000000" in bench(1_000_000)
