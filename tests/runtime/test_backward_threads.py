"""Backward runs on the thread that calls it, whatever that thread has done before."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support import run_python


class Second(torch.autograd.Function):
    """On the CPU, it gives the npu node before it no gradient."""

    @staticmethod
    def forward(ctx, first, second):
        return second * 3

    @staticmethod
    def backward(ctx, gradient):
        return None, gradient * 3


def on_another_thread(call):
    with ThreadPoolExecutor() as pool:
        return pool.submit(call).result()


def outside_inference_mode(call):
    with torch.inference_mode(False):  # it turns multithreading on
        return call()


def with_multithreading(call):
    with torch.autograd.set_multithreading_enabled(True):
        return call()


PLACES = [on_another_thread, outside_inference_mode, with_multithreading]


@pytest.mark.parametrize("run", PLACES)
@pytest.mark.parametrize("entry", ["backward", "grad"])
def test_a_cpu_node_may_give_an_npu_node_nothing(run, entry):
    x, w = torch.ones(2, device="npu", requires_grad=True), torch.ones(2, requires_grad=True)
    loss = Second.apply((x * 2).cpu(), w).sum()
    if entry == "grad":
        of_x, of_w = run(lambda: torch.autograd.grad(loss, (x, w), allow_unused=True))
    else:
        run(loss.backward)
        of_x, of_w = x.grad, w.grad
    assert of_w.tolist() == [3, 3] and (of_x is None or not of_x.any())


@pytest.mark.parametrize("run", PLACES)
def test_hooks_run_on_the_callers_thread(run):
    x, threads = torch.ones(2, device="npu", requires_grad=True), []
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    loss = (x * 2).cpu().sum()
    caller = run(lambda: loss.backward() or threading.get_ident())
    assert threads == [caller] and x.grad.tolist() == [2, 2]


def test_an_error_in_backward_keeps_its_type():
    x = torch.ones(2, device="npu", requires_grad=True)
    x.register_hook(lambda _: {}["missing"])
    with pytest.raises(KeyError, match="missing"):
        x.sum().backward()


def test_a_forked_child_trains_on_the_cpu():
    run_python("""
        import os, torch, torch_npu
        torch.ones(2, device="npu", requires_grad=True).sum().backward()
        w = torch.ones(2, requires_grad=True)
        optimizer = torch.optim.SGD([w], lr=0.25)
        if os.fork() == 0:
            w.sum().backward()
            optimizer.step()
            os._exit(w.tolist() != [0.75, 0.75])
        assert os.wait()[1] == 0
    """)
