import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import torch_npu
from support import run_python
from support.accuracy import FLOATING, assert_accurate, exact, refusal

NZ = 29
floating = pytest.mark.parametrize("dtype", FLOATING, ids=str)


@pytest.fixture
def tiled():
    def cast(tensor):
        result = torch_npu.npu_format_cast(tensor, NZ)
        assert torch_npu.get_npu_format(result) == NZ
        return result

    return cast


def randn(*sizes, dtype=torch.float32):
    return torch.randn(sizes).to(dtype).npu()


def any_layout(sizes, dtype, rng):
    """A window on a larger tensor, with its dimensions in any order."""
    order = rng.sample(range(len(sizes)), len(sizes))
    steps = [rng.choice([1, 1, 1, 2]) for _ in sizes]
    starts = [rng.choice([0, 0, 3]) for _ in sizes]
    base = randn(*(starts[d] + sizes[d] * steps[d] for d in order), dtype=dtype)
    window = tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))
    return base.permute([order.index(d) for d in range(len(sizes))])[window]


# The shapes of the addend, the left and the right operand, in batch, rows, depth and columns.
SHAPES = {
    "mm": ("mk", "kn"),
    "bmm": ("bmk", "bkn"),
    "mv": ("mk", "k"),
    "matmul": ("bmk", "kn"),
    "addmm": ("mn", "mk", "kn"),
    "baddbmm": ("bmn", "bmk", "bkn"),
    "addbmm": ("mn", "bmk", "bkn"),
    "addmv": ("m", "mk", "k"),
}
ADDING = [name for name, shapes in SHAPES.items() if len(shapes) == 3]


def operands_of(name, dtype, rng):
    sizes = {side: rng.randint(1, rng.choice([3, 20, 90])) for side in "mkn"}
    sizes["b"] = rng.randint(1, 3)
    return [any_layout([sizes[side] for side in shape], dtype, rng) for shape in SHAPES[name]]


@floating
@pytest.mark.parametrize("name", SHAPES)
def test_every_form_matches_float64(name, dtype):
    rng = random.Random(name)
    function = getattr(torch, name)
    for _ in range(25):
        operands = operands_of(name, dtype, rng)
        factors = {"beta": -0.5, "alpha": 1.5} if name in ADDING and rng.random() < 0.5 else {}
        expected = function(*map(exact, operands), **factors)
        result = function(*operands, **factors)
        assert_accurate(result, expected, dtype)
        assert result.is_contiguous()
        outs = [randn(0, dtype=dtype), randn(*expected.shape, dtype=dtype)]
        if name != "matmul":
            outs.append(any_layout(expected.shape, dtype, rng))
        for out in outs:
            assert function(*operands, **factors, out=out) is out
            assert_accurate(out, expected, dtype)
        if name in ADDING:
            getattr(operands[0], name + "_")(*operands[1:], **factors)
            assert_accurate(operands[0], expected, dtype)


@floating
@pytest.mark.parametrize("shape", [(), (1,), (33,), (20, 1), (1, 33), (2, 1, 1), (2, 20, 33)])
def test_the_addend_broadcasts(shape, dtype):
    operands = (
        randn(*shape, dtype=dtype),
        randn(2, 20, 9, dtype=dtype),
        randn(2, 9, 33, dtype=dtype),
    )
    assert_accurate(torch.baddbmm(*operands), torch.baddbmm(*map(exact, operands)), dtype)


