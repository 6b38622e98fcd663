"""Checkpoints, pickles and deep copies keep values, formats and sharing."""

import copy
import ctypes
import gc
import io
import pickle
import threading
import zipfile
from collections import OrderedDict
from pathlib import Path

import huggingface_hub
import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

import torch_npu
from support import TORCH, run_python
from torch_npu import Format, get_npu_format

# Written once by release 0.1.0 from contents(). Never write it again: old files must go on opening.
KEPT = Path(__file__).parents[1] / "data" / "checkpoint-0.1.pt"
# Likewise, from wide_tiles(). That release had no key for the tile width.
KEPT_WIDE = KEPT.with_name("checkpoint-0.1-custom-width.pt")

SHAPES = {
    Format.ND: (3, 5),
    Format.NCHW: (2, 3, 2, 2),
    Format.NHWC: (2, 3, 2, 2),
    Format.NC1HWC0: (2, 17, 1, 2),
    Format.FRACTAL_Z: (3, 17, 1, 2),
    Format.FRACTAL_NZ: (17, 18),
    Format.NDHWC: (1, 3, 2, 2, 2),
    Format.NDC1HWC0: (1, 3, 2, 2, 2),
    Format.FRACTAL_Z_3D: (2, 3, 2, 1, 2),
}


def tensor_in(format_, dtype=torch.half, shape=None):
    shape = torch.Size(shape or SHAPES[format_])
    values = (torch.arange(shape.numel()) % 101).view(shape).to(dtype)
    return torch_npu.npu_format_cast(values.npu(), format_)


def contents():
    tensors = {format_.name: tensor_in(format_) for format_ in SHAPES}
    whole = tensors["FRACTAL_NZ"]
    return {
        "view": whole.t()[2:5, 1:],  # first, so that a part is loaded before the whole
        **tensors,
        "parameter": torch.nn.Parameter(tensor_in(Format.FRACTAL_NZ, torch.float32)),
        "int8": tensor_in(Format.FRACTAL_NZ, torch.int8),
        "unpadded": tensor_in(Format.FRACTAL_NZ, shape=(16, 32)),
        "empty": tensor_in(Format.FRACTAL_NZ, shape=(0, 3)),
    }


def physical_bytes(tensor):
    storage = tensor.untyped_storage()
    return ctypes.string_at(storage.data_ptr(), storage.nbytes())


def assert_is_contents(loaded, shared=True):
    for name, expected in contents().items():
        tensor = loaded[name]
        assert_close(tensor.cpu(), expected.cpu(), rtol=0, atol=0)
        for fact in (type, get_npu_format, physical_bytes, torch.Tensor.stride):
            assert fact(tensor) == fact(expected), (name, fact)
        assert (tensor.device, tensor.requires_grad) == (expected.device, expected.requires_grad)
    loaded["view"].fill_(-1)
    assert (loaded["FRACTAL_NZ"][1, 2].item() == -1) == shared


def saved(obj, **options):
    file = io.BytesIO()
    torch.save(obj, file, **options)
    file.seek(0)
    return file


@pytest.mark.parametrize("options", [{}, {"mmap": True}, {"weights_only": False}])
def test_round_trip(tmp_path, options):
    original = contents()
    torch.save(original, tmp_path / "model.pt")
    assert_is_contents(torch.load(tmp_path / "model.pt", **options))
    assert_is_contents(original)


def test_round_trip_in_the_layout_before_zip():
    file = saved(contents(), _use_new_zipfile_serialization=False)
    assert_is_contents(torch.load(file, weights_only=TORCH < (2, 16)))


def test_a_dtype_that_is_saved_as_untyped_bytes():
    tensor = tensor_in(Format.FRACTAL_NZ, torch.uint16)
    loaded = torch.load(saved(tensor))
    assert loaded.dtype == torch.uint16 and physical_bytes(loaded) == physical_bytes(tensor)


def test_the_kept_checkpoint():
    assert_is_contents(torch.load(KEPT))


def wide_tiles(customize_dtype=torch.int8):
    values = torch.arange(40 * 70).view(40, 70).int().npu()
    return torch_npu.npu_format_cast(values, Format.FRACTAL_NZ, customize_dtype=customize_dtype)


