"""Norms, activations and rotary embeddings, against naive statements in float64."""

import math
import warnings

import pytest
import torch
import torch.nn.functional as F

import torch_npu
from support.accuracy import FLOATING, TOLERANCES, assert_accurate, exact
from support.npu_operators import Tasks, check_operator, check_traceable, grad, ones, randn

floats = pytest.mark.parametrize("dtype", FLOATING, ids=str)
BF16 = torch.bfloat16


def rms_norm(x, gamma, epsilon=1e-6):
    rstd = (x.square().mean(list(range(-gamma.dim(), 0)), keepdim=True) + epsilon) ** -0.5
    return x * rstd * gamma, rstd


def add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    return *rms_norm(x1 + x2, gamma, epsilon), x1 + x2


@floats
@pytest.mark.parametrize(
    ("sizes", "axes"), [((7,), 1), ((3, 5, 37), 1), ((3, 5, 37), 2), ((131, 1100), 1)]
)
def test_rms_norm(sizes, axes, dtype):
    x, gamma = randn(sizes, dtype=dtype), randn(sizes[-axes:], dtype=dtype)
    y, rstd = check_operator(torch_npu.npu_rms_norm, rms_norm, x, gamma, 0.1, gradients=True)
    assert (y.dtype, rstd.dtype, rstd.requires_grad) == (dtype, torch.float32, False)
    assert y.grad_fn.name() == "NpuRmsNormBackward0"
    check_operator(torch_npu.npu_add_rms_norm, add_rms_norm, x, randn(sizes, dtype=dtype), gamma)


def test_rms_norm_of_mixed_strided_empty_and_tiled_operands():
    x, gamma = randn(33, 20, dtype=BF16), randn(40)[::2]
    check_operator(torch_npu.npu_rms_norm, rms_norm, x, gamma, gradients=True)
    check_operator(torch_npu.npu_rms_norm, rms_norm, x.t(), randn(33, dtype=BF16), gradients=True)
    check_operator(torch_npu.npu_rms_norm, rms_norm, x[:0], gamma, gradients=True)
    x, gamma = x.npu(), gamma.npu()
    y, rstd = torch_npu.npu_rms_norm(x, gamma)
    assert torch.equal(torch_npu.npu_rms_norm(torch_npu.npu_format_cast(x, 29), gamma)[0], y)
    dx, dgamma = torch_npu.npu_rms_norm_backward(y, x, gamma.to(BF16), rstd)
    assert (dx.dtype, dgamma.dtype) == (BF16, torch.float32)


def test_the_other_forms_of_add_rms_norm():
    def cast(*arguments):
        y, *rest = add_rms_norm(*arguments)
        return y, y, *rest

    def in_place(x1, x2, gamma):
        y, rstd, total = add_rms_norm(x1, x2, gamma)
        x1.copy_(y)
        x2.copy_(total)
        return rstd

    operands = [randn(sizes, dtype=torch.float16) for sizes in ((3, 21), (3, 21), (21,))]
    wide, narrow, *_ = check_operator(torch_npu.npu_add_rms_norm_cast, cast, *operands)
    assert (wide.dtype, narrow.dtype) == (torch.float32, torch.float16)
    check_operator(torch_npu.npu_add_rms_norm_v2, in_place, *operands)


@pytest.mark.parametrize("dtype", [*FLOATING, torch.float64], ids=str)
@pytest.mark.parametrize("weighted", [False, True])
def test_pytorchs_rms_norm_is_one_task(weighted, dtype):
    given = [randn(3, 5, 19, dtype=dtype) * 1e-3, randn(5, 19, dtype=dtype)][: 1 + weighted]
    ours = [each.npu().requires_grad_() for each in given]
    theirs = [exact(each).requires_grad_() for each in given]
    with Tasks() as tasks:
        y = F.rms_norm(ours[0], (5, 19), *ours[1:])
    assert [op.name() for op, *_ in tasks.calls if not op.is_view] == ["aten::_fused_rms_norm"]
    epsilon = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    expected = F.rms_norm(theirs[0], (5, 19), *theirs[1:], eps=epsilon)
    dy = randn(y.shape, dtype=dtype)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        got = [y, *torch.autograd.grad(y, ours, dy.npu())]
    wanted = [expected, *torch.autograd.grad(expected, theirs, exact(dy))]
    for a, b in zip(got, wanted, strict=True):
        assert a.dtype == dtype and (exact(a) - b).norm() < TOLERANCES.get(dtype, 1e-12) * b.norm()


def swiglu(x, dim=-1):
    a, b = x.chunk(2, dim)
    return a / (1 + (-a).exp()) * b


