"""Code written for CUDA runs on npu. The import changes the whole process, so it gets its own."""

import pytest
import torch

from support import run_python
from torch_npu._patches.redirect import to_npu, using_hccl

CUDA_SCRIPT = """
import io, os, pickle, warnings
import pytest, torch
from torch import nn

with pytest.warns(ImportWarning, match="transfer_to_npu"):
    from torch_npu.contrib import transfer_to_npu

assert torch.cuda.is_available() and torch.cuda.device_count() == 8
assert not torch.npu.is_initialized() and torch.device("cuda").type == "cuda"
host, second = torch.ones(2), torch.device("cuda:1")
module = lambda: nn.Linear(2, 2)
torch.save(host, "cuda_weights.pt")

for index, tensors in enumerate([
    [
        host.cuda(), host.to("cuda"), torch.zeros(1, device="cuda"), torch.cuda.FloatTensor(1),
        torch.randn(2, device="cuda", generator=torch.Generator("cuda")),
        torch.hann_window(4, device="cuda"), torch.fft.fftfreq(4, device="cuda"),
        module().cuda().weight, nn.LazyLinear(1).to("cuda").bias, host.to("cuda", torch.half),
        torch.load("cuda_weights.pt", "cuda"), torch.UntypedStorage(1, device="cuda"),
    ],
    [
        host.cuda(1), host.cuda(second), host.to(1), host.to(device=second),
        torch.ones(1, device=1), torch.rand_like(host, device=second),
        host.new_zeros(1, device="cuda:1"), module().to(1).weight, module().cuda("cuda:1").weight,
        module().to_empty(device=second).weight, nn.Linear(1, 1, device="cuda:1").weight,
        torch.load("cuda_weights.pt", map_location={"cpu": "cuda:1"}),
    ],
]):
    assert {tensor.device for tensor in tensors} == {torch.device("npu", index)}
assert host.cuda().is_cuda and not host.is_cuda and torch.zeros(1).device.type == "cpu"
assert torch.cuda.DoubleTensor is torch.npu.FloatTensor
assert torch.cuda.CUDAGraph is torch.npu.NPUGraph
assert isinstance(torch.default_generator, torch.Generator)
assert len(torch.cuda.default_generators) == 8
assert torch.cuda.can_device_access_peer("cuda:0", "cuda:1")
for function in (torch.zeros, torch.fft.fftfreq, torch.load):
    assert pickle.loads(pickle.dumps(function)) is function
nn.DataParallel(module().cuda())(torch.ones(4, 2).cuda()).sum().backward()

with torch.cuda.device("cuda:2"):
    assert torch.cuda.current_device() == 2
torch.cuda.set_device(second)
assert torch.npu.current_device() == 1
assert torch.cuda.get_device_name("cuda:0") == "Ascend910B1"
assert torch.get_device_module("cuda") is torch.npu
torch.set_default_device("cuda")
assert torch.ones(1).is_npu
torch.set_default_device(None)

start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
assert isinstance(torch.cuda.current_stream(), torch.cuda.Stream)
assert isinstance(end, torch.Event) and torch.Event("cuda").device.type == "npu"
torch.cuda.manual_seed_all(0)
model = module().cuda()
optimizer, scaler = torch.optim.Adam(model.parameters(), 0.1), torch.cuda.amp.GradScaler(16.0)
losses = []
start.record()
with torch.cuda.stream(torch.cuda.Stream(device="cuda")):
    for autocast in [torch.cuda.amp.autocast(), torch.autocast("cuda")] * 10:
        with autocast:
            output = model(host.pin_memory().cuda(non_blocking=True))
            assert output.dtype == torch.half
            losses.append((output - 3).pow(2).sum())
        optimizer.zero_grad()
        scaler.scale(losses[-1]).backward()
        scaler.step(optimizer)
        scaler.update()
end.record()
torch.cuda.synchronize()
assert losses[-1] < losses[0] / 4 and start.elapsed_time(end) > 0
assert torch.cuda.memory_allocated() > 0

activity = torch.profiler.ProfilerActivity
with torch.profiler.profile(activities=[activity.CPU, activity.CUDA]) as profile:
    model(host.cuda())
profile.export_chrome_trace("trace.json")
trace = open("trace.json").read()
assert "aten::linear" in trace and "AI_CORE" in trace and not hasattr(profile, "key_averages")

if torch.__version__ < "2.16":
    with pytest.warns(RuntimeWarning, match="disabled"):
        assert torch.jit.script(model) is model
else:
    assert not hasattr(torch.jit, "script")
assert not torch.utils._triton.has_triton()
from unittest import mock
with mock.patch.dict("sys.modules", triton=mock.Mock()):
    assert not torch.utils._triton.has_triton_package()
    assert not torch.utils._triton.has_triton_stable_tma_api()
from torch.distributed.fsdp import FullyShardedDataParallel
assert FullyShardedDataParallel.__init__.__wrapped__
"""


def test_a_script_written_for_cuda(tmp_path):
    run_python(f"import os; os.chdir({str(tmp_path)!r})" + CUDA_SCRIPT)


def test_the_variable_applies_it_at_import():
    run_python("import torch; assert torch.ones(1).cuda().is_npu", TORCH_TRANSFER_TO_NPU=" 1")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("cuda:3", "npu:3"),
        (torch.device("cuda"), torch.device("npu")),
        ("cuda/model.pt", "cuda/model.pt"),
        ("cpu", "cpu"),
        ({"cuda:0": "cuda:1"}, {"cuda:0": "npu:1", "npu:0": "npu:1"}),
    ],
)
def test_only_devices_are_rewritten(value, expected):
    assert to_npu(value) == expected


def test_backends():
    join = using_hccl(lambda *args, **kwargs: (*args, *kwargs.values()))
    assert join("NCCL", "file:///tmp/nccl") == ("hccl", "file:///tmp/nccl")
    assert join(backend="cpu:gloo,cuda:nccl", device_id=1) == (
        "cpu:gloo,npu:hccl",
        torch.device("npu:1"),
    )
