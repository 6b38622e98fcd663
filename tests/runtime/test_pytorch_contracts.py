"""What PyTorch's dispatcher, generators and kernels expect of any device."""

import copy
import json

import pytest
import torch
from torch.profiler import ProfilerActivity

from softnpu import _native
from support import run_python

FALLS_BACK = pytest.mark.filterwarnings("ignore:CAUTION")


def test_a_tensor_may_be_copied_onto_itself_though_its_elements_repeat():
    module = torch.nn.Module()
    module.register_buffer("positions", torch.arange(3, device="npu").expand(2, 3))
    module.load_state_dict(module.state_dict())
    assert module.positions.tolist() == [[0, 1, 2]] * 2
    with pytest.raises(RuntimeError, match="more than one element of the written-to tensor"):
        module.positions.copy_(module.positions.clone())


@pytest.mark.parametrize("flag", [torch.conj, torch._neg_view])
def test_a_copy_onto_itself_still_applies_a_lazy_flag(flag):
    on_cpu = torch.tensor([1 + 2j, 3 - 4j])
    on_npu = on_cpu.npu()
    assert torch.equal(on_npu.copy_(flag(on_npu)).cpu(), flag(on_cpu))


@pytest.mark.parametrize("dtype", [torch.float16, torch.int32])
def test_deterministic_mode_fills_what_a_resize_adds(dtype):
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = True
    try:
        on_cpu, on_npu = (torch.ones(3, dtype=dtype, device=each)[1:] for each in ("cpu", "npu"))
        torch.testing.assert_close(on_npu.resize_(2, 3).cpu(), on_cpu.resize_(2, 3), equal_nan=True)
    finally:
        torch.use_deterministic_algorithms(False)
        _native.set_fills_empty(False)


def test_graphsafe_states_are_shared_and_clones_are_not():
    def draw(generator):
        return torch.rand(4, device="npu", generator=generator).tolist()

    reference = torch.Generator("npu").manual_seed(5)
    first, second, third = (draw(reference) for _ in range(3))

    generator = torch.Generator("npu").manual_seed(5)
    clone, shared = generator.clone_state(), generator.graphsafe_get_state()
    assert [draw(generator), draw(shared)] == [first, second]
    generator.graphsafe_set_state(clone)
    assert [draw(generator), draw(clone), draw(shared)] == [first, second, third]
    with pytest.raises(RuntimeError, match="Expected a 'npu' device type for generator"):
        generator.graphsafe_set_state(torch.Generator())


@pytest.mark.parametrize("sizes", [(), (3,)])
def test_an_npu_generator_does_not_draw_for_cpu_tensors(sizes):
    with pytest.raises(RuntimeError, match="Expected a 'cpu' device type for generator"):
        torch.normal(torch.zeros(sizes), torch.ones(sizes), generator=torch.Generator("npu"))


@FALLS_BACK
def test_lists_of_devices_and_generators_reach_a_cpu_kernel_as_they_are():
    library = torch.library.Library("contracts", "FRAGMENT")
    library.define("count(Tensor x, Device[] devices, Generator[] generators) -> Tensor")
    library.impl("count", lambda x, devices, generators: x + len(devices + generators), "CPU")
    counted = torch.ops.contracts.count(torch.ones(1, device="npu"), [torch.device("cpu")] * 2, [])
    assert (counted.device.type, counted.item()) == ("npu", 3)


def test_an_operator_that_was_loaded_first_may_be_defined_anew():
    run_python(
        """
        import torch

        def library_with(schema, kernel):
            library = torch.library.Library("early", "FRAGMENT")
            library.define(schema)
            library.impl("f", kernel, "CPU")
            return library

        library = library_with("f(Tensor a, Tensor b, Tensor c) -> Tensor", torch.addcmul)
        import torch_npu
        x = torch.full((1,), 2.0, device="npu")
        assert torch.ops.early.f(x, x, x).item() == 6
        library._destroy()
        library = library_with("f(Tensor a) -> Tensor", torch.neg)
        result = torch.ops.early.f(x)
        assert (result.device.type, result.item()) == ("npu", -2)
        """,
        TORCH_DEVICE_BACKEND_AUTOLOAD="0",
    )


def test_running_out_is_an_event_of_pytorchs_profiler(tmp_path):
    too_much = 2 * torch.npu.get_device_properties(0).total_memory
    profile = torch.profiler.profile(activities=[ProfilerActivity.CPU], profile_memory=True)
    with profile, pytest.raises(torch.OutOfMemoryError):
        torch.empty(too_much, dtype=torch.uint8, device="npu")
    profile.export_chrome_trace(str(trace := tmp_path / "trace.json"))
    events = json.loads(trace.read_text())["traceEvents"]
    assert [e["args"]["Bytes"] for e in events if e.get("name") == "[OutOfMemory]"] == [too_much]


def test_the_storage_of_a_zero_tensor_has_nothing_to_read():
    x = torch.ones(4, device="npu", requires_grad=True)
    (zeros,) = torch.autograd.grad(x.sgn().sum(), x)
    with pytest.raises(RuntimeError, match="storage of size 0"):
        copy.deepcopy(zeros)


def test_what_a_cpu_kernel_keeps_outlives_a_resize():
    kept = []

    @torch.library.custom_op("keeping::keep", mutates_args=(), device_types="cpu")
    def keep(x: torch.Tensor) -> torch.Tensor:
        kept.append(x)
        return x.clone()

    x = torch.ones(1 << 24, dtype=torch.uint8, device="npu")
    keep(x)
    kept.append(torch.ops.softnpu.physical_bytes(x))
    x.untyped_storage().resize_(0)
    torch.npu.empty_cache()
    torch.full((1 << 24,), 7, dtype=torch.uint8, device="npu")
    assert [each.cpu().max().item() for each in kept] == [1, 1]


def test_a_fused_operator_may_not_overwrite_what_autograd_protects():
    weight = torch.ones(2, 2, 128, device="npu", requires_grad=True)
    key = torch.ones(1, 2, 2, 128, device="npu")
    angles = torch.zeros(1, 2, 1, 128, device="npu")
    with pytest.raises(RuntimeError, match="a view of a leaf"):
        torch.ops.npu.npu_apply_rotary_pos_emb(weight[None], key, angles, angles)
    with pytest.raises(RuntimeError, match="returns multiple views"):
        torch.ops.npu.npu_apply_rotary_pos_emb(*(weight[None] * 1).chunk(2, 2), angles, angles)
    assert weight.is_leaf and weight.eq(1).all()
