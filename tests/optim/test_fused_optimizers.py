"""torch_npu.optim against PyTorch's optimizers, and against naive statements of the others."""

import copy
import math

import pytest
import torch

import softnpu
from torch_npu import optim

SHAPES = [(5, 3), (7,), (2, 3, 4), ()]
STEPS = 5


def parameters(dtype=torch.float32):
    return [torch.randn(shape).to("npu", dtype).requires_grad_() for shape in SHAPES]


def backward(params, grads):
    torch.autograd.backward(params, [g.to(p) for p, g in zip(params, grads, strict=True)])


def train(optimizer, params, steps):
    for grads in steps:
        optimizer.zero_grad()
        backward(params, grads)
        optimizer.step()


def gradients(steps=STEPS):
    return [[torch.randn(shape) for shape in SHAPES] for _ in range(steps)]


def doubles(params):
    return [p.detach().cpu().double() for p in params]


def assert_close(params, expected):
    torch.testing.assert_close(doubles(params), doubles(expected), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("Adam", {"weight_decay": 0.1}),
        ("Adam", {"amsgrad": True, "betas": (0.5, 0.6)}),
        ("AdamW", {"weight_decay": 0.3, "amsgrad": True}),
        ("Adadelta", {"rho": 0.7, "weight_decay": 0.1}),
        ("RMSprop", {}),
        ("RMSprop", {"momentum": 0.5, "centered": True, "weight_decay": 0.1}),
    ],
)
def test_those_that_pytorch_has(name, settings):
    params, steps = parameters(), gradients()
    expected = [p.requires_grad_() for p in doubles(params)]
    for kind, each in (
        (getattr(optim, f"NpuFused{name}"), params),
        (getattr(torch.optim, name), expected),
    ):
        groups = [{"params": each[:3]}, {"params": each[3:], "lr": 0.2}]
        train(kind(groups, lr=0.05, **settings), each, steps)
    assert_close(params, expected)


def follows(kind, rule, steps=None, params=None, **settings):
    """`rule(p, g, state, step, all_gradients)` gives one parameter's next value."""
    params, steps = params or parameters(), steps or gradients()
    expected, states = doubles(params), [{} for _ in params]
    train(kind(params, **settings), params, steps)
    for step, grads in enumerate(map(doubles, steps), 1):
        expected = [rule(*each, step, grads) for each in zip(expected, grads, states, strict=True)]
    assert_close(params, expected)


def moments(state, g):
    state["m"] = 0.9 * state.get("m", 0) + 0.1 * g
    state["v"] = 0.999 * state.get("v", 0) + 0.001 * g * g
    return state["m"], state["v"]


def total_norm(grads):
    return math.sqrt(sum(float(g.square().sum()) for g in grads))


@pytest.mark.parametrize("flags", [(), ("centered", "lr_in_momentum"), ("decoupled_decay",)])
@pytest.mark.parametrize("momentum", [0, 0.8])
def test_rmsprop_tf(flags, momentum):
    def rule(p, g, state, step, grads):
        p, g = (0.95 * p, g) if "decoupled_decay" in flags else (p, g + 0.05 * p)
        state["square"] = 0.9 * state.get("square", 1) + 0.1 * g * g
        state["mean"] = 0.9 * state.get("mean", 0) + 0.1 * g
        root = (state["square"] - ("centered" in flags) * state["mean"] ** 2 + 0.01).sqrt()
        state["b"] = momentum * state.get("b", 0) + g / root
        return p - 0.1 * state["b"]

    settings = {name: name in flags for name in ("centered", "decoupled_decay", "lr_in_momentum")}
    follows(
        optim.NpuFusedRMSpropTF,
        rule,
        lr=0.1,
        eps=0.01,
        weight_decay=0.05,
        momentum=momentum,
        **settings,
    )


@pytest.mark.parametrize(("inside", "buffer"), [(True, 0.1), (False, 1.0)])
def test_rmsprop_tf_keeps_the_rate_in_the_momentum_if_asked(inside, buffer):
    param = torch.ones(2, device="npu", requires_grad=True)
    optimizer = optim.NpuFusedRMSpropTF([param], lr=0.1, momentum=0.5, lr_in_momentum=inside)
    train(optimizer, [param], [[torch.ones(2)]])
    assert optimizer.state[param]["momentum_buffer"].tolist() == pytest.approx([buffer] * 2)