@floating
@pytest.mark.parametrize("rows", [1, 5, 130])
def test_linear_and_its_gradients(rows, dtype):
    shapes = (2, rows, 300), (350, 300), (350,)
    leaves = [randn(*shape, dtype=dtype).requires_grad_() for shape in shapes]
    wide = [exact(leaf).requires_grad_() for leaf in leaves]
    gradient = randn(2, rows, 350, dtype=dtype)
    result, expected = F.linear(*leaves), F.linear(*wide)
    result.backward(gradient)
    expected.backward(exact(gradient))
    assert_accurate(result, expected.detach(), dtype)
    for leaf, twin in zip(leaves, wide, strict=True):
        assert_accurate(leaf.grad, twin.grad, dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rows", [1, 20])
def test_sums_are_rounded_once(rows, dtype):
    # The sum, 4097, is no value of either type, and rounding it before the addend would give 0.
    left, right = torch.ones(17, rows, 241, dtype=dtype), torch.ones(17, 241, 20, dtype=dtype)
    addend = torch.tensor([-4096], dtype=dtype).npu()
    assert torch.addbmm(addend, left.npu(), right.npu()).cpu().eq(1).all()


@floating
@pytest.mark.parametrize("rows", [1, 7, 40])
def test_fractal_nz_on_either_side_and_either_way_round(rows, dtype, tiled):
    for depth, columns in (64, 48), (150, 37), (5, 3):
        left, right = randn(rows, depth, dtype=dtype), randn(depth, columns, dtype=dtype)
        expected = exact(left) @ exact(right)
        for a in left, tiled(left), tiled(left.t().contiguous()).t():
            for b in right, tiled(right), tiled(right.t().contiguous()).t():
                assert_accurate(a @ b, expected, dtype)


@floating
def test_any_view_of_fractal_nz(dtype, tiled):
    plain = randn(3, 40, 96, dtype=dtype)
    base = tiled(plain)
    rng = random.Random(0)

    def any_slice(size):
        start = rng.choice([0, 16, rng.randrange(size)]) % size
        return slice(start, rng.randint(start + 1, size), rng.choice([1, 1, 1, 2, 16]))

    for _ in range(150):
        shape = rng.choice([(3, 40, 96), (3, 40, 96), (1, 120, 96), (120, 3, 32), (6, 20, 96)])
        window, order = tuple(map(any_slice, shape)), rng.sample(range(3), 3)
        view, values = (x.view(shape)[window].permute(order) for x in (base, plain))
        other = randn(len(view), rng.choice([1, 20]), view.size(1), dtype=dtype)
        assert_accurate(torch.bmm(other, view), exact(other) @ exact(values), dtype)


def test_fractal_nz_as_addend_and_as_result(tiled):
    operands = randn(20, 40), randn(20, 30), randn(30, 40)
    expected = torch.addmm(*map(exact, operands))
    target = tiled(operands[0])
    assert_accurate(torch.addmm(target, *operands[1:]), expected, torch.float32)
    assert_accurate(target.addmm_(*operands[1:]), expected, torch.float32)
    assert torch_npu.get_npu_format(target) == NZ


@pytest.mark.parametrize("rows", [1, 30])
def test_int8_is_exact(rows, tiled):
    left = torch.randint(-128, 128, (rows, 2100), dtype=torch.int8)
    right = torch.randint(-128, 128, (2100, 70), dtype=torch.int8)
    expected = (left.long() @ right.long()).int()
    for b in right.npu(), tiled(right.npu()), tiled(right.t().contiguous().npu()).t():
        assert torch.equal(torch._int_mm(left.npu(), b).cpu(), expected)
    out = torch.empty_like(expected).npu()
    assert torch.equal(torch._int_mm(left.npu(), right.npu(), out=out).cpu(), expected)


def test_int8_rows_may_overlap():
    line = torch.randint(-128, 128, (1500,), dtype=torch.int8).npu()
    square = line[:256].repeat(256, 1)
    for left, right in [
        (line[:, None], line[:, None].t()),
        (line[:256].expand(128, 256), square),
        (square, line.unfold(0, 256, 4).t()),
    ]:
        expected = left.cpu().long() @ right.cpu().long()
        assert torch.equal(torch._int_mm(left, right).cpu(), expected.int())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["mm", "bmm", "addmm", "baddbmm"])
def test_out_dtype_keeps_the_float32_sums(name, dtype):
    function = getattr(torch, name)
    operands = operands_of(name, dtype, random.Random(3))
    expected = function(*map(exact, operands))
    assert_accurate(function(*operands, out_dtype=torch.float32), expected, torch.float32)
    out = randn(0)
    function(*operands, out_dtype=torch.float32, out=out)
    assert_accurate(out, expected, torch.float32)
    with pytest.raises(RuntimeError, match="same as input dtype or fp32"):
        function(*operands, out_dtype=torch.int32)
    with pytest.raises(RuntimeError, match="dtype of the provided out tensor"):
        function(*operands, out_dtype=dtype, out=out)
    with pytest.raises(RuntimeError, match="must have the same dtype"):
        function(*operands[:-1], operands[-1].float(), out_dtype=torch.float32)


@floating
@pytest.mark.parametrize("activation", [F.relu, F.gelu])
def test_addmm_activation(activation, dtype):
    operands = randn(33, dtype=dtype), randn(20, 9, dtype=dtype), randn(9, 33, dtype=dtype)
    expected = activation(torch.addmm(*map(exact, operands)))
    for keywords in {}, {"out": randn(0, dtype=dtype)}:
        result = torch._addmm_activation(*operands, use_gelu=activation is F.gelu, **keywords)
        assert_accurate(result, expected, dtype)


@floating
@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("turned", [False, True])
def test_infinities_and_nan_go_where_the_definition_puts_them(turned, rows, dtype):
    left, right = torch.randn(rows, 37).to(dtype), torch.randn(37, 21).to(dtype)
    right[36, 20], right[30, 3], right[0, 7], left[1:2, 35] = (
        torch.inf, -torch.inf, torch.nan, torch.inf,
    )  # fmt: skip
    expected = (left.double()[:, :, None] * right.double()).sum(1)
    result = exact(left.npu() @ (right.t().contiguous().npu().t() if turned else right.npu()))
    special = ~expected.isfinite()
    assert result[~special].isfinite().all()
    torch.testing.assert_close(result[special], expected[special], equal_nan=True)


