"""Dtypes that the card takes and the CPU's kernels refuse."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from support.accuracy import assert_accurate

aten = torch.ops.aten
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
@pytest.mark.parametrize(("bins", "low", "high"), [(8, 0, 7), (49, 3, 101), (7, 0, 0), (1, 5, 6)])
def test_histc_of_integers(bins, low, high, dtype):
    values = torch.randint(120, (10, 12))
    first, last = (low, high) if low < high else (values.min(), values.max())
    inside = values[(values >= first) & (values <= last)]
    places = ((inside - first) * bins // (last - first)).clamp(max=bins - 1)
    expected = places.bincount(minlength=bins).to(dtype)
    x = values.to("npu", dtype).T
    assert_close(torch.histc(x, bins, low, high).cpu(), expected)
    out = x.new_empty(0)
    assert torch.histc(x, bins, low, high, out=out) is out
    assert_close(out.cpu(), expected)


def test_histc_tells_large_integers_apart():
    x = torch.tensor([0, 1, 1, 3], device="npu") + 2**40
    assert torch.histc(x, 4, 2**40, 2**40 + 3).tolist() == [1, 2, 0, 1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_histc_counts_past_the_integers_that_16_bits_hold(dtype):
    assert torch.ones(8192, dtype=dtype, device="npu").histc(2, 0, 1).tolist() == [0, 8192]


def test_wrong_calls_of_histc():
    x = torch.ones(3, dtype=torch.int32, device="npu")
    for arguments, message in (((0,), "bins must be > 0"), ((4, 3, 1), "max must be larger")):
        with pytest.raises(RuntimeError, match=message):
            x.histc(*arguments)
    out = torch.ones(4, device="npu")
    with pytest.raises(RuntimeError, match="dtype int, but got float"):
        torch.histc(x, 4, 0, 3, out=out)
    assert out.all()
    with pytest.raises(RuntimeError, match="Bool"):
        x.bool().histc()


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_from_half_to_float(name):
    x, gradient = torch.randn(5, 40, 3).half(), torch.randn(5, 40, 3)
    leaf, wide = x.npu().requires_grad_(), x.double().requires_grad_()
    result, expected = getattr(aten, f"_{name}")(leaf, 1, True), getattr(wide, name)(1)
    assert_accurate(result, expected.detach(), torch.float32)
    result.backward(gradient.npu())
    expected.backward(gradient.double())
    assert_accurate(leaf.grad, wide.grad, torch.float16)

    out, to_input = result.new_empty(0), leaf.new_empty(0)
    getattr(aten, f"_{name}")(leaf.detach(), 1, True, out=out)
    keyword = "grad_input" if name == "softmax" else "out"
    backward = getattr(aten, f"_{name}_backward_data")
    backward(gradient.npu(), out, 1, torch.float16, **{keyword: to_input})
    assert torch.equal(out, result) and torch.equal(to_input, leaf.grad)


@pytest.mark.filterwarnings("ignore:ComplexHalf support")
def test_fourier_transforms_in_half():
    x = torch.randn(3, 32).half()
    spectrum = aten._fft_r2c(x.npu(), [1], 0, True)
    wide = spectrum.cpu().to(torch.complex128)
    for actual, expected in (
        (spectrum, torch.fft.rfft(x.double())),
        (torch.fft.fft(spectrum), torch.fft.fft(wide)),
    ):
        assert_accurate(torch.view_as_real(actual), torch.view_as_real(expected), torch.float16)
    assert_accurate(torch.fft.irfft(spectrum), torch.fft.irfft(wide), torch.float16)


def ctc_loss(log_probs, reduction):
    targets = torch.tensor([[1, 2, 2], [4, 1, 3]], device=log_probs.device)
    return F.ctc_loss(log_probs, targets, [10, 9], [3, 2], reduction=reduction)


def test_ctc_loss_in_half():
    log_probs = torch.randn(10, 2, 5).log_softmax(2).half()
    actual, expected = ctc_loss(log_probs.npu(), "none"), ctc_loss(log_probs.double(), "none")
    assert_accurate(actual, expected, torch.float16)


def test_what_pytorch_refuses_above_the_cards_kernels_stays_refused():
    x = torch.ones(10, 2, 5, dtype=torch.float16, device="npu")
    with pytest.raises(RuntimeError, match="Unsupported dtype Half"):
        torch.fft.rfft(x)
    with pytest.raises(RuntimeError, match="not implemented for 'Half'"):
        ctc_loss(x, "mean")
