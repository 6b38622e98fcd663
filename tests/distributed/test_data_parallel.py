"""nn.DataParallel, and the copies between devices that it is built on."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.parallel import comm
from torch.testing import assert_close


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("devices", [[0], [1, 0, 2], None])
@pytest.mark.parametrize("batch_on", ["cpu", "npu"])
def test_results_and_gradients_are_those_of_one_device(devices, batch_on):
    control = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2))
    model = copy.deepcopy(control).npu(devices[0] if devices else 0)
    batch = torch.randn(5, 4)
    actual, expected = nn.DataParallel(model, devices)(batch.to(batch_on)), control(batch)
    assert actual.device == model[0].weight.device
    assert_close(actual.cpu(), expected)
    for result in (actual, expected):
        result.square().sum().backward()
    assert_close([p.grad.cpu() for p in model.parameters()], [p.grad for p in control.parameters()])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_replicas_keep_autocast(dtype):
    model = nn.DataParallel(nn.Linear(4, 3).npu(), [0, 1])
    with torch.autocast("npu", dtype):
        assert model(torch.ones(2, 4)).dtype == dtype
    assert model(torch.ones(2, 4)).dtype == torch.float32


def test_copies_between_devices():
    whole = torch.arange(10.0).view(2, 5)
    parts = comm.scatter(whole, [2, 1], chunk_sizes=[1, 4], dim=1)
    assert [(part.device.index, part.size(1)) for part in parts] == [(2, 1), (1, 4)]
    assert_close(comm.gather(parts, 1, "cpu"), whole)
    assert_close(comm.reduce_add(comm.broadcast(whole, [0, 3]), 3), 2 * whole.npu(3))

    comm.scatter(-whole, dim=1, out=parts)
    assert_close(comm.gather(parts, 1, out=torch.zeros(2, 5)), -whole)
    assert_close(comm.broadcast(whole, out=[torch.zeros(2, 5).npu(1)])[0], whole.npu(1))
    with pytest.raises(RuntimeError, match=r"sizes \[2, 1\], but got \[2, 4\]"):
        comm.broadcast(whole[:, :1], out=parts)
    assert_close(comm.gather(parts, 1, "cpu"), -whole)


def test_scatter_takes_a_stream_of_each_device():
    whole, streams = torch.ones(4), [torch.npu.Stream(0), torch.npu.Stream(1)]
    assert len(comm.scatter(whole, [0, 1], streams=streams[:1])) == 2
    with pytest.raises(RuntimeError, match=r"stream at index 0 \(npu:1\)"):
        comm.scatter(whole, [0, 1], streams=streams[::-1])
    torch.npu.synchronize(0)
