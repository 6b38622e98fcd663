"""A failure at every allocation: the first, then the second, and so on.

Tensors count, on the device and on the host, and so does the scratch of kernels on any thread.
"""

import contextlib
import copy
import ctypes
import gc
import io
import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import softnpu
import torch_npu
from softnpu import _native
from torch_npu import get_npu_format, npu_format_cast

ND, NC1HWC0, FRACTAL_Z, NZ = 2, 3, 4, 29
DEVICE = 5


@pytest.fixture(autouse=True, scope="module")
def no_page_is_lost():
    """On a device of its own, a single lost block keeps a segment."""
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    gc.collect()
    torch.npu.empty_cache()
    held, reserved = _native.held_bytes(), torch.npu.memory_reserved(DEVICE)
    with torch.npu.device(DEVICE):
        gc.disable()  # it would change the ledger at any moment
        yield
        gc.enable()
        gc.collect()
        torch.npu.empty_cache()
        assert torch.npu.memory_reserved() <= reserved and _native.held_bytes() <= held
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def tiles_are_allowed():
    torch.npu.config.allow_internal_format = True


def ledger():
    stats = torch.npu.memory_stats_as_nested_dict()
    return [stats[key]["all"]["current"] for key in ("active", "allocated_bytes", "active_bytes")]


def state_of(tensor):
    """All there is to a tensor, padding included. It allocates nothing that counts."""
    storage = tensor.untyped_storage()
    data = ctypes.string_at(storage.data_ptr(), storage.nbytes())
    tiles = get_npu_format(tensor) if tensor.is_npu else None
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tiles, storage.data_ptr(), data


def attempt(work, first, last):
    """Whether an allocation failed, and otherwise the result. No failure may pass in silence."""
    failed, result = False, None
    _native.fail_allocations(first, last)
    try:
        result = work()
    except torch.OutOfMemoryError:
        failed = True
    finally:
        counted = _native.stop_failing_allocations()
    assert failed == (counted >= first)
    return failed, result


def fail_each(prepare, check, at_least):
    """`prepare` gives the work, and the tensors that must be as they were after it has failed.

    One allocation fails alone, and then with all that follow it, as when memory stays short.
    """
    for number in itertools.count(1):
        work, intact = prepare()
        states, charged = [state_of(tensor) for tensor in intact], ledger()
        for last in (number, 1 << 62):
            failed, result = attempt(work, number, last)
            if not failed:
                check(result)
                assert number > at_least
                return
            assert [state_of(tensor) for tensor in intact] == states, f"allocation {number}"
            assert ledger() == charged, f"allocation {number}"
        check(work())


def equal_to(expected, **tolerances):
    def check(actual):
        torch.testing.assert_close(actual, expected, check_device=False, **tolerances)

    return check


def values(*shape, dtype=torch.float16):
    """Small whole numbers, so that every dtype computes exactly."""
    return torch.randint(-3, 4, shape).to(dtype)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 32, 3, padding=1)
        self.depthwise = nn.Conv2d(32, 32, 3, padding=1, groups=32)
        self.norm = nn.LayerNorm(32)
        self.mix = nn.Linear(32, 96)
        self.head = nn.Linear(32, 10)

    def forward(self, images):
        pixels = functional.max_pool2d(self.depthwise(self.stem(images).relu()), 2)
        tokens = self.norm(pixels.flatten(2).transpose(1, 2))
        heads = self.mix(tokens).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        return self.head(functional.gelu(mixed.transpose(1, 2).flatten(2)).mean(1))


def training(dtype, tiled):
    model = Model().to("npu", dtype)
    if tiled:
        torch_npu.npu_format_cast_(model.mix.weight, NZ)
        torch_npu.npu_format_cast_(model.stem.weight, FRACTAL_Z)
    return model, torch.randn(2, 3, 16, 16).to("npu", dtype), torch.tensor([3, 7]).npu()


KINDS = pytest.mark.parametrize(("dtype", "tiled"), [(torch.float32, False), (torch.float16, True)])


@KINDS
def test_a_forward_and_backward_pass(dtype, tiled):
    model, images, labels = training(dtype, tiled)
    weights = list(model.parameters())

    def gradients():
        return torch.autograd.grad(functional.cross_entropy(model(images), labels), weights)

    expected = [gradient.cpu() for gradient in gradients()]

    def check(actual):
        assert all(map(torch.equal, [gradient.cpu() for gradient in actual], expected))

    fail_each(lambda: (gradients, [images, labels, *weights]), check, at_least=80)