def gelu(x, approximate="none"):
    if approximate in ("tanh", 1):
        return x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()) / 2
    return x * (1 + (x / math.sqrt(2)).erf()) / 2


@floats
@pytest.mark.parametrize(
    ("sizes", "dim"),
    [((2,), -1), ((3, 5, 38), -1), ((3, 6, 7), 1), ((46, 1001), 0), ((67, 666), 1)],
)
def test_swiglu(sizes, dim, dtype):
    check_operator(torch_npu.npu_swiglu, swiglu, randn(sizes, dtype=dtype) * 3, dim, gradients=True)


@floats
def test_swiglu_at_the_ends_of_the_range(dtype):
    gates = torch.tensor([math.nan, math.inf, -math.inf, 6e4, -6e4, 90, -90, 0, 1e-30]).repeat(5)
    x = torch.cat([gates, torch.full_like(gates, 0.5)]).to(dtype)
    y = torch_npu.npu_swiglu(x.npu()).cpu()
    torch.testing.assert_close(y, swiglu(exact(x)).to(dtype), equal_nan=True)


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize("dim", [1, -1])
def test_clipped_swiglu(dim, interleaved):
    def naive(x, *, dim, interleaved, group_index=None, alpha=1.702, limit=7.0, bias=1.0):
        a, b = x.unflatten(dim, (-1, 2)).unbind(dim % 3 + 1) if interleaved else x.chunk(2, dim)
        a, b = a.clamp(max=limit), b.clamp(-limit, limit)
        y = a * (alpha * a).sigmoid() * (b + bias)
        if group_index is not None:
            y.flatten(0, dim % 3 - 1)[group_index.sum() :] = 0
        return y

    x, form = randn(5, 6, 10, dtype=torch.float16) * 6, {"dim": dim, "interleaved": interleaved}
    check_operator(torch_npu.npu_clipped_swiglu, naive, x, **form)
    options = {"group_index": torch.tensor([1, 0, 2]), "alpha": 0.5, "limit": 2.0, "bias": -3.0}
    check_operator(torch_npu.npu_clipped_swiglu, naive, x, **form, **options)


@floats
@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelus(approximate, dtype):
    def geglu(x, dim, approximate, activate_left):
        gate, value = x.chunk(2, dim)[:: 1 if activate_left else -1]
        return gelu(gate, approximate) * value, gelu(gate, approximate)

    def gelu_mul(x, approximate):
        return geglu(x, -1, approximate, True)[0]

    x, number = randn(3, 6, 14, dtype=dtype) * 2, int(approximate == "tanh")
    check_operator(torch_npu.npu_geglu, geglu, x, -1, number, False, gradients=True)
    check_operator(torch_npu.npu_geglu, geglu, x, 1, number, True, gradients=True)
    check_operator(torch_npu.npu_gelu_mul, gelu_mul, x, approximate=approximate)
    check_operator(torch_npu.npu_gelu, gelu, x, approximate=approximate, gradients=True)
    for op in (torch_npu.fast_gelu, torch_npu.npu_fast_gelu):
        check_operator(op, lambda x: x * (1.702 * x).sigmoid(), x, gradients=True)


