"""Moving a sample to the device, and deciding whether two results agree."""

import torch
from torch.utils._pytree import tree_leaves, tree_map

import torch_npu

HALVES = (torch.float16, torch.bfloat16)
# The norm of the difference over that of the result. Tuned kernels add in another order than the
# CPU's, so an element that cancels to almost nothing cannot be held to a bound of its own.
RELATIVE_ERROR = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
TILED_BY_RANK = {2: (29, 3), 3: (29, 4), 4: (3, 4, 29), 5: (32, 33, 27, 29)}


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def placed(tree, device, *, tiles=None, widen=()):
    """Fresh copies of a sample's tensors, with the same strides.

    `tiles` is a random.Random, and `widen` has the dtypes that become float64.
    """
    copies = {}

    def place(leaf):
        if isinstance(leaf, str | torch.device) and str(leaf) == "cpu":
            return device
        if isinstance(leaf, torch.dtype) and leaf in widen:
            return torch.float64
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if id(leaf) not in copies:
            dtype = torch.float64 if leaf.dtype in widen else leaf.dtype
            copy = _copy(leaf.detach(), device, dtype, tiles)
            copies[id(leaf)] = copy.requires_grad_(leaf.requires_grad)
        return copies[id(leaf)]

    return tree_map(place, tree, is_leaf=lambda node: isinstance(node, torch.Size))


def _copy(tensor, device, dtype, tiles):
    if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        return tensor.to(device, dtype, copy=True)
    whole = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
    if whole.numel() == tensor.numel():
        whole = whole.view(tensor.shape)
    whole = whole.to(device, dtype, copy=True)
    if tiles:
        whole = torch_npu.npu_format_cast(
            whole, tiles.choice(TILED_BY_RANK.get(whole.dim(), (3,) if whole.dim() < 2 else (29,)))
        )
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()


def _dense(tensor):
    tensor = tensor.detach().cpu()
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def _error(actual, expected):
    """The norm of the difference; infinite unless the two are non-finite in the same way."""
    wide = torch.complex128 if expected.is_complex() else torch.float64
    actual, expected = actual.to(wide), expected.to(wide)
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    return float((actual - expected).masked_fill(same, 0).norm().nan_to_num(float("inf")))


def assert_agree(actual, expected, exact, *, values=True):
    """`exact` gives the results in float64. A half result may be closer to them than the CPU's."""
    actual, expected = tree_leaves(actual), tree_leaves(expected)
    assert len(actual) == len(expected), f"{len(actual)} results, expected {len(expected)}"
    for position, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs or (ours != ours and theirs != theirs), f"{ours} != {theirs}"
            continue
        assert ours is not None, f"result {position} is missing"
        kind = (ours.shape, ours.dtype, ours.layout)
        assert kind == (theirs.shape, theirs.dtype, theirs.layout), f"result {position} is {kind}"
        if not values:
            continue
        ours, theirs = _dense(ours), _dense(theirs)
        try:
            torch.testing.assert_close(ours, theirs, equal_nan=True)
        except AssertionError:
            size = (
                float(theirs.double().nan_to_num(0, 0, 0).norm())
                if theirs.is_floating_point()
                else 0
            )
            if _error(ours, theirs) <= RELATIVE_ERROR.get(theirs.dtype, 0) * size:
                continue
            if theirs.dtype not in HALVES:
                raise
            truth = _dense(tree_leaves(exact())[position])
            if not _error(ours, truth) <= _error(theirs, truth) < float("inf"):
                raise
