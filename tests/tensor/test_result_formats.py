"""Which format a new storage gets, and what the format operators refuse."""

import copy

import pytest
import torch

import torch_npu
from torch_npu import Format, get_npu_format, npu_format_cast


def make(shape, format=None, dtype=torch.float16):
    tensor = torch.randn(shape).to(dtype).npu()
    return tensor if format is None else npu_format_cast(tensor, format)


@pytest.fixture
def tiles_allowed():
    torch.npu.config.allow_internal_format = True


def test_format_members():
    assert (str(Format.FRACTAL_NZ), Format(29), Format.UNDEFINED) == ("FRACTAL_NZ", 29, -1)
    assert get_npu_format(make((2, 3, 4, 5))) is Format.NCHW


@pytest.mark.parametrize(
    ("requested", "shape", "expected", "elements"),
    [
        (2, (2, 3, 4, 5), 0, 120),
        (0, (2, 3), 2, 6),
        (30, (1, 2, 3, 4, 5), 30, 120),
        (2, (1, 2, 3, 4, 5), 2, 120),
        (3, (), 2, 1),
        (3, (10, 4), 3, 64),
        (4, (2, 2, 4, 4), 4, 4096),
        (29, (15, 33), 29, 768),
        (29, (0, 33), 29, 0),
        (33, (2, 2, 2, 2, 4), 33, 4096),
    ],
)
def test_empty_with_format_fits_and_is_not_gated(requested, shape, expected, elements):
    torch.npu.config.allow_internal_format = False
    tensor = torch_npu.empty_with_format(
        shape, dtype=torch.half, device="npu", acl_format=requested
    )
    assert (get_npu_format(tensor), torch_npu.get_storage_size(tensor)) == (expected, elements)
    assert tensor.untyped_storage().nbytes() == 2 * elements


@pytest.mark.filterwarnings("ignore:With allow_internal_format=False")
def test_with_tiles_forbidden_only_canns_own_routine_gives_them():
    torch.npu.config.allow_internal_format = False
    assert get_npu_format(make((2, 3, 4, 5), 3)) == 0
    assert get_npu_format(make((20, 20), 29)) == 29
    assert get_npu_format(npu_format_cast(make((20, 20))[1:], 29)) == 2
    for keep, expected in ((False, 0), (True, 3)):
        tensor = torch_npu.unsafe_empty_with_format(
            (2, 3, 4, 5), device="npu", acl_format=3, keep_format=keep
        )
        assert get_npu_format(tensor) == expected


def test_while_unset_only_casts_give_tiles():
    x = make((20, 20), 29)
    assert [get_npu_format(t) for t in (x, x + 1, x.clone(), torch.empty_like(x))] == [29, 2, 2, 2]


def test_a_cast_between_plain_formats_relabels_in_place():
    x = make((4, 6))
    view = x[1]
    assert npu_format_cast(x, 30) is x
    assert get_npu_format(view) == 30


def test_a_cast_goes_by_the_storages_sizes_and_keeps_the_view():
    x = make((32, 64))
    cast = npu_format_cast(x.view(-1)[5::3], 29)
    assert (get_npu_format(cast), cast.stride(), cast.storage_offset()) == (29, (3,), 5)
    assert torch.equal(cast, x.view(-1)[5::3])


def test_a_cast_in_place_leaves_earlier_views_on_the_old_storage():
    weight = torch.nn.Parameter(make((20, 20)))
    values, view = weight.detach().cpu(), weight.detach()[0]
    assert torch_npu.npu_format_cast_(weight, 29) is weight
    assert (get_npu_format(weight), get_npu_format(view), weight.is_leaf) == (29, 2, True)
    assert torch.equal(weight.detach().cpu(), values)
    source = make((20, 20))
    assert get_npu_format(torch_npu.npu_format_cast_(weight.detach(), source)) == 29
    assert torch.equal(weight, source)


@pytest.mark.parametrize("code", [3, torch.int32, 259])
def test_customize_dtype_sets_the_tile_width(code):
    x = make((16, 8), dtype=torch.int32)
    cast = npu_format_cast(x, 29, customize_dtype=code)
    assert (get_npu_format(cast), torch_npu.get_storage_size(cast)) == (29, 128)
    assert torch.equal(npu_format_cast(cast, 2), x)


def test_the_gradient_passes_through_a_cast():
    x = make((5, 7), dtype=torch.float32).requires_grad_()
    weights = torch.randn(5, 7, device="npu")
    (npu_format_cast(x, 29) * weights).sum().backward()
    assert torch.equal(x.grad, weights)


