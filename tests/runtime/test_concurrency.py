"""Threads, forks, data loaders, and where backward runs."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from support import run_python


def on_a_new_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for inputs, labels in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return torch.cat([weight.detach().flatten() for weight in model.parameters()]).cpu()


@pytest.fixture
def problem():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
    return model, TensorDataset(torch.randn(256, 16), torch.randint(4, (256,)))


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_a_loader_with_workers_and_pinned_memory_feeds_a_model(problem):
    model, data = problem

    def uploaded(loader):
        for batch in loader:
            assert all(tensor.is_pinned() for tensor in batch)
            yield [tensor.to("npu", non_blocking=True) for tensor in batch]

    loader = DataLoader(data, batch_size=32, num_workers=2, pin_memory=True, timeout=120)
    trained = train(copy.deepcopy(model).npu(), uploaded(loader))
    torch.testing.assert_close(trained, train(model, DataLoader(data, batch_size=32)))


def test_four_threads_that_train_at_once_get_the_results_of_one(problem):
    model, data = problem
    batches = list(DataLoader(data, batch_size=8))

    def work(device, start):
        with torch.npu.stream(torch.npu.Stream(device)):
            start.wait()
            uploaded = ([tensor.npu() for tensor in batch] for batch in batches)
            return train(copy.deepcopy(model).npu(), uploaded)

    alone = work(0, threading.Barrier(1))
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(work, [0, 0, 1, 1], [threading.Barrier(4)] * 4))
    assert all(torch.equal(weights, alone) for weights in together)


def zigzag(values, devices):
    for step, device in enumerate(devices):
        values = (values.to(device) * (step + 2)).sin()
    return values


@pytest.mark.parametrize(
    "devices",
    [["npu"], ["npu", "cpu"], ["cpu", "npu", "cpu", "npu"], ["npu:1", "npu:7", "cpu", "npu:0"]],
)
@pytest.mark.parametrize("run", [lambda work: work(), on_a_new_thread])
def test_backward_runs_on_the_thread_that_calls_it(devices, run):
    leaf = torch.linspace(0, 1, 5, requires_grad=True)
    (expected,) = torch.autograd.grad(zigzag(leaf, ["cpu"] * len(devices)).sum(), leaf)
    threads = set()
    first = leaf.to("npu")
    first.register_hook(lambda _: threads.add(threading.get_ident()))
    result = zigzag(first, devices)
    gradient = torch.ones_like(result)

    def backward():
        result.backward(gradient)
        return threading.get_ident()

    assert {run(backward)} == threads
    torch.testing.assert_close(leaf.grad, expected)


def test_a_host_function_may_give_a_device_tensor_no_gradient():
    class First(torch.autograd.Function):
        forward = staticmethod(lambda ctx, first, second: first.clone())
        backward = staticmethod(lambda ctx, gradient: (gradient, None))

    host = torch.ones((), requires_grad=True)
    result = First.apply(host, torch.ones(2, device="npu", requires_grad=True) * 2)
    result.backward()
    assert host.grad == 1


def test_backward_runs_each_node_on_the_stream_of_its_forward():
    side, seen = torch.npu.Stream(1), []
    leaf = torch.ones(3, device="npu:1", requires_grad=True)
    with torch.npu.stream(side):
        doubled = leaf * 2
    doubled.register_hook(lambda _: seen.append(torch.npu.current_stream()))
    doubled.sum().backward()
    assert seen == [side] and torch.npu.current_stream() == torch.npu.default_stream(0)


def test_reentrant_checkpoints_nest_past_the_engines_depth_limit():
    def nested(values, depth):
        if depth == 0:
            return values.sin()
        return checkpoint(
            nested, values * 1.0, depth - 1, use_reentrant=True, preserve_rng_state=False
        )

    leaf = torch.tensor([0.5], device="npu", requires_grad=True)
    with pytest.warns(UserWarning, match="None of the inputs"):
        nested(leaf, 63).sum().backward()
    torch.testing.assert_close(leaf.grad.cpu(), torch.tensor([0.5]).cos())


FORK = """
    import os, signal, traceback
    import pytest
    import torch

    # OpenMP itself does not survive a fork.
    torch.set_num_threads(1)

    def in_a_child(work):
        if (child := os.fork()) == 0:
            signal.alarm(60)
            try:
                work()
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0

    def backward(device):
        leaf = torch.ones(3, device=device, requires_grad=True)
        (leaf * 2).sum().backward()
        assert leaf.grad.tolist() == [2, 2, 2]
"""


@pytest.mark.parametrize("first", ["cpu", "npu"])
def test_a_forked_child_keeps_the_cpu_and_is_refused_the_device(first):
    run_python(
        FORK
        + f"""
    in_a_child(lambda: backward("npu"))
    backward({first!r})
    if {first == "cpu"}:
        in_a_child(lambda: backward("npu"))
    backward("npu")
    kept = [torch.ones(3, device="npu"), torch.ones(3).pin_memory(), torch.npu.Stream()]

    def child():
        assert torch.npu._is_in_bad_fork() and not torch.npu.is_initialized()
        assert torch.npu.is_available() and kept[1].is_pinned()
        torch.manual_seed(1)
        backward("cpu")
        for use in (
            lambda: torch.ones(1, device="npu"), lambda: kept[0] + kept[0], kept[0].cpu,
            torch.ones(1).pin_memory, kept[2].synchronize, torch.npu.current_device,
        ):
            with pytest.raises(RuntimeError, match="Cannot re-initialize NPU in forked subprocess"):
                use()
        kept.clear()

    in_a_child(child)
    assert kept[0].sum().item() == 3
    """
    )
