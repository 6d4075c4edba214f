"""Makes valid blocks of GGUF's quantised types from random bits."""

import math

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

# Where a block has its F16 scales and offsets.
_HALVES = {
    **{name: [0] for name in ["Q8_0", "Q4_0", "Q5_0", "IQ4_NL", "IQ4_XS"]},
    **{name: [0, 2] for name in ["Q4_1", "Q5_1", "Q4_K", "Q5_K"]},
    **{"Q2_K": [80, 82], "Q3_K": [108], "Q6_K": [208], "MXFP4": [], "NVFP4": []},
}
QUANTISED = list(_HALVES)


def random_blocks(
    rng: np.random.Generator, kind: str, shape: tuple[int, ...], deviation: float = 1.0
) -> np.ndarray:
    """Rows of blocks with every bit random but for their wide scales, which give the deviation."""
    weights, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = rng.integers(0, 256, (math.prod(shape) // weights, size), np.uint8)
    if kind == "MXFP4":
        blocks[:, 0] = round(127 + math.log2(deviation / 3)) + rng.integers(-1, 2, len(blocks))
    elif kind == "NVFP4":
        blocks[:, :4] &= 0x7F
    else:
        # With signs of both kinds, a row's mean is near zero whatever the offsets.
        signed = rng.uniform(0.5, 1, (len(blocks), 1)) * rng.choice([-1, 1], (len(blocks), 1))
        gain = 1.0
        for _ in range(2):
            for at, weight in zip(_HALVES[kind], [1, -7 if "_1" in kind else 5], strict=False):
                blocks[:, at : at + 2] = (signed * weight * gain).astype(np.float16).view(np.uint8)
            gain = deviation / gguf.dequantize(blocks[:64], Type[kind]).std()
    return blocks.reshape(*shape[:-1], -1)