class FailingEachOperator(TorchDispatchMode):
    """Fails each allocation of each operator, and goes on from the call that succeeds."""

    failures = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        schema = operator._schema.arguments
        given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
        writes = [a.name for a in schema if a.alias_info and a.alias_info.is_write]
        written = tree_leaves([given.get(name) for name in writes])
        tensors = [leaf for leaf in tree_leaves(given) if isinstance(leaf, torch.Tensor)]
        states, charged = [state_of(tensor) for tensor in tensors], ledger()
        for number in itertools.count(1):
            failed, result = attempt(lambda: operator(*args, **kwargs), number, number)
            if not failed:
                break
            self.failures += 1
            assert ledger() == charged, operator
            for tensor, state in zip(tensors, states, strict=True):
                *_, tiles, address, data = state
                if tiles not in (NZ, FRACTAL_Z) and any(tensor is each for each in written):
                    ctypes.memmove(address, data, len(data))  # a plain one may be half written
                assert state_of(tensor) == state, operator
        return result


@KINDS
def test_each_operator_of_a_training_step(dtype, tiled):
    model, images, labels = training(dtype, tiled)

    def train(model):
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3, foreach=False)
        for _ in range(2):
            optimizer.zero_grad()
            functional.cross_entropy(model(images), labels).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=False)
            optimizer.step()
        return list(model.parameters())

    expected = train(copy.deepcopy(model))
    with FailingEachOperator() as mode:
        trained = train(model)
    assert mode.failures > 400
    assert all(map(torch.equal, trained, expected))


@pytest.mark.parametrize(
    "options", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str
)
def test_an_optimizers_step_keeps_the_gradients(options):
    start, gradient = values(2, 20, 40, dtype=torch.float32)

    def prepare(device="npu"):
        weights = [start.to(device, copy=True) for _ in range(2)]
        if device == "npu" and "fused" not in options:  # the card's fused kernel refuses tiles
            torch_npu.npu_format_cast_(weights[0], NZ)
        for weight in weights:
            weight.grad = gradient.to(device)

        def step():
            copies = [copy.deepcopy(weight) for weight in weights]
            for each, weight in zip(copies, weights, strict=True):
                each.grad = weight.grad
            torch.optim.AdamW(copies, lr=0.1, **options).step()
            return copies

        return step, [*weights, *(weight.grad for weight in weights)]

    fail_each(prepare, equal_to(prepare("cpu")[0]()), at_least=6)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    ("shape", "source", "target"),
    [
        ((300, 700), ND, NZ),
        ((300, 700), NZ, ND),
        ((4, 20, 9, 9), 0, NC1HWC0),
        ((4, 20, 9, 9), NC1HWC0, FRACTAL_Z),
    ],
)
def test_a_format_cast(shape, source, target, in_place):
    host = values(*shape)
    cast = torch_npu.npu_format_cast_ if in_place else npu_format_cast

    def prepare():
        tensor = npu_format_cast(host.npu(), source)
        return lambda: cast(tensor, target), [tensor]

    def check(result):
        assert get_npu_format(result) == target and torch.equal(result.cpu(), host)

    fail_each(prepare, check, at_least=1)