@pytest.mark.parametrize(("adam", "by_norm"), [(False, False), (True, False), (False, True)])
def test_lamb(adam, by_norm):
    def rule(p, g, state, step, grads):
        m, v = moments(state, g / max(total_norm(grads), 1) if by_norm else g)
        u = m / (v.sqrt() + 1e-3) + 0.1 * p
        ratio = 1 if adam or p.norm() == 0 else min(p.norm(), 10) / u.norm()
        return p - 0.05 * ratio * u

    params = parameters()
    params[0].data.mul_(10)
    params[1].data.zero_()
    settings = {"lr": 0.05, "eps": 1e-3, "weight_decay": 0.1}
    follows(
        optim.NpuFusedLamb, rule, None, params, adam=adam, use_global_grad_norm=by_norm, **settings
    )


@pytest.mark.parametrize(
    ("schedule", "after"),
    [
        ("warmup_constant", lambda x: 1),
        ("warmup_linear", lambda x: (1 - x) / 0.7),
        ("warmup_poly", lambda x: (1 - x) ** 0.5),
        ("warmup_cosine", lambda x: math.cos(math.pi * x / 2) ** 2),
    ],
)
def test_bert_adam(schedule, after):
    def rule(p, g, state, step, grads):
        m, v = moments(state, g / total_norm(grads))
        x = (step - 1) / 6
        return p - 0.1 * (x / 0.3 if x < 0.3 else after(x)) * (m / (v.sqrt() + 1e-6) + 0.01 * p)

    follows(optim.NpuFusedBertAdam, rule, lr=0.1, warmup=0.3, t_total=6, schedule=schedule)


@pytest.mark.parametrize("nesterov", [False, True])
def test_adamp(nesterov):
    taken = set()

    def rule(p, g, state, step, grads):
        m, v = moments(state, g)
        u = (0.9 * m + 0.1 * g if nesterov else m) / ((v / (1 - 0.999**step)).sqrt() + 1e-8)
        ratio = 1
        for view in ("rows", "whole") if p.dim() > 1 else ():
            ps, gs, us = (t.reshape(len(p) if view == "rows" else 1, -1) for t in (p, g, u))
            if (torch.cosine_similarity(gs, ps).abs() < 0.9 / ps.shape[1] ** 0.5).all():
                n = ps / ps.norm(dim=1, keepdim=True)
                u, ratio = (us - n * (n * us).sum(1, keepdim=True)).reshape(p.shape), 0.1
                taken.add(view)
                break
        return p * (1 - 0.05 * 0.5 * ratio) - 0.05 * u / (1 - 0.9**step)

    settings = {"lr": 0.05, "weight_decay": 0.5, "delta": 0.9, "nesterov": nesterov}
    follows(optim.NpuFusedAdamP, rule, gradients(12), **settings)
    assert taken == {"rows", "whole"}


def test_each_dtype_becomes_one_buffer():
    singles, halves = parameters(), parameters(torch.float16)
    optimizer = optim.NpuFusedSGD(singles + halves, lr=1)
    optimizer.zero_grad()
    assert optimizer.get_combined_params() == [None, None]
    backward(singles + halves, gradients(1)[0] * 2)
    before = total_norm(doubles(p.grad for p in singles + halves))
    norm = optimizer.clip_grad_norm_fused_(0.5)
    assert norm.dtype == torch.float32 and norm.item() == pytest.approx(before, rel=1e-5)
    assert total_norm(doubles(p.grad for p in singles + halves)) == pytest.approx(0.5, rel=1e-3)
    for params, flat, grads in zip(
        (singles, halves),
        optimizer.get_combined_params(),
        optimizer.get_combined_grads(),
        strict=True,
    ):
        flat.fill_(2)
        grads.fill_(3)
        assert all((p == 2).all() and (p.grad == 3).all() for p in params)
    assert optimizer.clip_grad_norm_fused_(10, math.inf).item() == 3


def drop_gradients(optimizer, params):
    for param in params:
        param.grad = None


def move_and_return(optimizer, params):
    torch.nn.ParameterList(params).cpu().npu()


def replace_data(optimizer, params):
    params[1].data = params[1].data * 0.5


def transpose_in_memory(optimizer, params):
    params[0].data = params[0].data.t().contiguous().t()


def replace_state(optimizer, params):
    for state in optimizer.state.values():
        state.update({k: v * 0.5 for k, v in state.items() if k != "step" and torch.is_tensor(v)})


def load_state(optimizer, params):
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


CHANGES = [drop_gradients, move_and_return, replace_data, transpose_in_memory, replace_state]