@pytest.mark.parametrize(
    "route",
    [
        lambda tensor: torch.load(saved(tensor)),
        lambda tensor: torch.load(saved([tensor[3:], tensor]), map_location="npu:1")[1],
        lambda tensor: torch.load(
            saved(tensor, _use_new_zipfile_serialization=False), weights_only=False
        ),
        lambda tensor: pickle.loads(pickle.dumps(tensor)),
        lambda tensor: copy.deepcopy(torch.nn.Parameter(tensor, requires_grad=False)),
        copy.deepcopy,
    ],
    ids=["zip", "view", "before zip", "pickle", "parameter", "deepcopy"],
)
def test_a_custom_tile_width_is_kept(route):
    tensor = route(wide_tiles())
    padded = torch.nn.functional.pad(torch.arange(40 * 70).view(40, 70).int(), (0, 26, 0, 8))
    assert physical_bytes(tensor) == physical_bytes(
        padded.view(48, 3, 32).transpose(0, 1).clone(memory_format=torch.contiguous_format)
    )
    assert torch.equal(tensor.cpu(), padded[:40, :70])


def test_the_kept_checkpoint_without_its_tile_width():
    loaded = torch.load(KEPT_WIDE)["wide"]
    assert torch.equal(loaded.cpu(), wide_tiles().cpu())
    assert physical_bytes(loaded) == physical_bytes(wide_tiles(customize_dtype=None))


@pytest.mark.parametrize("width", ["", "0", "-8", "24", "512", "32/", "99999999999999999999"])
def test_a_damaged_tile_width(width):
    metadata = {"base_sizes_/2/3/": True, "npu_format_/FRACTAL_NZ": True}
    with pytest.raises(RuntimeError, match="is not a tile width"):
        torch._utils.set_tensor_metadata(
            torch.ones(2, 3, device="npu"), metadata | {f"tile_width_/{width}": True}
        )


def test_deepcopy():
    original = contents()
    assert_is_contents(copy.deepcopy(original))
    assert_is_contents(original)


@pytest.mark.parametrize("format_", [Format.ND, Format.FRACTAL_NZ])
def test_deepcopy_parts_two_parameters_over_one_storage(format_):
    data = tensor_in(format_)
    first, second = copy.deepcopy([torch.nn.Parameter(data), torch.nn.Parameter(data)])
    first.detach().zero_()
    assert torch.equal(second, data) and get_npu_format(second) == format_


def test_pickle_keeps_formats_and_like_the_cpu_not_sharing():
    assert_is_contents(pickle.loads(pickle.dumps(contents())), shared=False)


def test_a_shallow_copy_shares():
    tensor = tensor_in(Format.FRACTAL_NZ)
    assert copy.copy(tensor).untyped_storage() is tensor.untyped_storage()
    assert physical_bytes(tensor) == physical_bytes(tensor_in(Format.FRACTAL_NZ))


def test_the_file_holds_the_logical_buffer_and_upstreams_keys():
    tensor = tensor_in(Format.FRACTAL_NZ, shape=(2, 3))
    assert zipfile.ZipFile(saved(tensor)).read("archive/data/0") == physical_bytes(tensor.cpu())
    assert torch._utils.get_tensor_metadata(tensor[1]) == {
        "base_sizes_/2/3/": True,
        "base_strides_/3/1/": True,
        "storage_sizes_/2/3/": True,
        "origin_format_/ND": True,
        "npu_format_/FRACTAL_NZ": True,
    }


def test_what_the_descriptor_does_not_fit_is_saved_plain():
    tiled = tensor_in(Format.FRACTAL_NZ)
    shrunk = torch.arange(12.0, device="npu").view(3, 4).clone().resize_(2)
    for tensor in (tiled.view(torch.int32), shrunk, torch.tensor(1.0).npu()):
        loaded = torch.load(saved(tensor))
        assert torch.equal(loaded.cpu(), tensor.cpu()) and get_npu_format(loaded) == Format.ND
    storage = torch.load(saved(tiled.untyped_storage()))._untyped_storage
    assert storage.is_npu and bytes(storage.cpu().tolist()) == physical_bytes(tiled.cpu())


