"""Indexed writes to tiled and 16-bit tensors touch, and cost, only their own elements."""

import random
import threading
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import torch_npu
from npu.attention.test_linear_attention import recurrent_arguments
from npu.attention.test_paged_cache import latent_arguments
from support import run_python
from torch_npu import Format

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta|deprecated|CAUTION)")

SIZES = 36, 20, 12, 18
VIEWS = {
    "whole": lambda t: t,
    "permuted": lambda t: t.permute(2, 0, 3, 1),
    "sliced": lambda t: t[1:, ::2, :, 3:],
    "reshaped": lambda t: t.view(480, 324),
}


@pytest.fixture(autouse=True)
def allow_tiles():
    torch.npu.config.allow_internal_format = True
    torch.manual_seed(0)
    random.seed(0)


def small(*sizes):
    """Their sums are exact in float32, and not in 16 bits."""
    return torch.randint(-1000, 1000, sizes).div(8).half().double()


def along(name, *options, distinct=False, negative=False, **keywords):
    def make(sizes, count):
        dim = random.randrange(-len(sizes), len(sizes))
        size = sizes[dim]
        index = torch.randperm(size)[:count] if distinct else torch.randint(size, (count,))
        source = list(sizes)
        source[dim] = len(index)
        given = (index - size, 3.0) if negative else (index, small(*source))
        return name, (dim, *given, *options), keywords

    return make


def scatter(name, *options, value=None, **keywords):
    def make(sizes, count):
        dim = random.randrange(len(sizes))
        reached = [random.choice([1, 2, size]) for size in sizes]
        reached[dim] = count
        index = torch.randint(sizes[dim], [random.choice([1, size]) for size in reached])
        source = small(*(size + 1 for size in reached)) if value is None else value
        return name, (dim, index.expand(reached), source, *options), keywords

    return make


def index_put(sizes, count):
    dims = random.sample(range(len(sizes)), random.randint(1, len(sizes)))
    shapes = [(count,), (2, 1), ()]
    indices = [
        torch.randint(-size, size, random.choice(shapes)) if dim in dims else None
        for dim, size in enumerate(sizes[: max(dims) + 1])
    ]
    selected = torch.ops.aten.index(torch.empty(sizes), indices)
    return "index_put_", (indices, small(*selected.shape[random.randint(0, 1) :]), True), {}


def put_by_mask(sizes, count):
    mask = torch.rand(sizes[:2]) < count / (sizes[0] * sizes[1])
    return "index_put_", ([mask], small(int(mask.sum()), *sizes[2:])), {}


def put(sizes, count):
    return "put_", (torch.randint(-40, 40, (count, 2)) * 997, small(2 * count), True), {}


def masked(name):
    def make(sizes, count):
        mask = torch.rand([random.choice([1, size]) for size in sizes[random.randint(0, 1) :]])
        mask = mask < count / mask.numel()
        source = small(sizes.numel()) if name == "masked_scatter_" else 2.0
        return name, (mask, source), {}

    return make


CALLS = {
    "index_add_": along("index_add_", alpha=0.5),
    "index_copy_": along("index_copy_", distinct=True),
    "index_fill_": along("index_fill_", negative=True),
    "index_reduce_": along("index_reduce_", "amax", include_self=False),
    "index_put_": index_put,
    "index_put_ by a mask": put_by_mask,
    "put_": put,
    "scatter_": scatter("scatter_", value=5.0),
    "scatter_add_": scatter("scatter_add_"),
    "scatter_reduce_": scatter("scatter_reduce_", "mean"),
    "masked_fill_": masked("masked_fill_"),
    "masked_scatter_": masked("masked_scatter_"),
}


def uploaded(value):
    if isinstance(value, list):
        return [uploaded(each) for each in value]
    if not isinstance(value, torch.Tensor):
        return value
    distinct = value[tuple(slice(None if stride else 1) for stride in value.stride())]
    return (distinct.half() if value.is_floating_point() else distinct).npu().expand(value.shape)


def in_format(tensor, kind):
    moved = torch_npu.npu_format_cast(tensor.npu(), kind)
    assert torch_npu.get_npu_format(moved) == kind
    return moved


@pytest.mark.parametrize(
    ("label", "kind"),
    [
        (label, kind)
        for label in CALLS
        for kind in (Format.NCHW, Format.FRACTAL_NZ, Format.NC1HWC0)
        if label != "scatter_reduce_" or kind == Format.NCHW  # the card refuses its tiles
    ],
)
def test_values_are_those_of_float64_rounded_once(label, kind):
    for view in VIEWS.values():
        for count in (1, 5, 70, 200):
            expected = small(*SIZES)
            actual = in_format(expected.half(), kind)
            name, arguments, keywords = CALLS[label](view(expected).shape, count)
            call, target = getattr(torch.ops.aten, name), view(actual)
            call(view(expected), *arguments, **keywords)
            assert call(target, *map(uploaded, arguments), **keywords) is target
            rtol = 1e-3 if "mean" in arguments[4:] else 0
            assert_close(actual.cpu(), expected.half(), rtol=rtol, atol=0)
            assert torch_npu.get_npu_format(actual) == kind