def errors_of(report):
    return {finding.rule for finding in report.errors}


@pytest.mark.parametrize("change", [*CHANGES, load_state], ids=lambda change: change.__name__)
@pytest.mark.parametrize(
    ("name", "settings"),
    [("SGD", {"momentum": 0.9}), ("AdamW", {}), ("Adadelta", {}), ("RMSprop", {"momentum": 0.5})],
)
def test_replaced_tensors_give_pytorchs_values_and_an_error(name, settings, change):
    def fit(kind, params, clip):
        optimizer = kind(params, lr=0.05, **settings)
        for step, grads in enumerate(steps):
            optimizer.zero_grad(set_to_none=False)
            if step in (2, 3):
                change(optimizer, params)
            backward(params, grads)
            norms.append(clip(optimizer).item())
            optimizer.step()

    params = [torch.nn.Parameter(param) for param in parameters()]
    expected, steps, norms = copy.deepcopy(params), gradients(), []
    fit(getattr(torch.optim, name), expected, lambda _: torch.nn.utils.clip_grad_norm_(expected, 2))
    with softnpu.check() as report:
        fit(getattr(optim, f"NpuFused{name}"), params, lambda fused: fused.clip_grad_norm_fused_(2))
    assert_close(params, expected)
    assert norms[STEPS:] == pytest.approx(norms[:STEPS], rel=1e-5)
    assert errors_of(report) == {"fused-tensor-replaced"}


@pytest.mark.parametrize("change", [drop_gradients, move_and_return, transpose_in_memory])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (optim.NpuFusedLamb, {"use_global_grad_norm": True}),
        (optim.NpuFusedBertAdam, {"warmup": 0.3, "t_total": 6}),
        (optim.NpuFusedAdamP, {"delta": 0.9, "weight_decay": 0.5}),
        (optim.NpuFusedRMSpropTF, {"momentum": 0.5}),
    ],
)
def test_moving_tensors_changes_no_value(kind, settings, change):
    params, steps = [torch.nn.Parameter(param) for param in parameters()], gradients()
    expected = copy.deepcopy(params)
    with softnpu.check() as report:
        train(kind(expected, lr=0.05, **settings), expected, steps)
    assert report.passed
    optimizer = kind(params, lr=0.05, **settings)
    for grads in steps:
        train(optimizer, params, [grads])
        change(optimizer, params)
    assert_close(params, expected)


def test_parameters_that_come_and_go_keep_their_own_step_counts():
    def fit(kind, params):
        optimizer = kind(params[:3], lr=0.05)
        for step, (used, grads) in enumerate(zip(uses, steps, strict=True)):
            if step == 2:
                optimizer.add_param_group({"params": params[3:]})
            if step == 4:
                saved, optimizer = optimizer.state_dict(), kind(params[:3], lr=0.05)
                optimizer.add_param_group({"params": params[3:]})
                optimizer.load_state_dict(saved)
            drop_gradients(optimizer, params)
            backward([params[i] for i in used], [grads[i] for i in used])
            optimizer.step()

    uses, steps = [(0, 1), (0, 2), (1, 3), *[(0, 1, 2, 3)] * 3], gradients(6)
    params = parameters()
    fit(torch.optim.AdamW, expected := [p.requires_grad_() for p in doubles(params)])
    fit(optim.NpuFusedAdamW, params)
    assert_close(params, expected)


def test_a_late_gradient_is_an_error_of_the_checker():
    used, late = (torch.ones(2, device="npu", requires_grad=True) for _ in range(2))
    optimizer = optim.NpuFusedSGD([used, late], lr=0.25)
    train(optimizer, [used], [[torch.ones(2)]])
    with softnpu.check() as report:
        train(optimizer, [used, late], [[torch.ones(2)] * 2] * 2)
    assert used.tolist() == [0.25, 0.25] and late.tolist() == [0.5, 0.5]
    assert errors_of(report) == {"fused-tensor-replaced"}


def test_parameters_tied_by_their_data_stay_tied():
    first, second = (torch.ones(2, device="npu", requires_grad=True) for _ in range(2))
    second.data = first.data
    train(optim.NpuFusedSGD([first, second], lr=0.25), [first, second], [[torch.ones(2)] * 2])
    assert first.tolist() == second.tolist() == [0.5, 0.5]


