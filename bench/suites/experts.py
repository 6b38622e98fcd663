"""Grouped and quantized products, and the routing around them."""

import random
from collections.abc import Iterator
from functools import partial

import torch

import torch_npu
from bench import Case, Row, assert_close

# Experts, the mean of their rows, depth, columns.
Groups = tuple[int, int, int, int]
Sizes = tuple[int, int, int]  # rows, depth, columns

GROUPS: list[Groups] = [(8, 256, 1024, 1024), (32, 128, 1024, 512)]
# Here reading the weights takes as long as the arithmetic, which one dense product is spared.
SMALL_GROUPS: Groups = (64, 8, 1024, 512)
INT8: list[Sizes] = [(1, 4096, 4096), (8, 4096, 4096), (64, 2048, 2048), (512, 2048, 2048)]
RANDOM_SHAPES = 16
LAYOUTS = ("plain", "transposed", "FRACTAL_NZ")


def _values(dtype: torch.dtype, *sizes: int) -> torch.Tensor:
    # Drawing every value of a large weight would take longer than the measurement.
    drawn = torch.randn(100_003)
    drawn = (drawn * 25 if dtype == torch.int8 else drawn).to(dtype)
    count = torch.Size(sizes).numel()
    return drawn.repeat(count // len(drawn) + 1)[:count].view(sizes)


def _laid_out(weight: torch.Tensor, layout: str) -> torch.Tensor:
    if layout == "FRACTAL_NZ":
        return torch_npu.npu_format_cast(weight.npu(), torch_npu.Format.FRACTAL_NZ)
    return weight.mT.contiguous().npu().mT if layout == "transposed" else weight.npu()


def _uneven(experts: int, mean: int) -> list[int]:
    chosen = torch.multinomial(torch.rand(experts) + 0.3, experts * mean, replacement=True)
    return chosen.bincount(minlength=experts).tolist()


def _grouped(groups: Groups, layout: str) -> Case:
    experts, mean, depth, columns = groups
    sizes = _uneven(experts, mean)
    x = _values(torch.bfloat16, experts * mean, depth)
    weight = _values(torch.bfloat16, experts, depth, columns)
    ours = _laid_out(weight, layout)
    expected = torch.cat(list(map(torch.mm, x.float().split(sizes), weight.float())))
    ends = torch.tensor(sizes).cumsum(0).npu()
    return Case(
        ours=partial(
            torch_npu.npu_grouped_matmul,
            [x.npu()],
            [ours],
            group_list=ends,
            group_type=0,
            split_item=2,
        ),
        peers={"dense": partial(torch.mm, x.npu(), ours[0])},
        check=lambda results: assert_close(results[0], expected, 1e-2),
        target={} if groups == SMALL_GROUPS else {"dense": 0.9},
    )


def _weight_gradient(groups: Groups) -> Case:
    experts, mean, depth, columns = groups
    sizes = _uneven(experts, mean)
    x, dy = (_values(torch.bfloat16, experts * mean, width) for width in (depth, columns))
    expected = torch.stack(
        list(map(torch.mm, x.float().t().split(sizes, 1), dy.float().split(sizes)))
    )
    x, dy, ends = x.npu().t(), dy.npu(), torch.tensor(sizes).cumsum(0).npu()
    return Case(
        ours=partial(
            torch_npu.npu_grouped_matmul, [x], [dy], group_list=ends, group_type=2, split_item=2
        ),
        peers={"dense": partial(torch.mm, x, dy)},
        check=lambda results: assert_close(results[0], expected, 1e-2),
        target={"dense": 0.9},
    )


def _int8(sizes: Sizes, layout: str) -> Case:
    rows, depth, columns = sizes
    x, weight = _values(torch.int8, rows, depth), _values(torch.int8, depth, columns)
    ours = _laid_out(weight, layout)
    return Case(
        ours=partial(torch._int_mm, x.npu(), ours),
        peers={
            "CPU": partial(torch._int_mm, x, ours.mT.cpu().mT if layout == "transposed" else weight)
        },
        check=partial(assert_close, expected=(x.double() @ weight.double()).int()),
        target={"CPU": 0.95},
    )


def _quantized(sizes: Sizes, layout: str) -> Case:
    rows, depth, columns = sizes
    x, weight = _values(torch.int8, rows, depth), _values(torch.int8, depth, columns)
    weight = weight.t().contiguous().t() if layout == "transposed" else weight
    scale, token = torch.rand(columns), torch.rand(rows)

    def on_cpu() -> torch.Tensor:
        return (torch._int_mm(x, weight) * scale * token[:, None]).bfloat16()

    return Case(
        ours=partial(
            torch_npu.npu_quant_matmul,
            *(x.npu(), _laid_out(weight, layout), scale.npu()),
            pertoken_scale=token.npu(),
            output_dtype=torch.bfloat16,
        ),
        peers={
            "CPU": on_cpu,
            "bfloat16": partial(torch.mm, x.bfloat16().npu(), weight.bfloat16().npu()),
        },
        check=partial(assert_close, expected=on_cpu(), tolerance=1e-2),
        target={"CPU": 0.95},
    )


def _weight_only(sizes: Sizes) -> Case:
    rows, depth, columns = sizes
    x, weight = _values(torch.bfloat16, rows, depth), _values(torch.int8, depth, columns)
    scale = torch.rand(columns).bfloat16()
    return Case(
        ours=partial(torch_npu.npu_weight_quant_batchmatmul, x.npu(), weight.npu(), scale.npu()),
        peers={"bfloat16": partial(torch.mm, x.npu(), (weight * scale).npu())},
        check=partial(assert_close, expected=x.float() @ weight.float() * scale, tolerance=1e-2),
    )


def _dynamic() -> Case:
    x = _values(torch.bfloat16, 512, 2048)

    def on_cpu() -> tuple[torch.Tensor, torch.Tensor]:
        wide = x.float()
        scale = wide.abs().amax(1) / 127
        return (wide / scale[:, None]).round().to(torch.int8), scale

    return Case(
        ours=partial(torch_npu.npu_dynamic_quant, x.npu()),
        peers={"CPU": on_cpu},
        check=lambda results: assert_close(results[0], on_cpu()[0], 1e-3),
    )


def _there_and_back() -> Case:
    x, k = _values(torch.bfloat16, 512, 2048), 8
    probs, ids = torch.rand(512, 64).bfloat16().topk(k)

    def on_cpu() -> torch.Tensor:
        order = ids.flatten().argsort(stable=True)
        rows = x.index_select(0, order // k) * probs.flatten()[order, None]
        return torch.zeros_like(x).index_add_(0, order // k, rows)

    def fused(x: torch.Tensor, ids: torch.Tensor, probs: torch.Tensor) -> torch.Tensor:
        return torch_npu.npu_moe_token_unpermute(*torch_npu.npu_moe_token_permute(x, ids), probs)

    return Case(
        ours=partial(fused, x.npu(), ids.npu(), probs.npu()),
        peers={"CPU": on_cpu},
        check=partial(assert_close, expected=x * probs.float().sum(1, True), tolerance=1e-2),
    )


def _name(sizes: tuple[int, ...]) -> str:
    return " x ".join(map(str, sizes))


def rows() -> Iterator[Row]:
    for groups in GROUPS:
        for layout in LAYOUTS:
            yield Row(
                f"grouped {_name(groups)} bfloat16, {layout}", partial(_grouped, groups, layout)
            )
        yield Row(f"grouped {_name(groups)} bfloat16, by depth", partial(_weight_gradient, groups))
    yield Row(f"grouped {_name(SMALL_GROUPS)} bfloat16", partial(_grouped, SMALL_GROUPS, "plain"))
    for sizes in INT8:
        for layout in LAYOUTS[:2]:
            yield Row(f"_int_mm {_name(sizes)}, {layout}", partial(_int8, sizes, layout))
        for layout in LAYOUTS:
            yield Row(f"quant_matmul {_name(sizes)}, {layout}", partial(_quantized, sizes, layout))
    rng = random.Random(0)
    for _ in range(RANDOM_SHAPES):
        m, k, n = (round(3000 ** rng.random()) for _ in range(3))
        layout = rng.choice(LAYOUTS[:2])
        yield Row(f"_int_mm, random, {m} x {k} x {n}, {layout}", partial(_int8, (m, k, n), layout))
    for sizes in (INT8[0], INT8[2]):
        yield Row(f"int8 weights {_name(sizes)}", partial(_weight_only, sizes))
    yield Row("dynamic_quant 512 x 2048", _dynamic)
    yield Row("permute and unpermute 512 x 2048, 8 of 64 experts", _there_and_back)
