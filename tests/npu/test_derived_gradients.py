"""Backward operators that run autograd through the forward formula, inside one task."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import torch_npu
from support.accuracy import FLOATING, assert_accurate, exact
from support.npu_operators import Tasks, check_operator, check_traceable, grad, randn


def gradient_of(formula):
    return lambda dy, x, *rest: torch.func.vjp(lambda x: formula(x, *rest), x)[1](dy)[0]


BACKWARD = {
    "npu_gelu_backward": gradient_of(F.gelu),
    "npu_fast_gelu_backward": gradient_of(lambda x: x * (1.702 * x).sigmoid()),
    "npu_mish_backward": gradient_of(F.mish),
}


@pytest.mark.parametrize("dtype", FLOATING, ids=str)
@pytest.mark.parametrize("sizes", [(), (0, 3), (37, 5)])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", BACKWARD)
def test_the_cards_backward_operators_run_in_any_grad_mode(name, mode, sizes, dtype):
    dy, x = randn(sizes, dtype=dtype), randn(sizes, dtype=dtype)
    expected = BACKWARD[name](exact(dy), exact(x))
    with mode():
        operands = dy.npu(), x.npu()
        result = getattr(torch_npu, name)(*operands)
    assert result.dtype == dtype and not any(each.requires_grad for each in (result, *operands))
    torch.testing.assert_close(result.cpu(), expected.to(dtype))


def test_the_cards_silu_backward():
    dy, x = randn(7, 5), randn(7, 5)
    reference = gradient_of(lambda x, y: F.silu(x))
    check_operator(torch_npu.npu_silu_backward, reference, dy, x, F.silu(x))


@pytest.mark.parametrize(
    ("name", "task"),
    [("npu_mish", "npu::npu_mish_backward"), ("npu_silu", "softnpu::npu_silu_backward")],
)
def test_a_backward_pass_is_one_task_that_rounds_once(name, task):
    x, dy = randn(2, 999, dtype=torch.bfloat16).npu()
    results = []
    for dtype in (torch.bfloat16, torch.float32):
        leaf, gradient = x.to(dtype).detach().requires_grad_(), dy.to(dtype)
        y = getattr(torch_npu, name)(leaf)
        with Tasks() as tasks:
            results += torch.autograd.grad(y, leaf, gradient)
        assert [op.name() for op, *_ in tasks.calls if not op.is_view] == [task]
    assert torch.equal(results[0], results[1].bfloat16())
    check_traceable(getattr(torch_npu, name), grad(3, 5))


def test_the_callers_hooks_see_only_what_the_forward_call_saves():
    x, packed = randn(4, 6).npu().requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(t) or t, lambda t: t):
        torch_npu.npu_mish(x).sum().backward()
    assert [each.device.type for each in packed] == ["npu"]
    for reentrant in (False, True):
        x.grad = None
        checkpoint(torch_npu.npu_mish, x, use_reentrant=reentrant).sum().backward()
        assert_accurate(x.grad, gradient_of(F.mish)(torch.ones(4, 6).double(), exact(x)), x.dtype)


def test_a_captured_backward_pass_replays_on_new_values():
    x = torch.zeros(4, 6, device="npu", requires_grad=True)
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        (gradient,) = torch.autograd.grad(torch_npu.npu_silu(x).sum(), x)
    x.detach().copy_(randn(4, 6))
    graph.replay()
    assert_accurate(gradient, gradient_of(F.silu)(torch.ones(4, 6).double(), exact(x)), x.dtype)


@pytest.mark.filterwarnings("ignore:.*rule size-limit")
@pytest.mark.parametrize(("positions", "rows"), [(0, 3), (4, 0)])
def test_a_formula_that_has_nothing_to_do_gives_zeros(positions, rows):
    x, weight = (randn(*s, dtype=torch.float16).npu() for s in ((positions, 2, 5), (rows, 5)))
    gradients = torch_npu.npu_masked_causal_conv1d_backward(x, x, weight)
    assert [each.shape for each in gradients] == [x.shape, weight.shape]
    assert not any(each.any() for each in gradients)


def test_a_gradient_of_the_wrong_shape_is_named():
    x = torch.ones(2, 3, device="npu")
    with pytest.raises(RuntimeError, match=r"npu_mish_backward: 'grad' must have sizes \[2, 3\]"):
        torch_npu.npu_mish_backward(x[0], x)