def test_the_buffers_take_replaced_tensors_back():
    param = torch.ones(2, device="npu", requires_grad=True)
    optimizer = optim.NpuFusedSGD([param], lr=0.25)
    train(optimizer, [param], [[torch.ones(2)]])
    param.data, param.grad = torch.full_like(param, 5), torch.full_like(param, 2)
    optimizer.get_combined_grads()[0].mul_(2)
    optimizer.step()
    assert optimizer.get_combined_params()[0].tolist() == param.tolist() == [4, 4]


def test_a_parameter_that_no_longer_fits_its_state_is_refused():
    model = torch.nn.Linear(2, 1).npu()
    optimizer = optim.NpuFusedAdam(model.parameters())
    model(torch.ones(2, device="npu")).backward()
    optimizer.step()
    before = doubles(model.half().parameters())
    with pytest.raises(RuntimeError, match=r"is torch.float16 \[1, 2\].*holds torch.float32"):
        optimizer.step()
    assert all(map(torch.equal, doubles(model.parameters()), before))


@pytest.mark.parametrize("kind", [optim.NpuFusedAdamW, optim.NpuFusedBertAdam, optim.NpuFusedLamb])
def test_training_resumes_from_a_state_dict(kind):
    params, steps = parameters(), gradients(4)
    optimizer = kind(params, lr=0.1)
    train(optimizer, params, steps[:2])
    saved, values = copy.deepcopy(optimizer.state_dict()), [p.detach().clone() for p in params]
    assert saved["state"][0]["step"] == 2 and saved["state"][0]["exp_avg"].shape == SHAPES[0]
    train(optimizer, params, steps[2:])
    expected = doubles(params)

    fresh = [value.clone().requires_grad_() for value in values]
    for param, value in zip(params, values, strict=True):
        param.data.copy_(value)
    for each, resumed in ((fresh, kind(fresh, lr=9)), (params, optimizer)):
        resumed.load_state_dict(saved)
        train(resumed, each, steps[2:])
        assert_close(each, expected)


def test_closures_have_gradients_only_in_lamb_and_adamp():
    kinds = [getattr(optim, name) for name in optim.__all__ if not name.endswith("Base")]
    enabled = {kind for kind in kinds if kind(parameters(), lr=1).step(torch.is_grad_enabled)}
    assert len(kinds) == 9 and enabled == {optim.NpuFusedLamb, optim.NpuFusedAdamP}


@pytest.mark.parametrize("replaced", [False, True])
def test_a_scaler_unscales_the_gradients_and_skips_an_overflow(replaced):
    param = torch.ones(2, device="npu", requires_grad=True)
    optimizer, scaler = optim.NpuFusedSGD([param], lr=0.25), torch.npu.amp.GradScaler()
    for factor in (1, math.inf, 2):
        drop_gradients(optimizer, [param]) if replaced else optimizer.zero_grad()
        scaler.scale(param.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert param.tolist() == [0.25, 0.25]


def test_refusals():
    def step(*params):
        for param in params:
            param.requires_grad_().grad = torch.ones_like(param)
        optim.NpuFusedAdam(params).step()

    good = torch.ones(2, device="npu")
    address = good.data_ptr()
    with pytest.raises(TypeError, match=r"float32 or float16, but received torch\.bfloat16"):
        step(good, torch.ones(2, device="npu", dtype=torch.bfloat16))
    with pytest.raises(RuntimeError, match="must be on NPU"):
        step(good, torch.ones(2, dtype=torch.float16))
    with pytest.raises(RuntimeError, match="must be contiguous"):
        step(torch.ones(2, 3, device="npu").t())
    assert good.data_ptr() == address
    with pytest.raises(ValueError, match="set_to_none is not supported"):
        optim.NpuFusedAdam([good]).zero_grad(set_to_none=True)
    for kind, settings in [
        (optim.NpuFusedSGD, {}),
        (optim.NpuFusedSGD, {"lr": 1, "nesterov": True}),
        (optim.NpuFusedAdam, {"lr": -1}),
        (optim.NpuFusedAdamW, {"betas": (0.9, 1)}),
        (optim.NpuFusedAdadelta, {"rho": 2}),
        (optim.NpuFusedRMSprop, {"alpha": -1}),
        (optim.NpuFusedRMSpropTF, {"momentum": -1}),
        (optim.NpuFusedLamb, {"eps": -1}),
        (optim.NpuFusedBertAdam, {"lr": 1, "schedule": "none"}),
        (optim.NpuFusedBertAdam, {"lr": 1, "warmup": 1}),
    ]:
        with pytest.raises(ValueError):
            kind([good], **settings)
