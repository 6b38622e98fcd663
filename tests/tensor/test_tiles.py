"""Tiled tensors have the card's bytes, and their views are true views."""

import ctypes
import random

import pytest
import torch
from torch.nn import functional

import torch_npu
from support import measures_memory, run_python
from torch_npu import Format

pytestmark = pytest.mark.filterwarnings("ignore:On the card, a view of rank")

DTYPES = (torch.int8, torch.float16, torch.float32, torch.int64, torch.complex128)
FOUR = [(3, 17, 5, 7), (17, 33, 1, 2), (16, 16, 2, 2), (1, 1, 1, 1)]
FIVE = [(3, 17, 2, 5, 3), (17, 33, 1, 2, 1), (16, 16, 2, 1, 2)]
MATRICES = [(15, 33), (17, 1), (32, 64), (2, 3, 19, 47)]


def split(x, dim, width):
    """Pads one dimension to whole tiles, and splits it into the tile and the place within."""
    dim %= x.dim()
    padded = functional.pad(x, [0, 0] * (x.dim() - 1 - dim) + [0, -x.shape[dim] % width])
    return padded.unflatten(dim, (-1, width))


def nz(x, width):
    tiles = split(split(x, -1, width), -3, 16)  # ..., M1, 16, K1, C0
    return tiles.movedim(-2, -4)


STATEMENTS = {
    Format.NC1HWC0: (FOUR, lambda x: split(x, 1, 16).permute(0, 1, 3, 4, 2)),
    Format.FRACTAL_Z: (FOUR, lambda x: split(split(x, 1, 16), 0, 16).permute(2, 4, 5, 0, 1, 3)),
    Format.NDHWC: (FIVE, lambda x: x.permute(0, 2, 3, 4, 1)),
    Format.NDC1HWC0: (FIVE, lambda x: split(x, 1, 16).permute(0, 3, 1, 4, 5, 2)),
    Format.FRACTAL_Z_3D: (
        FIVE,
        lambda x: split(split(x, 1, 16), 0, 16).permute(4, 2, 5, 6, 0, 1, 3),
    ),
    Format.FRACTAL_NZ: (MATRICES, lambda x: nz(x, 32 if x.itemsize == 1 else 16)),
    Format.FRACTAL_NZ_C0_16: (MATRICES, lambda x: nz(x, 16)),
    Format.FRACTAL_NZ_C0_32: (MATRICES, lambda x: nz(x, 32)),
    Format.FRACTAL_NZ_C0_2: (MATRICES, lambda x: nz(x, 2)),
    Format.FRACTAL_NZ_C0_4: (MATRICES, lambda x: nz(x, 4)),
    Format.FRACTAL_NZ_C0_8: (MATRICES, lambda x: nz(x, 8)),
}


def bytes_at(tensor):
    return ctypes.string_at(tensor.data_ptr(), tensor.untyped_storage().nbytes())


def stated_bytes(x, tiled):
    return STATEMENTS[tiled][1](x).contiguous().numpy().tobytes()


def nonzero_values(shape, dtype):
    return torch.randint(1, 100, shape).to(dtype)


def soil_free_memory():
    """So that padding is zero only if something zeroed it."""
    torch.full((1 << 20,), -1, dtype=torch.int8, device="npu")


@pytest.mark.parametrize("tiled", STATEMENTS, ids=str)
def test_the_bytes_are_padded_split_and_permuted(tiled):
    for shape in STATEMENTS[tiled][0]:
        for dtype in DTYPES:
            x = nonzero_values(shape, dtype)
            soil_free_memory()
            cast = torch_npu.npu_format_cast(x.npu(), tiled)
            assert torch_npu.get_npu_format(cast) == tiled
            assert bytes_at(cast) == stated_bytes(x, tiled), (shape, dtype)
            assert bytes_at(torch_npu.npu_format_cast(cast, Format.ND)) == x.numpy().tobytes()


@pytest.mark.parametrize("tiled", [Format.NC1HWC0, Format.FRACTAL_Z, Format.FRACTAL_NZ], ids=str)
def test_padding_stays_zero_under_operators(tiled):
    x = nonzero_values((3, 17, 5, 7), torch.float32)
    soil_free_memory()
    t = torch_npu.empty_with_format(x.shape, device="npu", acl_format=tiled)
    t.fill_(7).copy_(x).add_(1)
    assert bytes_at(t) == stated_bytes(x + 1, tiled)


