"""The generic kernel: operands, results, and operators that the CPU's kernels do not serve."""

import pytest
import torch

import torch_npu
from support import run_python


def tiled(tensor, format=29):
    return torch_npu.npu_format_cast(tensor.npu(), format)


def test_a_kernel_works_on_the_device_memory_itself():
    x = torch.zeros(5, device="npu")
    seen = []
    with torch.library._scoped_library("probe", "DEF") as library:
        library.define("look(Tensor(a!) x) -> Tensor")

        def look(x):
            result = x.add_(1) * 2
            seen.extend([x.device.type, x.data_ptr()])
            return result

        library.impl("look", look, "CPU")
        with pytest.warns(UserWarning, match="'probe::look' is not currently supported"):
            result = torch.ops.probe.look(x)
    assert seen == ["cpu", x.data_ptr()]
    assert (result.device, x.tolist(), result.tolist()) == (x.device, [1] * 5, [2] * 5)


def test_a_kernel_may_keep_its_argument_and_its_result():
    kept = []
    with torch.library._scoped_library("keeper", "DEF") as library:
        library.define("keep(Tensor x) -> Tensor")
        library.impl("keep", lambda x: kept.extend([x, x + 1]) or kept[1], "CPU")
        with pytest.warns(UserWarning, match="keeper::keep"):
            result = torch.ops.keeper.keep(torch.ones(300, device="npu"))
    result.zero_()
    torch.full((300,), 7.0, device="npu")
    assert (kept[0].sum(), kept[1].sum()) == (300, 600)


def test_an_operator_with_no_kernel_says_so():
    with pytest.raises(NotImplementedError, match=r"aten::_fused_dropout.*no kernel for npu"):
        torch._fused_dropout(torch.ones(2, device="npu"), 0.5)


def test_results_are_row_major_and_on_the_operands_device():
    x = torch.randn(3, 4)
    result = x.to("npu:3").t().exp()
    assert (result.stride(), result.device) == ((3, 1), torch.device("npu:3"))
    assert torch.equal(result.cpu(), x.t().exp())
    assert torch.linalg.qr(x.npu()).Q.is_contiguous()


@pytest.mark.parametrize("size", [0, 12, 40])
def test_out_is_resized_row_major_and_keeps_its_storage(size):
    x = torch.randn(3, 4)
    out = torch.zeros(size, device="npu")[:0]
    storage = out.untyped_storage()
    torch.sin(x.npu().t(), out=out)
    assert out.stride() == (3, 1)
    assert out.untyped_storage() is storage
    assert torch.equal(out.cpu(), x.t().sin())


def test_a_tiled_out_of_another_shape_becomes_plain():
    out = tiled(torch.zeros(2, 3))
    with pytest.warns(UserWarning, match="resized"):
        torch.add(torch.ones(5, 7, device="npu"), 1, out=out)
    assert torch_npu.get_npu_format(out) == 2
    assert torch.equal(out.cpu(), torch.full((5, 7), 2.0))


@pytest.mark.parametrize("place", [torch.Tensor.npu, tiled])
def test_overlap_is_refused_as_on_the_cpu(place):
    x = place(torch.arange(40.0).view(4, 10))
    with pytest.raises(RuntimeError, match="unsupported operation"):
        x[1:].add_(x[:-1])
    with pytest.raises(RuntimeError, match="unsupported operation"):
        x[:1].expand(4, 10).add_(1)
    with pytest.raises(RuntimeError, match="unsupported operation"):
        torch.cat([x[:2]] * 20 + [x[:0]], out=x[:1].expand(40, 10))
    assert torch.equal(x.cpu(), torch.arange(40.0).view(4, 10))


def test_running_statistics_in_tiles_are_written_back():
    x = torch.randn(8, 5, 3, 3)
    mean, variance = torch.zeros(5), torch.ones(5)
    tiled_mean, tiled_variance = tiled(mean, 3), tiled(variance, 3)
    torch.nn.functional.batch_norm(x, mean, variance, training=True)
    torch.nn.functional.batch_norm(x.npu(), tiled_mean, tiled_variance, training=True)
    torch.testing.assert_close((tiled_mean.cpu(), tiled_variance.cpu()), (mean, variance))
    assert torch_npu.get_npu_format(tiled_mean) == 3


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda x: x + torch.ones(4), "npu:0 and cpu"),
        (lambda x: x + x.to("npu:1"), "npu:0 and npu:1"),
        (lambda x: x + x[0].to("npu:1"), "npu:0 and npu:1"),
        (lambda x: torch.tensor(1.0).add_(x[0]), "npu:0 and cpu"),
        (lambda x: torch.stack([x[0], torch.tensor(1.0)]), "npu:0 and cpu"),
        (lambda x: torch.add(x, x, out=torch.empty(4)), "npu:0 and cpu"),
        (lambda x: x.index_select(0, torch.tensor([1])), "npu:0 and cpu"),
    ],
)
def test_mixing_devices_is_refused(call, named):
    with pytest.raises(
        RuntimeError, match="Expected all tensors to be on the same device"
    ) as error:
        call(torch.ones(4, device="npu"))
    assert named in str(error.value)
    assert ("Expected NPU tensor" in str(error.value)) == ("cpu" in named)