FAULTY = {
    "an index too large": lambda t, i: t.index_add_(0, i + 299, t.new_ones(2, 300)),
    "a negative index": lambda t, i: t.index_add_(0, i - 1, t.new_ones(2, 300)),
    "a source too narrow": lambda t, i: t.index_add_(0, i, t.new_ones(2, 7)),
    "a source of its own": lambda t, i: t.index_add_(0, i, t[2:4]),
    "a float index": lambda t, i: t.index_copy_(0, i.float(), t.new_ones(2, 300)),
    "a dimension too many": lambda t, i: t.index_put_((i, i, i), t.new_ones(2), accumulate=True),
    "a mask too short": lambda t, i: t.index_put_((i > 0,), t.new_ones(300), accumulate=True),
    "a source too short": lambda t, i: t.scatter_add_(0, i[None], t.new_ones(1, 1)),
    "a last index too large": lambda t, i: t.scatter_add_(0, i[None] * 300, t.new_ones(1, 2)),
    "too few values": lambda t, i: t.put_(i, t.new_ones(1), accumulate=True),
}


@pytest.mark.parametrize("write", FAULTY.values(), ids=FAULTY)
def test_a_faulty_call_raises_as_on_the_cpu_and_writes_nothing(write):
    with pytest.raises((RuntimeError, IndexError)) as on_cpu:
        write(torch.zeros(300, 300), torch.arange(2))
    tensor = in_format(torch.zeros(300, 300).half(), Format.FRACTAL_NZ)
    with pytest.raises(on_cpu.type) as raised:
        write(tensor, torch.arange(2).npu())
    assert str(raised.value)[:30] == str(on_cpu.value)[:30]
    assert not tensor.cpu().any()


def test_no_access_strays_into_protected_pages():
    program = Path(__file__).parents[1] / "programs" / "guarded_writes.py"
    assert run_python(program.read_text()).stdout.endswith("compiled\n")


@pytest.mark.parametrize("kind", [Format.ND, Format.FRACTAL_NZ])
@pytest.mark.parametrize("repeats", [1, 600])
def test_threads_keep_their_updates_to_neighbouring_columns(kind, repeats):
    tensor = in_format(torch.zeros(64, 512).half(), kind)
    source = torch.zeros(64, repeats).half().npu()
    source[:, 0] = 1

    def add(column):
        index = torch.full((repeats,), column, device="npu")
        for _ in range(100):
            tensor.index_add_(1, index, source)

    threads = [threading.Thread(target=add, args=(column,)) for column in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert tensor.cpu().sum(0).tolist() == [6400] * 3 + [0] * 509


def test_elements_that_are_not_named_keep_their_bits():
    bits = torch.full((64,), 0x7FA5, dtype=torch.int16).npu()  # a NaN that widening would change
    bits.view(torch.bfloat16).index_add_(0, torch.tensor([0]).npu(), torch.ones(1).bfloat16().npu())
    assert (bits[1:] == 0x7FA5).all()


def fused_calls():
    ids, rows = torch.tensor([[3, 1], [0, 2], [3, 0]]), torch.randn(3, 18).half()
    table = torch.randn(4, 20, 18).half()
    yield torch_npu.npu_scatter_nd_update_, (table, ids, rows), {}, [0]
    yield torch_npu.scatter_update_, (table, ids[:, 0], table[:3, :5] + 1, 1), {}, [0]
    for mode in ("Norm", "PA", "PA_NZ", "PA_BLK_NZ"):
        options = {"cache_mode": mode}
        yield torch_npu.npu_kv_rmsnorm_rope_cache, latent_arguments(mode), options, [5, 6]
    yield torch_npu.npu_recurrent_gated_delta_rule, *recurrent_arguments(), [3]


def test_fused_operators_write_tiled_operands_as_they_write_plain_ones():
    def moved(value):
        return value.npu() if isinstance(value, torch.Tensor) else value

    for operator, arguments, options, written in fused_calls():
        options = {name: moved(value) for name, value in options.items()}
        plain, tiled = list(map(moved, arguments)), list(map(moved, arguments))
        for position in written:
            tiled[position] = in_format(tiled[position], Format.FRACTAL_NZ)
        operator(*plain, **options)
        operator(*tiled, **options)
        for position in written:
            assert not torch.equal(plain[position].cpu(), arguments[position])
            assert torch.equal(tiled[position].cpu(), plain[position].cpu())