@pytest.mark.parametrize(("first", "second"), [(3, 4), (4, 3), (32, 33), (33, 27), (27, 32)])
def test_a_cast_within_a_family_goes_straight_across(first, second):
    x = nonzero_values(STATEMENTS[first][0][0], torch.float16)
    cast = torch_npu.npu_format_cast(torch_npu.npu_format_cast(x.npu(), first), second)
    assert bytes_at(cast) == stated_bytes(x, second)


def random_view(choose, x):
    """A function that takes the same view of any tensor with the geometry of `x`."""
    dim = choose.randrange(x.dim())
    size = x.shape[dim]
    start = choose.randrange(size)
    length = choose.randint(1, size - start)
    step = choose.randint(1, 3)
    order = choose.sample(range(x.dim()), x.dim())
    views = [
        lambda t: t.narrow(dim, start, length),
        lambda t: t[(slice(None),) * dim + (slice(start, None, step),)],
        lambda t: t.permute(order),
    ]
    if x.dim() > 1:
        views += [lambda t: t.select(dim, start), lambda t: t.diagonal(0, order[0], order[1])]
    if x.dim() < 6:
        views += [
            lambda t: t.unsqueeze(dim),
            lambda t: t.expand(2, *t.shape),
            lambda t: t.unfold(dim, min(length, 3), step),
        ]
    if x.is_contiguous():
        rows = choose.choice([n for n in range(1, 20) if x.numel() % n == 0])
        views += [lambda t: t.view(rows, -1), lambda t: t.view(-1)]

    room = x.untyped_storage().nbytes() // x.itemsize
    sizes = [choose.randint(1, 5) for _ in range(choose.randint(1, 3))]
    strides = [choose.randint(0, 40) for _ in sizes]
    if (spare := room - 1 - sum((n - 1) * s for n, s in zip(sizes, strides, strict=True))) >= 0:
        offset = choose.randint(0, spare)
        views.append(lambda t: t.as_strided(sizes, strides, offset))
    return choose.choice(views)


def overlaps_itself(view):
    places = torch.arange(view.untyped_storage().nbytes() // view.itemsize)
    named = places.as_strided(view.shape, view.stride(), view.storage_offset())
    return len(named.unique()) < view.numel()


WRITES = [
    lambda view, other: view.fill_(3),
    lambda view, other: view.copy_(other),
    lambda view, other: view.copy_(other.cpu().flatten()[:1].to(torch.int16)),
    lambda view, other: view.add_(other),
    lambda view, other: view.masked_fill_(other > 50, 0),
    lambda view, other: torch.neg(other, out=view),
]


@pytest.mark.parametrize("seed", range(8))
def test_chains_of_views_read_and_write_as_on_the_cpu(seed):
    choose = random.Random(seed)
    for case in range(60):
        tiled = choose.choice(list(STATEMENTS))
        dtype = choose.choice(DTYPES[:-1])
        base = nonzero_values(choose.choice(STATEMENTS[tiled][0]), dtype)
        on_npu = torch_npu.npu_format_cast(base.npu(), tiled)
        expected, actual = base, on_npu
        for _ in range(choose.randint(1, 4)):
            view = random_view(choose, expected)
            expected, actual = view(expected), view(actual)
        where = case, tiled, dtype, base.shape, expected.shape, expected.stride()

        assert torch.equal(actual.cpu(), expected), where
        assert torch.equal(actual.contiguous().cpu(), expected), where
        assert torch.equal((actual + actual).cpu(), expected + expected), where
        if not overlaps_itself(expected):
            write, other = choose.choice(WRITES), nonzero_values(expected.shape, dtype)
            write(expected, other)
            write(actual, other.npu())
        assert torch_npu.get_npu_format(actual) == tiled
        assert bytes_at(on_npu) == stated_bytes(base, tiled), where


@measures_memory
def test_work_needs_only_its_result_and_a_row_only_a_row():
    run_python("""
        import re, torch, torch_npu

        def peak_growth(work):
            def read(key):
                status = open("/proc/self/status").read()
                return 1024 * int(re.search(key + r":\\s*(\\d+)", status)[1])
            open("/proc/self/clear_refs", "w").write("5")
            before = read("VmRSS")
            return work(), read("VmHWM") - before

        x = torch.ones(4096, 8192, device="npu")
        tiled, growth = peak_growth(lambda: torch_npu.npu_format_cast(x, 29))
        assert growth < 1.1 * x.nbytes, growth
        sines, growth = peak_growth(x.sin)
        assert growth < 1.1 * x.nbytes, growth
        total, growth = peak_growth(lambda: tiled[77].mul_(2).sum().item())
        assert total == 2 * 8192 and growth < 0.1 * x.nbytes, (total, growth)
    """)
