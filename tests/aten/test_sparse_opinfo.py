"""PyTorch's own samples for every operator that takes a sparse layout, against the CPU.

Run as a script, it takes all of the samples; pytest runs a few of each operator.
"""

import os
import subprocess
import sys
import unittest
import warnings
from itertools import islice, product

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


FORMS = ("forward", "backward", "in place", "out")


def samples():
    from torch.testing._internal.common_methods_invocations import op_db

    for op in op_db:
        # The device has random numbers of its own.
        if op.name == "randn_like" or not op.supports_dtype(torch.float32, "cpu"):
            continue
        for layout in LAYOUTS:
            if op.supports_sparse_layout(layout):
                yield op, layout, samples_in(op, layout)
        if op.name.startswith(("sparse.", "to_sparse")):
            yield op, "own", op.sample_inputs("cpu", torch.float32)


def samples_in(op, layout):
    from torch.testing._internal.opinfo.core import SampleInput

    try:
        yield from op.sample_inputs_sparse(layout, "cpu", torch.float32)
    except (NotImplementedError, unittest.SkipTest):
        blocks = (1, 1) if layout in LAYOUTS[3:] else None
        for dense in op.sample_inputs("cpu", torch.float32):
            if torch.is_tensor(dense.input) and (dense.input.dim() == 2 or layout == LAYOUTS[0]):
                sparse = dense.input.to_sparse(layout=layout, blocksize=blocks)
                yield SampleInput(sparse, args=dense.args, kwargs=dense.kwargs)


def outcome(op, sample, device, form):
    """What one form of the operator gives, on the host."""
    first, args, kwargs = tree_map_only(
        torch.Tensor,
        lambda x: x.detach().clone().to(device),
        (sample.input, sample.args, sample.kwargs),
    )
    kwargs = {**kwargs, "device": device} if "device" in kwargs else kwargs
    if form == "backward":
        first.requires_grad_()
    elif form == "in place":
        op = op.inplace_variant
    elif form == "out":
        kwargs = {**kwargs, "out": op(first, *args, **kwargs).zero_()}
    results = [each for each in tree_leaves(op(first, *args, **kwargs)) if torch.is_tensor(each)]
    if form == "backward":
        results = torch.autograd.grad(results[0], first, results[0].detach())
    elif form != "forward":
        results = [kwargs.get("out", first)]
    assert all(each.device.type == device for each in results)
    return [each.cpu() for each in results]


def compare(most_per_entry):
    warnings.simplefilter("ignore")
    entries, compared, failures = 0, 0, {}
    for op, layout, each in samples():
        entries += 1
        for sample, form in product(islice(each, most_per_entry), FORMS):
            try:
                expected = outcome(op, sample, "cpu", form)
            except Exception:
                continue
            compared += 1
            try:
                actual = outcome(op, sample, "npu", form)
                torch.testing.assert_close(actual, expected, equal_nan=True)
            except Exception as error:
                failures[f"{op.full_name} {layout} {form}"] = str(error)[:300]
    print(f"{entries} entries, {compared} samples, {len(failures)} entries differ")
    assert compared > entries and not failures, "\n".join(map(str, failures.items()))


def test_sparse_operators_agree_with_the_cpu():
    # In a process of its own: importing PyTorch's samples changes global state.
    subprocess.run([sys.executable, __file__, "4"], check=True, timeout=600)


if __name__ == "__main__":
    os.environ["SOFTNPU_RULES"] = "off"
    compare(int(sys.argv[1]) if sys.argv[1:] else None)
