"""Naive statements of the integer codes, for the tests of the quantized operators."""

import struct

import pytest
import torch
from torch.utils._pytree import tree_map_only

import torch_npu


def int8(*sizes):
    return torch.randint(-128, 128, sizes, dtype=torch.int8)


def int4(*sizes):
    return torch.randint(-8, 8, sizes, dtype=torch.int32)


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


def scales(*sizes, dtype=torch.float32, size=1.0):
    return ((torch.rand(sizes) + 0.5) * size).to(dtype)


def pack(codes):
    nibbles = codes.long().unflatten(-1, (-1, 8)) % 16
    words = (nibbles * 16 ** torch.arange(8)).sum(-1)
    return torch.where(words >= 2**31, words - 2**32, words).int()


def unpack(words):
    nibbles = words.cpu().long().unsqueeze(-1) % 2**32 // 16 ** torch.arange(8) % 16
    return torch.where(nibbles >= 8, nibbles - 16, nibbles).flatten(-2)


def pack_scale(scale, offset=None):
    """The int64 form of float32 scales and whole offsets."""
    offsets = [0] * scale.numel() if offset is None else offset.flatten().tolist()
    words = [
        struct.unpack("I", struct.pack("f", value))[0] & 0xFFFFE000 | int(o) % 512 << 37 | 1 << 46
        for value, o in zip(scale.flatten().tolist(), offsets, strict=True)
    ]
    return torch.tensor(words).view(scale.shape)


def short_scales(*sizes, size=1.0):
    """Scales that lose nothing by being packed."""
    return scales(*sizes, dtype=torch.bfloat16, size=size).float()


def assert_codes(codes, real, highest=127):
    """`codes` are `real` rounded and saturated. Float32 may tip what is next to a tie."""
    codes = unpack(codes) if highest == 7 else codes.cpu()
    assert codes.shape == real.shape
    assert highest == 7 or codes.dtype == torch.int8
    assert (codes - real.clamp(-highest - 1, highest)).abs().max() <= 0.501


def assert_quantized_rows(codes, scale, real, highest=127):
    wanted = real.abs().amax(-1) / highest
    assert scale.dtype == torch.float32
    torch.testing.assert_close(scale.cpu().double(), wanted, rtol=1e-5, atol=0)
    assert_codes(codes, (real / wanted.unsqueeze(-1)).nan_to_num(), highest)


def run(op, /, *args, **kwargs):
    """Calls `op` with its tensors on the npu."""
    args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.npu, (args, kwargs))
    return op(*args, **kwargs)


def refused(op, argument, /, *args, **kwargs):
    name = op.__name__
    with pytest.raises(RuntimeError, match=f"{name}: '{argument}'") as error:
        run(op, *args, **kwargs)
    assert error.type is RuntimeError


def nz(tensor):
    tiled = torch_npu.npu_format_cast(tensor.npu(), torch_npu.Format.FRACTAL_NZ)
    assert torch_npu.get_npu_format(tiled) == torch_npu.Format.FRACTAL_NZ
    return tiled
