"""A captured step gives the values of eager steps, or is refused."""

import copy
import functools

import pytest
import torch

import softnpu
from support import since_torch
from torch_npu import optim

TARGET = torch.linspace(-1, 1, 6).view(2, 3)


class Fit:
    def __init__(self, make, device="npu"):
        self.weight = torch.full((2, 3), 2.0, device=device, requires_grad=True)
        self.target, self.optimizer = TARGET.to(device), make([self.weight])

    def step(self, times=1):
        for _ in range(times):
            self.optimizer.zero_grad()
            (self.weight - self.target).square().sum().backward()
            self.optimizer.step()
        return self

    def capture(self):
        with torch.npu.graph(graph := torch.npu.NPUGraph()):
            self.step()
        return graph

    def follows(self, other):
        torch.testing.assert_close(self.weight.cpu(), other.weight.cpu())


def making(kind, **settings):
    make = functools.partial(kind, lr=0.1, **settings)
    return pytest.param(make, id="-".join([kind.__name__, *settings]))


COUNTING = [getattr(torch.optim, name) for name in ("Adam", "AdamW", "Adamax", "NAdam", "RAdam")]


@pytest.mark.parametrize(
    "make",
    [
        *(making(kind, capturable=True) for kind in (*COUNTING, torch.optim.ASGD)),
        making(torch.optim.AdamW, fused=True),
        making(torch.optim.SGD, momentum=0.9),
        *map(making, (torch.optim.RMSprop, torch.optim.Adadelta, torch.optim.Adagrad)),
        making(optim.NpuFusedSGD, momentum=0.9),
        *map(making, (optim.NpuFusedRMSprop, optim.NpuFusedRMSpropTF, optim.NpuFusedAdadelta)),
        *map(making, (optim.NpuFusedLamb, optim.NpuFusedBertAdam)),
    ],
)
@pytest.mark.parametrize("reload", [False, True])
def test_replays_follow_eager_steps(make, reload):
    fit = Fit(make).step()
    if reload:
        fit.optimizer.load_state_dict(copy.deepcopy(fit.optimizer.state_dict()))
    graph = fit.capture()
    for _ in range(4):
        graph.replay()
    fit.follows(Fit(make).step(5))


@pytest.mark.parametrize(
    "make",
    [
        *map(making, (*COUNTING, optim.NpuFusedAdam, optim.NpuFusedAdamW, optim.NpuFusedAdamP)),
        making(torch.optim.Adagrad, lr_decay=0.5),
        making(optim.NpuFusedBertAdam, t_total=9),
    ],
)
def test_a_count_on_the_host_is_refused(make):
    fit = Fit(make).step()
    with softnpu.check() as report, pytest.raises(RuntimeError, match="counts its steps on the"):
        fit.capture()
    assert [finding.rule for finding in report.errors] == ["captured-optimizer-state"]
    fit.step(2).follows(Fit(make).step(3))


@pytest.mark.parametrize(
    "make",
    [
        making(torch.optim.Adam, capturable=True),
        making(torch.optim.SGD, momentum=0.9),
        making(optim.NpuFusedSGD),
    ],
)
def test_a_first_step_is_refused(make):
    fit = Fit(make)
    with pytest.raises(RuntimeError, match="take one step first"):
        fit.capture()
    fit.weight.grad = None
    fit.step(2).follows(Fit(make).step(2))


def test_a_compiled_step_is_refused_too():
    fit = Fit(torch.optim.Adam)
    fit.optimizer.step = torch.compile(fit.optimizer.step, backend="aot_eager")
    fit.step(3).follows(Fit(torch.optim.Adam, "cpu").step(3))
    with pytest.raises(RuntimeError, match="counts its steps on the host"):
        fit.capture()


def test_a_step_that_the_compiler_replays_keeps_counting():
    fit = Fit(functools.partial(torch.optim.Adam, lr=0.1))
    fit.optimizer.step = torch.compile(fit.optimizer.step, backend="npugraphs")
    fit.step(6).follows(Fit(functools.partial(torch.optim.Adam, lr=0.1), "cpu").step(6))


@pytest.mark.parametrize(
    ("name", "value"), [("lr", 0.5), ("betas", (0.5, 0.9)), ("lr", torch.tensor(0.5))]
)
def test_a_replay_after_a_change_of_settings_is_refused(name, value):
    make = functools.partial(torch.optim.Adam, lr=0.1, capturable=True)
    fit = Fit(make).step()
    graph, group = fit.capture(), fit.optimizer.param_groups[0]
    captured, group[name] = group[name], value
    with pytest.raises(RuntimeError, match=f"Adam's {name} went from"):
        graph.replay()
    group[name] = captured
    graph.replay()
    fit.follows(Fit(make).step(2))


@since_torch("2.12", "torch.accelerator.Graph")
def test_pytorchs_own_graph_refuses_it_too():
    fit, graph = Fit(functools.partial(torch.optim.SGD, lr=0.1)).step(), torch.accelerator.Graph()
    with torch.npu.stream(torch.npu.Stream()), graph:
        fit.step()
    fit.optimizer.param_groups[0]["lr"] = 0.2
    with pytest.raises(RuntimeError, match=r"lr went from 0\.1 to 0\.2"):
        graph.replay()


def test_a_replay_after_the_state_was_replaced_raises():
    fit = Fit(functools.partial(torch.optim.Adam, lr=0.1, capturable=True))
    graph = fit.step().capture()
    graph.replay()
    fit.optimizer.load_state_dict(copy.deepcopy(fit.optimizer.state_dict()))
    with pytest.raises(RuntimeError, match=r"Adam's was replaced.*captured-optimizer-state"):
        graph.replay()


def test_a_graph_for_each_learning_rate():
    fit, graphs = Fit(functools.partial(torch.optim.SGD, lr=1)), []
    for rate in (0.25, 0.125):
        fit.optimizer.param_groups[0]["lr"] = rate
        graphs.append(fit.capture())
    for graph in graphs:
        graph.replay()
    torch.testing.assert_close(fit.weight.cpu(), TARGET + (2 - TARGET) * 0.5 * 0.75)


def test_a_scheduler_reaches_a_learning_rate_on_the_device():
    rate = torch.tensor(0.1, device="npu")
    fit = Fit(functools.partial(torch.optim.Adam, lr=rate, capturable=True))
    eager = Fit(functools.partial(torch.optim.Adam, lr=0.1), "cpu")
    schedulers = [torch.optim.lr_scheduler.StepLR(each.optimizer, 1, 0.5) for each in (fit, eager)]
    graph = fit.step().capture()
    eager.step()
    for _ in range(3):
        for scheduler in schedulers:
            scheduler.step()
        graph.replay()
        eager.step()
    fit.follows(eager)
