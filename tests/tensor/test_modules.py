"""Moving modules to the device."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import DefaultDeviceType

from support import run_python


@pytest.mark.parametrize("move", [nn.Module.npu, lambda m: m.npu(1), lambda m: m.to("npu:2")])
def test_an_optimizer_made_before_the_move_still_trains_the_model(move):
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
    control = copy.deepcopy(model)
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1) for m in (model, control)]
    parameters = list(model.parameters())

    assert move(model) is model
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert all(tensor.is_npu for tensor in model.state_dict().values())

    batch = torch.randn(5, 4)
    for net, optimizer in zip((model, control), optimizers, strict=True):
        net(batch.to(net[0].weight.device)).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(model.cpu().state_dict(), control.state_dict())


def test_lazy_modules():
    layer = nn.LazyLinear(3).npu()
    assert layer(torch.ones(2, 5, device="npu")).shape == (2, 3)
    assert layer.weight.is_npu and layer.weight.shape == (3, 5)
    assert nn.UninitializedBuffer().npu(1).device == torch.device("npu:1")


def test_checkpointing_assumes_npu_when_it_sees_no_tensor():
    assert DefaultDeviceType.get_device_type() == "npu"


def test_which_weights_are_cast():
    run_python("""
        import torch, torch_npu
        from torch import nn

        def formats():
            model = nn.ModuleDict({
                "conv": nn.Conv2d(2, 2, 1, bias=False),
                "grouped": nn.Conv2d(2, 2, 1, groups=2, bias=False),
                "conv3d": nn.Conv3d(2, 2, 1, bias=False),
                "norm": nn.BatchNorm2d(2),
                "linear": nn.Linear(2, 2, bias=False),
                "attention": nn.MultiheadAttention(2, 1, bias=False, kdim=3),
                "lazy": nn.LazyLinear(2),
            })
            del model.to("npu")["lazy"]
            found = {k: torch_npu.get_npu_format(v) for k, v in model.state_dict().items()}
            return {k: int(v) for k, v in found.items() if v not in (0, 2, 30)}

        torch.npu.set_compile_mode(jit_compile=True)
        torch.npu.set_mm_bmm_format_nd(False)
        assert formats() == {}  # unset, as with False on a 910B

        torch.npu.config.allow_internal_format = True
        names = ["linear.", "attention.q_proj_", "attention.k_proj_", "attention.v_proj_",
                 "attention.out_proj."]
        matrices = {name + "weight": 29 for name in names}
        norm = {"norm." + name: 3 for name in ["weight", "bias", "running_mean", "running_var"]}
        assert formats() == {"conv.weight": 4, "conv3d.weight": 33} | norm | matrices, formats()

        torch.npu.set_compile_mode(jit_compile=False)
        assert formats() == matrices
        torch.npu.set_mm_bmm_format_nd(True)
        assert formats() == {}
    """)