@pytest.mark.parametrize(
    ("location", "device"),
    [
        ("cpu", "cpu"),
        ("meta", "meta"),
        ("npu:2", "npu:2"),
        ({"npu:0": "npu:1"}, "npu:1"),
        (lambda storage, _: storage.npu(3), "npu:3"),
    ],
)
def test_map_location(location, device):
    tensor = tensor_in(Format.NC1HWC0)
    loaded = torch.load(saved(tensor), map_location=location)
    assert (loaded.device, loaded.shape) == (torch.device(device), tensor.shape)
    assert loaded.is_meta or torch.equal(loaded.cpu(), tensor.cpu())
    assert not loaded.is_npu or get_npu_format(loaded) == Format.NC1HWC0


def test_a_device_that_the_box_lacks():
    with pytest.raises(RuntimeError, match="device 9"):
        torch.load(saved(torch.ones(1).npu()), map_location="npu:9")


def test_saving_takes_and_keeps_no_device_memory():
    gc.collect()
    before = torch.npu.memory_allocated()
    tensor = tensor_in(Format.FRACTAL_NZ)
    torch.npu.reset_peak_memory_stats()
    saved(tensor)
    assert torch.npu.max_memory_allocated() == torch.npu.memory_allocated()
    del tensor
    assert torch.npu.memory_allocated() == before


def test_a_file_opens_without_softnpu_and_with_tiles_forbidden(tmp_path):
    torch.save(contents(), tmp_path / "model.pt")
    check = f"""
        import sys, torch
        loaded = torch.load({str(tmp_path / "model.pt")!r}, map_location=location)
        expected = (torch.arange(17 * 18) % 101).view(17, 18).half()
        assert torch.equal(loaded["FRACTAL_NZ"].cpu(), expected)
        assert torch.equal(loaded["view"].cpu(), expected.t()[2:5, 1:])
    """
    run_python(
        f"""
        location = "cpu"
        {check}
        assert "torch_npu" not in sys.modules

        import torch_npu
        torch.npu.config.allow_internal_format = False
        location = None
        {check}
        assert torch_npu.get_npu_format(loaded["FRACTAL_NZ"]) == 2
        assert torch_npu.get_npu_format(loaded["NC1HWC0"]) == 0
        """,
        TORCH_DEVICE_BACKEND_AUTOLOAD="0",
    )


class Pickled:
    """Six float16 elements as a 2 by 3 tensor, pickled as `rebuild(..., last)`."""

    def __init__(self, rebuild, last):
        storage = torch.arange(6).half().npu()._typed_storage()
        self.reduced = rebuild, (storage, 0, (2, 3), (3, 1), True, OrderedDict(), last)

    def __reduce__(self):
        return self.reduced


def load_with_metadata(*keys):
    return torch.load(saved(Pickled(torch._utils._rebuild_tensor_v2, dict.fromkeys(keys, True))))


def test_files_in_upstreams_layouts():
    early = torch_npu.utils.storage._rebuild_npu_tensor
    for loaded, format_ in [
        (load_with_metadata("base_sizes_/2/3/", "npu_format_/FRACTAL_NZ"), 29),
        (load_with_metadata("base_sizes_/12/", "npu_format_/ND"), 2),  # stale, as upstream's can be
        (torch.load(saved(Pickled(early, 29))), 29),
        (torch.load(saved(Pickled(early, True))), 2),
    ]:
        assert loaded.tolist() == [[0, 1, 2], [3, 4, 5]] and loaded.requires_grad
        assert get_npu_format(loaded) == format_


