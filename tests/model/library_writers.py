"""The producers' own quantisers, in the form of quantised_writers.py. They skip if absent."""

import pytest
import torch
from torch.nn.functional import pad


def _compressor(format_name, arguments):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    return BaseCompressor.get_value_from_registry(format_name), scheme


def compressed_tensors_read(stored, format_name, arguments):
    compressor, scheme = _compressor(format_name, arguments)
    if "weight_global_scale" in stored:
        # Its decompress() rounds NVFP4 to bf16, so the library does the steps one by one.
        from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
        from compressed_tensors.quantization.lifecycle.forward import dequantize

        rows, pairs = stored["weight_packed"].shape
        values = unpack_fp4_from_uint8(stored["weight_packed"], rows, 2 * pairs, torch.float32)
        scales, whole = stored["weight_scale"].float(), stored["weight_global_scale"]
        return dequantize(values, scales, None, scheme.weights, torch.float32, global_scale=whole)
    wide = stored | {"weight_scale": stored["weight_scale"].float()}
    return compressor.decompress(wide, scheme)["weight"]


def compressed_tensors(weight, format_name, arguments, dtype=torch.bfloat16):
    compressor, scheme = _compressor(format_name, arguments)
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight = weight.to(dtype)
    rows, columns = weight.shape
    height, width = arguments.get("block_structure", (1, arguments.get("group_size", columns)))
    padded = pad(weight, (0, -columns % width, 0, -rows % height))
    tiles = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    state = {"weight": weight}
    if arguments["strategy"] == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        state["input_global_scale"] = torch.tensor([300.0])
    state["weight_scale"], state["weight_zero_point"] = calculate_qparams(
        tiles.amin((1, 3)), tiles.amax((1, 3)), scheme.weights, state.get("weight_global_scale")
    )
    stored = compressor.compress(state, scheme)
    return stored, compressed_tensors_read(stored, format_name, arguments)


def _modelopt():
    return pytest.importorskip("modelopt.torch.quantization.qtensor")


def modelopt_read(stored, shape):
    codes, scale = stored["weight"], stored["weight_scale"]
    if "weight_scale_2" in stored:
        return (
            _modelopt()
            .NVFP4QTensor(shape, torch.float32, codes)
            .dequantize(scale=scale, double_scale=stored["weight_scale_2"], block_sizes={-1: 16})
        )
    blocks = {-1: 128, -2: 128} if scale.ndim == 4 else None
    scale = scale[:, 0, :, 0] if blocks else scale.reshape(-1, 1)
    tensor = _modelopt().FP8QTensor(shape, torch.float32, codes)
    return tensor.dequantize(scale=scale, block_sizes=blocks)


def modelopt(weight, algorithm):
    if algorithm == "NVFP4":
        codes, scale, whole = _modelopt().NVFP4QTensor.quantize(weight, 16)
        stored = {"weight_scale_2": whole}
    elif algorithm == "FP8_PB_WO":
        codes, scale = _modelopt().FP8QTensor.quantize(weight, block_sizes={-1: 128, -2: 128})
        stored, scale = {}, scale[:, None, :, None]
    else:
        codes, scale = _modelopt().FP8QTensor.quantize(
            weight, axis=None if algorithm == "FP8" else 0
        )
        stored, scale = {}, scale.squeeze()
    if algorithm in ("FP8", "NVFP4"):
        stored["input_scale"] = torch.tensor(0.02)
    stored |= {"weight": codes._quantized_data, "weight_scale": scale}
    return stored, modelopt_read(stored, weight.shape)
