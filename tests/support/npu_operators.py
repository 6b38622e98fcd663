"""Checks that the tests of the npu:: operators share. They take CPU tensors, and move them."""

import warnings

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from support.accuracy import TOLERANCES, exact


def randn(*sizes, dtype=torch.float32):
    return torch.randn(*sizes).to(dtype)


def grad(*sizes):
    return randn(*sizes).requires_grad_()


def ones(*sizes, dtype=torch.float32):
    return torch.ones(*sizes, dtype=dtype, device="npu")


def moved(operands, options):
    def move(each):
        return each.npu() if isinstance(each, torch.Tensor) else each

    return [move(each) for each in operands], {name: move(each) for name, each in options.items()}


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _among(tensor, tensors):
    return any(tensor is each for each in tensors)


def _copy(tensor, device):
    """With the same strides, so that a transposed operand stays one."""
    if 0 in tensor.stride():
        return tensor.detach().to(device, copy=True)
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    return copy.copy_(tensor.detach())


def _moved(call, device, on_host=()):
    def move(tensor):
        return tensor.clone() if _among(tensor, on_host) else _copy(tensor, device)

    return tree_map_only(torch.Tensor, move, call)


def _widened(tensor):
    return exact(tensor).clone() if tensor.is_floating_point() else tensor.clone()


def _assert_close(what, actual, expected, tolerance):
    if not isinstance(expected, torch.Tensor):
        assert actual == expected, what
        return
    assert actual.shape == expected.shape, f"{what}: {actual.shape} should be {expected.shape}"
    got, wanted = exact(actual), exact(expected)
    finite = wanted.isfinite() & actual.is_floating_point()
    torch.testing.assert_close(
        got[~finite], wanted[~finite], rtol=0, atol=0, equal_nan=True, msg=lambda m: f"{what}: {m}"
    )
    error, size = (got[finite] - wanted[finite]).norm(), wanted[finite].norm()
    # The second term allows for a lone sum that cancels.
    assert error <= tolerance * (size + 0.1), f"{what}: off by {error:.3g} in {size:.3g}"


def _compare_gradients(results, expected, leaves, exact_leaves, tolerance):
    pairs = [
        (ours, theirs)
        for ours, theirs in zip(results, expected, strict=True)
        if isinstance(theirs, torch.Tensor) and ours.requires_grad
    ]
    assert pairs, "no result is differentiable"
    weights = [randn(ours.shape, dtype=ours.dtype) for ours, _ in pairs]
    got = torch.autograd.grad([ours for ours, _ in pairs], leaves, [w.npu() for w in weights])
    wanted = torch.autograd.grad(
        [theirs for _, theirs in pairs], exact_leaves, [exact(w) for w in weights]
    )
    for index, (ours, theirs) in enumerate(zip(got, wanted, strict=True)):
        _assert_close(f"gradient {index}", ours, theirs, tolerance)


def check_operator(op, reference, /, *args, gradients=(), tolerance=None, on_host=(), **kwargs):
    """Compares `op` on the npu with `reference` on the CPU, whose floats are float64.

    It judges the results (a None from `reference` skips one), the arguments afterwards, the
    gradients of the listed tensors (True: of all floating ones) and the Meta kernel. Integers must
    be equal. The tolerance is by default that of the narrowest float in or out.
    Returns the results.
    """
    call = (args, kwargs)
    ours, theirs = _moved(call, "npu", on_host), tree_map_only(torch.Tensor, _widened, call)
    leaves, exact_leaves = [], []
    for given, leaf, exact_leaf in zip(*map(_tensors, (call, ours, theirs)), strict=True):
        if given.is_floating_point() if gradients is True else _among(given, gradients or ()):
            leaves.append(leaf.requires_grad_())
            exact_leaves.append(exact_leaf.requires_grad_())

    returned = op(*ours[0], **ours[1])
    results, expected = tree_leaves(returned), tree_leaves(reference(*theirs[0], **theirs[1]))
    if tolerance is None:
        tolerance = max([TOLERANCES.get(t.dtype, 0) for t in _tensors((call, results))], default=0)
    assert len(results) == len(expected), f"{len(results)} results should be {len(expected)}"
    for index, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        if wanted is not None:
            _assert_close(f"result {index}", result, wanted, tolerance)
    for index, (after, wanted) in enumerate(zip(_tensors(ours), _tensors(theirs), strict=True)):
        _assert_close(f"tensor argument {index}", after, wanted, tolerance)
    if leaves:
        _compare_gradients(results, expected, leaves, exact_leaves, 2 * tolerance)

    meta_args, meta_kwargs = _moved(call, "meta", on_host)
    planned = _tensors(op(*meta_args, **meta_kwargs))
    assert [(t.shape, t.dtype) for t in planned] == [(t.shape, t.dtype) for t in _tensors(results)]
    return returned


class Tasks(TorchDispatchMode):
    """Records the calls that reach the device."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append((func, args, kwargs or {}))
        return func(*args, **(kwargs or {}))


def check_traceable(op, /, *args, on_host=(), **kwargs):
    """`op` is one task, which passes opcheck; compiled whole, it gives and writes the same."""
    call = (args, kwargs)

    def fresh():
        moved = _moved(call, "npu", on_host)
        for given, tensor in zip(_tensors(call), _tensors(moved), strict=True):
            tensor.requires_grad_(given.requires_grad)
        return moved

    task_args, task_kwargs = fresh()
    with Tasks() as tasks:
        op(*task_args, **task_kwargs)
    own = [each for each in tasks.calls if each[0].namespace != "aten"]
    assert len(own) == 1, [each[0] for each in tasks.calls]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # Its fourth test, of the autograd registration, refuses devices that PyTorch does not ship.
        tests = ("test_schema", "test_faketensor", "test_aot_dispatch_dynamic")
        torch.library.opcheck(*own[0], test_utils=tests)

    def run(function):
        torch.manual_seed(0)
        moved = fresh()
        return _tensors((function(*moved[0], **moved[1]), moved))

    torch._dynamo.reset()
    compiled = torch.compile(lambda *a, **k: op(*a, **k), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(run(compiled), run(op), rtol=0, atol=0, equal_nan=True)