def test_a_fake_tensor_counts_as_nd():
    with torch._subclasses.FakeTensorMode():
        fake = npu_format_cast(torch.empty(20, 20, device="npu"), 29)
        assert (get_npu_format(fake), fake.shape) == (2, (20, 20))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: npu_format_cast(x, 99), "unknown format type: 99"),
        (lambda x: npu_format_cast(x, Format.HWCN), "unknown format type: 16"),
        (lambda x: npu_format_cast(x, 29), "unsupported cast from NC1HWC0 to FRACTAL_NZ"),
        (lambda x: torch_npu.npu_format_cast_(x, 32), "unsupported cast from NC1HWC0 to NDC1HWC0"),
        (lambda x: make((2, 3), 33), r"dim \(\[2, 3\]\) cannot convert to FZ_3D"),
        (lambda x: make((1, 2, 3, 4, 5), 3), "at most 4 dimensions, got 5"),
        (lambda x: npu_format_cast(x, 4, customize_dtype=200), "not a dtype code: 200"),
        (lambda x: npu_format_cast(x.cpu(), 29), "'input', got one on cpu"),
        (lambda x: npu_format_cast(x, x.cpu()), "'dst', got one on cpu"),
        (lambda x: get_npu_format(x.cpu()), "got one on cpu"),
        (lambda x: x.as_strided((121,), (1,)), r"sizes \[121\].* storage of size 240"),
        (lambda x: x.as_strided_((121,), (1,)), r"sizes \[121\].* storage of size 240"),
        (lambda x: x.set_(x.untyped_storage(), 1, (120,)), "storage offset 1 need 242 bytes"),
        (lambda x: x.resize_(2**62, 4), "overflow"),
        (lambda x: x.untyped_storage().resize_(8), "Try to resize a storage without base format"),
        (lambda x: torch_npu.empty_with_format((2, 2)), "must be npu, got cpu"),
        (lambda x: torch_npu.empty_with_format((2,), device="npu:8"), "8"),
        (lambda x: torch_npu.empty_with_format((2, 2), device="npu", acl_format=1), "NHWC needs 4"),
        (lambda x: torch_npu.empty_with_format((2, 2), device="npu", acl_format=54), "54"),
        (
            lambda x: torch_npu.empty_with_format((2**61, 1), device="npu", acl_format=29),
            "overflow",
        ),
    ],
)
def test_bad_input_is_named_and_changes_nothing(call, message):
    x = make((2, 3, 4, 5), 3)
    before = x.cpu()
    with pytest.raises(RuntimeError, match=message):
        call(x)
    assert get_npu_format(x) == 3
    assert torch.equal(x.cpu(), before)


def test_resizing_a_tiled_tensor_makes_it_plain_first():
    x = make((2, 3, 4, 5), 3)
    before = x.cpu().flatten()
    x.resize_(200)
    assert get_npu_format(x) == 0
    assert torch.equal(x[:120].cpu(), before)


def test_storage_copies_are_logical_and_indexing_is_physical():
    values = torch.arange(6, dtype=torch.uint8).view(2, 3)
    x = npu_format_cast(values.npu(), 29)
    storage = x.untyped_storage()
    assert storage.cpu().tolist() == [0, 1, 2, 3, 4, 5]
    assert [storage[i] for i in (2, 3, 32)] == [2, 0, 3]
    assert torch.UntypedStorage(storage.nbytes()).copy_(storage).tolist()[:8] == [*range(6), 0, 0]
    storage.copy_((values + 1).untyped_storage())
    assert torch.equal(x.cpu(), values + 1)


def test_deepcopy_keeps_the_format_and_the_sharing():
    x = make((20, 20), 29)
    whole, row = copy.deepcopy([x, x[3]])
    row.zero_()
    assert (get_npu_format(whole), whole[3].any(), x[3].any()) == (29, False, True)
    assert torch.equal(whole[4:], x[4:])


@pytest.mark.usefixtures("tiles_allowed")
def test_the_older_path_keeps_the_first_inputs_format():
    x, plain = make((2, 3, 4, 4), 3), make((2, 3, 4, 4))
    functional = torch.nn.functional
    values, indices = functional.max_pool2d(x, 2, return_indices=True)
    for result in (x + plain, x.relu(), torch.zeros_like(x), functional.avg_pool2d(x, 2), values):
        assert get_npu_format(result) == 3
    assert get_npu_format(indices) == 3
    assert [get_npu_format(t) for t in (plain + x, x.sum(0), x.float())] == [0, 2, 0]
    assert get_npu_format(x + make((2, 1, 1, 1, 1))) == 2
    assert get_npu_format(make((20, 20), 29, torch.float64) + 1) == 2
    assert torch.equal((x + plain).cpu(), x.cpu() + plain.cpu())


@pytest.mark.usefixtures("tiles_allowed")
def test_the_older_path_tiles_convolutions():
    torch.npu.set_compile_mode(jit_compile=True)
    x, weight = make((1, 3, 5, 5)).requires_grad_(), make((4, 3, 3, 3), 4).requires_grad_()
    y = torch.conv2d(x, weight)
    gradients = torch.autograd.grad(y, (x, weight), torch.ones_like(y))
    assert [get_npu_format(t) for t in (y, *gradients)] == [3, 3, 4]
    assert get_npu_format(torch.conv2d(x.float(), weight.float())) == 0
    assert get_npu_format(torch.conv3d(make((1, 2, 3, 3, 3)), make((2, 2, 1, 1, 1)))) == 32


@pytest.mark.usefixtures("tiles_allowed")
def test_products_are_plain_unless_asked():
    a, b = make((20, 20), 29), make((20, 20))
    torch.npu.set_option({"MM_BMM_ND_ENABLE": "disable"})
    assert get_npu_format(a @ b) == 2
    torch.npu.set_compile_mode(jit_compile=True)
    assert get_npu_format(a @ b) == 29
    torch.npu.set_mm_bmm_format_nd(True)
    assert get_npu_format(a @ b) == 2
