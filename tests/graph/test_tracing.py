"""Whole models under torch.jit.trace, and the ONNX exporter that is built on it."""

import pytest
import torch
import transformers
from onnx.reference import ReferenceEvaluator
from torch import nn
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning"
)


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        config = transformers.ResNetConfig(
            embedding_size=16, hidden_sizes=[16, 32, 64], depths=[1, 2, 1], num_labels=10
        )
        self.net = transformers.ResNetForImageClassification(config)

    def forward(self, images):
        return self.net(images).logits


@pytest.mark.parametrize("traced_first", [False, True])
def test_a_resnet_exports_to_onnx(traced_first, tmp_path):
    model, images = ResNet().eval(), torch.randn(3, 3, 32, 32)
    expected = model.double()(images.double()).float()
    example = torch.randn(2, 3, 32, 32, device="npu")
    model = model.float().npu()
    if traced_first:
        model = torch.jit.trace(model, example)
        assert_close(model(images.npu()).cpu(), expected, rtol=1e-4, atol=1e-4)
    path = tmp_path / "resnet.onnx"
    names = {"input_names": ["images"], "dynamic_axes": {"images": [0]}}
    torch.onnx.export(model, (example,), path, dynamo=False, **names)

    (logits,) = ReferenceEvaluator(str(path)).run(None, {"images": images.numpy()})
    assert_close(torch.from_numpy(logits), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("layer", "sizes"),
    [
        (lambda: nn.Conv1d(3, 4, 3), (2, 3, 8)),
        (lambda: nn.Conv2d(3, 4, 3, padding="same"), (2, 3, 8, 8)),
        (lambda: nn.Conv3d(3, 4, 3), (2, 3, 4, 4, 4)),
        (lambda: nn.ConvTranspose2d(3, 4, 3, stride=2), (2, 3, 8, 8)),
        (lambda: nn.LSTMCell(3, 4), (2, 3)),
        (lambda: nn.GRUCell(3, 4), (2, 3)),
    ],
)
def test_layers_that_the_tracer_records_by_their_parts(layer, sizes, dtype):
    module = layer().to("npu", dtype)
    example, x = torch.randn(2, *sizes, device="npu", dtype=dtype)
    results = []
    for each in (torch.jit.trace(module, example), module):
        out = each(x)
        results.append((out, torch.autograd.grad(out[0].sum(), list(module.parameters()))))
    assert_close(*results)