def test_cpu_scalars_and_indices_are_allowed():
    x = torch.arange(4.0)
    index = torch.tensor([2, 0])
    assert (x.npu() * torch.tensor(2.0)).tolist() == [0, 2, 4, 6]
    assert x.npu()[index].tolist() == [2, 0]
    assert x[index.npu()].device.type == "cpu"
    x[index.npu()] = torch.tensor([7.0, 8.0])
    assert x.tolist() == [8, 1, 7, 3]


def test_a_tensor_whose_storage_was_freed_is_refused():
    x = torch.ones(1000, device="npu")
    x.untyped_storage().resize_(0)
    for use in (x.sum, x.clone, x.cpu, x.half, lambda: x + x):
        with pytest.raises(RuntimeError, match="out of bounds for storage of size 0"):
            use()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int32])
def test_a_host_tensor_whose_storage_was_freed_is_refused(dtype):
    host, x = torch.ones(1000), torch.ones(1000, dtype=dtype, device="npu")
    host.untyped_storage().resize_(0)
    for to, source in ((x, host), (host, x)):
        with pytest.raises(RuntimeError, match="out of bounds for storage of size 0"):
            to.copy_(source)


def test_an_alpha_beyond_float32_is_refused_as_on_the_cpu():
    x = torch.ones(3, device="npu")
    with pytest.raises(RuntimeError, match="without overflow"):
        x.add_(x, alpha=1e50)
    assert x.tolist() == [1, 1, 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("size", [7, 100_003])
def test_small_arithmetic_gives_the_cpus_bits(dtype, size):
    a, b = torch.randn(2, size).to(dtype)
    for call in (
        torch.add,
        torch.sub,
        torch.mul,
        torch.div,
        lambda a, b: (a + 0.1) * 0.3 - 1234567,
        lambda a, b: a / 7,
        lambda a, b: a.add(b, alpha=0.3).sub(0.7, alpha=0.3),
        lambda a, b: a.clone().mul_(b).add_(1).div_(3.3).sub_(b),
        lambda a, b: a.half().bfloat16().float(),
    ):
        assert torch.equal(call(a.npu(), b.npu()).cpu(), call(a, b))


def _sum_into_one_place(name, ones):
    total = ones.new_zeros(1)
    index = torch.zeros(len(ones), dtype=torch.long, device=ones.device)
    if name == "embedding":
        weight = total.view(1, 1).requires_grad_()
        return torch.autograd.grad(torch.embedding(weight, index), weight, ones[:, None])[0]
    if name == "index_put":
        return total.index_put_((index,), ones, accumulate=True)
    if name == "put":
        return total.put_(index, ones, accumulate=True)
    return getattr(total, name)(0, index, ones)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["index_add_", "scatter_add", "index_put", "put", "embedding"])
def test_narrow_floats_accumulate_in_float32(name, dtype):
    total = _sum_into_one_place(name, torch.ones(4096, dtype=dtype, device="npu"))
    assert (total.dtype, total.item()) == (dtype, 4096)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_floats_that_the_cpu_lacks_are_rounded_once(dtype):
    x = torch.randn(1, 2, 4, 4, 4).to(dtype)
    for call in (lambda x: torch.nn.functional.avg_pool3d(x, 2), lambda x: torch.pdist(x[0, 0, 0])):
        with pytest.raises(RuntimeError, match="not implemented"):
            call(x)
        assert torch.equal(call(x.npu()).cpu(), call(x.float()).to(dtype))


def test_the_cpus_autocast_leaves_device_kernels_alone():
    x = torch.randn(4, 4, device="npu")
    with torch.autocast("cpu", torch.bfloat16):
        inside = torch.mv(x, x[0])
    assert torch.equal(inside, torch.mv(x, x[0]))


def test_aclnn_kernels_record_their_names():
    x = torch.ones(4, device="npu")
    with torch.autograd.profiler.profile(use_device="npu") as profile:
        (x + 1).mul_(x)
    names = {event.key for event in profile.key_averages()}
    assert {"aclnnAdds", "aclnnInplaceMul", "empty_tensor"} <= names


def test_importing_registers_no_kernel_twice():
    assert run_python("import torch; torch.ones(1).npu()", PYTHONWARNINGS="error").stderr == ""
