"""What is no task of the capturing stream is captured too, or refused at once."""

import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from test_graphs import assert_device_works, captured
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_npu
from torch_npu.npu import NPUGraph


def rand(generator=None):
    return torch.rand(8, device="npu", generator=generator)


def forked(_):
    with torch.random.fork_rng([0], device_type="npu"):
        inside = rand()
    return inside, rand(), rand()


def rewound(own):
    first, state = rand(own), own.get_state()
    second = rand(own)
    own.set_state(state)
    return first, second, rand(own)


def skipped(_):
    state = torch.npu.get_rng_state()
    state.view(torch.int64)[1] += 400
    torch.npu.set_rng_state(state)
    return rand()


def swapped(own):
    default = torch.npu.default_generators[0]
    before = default.graphsafe_get_state()
    default.graphsafe_set_state(own)
    inside = rand(), F.dropout(torch.ones(8, device="npu"))
    default.graphsafe_set_state(before)
    return inside, rand()


def recomputed(_, **options):
    x = torch.ones(64, device="npu", requires_grad=True)
    out = checkpoint(lambda x: F.dropout(x) * x, x, **options)
    out.sum().backward()
    return out.detach(), x.grad, rand()


def attended(_):
    x = torch.ones(1, 1, 8, 8, device="npu").tril().requires_grad_()
    out = checkpoint(F.scaled_dot_product_attention, x, x, x, dropout_p=0.5, use_reentrant=False)
    return out.detach(), torch.autograd.grad(out.sum(), x)


DRAWS = {
    "fork_rng": forked,
    "a generator of the user's": rewound,
    "a step added to the offset": skipped,
    "graphsafe_set_state": swapped,
    "checkpoint": lambda own: recomputed(own, use_reentrant=False),
    "checkpointed attention": attended,
    "reentrant checkpoint": lambda own: recomputed(own, use_reentrant=True),
}


@pytest.mark.parametrize("work", DRAWS.values(), ids=DRAWS)
def test_replays_move_generators_as_the_calls_would(work):
    own = torch.Generator("npu")

    def states():
        return torch.npu.get_rng_state(), own.get_state()

    before = states()
    graph, drawn = captured(lambda: work(own))
    assert_close(states(), before)
    for seed in (1, 2):
        torch.manual_seed(seed), own.manual_seed(seed + 10)
        expected, after = [work(own), work(own)], states()
        torch.manual_seed(seed), own.manual_seed(seed + 10)
        for numbers in expected:
            graph.replay()
            assert_close(drawn, numbers, rtol=0, atol=0)
        assert_close(states(), after)


def test_a_state_crosses_the_edge_of_a_capture_in_both_directions():
    earlier, first = torch.npu.get_rng_state(), rand()
    graph, (state, drawn, _, again) = captured(
        lambda: (torch.npu.get_rng_state(), rand(), torch.npu.set_rng_state(earlier), rand())
    )
    for _ in range(2):
        rand()
        graph.replay()
        assert torch.equal(again, first)
        torch.npu.set_rng_state(state)
        assert torch.equal(rand(), drawn)


def test_a_graphed_callable_recomputes_the_mask_of_its_forward_pass():
    def block(x):
        return checkpoint(lambda x: F.dropout(x) * x, x, use_reentrant=False)

    x = torch.ones(64, device="npu", requires_grad=True)
    graphed, masks = torch.npu.make_graphed_callables(block, (x,)), []
    for _ in range(2):
        out = graphed(x)
        rand()
        assert torch.equal(torch.autograd.grad(out.sum(), x)[0], 2 * out)
        masks.append(out.tolist())
    assert masks[0] != masks[1]


def test_work_that_is_held_draws_when_it_is_called():
    def draws():
        torch.manual_seed(3)
        first = rand(), rand()
        torch.manual_seed(4)
        return first, rand(), torch.npu.get_rng_state()

    expected, event = draws(), torch.npu.ExternalEvent()
    event.wait(torch.npu.current_stream())
    actual = draws()
    event.record(torch.npu.Stream())
    assert_close(actual, expected, rtol=0, atol=0)


def on_another_thread(x):
    doubled, errors = x * 2, []

    def work():
        try:
            doubled + 1
        except RuntimeError as error:
            errors.append(error)

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    raise errors[0]


def default_generator():
    return torch.npu.default_generators[0]


def transposed_into(out):
    return lambda x: torch.ops.npu.npu_transpose.out(x, [1, 0], out=out(x))