WRITES = {
    "add": lambda x, y: x[3:37, 5:45].add_(y[:34, :40] * 2),
    "transposed": lambda x, y: x.t()[::2].mul_(y.t()[::2]),
    "copy with a cast": lambda x, y: x[:, 7:30].copy_(y.int()[:, :23]),
    "copy of itself": lambda x, y: x[:20].copy_(x[20:]),
    "upload": lambda x, y: x[5].copy_(torch.arange(50)),
    "fill": lambda x, y: x.diagonal().fill_(7),
    "indices": lambda x, y: x[2:].index_put_((y[0, :4].long().abs(),), y[:4], accumulate=True),
    "product": lambda x, y: x[:, :40].addmm_(y, y.t()),
    "out": lambda x, y: torch.cumsum(y[:9], 1, out=x[30:39]),
    "windows": lambda x, y: x.unfold(1, 4, 2).zero_(),
    "two at once": lambda x, y: torch.aminmax(y, dim=0, out=(x[0], x[1])),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_to_a_tiled_view(write):
    start, other = values(2, 40, 50)
    expected = start.float()
    write(expected, other.float())

    def prepare():
        tiled, read = (npu_format_cast(host.npu(), NZ) for host in (start, other))

        def work():
            write(tiled, read)
            return tiled

        return work, [tiled, read]

    def check(tiled):
        # Against a fresh cast, so that the padding is compared too.
        assert state_of(tiled)[-1] == state_of(npu_format_cast(expected.half().npu(), NZ))[-1]

    fail_each(prepare, check, at_least=1)


@pytest.mark.parametrize("tiles", [ND, NZ])
def test_a_resize(tiles):
    start = values(40, 50)

    def prepare():
        tensor = npu_format_cast(start.npu(), tiles)
        return lambda: tensor.resize_(90, 50)[:40], [tensor]

    fail_each(prepare, equal_to(start), at_least=1)


def test_a_resize_of_a_storage():
    start = values(40, 50)

    def prepare():
        tensor = start.npu()
        return lambda: tensor.untyped_storage().resize_(1 << 20) and tensor, [tensor]

    fail_each(prepare, equal_to(start), at_least=1)


@pytest.mark.parametrize("tiles", [ND, NZ])
@pytest.mark.parametrize(
    "compute",
    [lambda x, **out: torch.mm(x, x.t(), **out), lambda x, **out: torch.cumsum(x, 0, **out)],
    ids=["ours", "the CPU's"],
)
@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_a_resize_of_an_out_argument(compute, tiles):
    other = values(70, 50)

    def prepare():
        out, read = npu_format_cast(values(20, 20).npu(), tiles), other.npu()
        return lambda: compute(read, out=out), [out, read]

    fail_each(prepare, equal_to(compute(other.float()).half()), at_least=2)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_load(zipped):
    host = values(40, 50)
    tiled = npu_format_cast(host.npu(), NZ)
    file = io.BytesIO()
    saved = {"tiled": tiled, "view": tiled[3:].t(), "plain": host.npu(), "host": host}
    torch.save(saved, file, _use_new_zipfile_serialization=zipped)

    def load():
        return torch.load(io.BytesIO(file.getvalue()))

    def check(loaded):
        equal_to({"tiled": host, "view": host[3:].t(), "plain": host, "host": host})(loaded)
        assert get_npu_format(loaded["view"]) == NZ
        assert loaded["view"].untyped_storage() is loaded["tiled"].untyped_storage()

    fail_each(lambda: (load, []), check, at_least=3)


def test_a_load_into_tiled_weights():
    state = {"weight": values(40, 50, dtype=torch.float64)}

    def prepare():
        layer = nn.Linear(50, 40, bias=False).to("npu", torch.float16)
        torch_npu.npu_format_cast_(layer.weight, NZ)

        def load():
            # load_state_dict itself turns any error of this call into a RuntimeError.
            with torch.no_grad():
                return layer.weight.copy_(state["weight"])

        return load, [layer.weight]

    fail_each(prepare, equal_to(state["weight"].half()), at_least=1)


def captured_work(inputs, weight, total):
    hidden = (inputs @ weight.t()).clamp(-2, 2)
    total[3:35].add_(hidden[:32].cumsum(0))
    inputs.add_(1)
    return hidden.sort(1).values + total.amax()


@pytest.mark.parametrize("checked", [False, True])
def test_a_capture(checked):
    hosts = values(40, 50), values(24, 50), values(40, 24)
    changed = [host.float() for host in hosts]
    expected = [each.half() for each in (captured_work(*changed), *changed)]

    def prepare():
        operands = [npu_format_cast(h.npu(), f) for h, f in zip(hosts, (ND, NZ, ND), strict=True)]
        graph = torch.npu.NPUGraph()

        def capture():
            assert not torch.npu.is_current_stream_capturing()
            with torch.npu.graph(graph):
                return graph, captured_work(*operands), operands

        return capture, operands

    def check(captured):
        graph, result, operands = captured
        graph.replay()
        equal_to(expected)([result, *operands])

    with softnpu.check() if checked else contextlib.nullcontext() as report:
        fail_each(prepare, check, at_least=12)
    assert not checked or report.errors == []


def test_a_replay():
    host, weight = values(40, 50), values(24, 50)
    inputs, tiled = host.npu(), npu_format_cast(weight.npu(), NZ)
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        result = (inputs @ tiled.t()).sort(1).values + inputs[0, :24].abs()

    def replay():
        graph.replay()
        return result

    expected = (host.float() @ weight.float().t()).sort(1).values + host[0, :24].abs()
    fail_each(lambda: (replay, [inputs, tiled]), equal_to(expected.half()), at_least=2)


def test_failures_on_both_threads_of_a_kernel():
    heads = torch.randn(3, 2, 4, 200, 32)
    on_device = heads.npu()

    def attend():
        return functional.scaled_dot_product_attention(*on_device)

    expected = functional.scaled_dot_product_attention(*heads)
    # Each of the eight heads has scratch of its own, and the second thread takes some of them.
    fail_each(lambda: (attend, [on_device]), equal_to(expected), at_least=24)