def turn(width, mode):
    """The matrix of rot()."""
    matrix = torch.zeros(width, width, dtype=torch.float64)
    for pair in range(width // 2):
        a, b = (pair, pair + width // 2) if mode == "half" else (2 * pair, 2 * pair + 1)
        matrix[b, a], matrix[a, b] = -1, 1
    return matrix


def rotary(x, cos, sin, mode="half", rotate=None):
    return x * cos + x @ (turn(x.shape[-1], mode) if rotate is None else rotate) * sin


@floats
@pytest.mark.parametrize(
    ("mode", "sizes", "table"),
    [
        ("half", (2, 3, 5, 38), (1, 1, 5, 38)),
        ("half", (2, 3, 5, 2), (2, 1, 5, 2)),
        ("half", (2, 3, 5, 6), (2, 3, 5, 6)),
        ("half", (3, 37, 5, 128), (3, 37, 1, 128)),
        ("half", (7, 3, 10), (7, 1, 10)),
        ("interleave", (2, 3, 5, 38), (1, 3, 1, 38)),
        ("interleave", (7, 3, 64), (7, 1, 64)),
    ],
)
def test_rotary_mul(mode, sizes, table, dtype):
    x, cos, sin = (randn(each, dtype=dtype) for each in (sizes, table, table))
    for gradients in ([x], True):
        check_operator(torch_npu.npu_rotary_mul, rotary, x, cos, sin, mode, gradients=gradients)


def test_rotary_mul_of_views_and_wider_tables():
    cos, sin = randn(1, 1, 5, 12), randn(1, 1, 12, 5).mT
    for x in (randn(2, 5, 3, 12, dtype=BF16).transpose(1, 2), randn(2, 3, 12, 5, dtype=BF16).mT):
        y = check_operator(torch_npu.npu_rotary_mul, rotary, x, cos, sin, gradients=True)
        assert y.dtype == BF16 and y.is_contiguous()


def test_rotary_mul_with_a_matrix():
    x, cos, sin, matrix = randn(5, 3, 6), randn(5, 1, 6), randn(5, 1, 6), randn(6, 6)
    with pytest.warns(UserWarning, match="backward ignores 'rotate'"):
        check_operator(
            torch_npu.npu_rotary_mul, rotary, x, cos, sin, "half", matrix, gradients=[x, cos, sin]
        )


@pytest.mark.filterwarnings("ignore:.*rule size-limit")
@pytest.mark.parametrize("mode", ["half", "interleave"])
@pytest.mark.parametrize(
    ("layout", "leading", "axis"),
    [("BSND", (2, 5), 2), ("TND", (7,), 1), ("BNSD", (2, 5), 1), ("other", (2, 5), 2)],
)
def test_apply_rotary_pos_emb_works_in_place(layout, leading, axis, mode):
    def naive(query, key, cos, sin, layout, mode):
        return [x.copy_(rotary(x, cos, sin, mode)) for x in (query, key)]

    sizes = [(*leading[:axis], heads, *leading[axis:], 64) for heads in (4, 2, 1, 1)]
    query, key, cos, sin = (randn(each, dtype=BF16) for each in sizes)
    key = key.mT.contiguous().mT
    check_operator(torch_npu.npu_apply_rotary_pos_emb, naive, query, key, cos, sin, layout, mode)


def test_apply_rotary_pos_emb_returns_its_arguments_and_counts_the_write():
    query, key = ones(1, 2, 3, 64), ones(1, 2, 1, 64)
    results = torch_npu.npu_apply_rotary_pos_emb(query, key, key.clone(), key.clone())
    assert results[0] is query and results[1] is key and query._version == 1


def test_interleave_rope_leaves_the_pairs_apart():
    def naive(x, cos, sin):
        return rotary(x.unflatten(-1, (-1, 2)).mT.flatten(-2), cos, sin)

    for length in (5, 1):
        tables = [randn(2, 1, length, 64, dtype=BF16) for _ in range(2)]
        check_operator(
            torch_npu.npu_interleave_rope, naive, randn(2, 3, 5, 64, dtype=BF16), *tables
        )


def test_backward_is_missing_where_the_card_lacks_it():
    leaf = ones(1, 2, 1, 64, dtype=BF16).requires_grad_()
    table = leaf.detach()
    for name, call in {
        "npu_add_rms_norm": lambda op: op(leaf, leaf, table[0, 0, 0])[0],
        "npu_interleave_rope": lambda op: op(leaf[:, :1], table[:, :1], table[:, :1]),
        "npu_apply_rotary_pos_emb": lambda op: op(leaf * 2, table * 2, table, table)[0],
    }.items():
        result = call(getattr(torch_npu, name))
        with pytest.raises(RuntimeError, match=f"derivative for {name} is not implemented"):
            result.sum().backward()
    with pytest.raises(NotImplementedError, match="derivative for npu_clipped_swiglu"):
        torch_npu.npu_clipped_swiglu(leaf).sum().backward()
    assert leaf.grad is None


def test_saved_tensors_behave_as_pytorchs():
    x = randn(4, 6).npu().requires_grad_()
    hidden = x * 1
    y = torch_npu.npu_swiglu(hidden).sum()
    hidden.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()
    y = torch.utils.checkpoint.checkpoint(torch_npu.npu_swiglu, x, use_reentrant=False).sum()
    y.backward()
    with pytest.raises(RuntimeError, match="second time"):
        y.backward()
    expected = torch.func.grad(lambda x: swiglu(x).sum())(exact(x))
    assert_accurate(x.grad, expected, torch.float32)
    by_transform = torch.func.grad(lambda x: torch_npu.npu_swiglu(x).sum())(x)
    assert_accurate(by_transform, expected, torch.float32)


def test_autocast_leaves_them_alone():
    with torch.autocast("npu"):
        assert torch_npu.npu_linear(ones(2, 3), ones(4, 3)).dtype == torch.float32
        assert torch_npu.npu_rms_norm(ones(2, 3, dtype=BF16), ones(3))[0].dtype == BF16


TRACED = {
    "npu_rms_norm": lambda: (grad(3, 5, 6), grad(6)),
    "npu_add_rms_norm_v2": lambda: (randn(3, 6), randn(3, 6), randn(6)),
    "npu_swiglu": lambda: (grad(6, 3).t(),),
    "npu_geglu": lambda: (grad(3, 6),),
    "npu_rotary_mul": lambda: (
        grad(2, 5, 3, 6).transpose(1, 2),
        grad(1, 1, 5, 6),
        randn(1, 1, 5, 6),
    ),
    "npu_apply_rotary_pos_emb": lambda: [randn(2, 5, heads, 64) for heads in (3, 2, 1, 1)],
}


@pytest.mark.parametrize("name", TRACED)
def test_they_compile(name):
    check_traceable(getattr(torch_npu, name), *TRACED[name]())


@pytest.mark.parametrize(
    ("name", "argument", "arguments"),
    [
        ("npu_rms_norm", "gamma", lambda: (ones(2, 3), ones(2))),
        ("npu_rms_norm", "gamma", lambda: (ones(2, 3), ones(3, dtype=BF16))),
        ("npu_rms_norm", "gamma", lambda: (ones(2, 3), torch.ones(3))),
        ("npu_rms_norm", "input", lambda: (torch.ones(2, 3), torch.ones(3))),
        ("npu_rms_norm", "input", lambda: (ones(2, 3, dtype=torch.int32), ones(3))),
        ("npu_rms_norm_backward", "rstd", lambda: (ones(2, 3), ones(2, 3), ones(3), ones(1))),
        ("npu_rms_norm_backward", "dy", lambda: (ones(1, 3), ones(2, 3), ones(3), ones(2, 1))),
        ("npu_add_rms_norm", "x2", lambda: (ones(2, 3), ones(3), ones(3))),
        ("npu_add_rms_norm", "x1", lambda: (ones(0, 3), ones(0, 3), ones(3))),
        ("npu_add_rms_norm", "gamma", lambda: (*[ones(3, dtype=BF16)] * 2, ones(3))),
        ("npu_swiglu", "input", lambda: (ones(2, 3),)),
        ("npu_swiglu", "dim", lambda: (ones(2, 4), 2)),
        ("npu_swiglu_backward", "grad_output", lambda: (ones(2, 1), ones(2, 4))),
        ("npu_geglu", "approximate", lambda: (ones(2, 4), -1, 2)),
        ("npu_rotary_mul", "rotary_mode", lambda: (*[ones(1, 1, 4)] * 3, "quarter")),
        ("npu_rotary_mul", "input", lambda: [ones(1, 1, 3)] * 3),
        ("npu_rotary_mul", "r1", lambda: (ones(1, 1, 2, 4), ones(2, 4), ones(2, 4))),
        ("npu_rotary_mul", "r1", lambda: (ones(3, 1, 4), ones(2, 1, 4), ones(2, 1, 4))),
        ("npu_rotary_mul", "r2", lambda: (ones(3, 1, 4), ones(3, 1, 4), ones(3, 1, 2))),
        ("npu_apply_rotary_pos_emb", "key", lambda: [ones(1, s, 1, 64) for s in (2, 3, 2, 2)]),
        ("npu_apply_rotary_pos_emb", "cos", lambda: [ones(b, 2, 1, 64) for b in (2, 2, 1, 1)]),
        ("npu_interleave_rope", "x", lambda: [ones(1, 1, 1, 64)] * 3),
    ],
)
def test_errors_name_the_operator_and_the_argument(name, argument, arguments):
    with pytest.raises(RuntimeError, match=f"{name}.*'{argument}'"):
        getattr(torch_npu, name)(*arguments())


def test_counts_past_the_rows_and_modes_that_are_not_built():
    with pytest.raises(RuntimeError, match="'group_index' counts 4 rows"):
        torch_npu.npu_clipped_swiglu(ones(3, 4), group_index=torch.tensor([2, 2]).npu())
    with pytest.raises(NotImplementedError, match="quarter"):
        torch_npu.npu_apply_rotary_pos_emb(*[ones(1, 1, 1, 64)] * 4, rotary_mode="quarter")


def test_a_documented_limit_warns():
    with pytest.warns(UserWarning, match="npu_rotary_mul: 'input' has a head size of 896"):
        y = torch_npu.npu_rotary_mul(*[ones(1, 1, 1024)] * 3)
    assert y.flatten().tolist() == [0] * 512 + [2] * 512
    x, table = ones(40, 2, 30, 4), ones(1, 2, 1, 4)
    with pytest.warns(UserWarning, match="in interleave mode such a B·N"):
        torch_npu.npu_rotary_mul(x, table, table, "interleave")
    with pytest.warns(UserWarning, match="B·N above 1024, with gradients"):
        torch_npu.npu_rotary_mul_backward(x, x, table, table)