REFUSED = {
    "manual_seed": (lambda x: torch.npu.manual_seed(0), "Seeding"),
    "seed": (lambda x: torch.npu.seed(), "Seeding"),
    "another seed": (lambda x: torch.npu.set_rng_state(torch.ones(8).byte()), "another seed"),
    "get_offset": (lambda x: default_generator().get_offset(), "get_offset"),
    "set_offset": (lambda x: default_generator().set_offset(4), "set_offset"),
    "clone_state": (lambda x: default_generator().clone_state(), "copy of an npu generator"),
    "a new generator": (lambda x: torch.Generator("npu"), "making of an npu generator"),
    "a copy to a second device": (lambda x: x.to("npu:1"), "on npu:1 cannot be captured"),
    "work there": (lambda x: torch.ones(2, device="npu:1"), "on npu:1 cannot be captured"),
    "DataParallel": (lambda x: nn.DataParallel(nn.ReLU(), [0, 1])(x), "npu:1 cannot be captured"),
    "another thread": (on_another_thread, "'self' has no values until a replay"),
    "a move of a used tensor": (lambda x: x.add_(1).resize_(64, 64), "already used it"),
    "out= of other sizes": (transposed_into(lambda x: x.new_empty(3, 3)), r"sizes \[6, 4\]"),
    "out= of another dtype": (transposed_into(lambda x: x.t().int()), "must be Float"),
    "an expanded out=": (transposed_into(lambda x: x.new_empty(4).expand(6, 4)), "single memory"),
    "a faulty cache update": (
        lambda x: torch_npu.scatter_update_(x, x.new_zeros(3).int(), x + 1, 1),
        "must have an entry",
    ),
}


@pytest.mark.parametrize(("work", "message"), REFUSED.values(), ids=REFUSED)
def test_what_no_replay_could_repeat_is_refused(work, message):
    x, state = torch.ones(4, 6, device="npu"), torch.npu.get_rng_state()
    with pytest.raises(RuntimeError, match=message):
        captured(lambda: work(x))
    assert_close(x.cpu(), torch.ones(4, 6))
    assert torch.equal(torch.npu.get_rng_state(), state)
    assert_device_works()


def test_a_stream_of_a_second_device_can_join_a_capture():
    a, b, side = torch.ones(2, device="npu:0"), torch.ones(2, device="npu:1"), torch.npu.Stream(1)

    def work():
        main = torch.npu.current_stream()
        side.wait_stream(main)
        with torch.npu.stream(side):
            there = a.to("npu:1") + b
        main.wait_stream(side)
        return there.to("npu:0")

    graph, y = captured(work)
    a.fill_(5), b.fill_(2)
    graph.replay()
    assert y.tolist() == [7, 7]


def test_a_copy_to_a_second_device_waits_for_held_work():
    x, event = torch.ones(2, device="npu:0"), torch.npu.ExternalEvent()
    event.wait(torch.npu.current_stream())
    there = x.add_(1).to("npu:1") * 10
    x.zero_()
    event.record(torch.npu.Stream())
    assert (there.tolist(), x.tolist()) == ([20, 20], [0, 0])


def test_a_tensor_that_grows_keeps_its_elements():
    x, older = torch.ones(4, device="npu"), torch.ones(4, device="npu")
    graph, y = captured(lambda: (x * 2).resize_(4096)[:4] + older.resize_(4096)[:4].add_(1))
    assert older[:4].tolist() == [1] * 4
    x.fill_(5)
    graph.replay()
    graph.replay()
    assert y.tolist() == [13] * 4

    event = torch.npu.ExternalEvent()
    event.wait(torch.npu.current_stream())
    x.add_(1).resize_(4096)
    event.record(torch.npu.Stream())
    assert x[:4].tolist() == [6] * 4


def test_an_out_that_grows_inside_an_earlier_storage_is_not_written_by_the_capture():
    x, buffer = torch.ones(4, device="npu"), torch.zeros(8, device="npu")
    graph, _ = captured(lambda: torch.neg(x, out=buffer[:0]))
    assert not buffer.any()
    graph.replay()
    assert buffer.tolist() == [-1] * 4 + [0] * 4


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that have been replayed and still live."""
    seen, replay = weakref.WeakSet(), NPUGraph.replay
    monkeypatch.setattr(NPUGraph, "replay", lambda graph: (seen.add(graph), replay(graph)))
    torch.compiler.reset()
    return seen


@pytest.mark.parametrize("trains", [False, True])
def test_compiled_replays_end_with_the_weights_that_they_use(graphs, trains):
    compiled, x = torch.compile(lambda m, x: m(x).sin(), backend="npugraphs"), rand()[None]

    def run(model):
        for _ in range(4):
            with torch.set_grad_enabled(trains):
                out = compiled(model, x)
                assert_close(out, model(x).sin())
            if trains:
                torch.autograd.grad(out.sum(), model.weight)

    kept = nn.Linear(8, 8).npu()
    run(kept)
    for _ in range(3):
        model = nn.Linear(8, 8).npu()
        run(model)
        with_model = len(graphs)
        del model
        assert with_model - len(graphs) == 1 + trains
    del kept
    assert len(graphs) == trains  # the backward of each first, eager step, which copies its inputs


def test_compiled_replays_do_not_pile_up_on_a_storage_that_moves(graphs):
    compiled, model = torch.compile(lambda m, x: m(x), backend="npugraphs"), nn.Linear(8, 8).npu()
    x = rand()[None]
    with torch.no_grad():
        for step in range(5):
            model.weight.untyped_storage().resize_(1024 * (step + 1))
            for _ in range(2):
                assert_close(compiled(model, x), model(x))
            assert len(graphs) == 1
