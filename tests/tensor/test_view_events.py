"""Making a view contiguous shows the card's steps in PyTorch's profiler.

tests/cpp/test_copy_strategy.cpp holds the classifier to every pattern.
"""

import pytest
import torch

import torch_npu
from support import run_python


def steps_of(work):
    with torch.autograd.profiler.profile(use_device="npu") as profile:
        result = work()
    on_host = torch.autograd.DeviceType.CPU
    names = [event.name for event in profile.function_events if event.device_type == on_host]
    return result, [name for name in names if name.startswith(("contiguous_", "aclnn", "d2d"))]


VIEWS = {
    "BroadcastTo": lambda x: x.expand(2, *x.shape),
    "Transpose": lambda x: x.permute(0, 2, 3, 1),
    "Slice": lambda x: x[:, 1:4],
    "StridedSlice": lambda x: x[::2, 1:7:3],
    "AsStrided": lambda x: x[..., 3:9:2],
}


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("path", ["aclnn", "compiled", "tiled"])
def test_each_pattern_records_its_event(name, path):
    torch.npu.set_compile_mode(jit_compile=path == "compiled")
    x = torch.randn(4, 8, 6, 10)
    base = torch_npu.npu_format_cast(x.npu(), 29) if path == "tiled" else x.npu()
    result, steps = steps_of(VIEWS[name](base).contiguous)
    assert steps == ["aclnnInplaceCopy" if path == "aclnn" else f"contiguous_d_{name}"]
    assert torch.equal(result.cpu(), VIEWS[name](x))


def test_a_contiguous_tensor_records_nothing():
    row = torch_npu.npu_format_cast(torch.ones(20, 40, device="npu"), 29)[3]
    result, steps = steps_of(row.contiguous)
    assert result is row and steps == []


def test_only_reshape_and_slice_keep_the_tiles():
    torch.npu.config.allow_internal_format = True
    x = torch_npu.npu_format_cast(torch.ones(4, 32, 48, device="npu"), 29)
    views = x.view(2, 2, 32, 48), x[:, 1:9], x.transpose(0, 1), x[::2]
    assert [torch_npu.get_npu_format(view.clone()) for view in views] == [29, 29, 2, 2]


def test_a_strided_destination_is_a_view_copy():
    torch.npu.set_compile_mode(jit_compile=True)
    to, source = torch.zeros(4, 6, device="npu"), torch.ones(6, 4, device="npu")
    assert steps_of(lambda: to.t().copy_(source))[1] == ["contiguous_d_ViewCopy"]


def test_two_steps_are_combined_only_on_request():
    torch.npu.set_compile_mode(jit_compile=True)
    view = torch.ones(4, 8, 6, 10, device="npu")[:, 1:4].permute(0, 2, 3, 1)
    assert steps_of(view.contiguous)[1] == ["contiguous_d_AsStrided"]
    printed = run_python("""
        import os, torch
        os.environ["COMBINED_ENABLE"] = "1"
        torch.npu.set_compile_mode(jit_compile=True)
        view = torch.ones(4, 8, 6, 10, device="npu")[:, 1:4].permute(0, 2, 3, 1)
        with torch.autograd.profiler.profile(use_device="npu") as profile:
            view.contiguous()
        print(*(event.name for event in profile.function_events if "contiguous_" in event.name))
    """).stdout
    assert printed.split() == [
        "contiguous_h_combined",
        "contiguous_d_Slice",
        "contiguous_d_Transpose",
    ]