@pytest.mark.parametrize(
    ("sizes", "name", "fault"),
    [
        ("2/30/", "FRACTAL_NZ", r"FRACTAL_NZ with base sizes \[2, 30\] of Half.* has 12 bytes"),
        ("2/2/", "FRACTAL_NZ", r"\[2, 2\]"),
        ("2/30/", "ND", r"\[2, 30\]"),
        (f"{2**63 - 1}/{2**63 - 6}/", "FRACTAL_NZ", "has 12 bytes"),
        ("-2/-3/", "FRACTAL_NZ", "-2/-3/.* not a list"),
        ("2/x/", "FRACTAL_NZ", "not a list"),
        ("2/3", "FRACTAL_NZ", "not a list"),
        (None, "FRACTAL_NZ", "no base sizes"),
        ("2/3/", "ZIGZAG", "unknown format type: ZIGZAG"),
        ("2/3/", "HWCN", "unknown format type"),
        ("2/3/", "NDC1HWC0", "cannot convert to NDC1HWC0"),
    ],
)
def test_metadata_that_contradicts_the_bytes(sizes, name, fault):
    with pytest.raises(RuntimeError, match=fault):
        load_with_metadata(f"npu_format_/{name}", *([f"base_sizes_/{sizes}"] if sizes else []))


@pytest.mark.parametrize(("zipped", "fault"), [(True, "zip archive"), (False, "EOF")])
def test_a_truncated_file(zipped, fault):
    whole = saved(tensor_in(Format.FRACTAL_NZ), _use_new_zipfile_serialization=zipped).read()
    with pytest.raises(RuntimeError, match=fault):
        torch.load(io.BytesIO(whole[:-100]), weights_only=zipped)


def test_safetensors(tmp_path):
    tensors = {format_.name: tensor_in(format_) for format_ in SHAPES}
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    assert_close(safetensors.torch.load_file(tmp_path / "model.safetensors", "npu:0"), tensors)


@pytest.mark.parametrize("by_hub", [False, True])
def test_safetensors_saves_a_model_with_padded_and_tied_weights(by_hub, tmp_path):
    model = torch.nn.ParameterDict({format_.name: tensor_in(format_) for format_ in SHAPES})
    model["tied"] = model["FRACTAL_NZ"]
    if by_hub:
        huggingface_hub.save_torch_model(model, tmp_path)
    else:
        safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    loaded = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert_close(loaded, {format_.name: model[format_.name].cpu() for format_ in SHAPES})


def test_safetensors_whose_own_import_loads_the_device(tmp_path):
    run_python(
        f"""
        import safetensors.torch, torch, torch_npu
        model = torch.nn.Linear(40, 20).npu()
        model.weight.data = torch_npu.npu_format_cast(model.weight.data, 29)
        safetensors.torch.save_model(model, path := {str(tmp_path / "model")!r})
        assert torch.equal(safetensors.torch.load_file(path)["weight"], model.weight.cpu())
        """
    )


def test_a_package_keeps_values_formats_and_sharing():
    tensors, file = contents(), io.BytesIO()
    with torch.package.PackageExporter(file) as exporter:
        exporter.extern("**")
        exporter.save_pickle("model", "tensors", tensors)
    file.seek(0)
    loaded = torch.package.PackageImporter(file).load_pickle("model", "tensors")
    assert_close(loaded, tensors)
    assert [get_npu_format(loaded[format_.name]) for format_ in SHAPES] == list(SHAPES)
    loaded["FRACTAL_NZ"].zero_()
    assert not loaded["view"].any()


def test_a_state_dict_loads_into_tiled_weights():
    source, target = torch.nn.Linear(5, 3).npu(), torch.nn.Linear(5, 3).npu()
    target.weight.data = torch_npu.npu_format_cast(target.weight.data, 29)
    target.load_state_dict(torch.load(saved(source.state_dict())))
    assert get_npu_format(target.weight) == 29 and torch.equal(target.weight, source.weight)


def test_save_async_takes_the_values_before_it_returns(tmp_path):
    others = set(threading.enumerate())
    torch_npu.utils.save_async("older", tmp_path / "model.pt")
    tensors = contents()
    torch_npu.utils.save_async(tensors, tmp_path / "model.pt")
    tensors["ND"].zero_()
    for thread in set(threading.enumerate()) - others:
        thread.join()
    assert [path.name for path in tmp_path.iterdir()] == ["model.pt"]
    assert_is_contents(torch_npu.utils.serialization.load(tmp_path / "model.pt"))
    with pytest.raises(RuntimeError, match="absent does not exist"):
        torch_npu.utils.save_async(1, tmp_path / "absent" / "model.pt")
