"""Each block type against the gguf package's dequantiser."""

import subprocess

import gguf
import numpy as np
import pytest
from gguf_blocks import QUANTISED, random_blocks
from gguf_files import FLOATS, Gguf, Type

SHAPE = (24, 768)


@pytest.fixture
def check(bin_dir, tmp_path):
    def compare(stored, kind):
        file = Gguf({"general.architecture": "llama"}, {"x": (stored, kind)})
        command = [bin_dir / "gguf_tensor", file.write(tmp_path / "x.gguf"), "x"]
        values = np.frombuffer(subprocess.check_output(command), np.float32)
        np.testing.assert_array_equal(values, gguf.dequantize(stored, Type[kind]).ravel())

    return compare


@pytest.mark.parametrize("kind", FLOATS)
def test_floats(check, kind):
    values = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    check(gguf.quantize(values, Type[kind]), kind)


@pytest.mark.parametrize("kind", QUANTISED)
def test_random_blocks(check, kind):
    check(random_blocks(np.random.default_rng(0), kind, SHAPE), kind)


def test_the_range_of_mxfp4_scales(check):
    blocks = random_blocks(np.random.default_rng(0), "MXFP4", (253, 32))
    blocks[:, 0] = range(253)
    check(blocks, "MXFP4")
