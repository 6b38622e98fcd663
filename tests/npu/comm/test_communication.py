"""The products that are fused with a collective, against float64 arithmetic in one process."""

import warnings

import pytest
import torch
import torch.distributed as dist

import torch_npu
from support.ranks import Ranks, scenarios


def draw(seed, *sizes, dtype=torch.float16):
    values = torch.randn(sizes, generator=torch.Generator().manual_seed(seed))
    return (values * 20 if dtype == torch.int8 else values).to(dtype)


def hcom(rank):
    return dist.group.WORLD._get_backend(torch.device("npu")).get_hccl_comm_name(rank)


def close(actual, expected, dtype):
    assert actual.dtype == dtype and actual.shape == expected.shape
    error = (actual.cpu().double() - expected).norm() / expected.norm()
    assert error < (1e-3 if dtype == torch.float16 else 1e-2)


def product(rank, *rows, dtype=torch.float16):
    return (
        draw(rank, *rows, 256, dtype=dtype).double() @ draw(9 + rank, 256, 24, dtype=dtype).double()
    )


def operands(rank, *rows, dtype=torch.float16):
    return draw(rank, *rows, 256, dtype=dtype).npu(), draw(9 + rank, 256, 24, dtype=dtype).npu()


def packed(scales):
    return (scales.view(torch.int32).long() & 0xFFFFE000) | 1 << 46


def all_reduce(rank, size):
    for dtype in (torch.float16, torch.bfloat16):
        x, weight = operands(rank, 2, 3, dtype=dtype)
        bias, x3 = draw(1, 24, dtype=dtype), draw(2, 2, 3, 24, dtype=dtype)
        expected = sum(product(peer, 2, 3, dtype=dtype) + bias + x3 for peer in range(size))
        for x2 in (weight, torch_npu.npu_format_cast(weight, 29), weight.t().contiguous().t()):
            out = torch_npu.npu_mm_all_reduce_base(x, x2, hcom(rank), bias=bias.npu(), x3=x3.npu())
            close(out, expected, dtype)


def quantized_all_reduce(rank, size):
    weight, scale, offset = draw(0, 256, 24, dtype=torch.int8), draw(1, 3, 24), draw(2, 3, 24)
    group_of_row = torch.arange(256) // 96
    wide = (weight.double() + offset[group_of_row]) * scale[group_of_row]
    out = torch_npu.npu_mm_all_reduce_base(
        *(draw(rank, 5, 256).npu(), weight.npu(), hcom(rank)),
        antiquant_scale=scale.npu(),
        antiquant_offset=offset.npu(),
        antiquant_group_size=96,
    )
    close(out, sum(draw(peer, 5, 256).double() @ wide for peer in range(size)), torch.float16)

    columns, rows, bias = torch.arange(1, 25) / 1024, torch.rand(5), torch.arange(24).int() * 99
    sums = sum(product(peer, 5, dtype=torch.int8) + bias for peer in range(size)) * columns
    for scales, expected, dtype in [
        ({"dequant_scale": packed(columns)}, sums, torch.float16),
        ({"dequant_scale": columns.bfloat16()}, sums, torch.bfloat16),
        ({"dequant_scale": columns, "pertoken_scale": rows}, sums * rows[:, None], torch.float16),
    ]:
        options = {name: value.npu() for name, value in {"bias": bias, **scales}.items()}
        arguments = operands(rank, 5, dtype=torch.int8)
        close(torch_npu.npu_mm_all_reduce_base(*arguments, hcom(rank), **options), expected, dtype)


def all_gather_and_reduce_scatter(rank, size):
    for dtype, result in ((torch.float16, torch.float16), (torch.int8, torch.bfloat16)):
        x, weight = operands(rank, 4, dtype=dtype)
        rows, columns, options = torch.ones(size, 4, 1), torch.ones(1, 24), {}
        if dtype == torch.int8:
            rows, columns = torch.rand(size, 4, 1), torch.rand(1, 24)
            options = {"x1_scale": rows[rank].npu(), "x2_scale": columns.npu(), "comm_mode": "aiv"}
        whole = torch.cat([draw(peer, 4, 256, dtype=dtype) for peer in range(size)])
        out, gathered = torch_npu.npu_all_gather_base_mm(x, weight, hcom(rank), size, **options)
        assert torch.equal(gathered.cpu(), whole)
        close(out, whole.double() @ weight.cpu().double() * rows.view(-1, 1) * columns, result)

        out = torch_npu.npu_mm_reduce_scatter_base(x, weight, hcom(rank), size, **options)
        sums = sum(product(peer, 4, dtype=dtype) * rows[peer] for peer in range(size)) * columns
        close(out, sums.chunk(size)[rank], result)


def compiled(rank, size):
    name = hcom(rank)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def layer(x, weight):
        out, nothing = torch_npu.npu_all_gather_base_mm(x, weight, name, size, gather_output=False)
        return torch_npu.npu_mm_all_reduce_base(x, weight, name), out.shape, nothing.numel()

    total, shape, left = layer(*operands(rank, 4))
    close(total, sum(product(peer, 4) for peer in range(size)), torch.float16)
    assert (shape, left) == ((4 * size, 24), 0)


def mistakes(rank, size):
    x, weight = operands(rank, 4)
    reduce, scatter = torch_npu.npu_mm_all_reduce_base, torch_npu.npu_mm_reduce_scatter_base
    for text, call in {
        "no communicator is named 'tp'": lambda: reduce(x, weight, "tp"),
        "'x1'": lambda: reduce(x.float(), weight.float(), hcom(rank)),
        "'reduce_op'": lambda: reduce(x, weight, hcom(rank), reduce_op="max"),
        "must be the group's size": lambda: scatter(x, weight, hcom(rank), 4),
        "rows that divide": lambda: scatter(x[:3], weight, hcom(rank), size),
        "ranks disagree": lambda: reduce(x[rank:], weight, hcom(rank)),
    }.items():
        with pytest.raises(RuntimeError, match=text):
            call()
    with warnings.catch_warnings(record=True) as seen:
        scatter(x[:, :8], weight[:8], hcom(rank), size)
    assert any("256 to 65534" in str(warning.message) for warning in seen)


@pytest.fixture(scope="module")
def ranks():
    with Ranks(2) as started:
        yield started


@scenarios(globals())
def test_on_each_rank(ranks, scenario):
    ranks.run(scenario)
