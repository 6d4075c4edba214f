"""Quantisers in plain torch. Each gives a module's stored tensors and the weights they make."""

import torch
from torch.nn.functional import pad

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def to_e4m3(values):
    return values.clamp(-448, 448).to(E4M3)


def group_maxima(values, group):
    return values.abs().unflatten(-1, (-1, group)).amax(-1)


def fp8_tensor(weight):
    """ModelOpt's static form."""
    scale = weight.abs().max() / 448
    codes = to_e4m3(weight / scale)
    stored = {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.02)}
    return stored, codes.float() * scale


def fp8_channel(weight):
    scale = (weight.abs().amax(1, keepdim=True) / 448).bfloat16()
    codes = to_e4m3(weight / scale)
    return {"weight": codes, "weight_scale": scale}, codes.float() * scale


def fp8_blocks(weight, dtype=torch.float32):
    """Qwen's form."""
    rows, columns = weight.shape
    padded = pad(weight, (0, -columns % 128, 0, -rows % 128))
    scales = (group_maxima(group_maxima(padded, 128).T, 128).T / 448).to(dtype)
    each = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
    codes = to_e4m3(weight / each)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * each


def nvfp4(weight):
    """ModelOpt's form."""
    whole = weight.abs().max() / (6 * 448)
    scales = to_e4m3(group_maxima(weight, 16) / (6 * whole))
    each = scales.float().repeat_interleave(16, 1) * whole
    sizes = torch.bucketize(weight.abs() / each, (E2M1[1:] + E2M1[:-1]) / 2)
    codes = (sizes + 8 * (weight < 0)).to(torch.uint8)
    stored = {
        "weight": codes[:, 0::2] | codes[:, 1::2] << 4,
        "weight_scale": scales,
        "weight_scale_2": whole,
        "input_scale": torch.tensor(0.003),
    }
    return stored, E2M1[sizes] * weight.sign() * each


def q8_0(weight):
    """As llama.cpp rounds. It stores nothing, being the reference for quantising on load."""
    scales = (group_maxima(weight, 32) / 127).repeat_interleave(32, 1)
    scaled = (weight * (1 / scales)).double()
    return {}, (scaled.abs() + 0.5).floor().copysign(scaled).float() * scales.half()


def _int4(weight, group, symmetric, dtype):
    """Codes, scales and zero points, and the weights that they make."""
    groups = weight.unflatten(1, (-1, group if group > 0 else weight.shape[1]))
    high, low = groups.amax(2, keepdim=True), groups.amin(2, keepdim=True)
    if symmetric:
        high = torch.maximum(high, -low)
        low = -high
    scales = ((high - low) / 15).to(dtype)
    zeros = torch.full_like(low, 8) if symmetric else (-low / scales).round().clamp(1, 15)
    codes = ((groups / scales).round() + zeros).clamp(0, 15)
    return codes.flatten(1), scales[..., 0], zeros[..., 0], ((codes - zeros) * scales).flatten(1)


def _pack(nibbles, order=range(8)):
    """Eight neighbours in a row to a word."""
    eights = pad(nibbles, (0, -nibbles.shape[1] % 8)).long().unflatten(1, (-1, 8))
    return (eights[..., list(order)] << 4 * torch.arange(8)).sum(2).int()


def _int4_in_order(weight, seed, *arguments):
    """As _int4(), with columns grouped at random if there is a seed, and each column's group."""
    columns = weight.shape[1]
    places = torch.arange(columns)
    if seed is not None:
        places = torch.randperm(columns, generator=torch.Generator().manual_seed(seed))
    codes, scales, zeros, exact = _int4(weight[:, places.argsort()], *arguments)
    groups = places.int() // (columns // scales.shape[1])
    return codes[:, places], scales, zeros, exact[:, places], groups


def gptq(weight, group=128, symmetric=True, version=1, order=None):
    codes, scales, zeros, exact, groups = _int4_in_order(
        weight, order, group, symmetric, torch.float16
    )
    return {
        "qweight": _pack(codes).T,
        "qzeros": _pack(zeros.T - (1 if version == 1 else 0)),
        "scales": scales.T,
        "g_idx": groups,
    }, exact


def awq(weight, group=128):
    codes, scales, zeros, exact = _int4(weight, group, False, torch.float16)
    packed = {"qweight": _pack(codes.T, AWQ_ORDER), "qzeros": _pack(zeros.T, AWQ_ORDER)}
    return packed | {"scales": scales.T}, exact


def int4_packed(weight, group=32, order=None):
    """The asymmetric form of compressed-tensors."""
    codes, scales, zeros, exact, groups = _int4_in_order(
        weight, order, group, False, torch.bfloat16
    )
    stored = {
        "weight_packed": _pack(codes),
        "weight_scale": scales,
        "weight_zero_point": _pack(zeros.T).T,
        "weight_shape": torch.tensor(weight.shape),
    }
    return stored | ({} if order is None else {"weight_g_idx": groups}), exact
