import random

import pytest
import torch
import torch.nn.functional as F

from support.accuracy import FLOATING, assert_accurate, exact, refusal

floating = pytest.mark.parametrize("dtype", FLOATING, ids=str)


def check(function, shapes, dtype, prepare=lambda x: x, **options):
    """Compares the result and every gradient with float64."""
    leaves = [prepare(torch.randn(shape).to(dtype).npu()).requires_grad_() for shape in shapes]
    wide = [exact(leaf).requires_grad_() for leaf in leaves]
    result, expected = function(*leaves, **options), function(*wide, **options)
    assert_accurate(result, expected.detach(), dtype)
    assert result.is_contiguous()
    gradient = prepare(torch.randn(expected.shape).to(dtype).npu())
    ours = torch.autograd.grad(result, leaves, gradient)
    for got, want in zip(ours, torch.autograd.grad(expected, wide, exact(gradient)), strict=True):
        assert_accurate(got, want, dtype)


@floating
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_random_convolutions_match_float64(rank, transposed, dtype):
    rng = random.Random(rank)
    function = getattr(F, f"conv{'_transpose' * transposed}{rank}d")
    for _ in range(30):
        groups = rng.choice([1, 1, 2, 5])
        inputs, outputs = (rng.choice([1, 1, 3, 10, 20]) for _ in range(2))
        taps, stride, padding, dilation = (
            [rng.choice(values) for _ in range(rank)]
            for values in ([1, 2, 3, 4], [1, 1, 2, 3], [0, 1, 2], [1, 1, 2])
        )
        sizes = [
            t * d + 4 + rng.randrange(60 // rank**3) for t, d in zip(taps, dilation, strict=True)
        ]
        options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        weight = (groups * outputs, inputs, *taps)
        if transposed:
            weight = (groups * inputs, outputs, *taps)
            options["output_padding"] = [rng.randrange(s) for s in stride]
        shapes = [(rng.randint(1, 2), groups * inputs, *sizes), weight, (groups * outputs,)]
        check(function, shapes[: rng.randint(2, 3)], dtype, **options)


@floating
@pytest.mark.parametrize(
    ("image", "weight", "options"),
    [
        ((2, 3, 33, 33), (64, 3, 7, 7), {"stride": 2, "padding": 3}),
        ((3, 64, 15, 13), (48, 64, 3, 3), {"padding": 1}),
        ((3, 64, 7, 7), (96, 64, 1, 1), {}),
        ((3, 64, 14, 14), (96, 64, 1, 1), {"stride": 2}),
        ((2, 48, 14, 14), (48, 1, 5, 5), {"padding": "same", "groups": 48}),
        ((1, 3, 32, 32), (40, 3, 16, 16), {"stride": 16}),
        ((20, 9, 9), (20, 20, 3, 3), {}),
    ],
)
def test_the_layers_of_common_networks(image, weight, options, dtype):
    check(F.conv2d, [image, weight, weight[:1]], dtype, **options)


@pytest.mark.parametrize(
    ("image", "weight", "stride", "padding", "dilation"),
    [
        ((2, 2, 2, 8), (33, 2, 3, 3), (3, 1), (6, 1), (5, 2)),
        ((2, 16, 1, 5, 9), (8, 16, 3, 3, 3), (2, 1, 2), (6, 1, 0), (5, 1, 2)),
        ((2, 80, 17, 2), (16, 80, 3, 3), 2, 1, 1),
        ((1, 16, 1, 1), (8, 16, 3, 3), 2, 1, 1),
    ],
)
def test_windows_that_onednn_gets_wrong_in_bfloat16(image, weight, stride, padding, dilation):
    function = F.conv2d if len(image) == 4 else F.conv3d
    options = {"stride": stride, "padding": padding, "dilation": dilation}
    for _ in range(10):  # it reads memory that was never written
        check(function, [image, weight], torch.bfloat16, **options)


def test_operands_may_be_strided():
    def turned(x):
        return x.transpose(0, -1).contiguous().transpose(0, -1)

    check(F.conv2d, [(2, 20, 9, 8), (24, 20, 3, 3), (24,)], torch.float16, turned, padding=1)


def test_only_the_wanted_gradients_are_made():
    x, weight, gradient = (torch.ones(s).npu() for s in [(1, 16, 5), (16, 16, 3), (1, 16, 3)])
    for mask in [True, False, False], [False, True, False], [False, False, True]:
        results = torch.ops.aten.convolution_backward(
            gradient, x, weight, [16], [1], [0], [1], False, [0], 1, mask
        )
        assert [result is not None for result in results] == mask


def test_second_derivatives():
    def gradient_norm(x, weight):
        (gradient,) = torch.autograd.grad(
            F.conv2d(x, weight, stride=2).square().sum(), x, create_graph=True
        )
        return gradient.square().sum()

    check(gradient_norm, [(2, 4, 9, 9), (16, 4, 3, 3)], torch.float32)


def test_3_by_3_is_exact_on_small_integers():
    x, weight = torch.randint(-9, 9, (4, 32, 12, 12)), torch.randint(-9, 9, (32, 32, 3, 3))
    result = F.conv2d(x.float().npu(), weight.float().npu(), padding=1)
    assert torch.equal(exact(result), F.conv2d(x.double(), weight.double(), padding=1))


@floating
@pytest.mark.parametrize("groups", [1, 32])
def test_infinities_and_nan_reach_only_the_outputs_that_read_them(groups, dtype):
    x, weight = torch.randn(4, 32, 12, 12).to(dtype), torch.randn(32, 32 // groups, 3, 3).to(dtype)
    x[0, 3, 5, 11], x[3, 31, 0, 0] = torch.inf, torch.nan
    result = exact(F.conv2d(x.npu(), weight.npu(), padding=1, groups=groups))
    expected = F.conv2d(x.double(), weight.double(), padding=1, groups=groups)
    torch.testing.assert_close(result, expected, rtol=0.01, atol=0.01, equal_nan=True)


@floating
def test_an_empty_batch(dtype):
    check(F.conv2d, [(0, 3, 8, 8), (4, 3, 3, 3), (4,)], dtype)


@pytest.mark.parametrize(
    ("function", "shapes", "options"),
    [
        (F.conv2d, [(1, 3, 8, 8), (4, 2, 3, 3)], {}),
        (F.conv2d, [(1, 3, 2, 8), (4, 3, 3, 3)], {}),
        (F.conv2d, [(1, 3, 8, 8), (4, 3, 3)], {}),
        (F.conv2d, [(1, 3, 8, 8), (4, 3, 3, 3), (5,)], {}),
        (F.conv2d, [(1, 3, 8, 8), (4, 1, 3, 3)], {"groups": 3}),
        (F.conv2d, [(1, 3, 8, 8), (4, 3, 3, 3)], {"groups": 0}),
        (F.conv2d, [(1, 3, 8, 8), (4, 3, 3, 3)], {"stride": 0}),
        (F.conv2d, [(1, 3, 8, 8), (4, 3, 3, 3)], {"stride": (1, 1, 1)}),
        (F.conv2d, [(1, 3, 8, 8), (4, 3, 3, 3)], {"padding": -1}),
        (F.conv2d, [(1, 3, 8, 8), (4, 3, 3, 3)], {"dilation": 0}),
        (F.conv_transpose1d, [(1, 3, 8), (4, 3, 3)], {}),
        (F.conv_transpose1d, [(1, 3, 8), (3, 4, 3)], {"output_padding": 1}),
        (F.conv_transpose1d, [(1, 3, 2), (3, 4, 3)], {"padding": 5}),
    ],
)
def test_a_wrong_call_raises_pytorchs_message(function, shapes, options):
    operands = [torch.ones(shape) for shape in shapes]
    expected = refusal(function, *operands, **options)
    assert refusal(function, *(x.npu() for x in operands), **options) == expected


def test_mixed_dtypes_are_refused():
    x, weight = torch.ones(1, 3, 8), torch.ones(4, 3, 3).half()
    assert refusal(F.conv1d, x.npu(), weight.npu()) == refusal(F.conv1d, x, weight)