@floating
@pytest.mark.parametrize("name", ADDING)
def test_beta_zero_ignores_the_addend(name, dtype):
    addend, *sides = operands_of(name, dtype, random.Random(1))
    expected = getattr(torch, name)(exact(addend), *map(exact, sides), beta=0)
    addend.fill_(torch.nan)
    assert_accurate(getattr(torch, name)(addend, *sides, beta=0), expected, dtype)
    assert_accurate(getattr(addend, name + "_")(*sides, beta=0), expected, dtype)


@floating
@pytest.mark.parametrize(("rows", "depth", "columns"), [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_empty_sides(rows, depth, columns, dtype):
    shapes = (columns,), (rows, depth), (depth, columns)
    operands = [randn(*shape, dtype=dtype) for shape in shapes]
    assert_accurate(torch.addmm(*operands), torch.addmm(*map(exact, operands)), dtype)
    zeros = torch.zeros(rows, columns, dtype=torch.float64)
    assert_accurate(torch.mm(*operands[1:], out_dtype=torch.float32), zeros, torch.float32)


def test_a_result_may_overwrite_an_operand():
    left, right = randn(400, 400, dtype=torch.float16), randn(400, 400, dtype=torch.float16)
    expected = exact(left) @ exact(right)
    assert_accurate(torch.mm(left, right, out=left), expected, torch.float16)


def ones(*sizes, dtype=torch.float16):
    return torch.ones(sizes, dtype=dtype)


@pytest.mark.parametrize(
    ("function", "operands"),
    [
        (torch.mm, [ones(2, 3), ones(4, 5)]),
        (torch.mm, [ones(3), ones(3, 5)]),
        (torch.mm, [ones(), ones()]),
        (torch.mm, [ones(2, 3), ones(3, 5, dtype=torch.float32)]),
        (torch.mv, [ones(2, 3), ones(4)]),
        (torch.bmm, [ones(2, 2, 3), ones(3, 3, 5)]),
        (torch.addmm, [ones(4), ones(2, 3), ones(3, 5)]),
        (torch.addmm, [ones(5, dtype=torch.float32), ones(2, 3), ones(3, 5)]),
        (torch.addmv, [ones(2, 1), ones(2, 3), ones(3)]),
        (torch.addbmm, [ones(2, 5), ones(2, 2, 3), ones(3, 2, 5)]),
        (torch.Tensor.addmm_, [ones(5), ones(2, 3), ones(3, 5)]),
        (torch.Tensor.baddbmm_, [ones(1, 2, 5), ones(2, 2, 3), ones(2, 3, 5)]),
        (lambda a, b, out: torch.mm(a, b, out=out), [ones(2, 3), ones(3, 5), ones(2, 5).float()]),
        (torch._int_mm, [ones(2, 3), ones(3, 5)]),
    ],
)
def test_a_wrong_call_raises_pytorchs_message_and_writes_nothing(function, operands):
    on_npu = [operand.npu() for operand in operands]
    assert refusal(function, *on_npu) == refusal(function, *(x.clone() for x in operands))
    assert all(torch.equal(x.cpu(), operand) for x, operand in zip(on_npu, operands, strict=True))


def test_calls_from_several_threads_give_the_same_bits():
    cases = [
        (randn(m, k), randn(k, n)) for m, k, n in [(1, 900, 700), (150, 300, 90), (9, 9000, 9)]
    ]
    expected = [a @ b for a, b in cases]
    # A DataLoader that pins memory leaves new threads with a team of one.
    team = {"initializer": torch.set_num_threads, "initargs": [torch.get_num_threads()]}
    with ThreadPoolExecutor(4, **team) as pool:
        results = list(pool.map(lambda case: torch.mm(*case), cases * 20))
    assert all(map(torch.equal, results, expected * 20))


def test_without_vector_kernels_half_types_are_summed_in_float32():
    run_python(
        """
        import torch
        import torch.nn.functional as F

        def ones(*sizes):
            return torch.ones(sizes, dtype=torch.float16, device="npu")

        bias = -4096 * ones(20)
        assert torch.addmm(bias, ones(20, 4097), ones(4097, 20)).cpu().eq(1).all()
        assert torch.mm(ones(1, 4097), ones(4097, 2), out_dtype=torch.float32).cpu().eq(4097).all()
        weight = ones(20, 241, 17).requires_grad_()
        result = F.conv1d(ones(1, 241, 18), weight, bias)
        result.backward(ones(1, 20, 2))
        assert result.cpu().eq(1).all() and weight.grad.cpu().eq(2).all()
        """,
        SOFTNPU_ISA="portable",
    )


@pytest.mark.parametrize("rows", [5, 40])
def test_a_tiled_operand_with_one_column(rows):
    column, row = randn(2, rows, 1), randn(2, 1, 33)
    tiled = torch_npu.npu_format_cast(column, torch_npu.Format.FRACTAL_NZ)
    assert torch.equal(torch.bmm(tiled, row).cpu(), column.cpu() * row.cpu())
    assert torch.equal(torch.bmm(row.mT, tiled.mT).cpu(), (column.cpu() * row.cpu()).mT)
