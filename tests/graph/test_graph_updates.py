"""What serving needs of graphs: external events, task groups and their updates."""

import json
import runpy
import threading
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import torch_npu
from softnpu import _native
from torch_npu.npu import ExternalEvent, NPUGraph, NpuGraphOpHandler, _graph_handlers, _task_groups


@pytest.fixture
def other():
    """A stream that is not the one that captures."""
    return torch.npu.Stream(priority=-1)


def test_a_wait_holds_its_stream_and_those_behind_it(other):
    x = torch.zeros(4, device="npu")
    held, follower, event = torch.npu.Stream(), torch.npu.Stream(), ExternalEvent()
    with torch.npu.stream(held):
        event.wait()
        y = (x + 1).cumsum(0)
        x.mul_(2)
        done = held.record_event()
    follower.wait_event(done)
    with torch.npu.stream(follower):
        z = y * 10
    assert not any(each.query() for each in (held, follower, done))
    assert x.fill_(4).tolist() == [4] * 4

    event.record(other)
    assert all(each.query() for each in (held, follower, done))
    assert (x.tolist(), z.tolist()) == ([8] * 4, [50, 100, 150, 200])


def test_a_record_lets_one_wait_pass_unless_it_is_reset(other):
    event, stream = ExternalEvent(), torch.npu.Stream()
    event.record(other)
    event.wait(stream)
    assert stream.query()
    event.wait(stream)
    assert not stream.query()
    event.record(other)
    event.record(other)
    event.reset(other)
    event.wait(stream)
    assert not stream.query()
    event.record(other)
    torch.npu.synchronize()


def test_the_host_waits_for_another_thread_to_record(other):
    x, event = torch.ones(1, device="npu"), ExternalEvent()
    event.wait()
    x.add_(1)
    threading.Timer(0.05, event.record, [other]).start()
    torch.npu.current_stream().synchronize()
    assert x.item() == 2


def test_a_wait_that_would_never_end_raises():
    x = torch.ones(1, device="npu")
    _native.set_host_patience(20)
    try:
        ExternalEvent().wait()
        with pytest.raises(RuntimeError, match="held by ExternalEvent"):
            x.item()
    finally:
        _native.set_host_patience(30_000)
    assert x.item() == 1


def test_a_graph_may_record_in_a_later_branch_than_it_waits(other):
    x, event, graph = torch.ones(1, device="npu"), ExternalEvent(), NPUGraph()
    with torch.npu.graph(graph):
        main = torch.npu.current_stream()
        other.wait_stream(main)
        event.wait(main)
        x.mul_(10)
        with torch.npu.stream(other):
            x.add_(1)
            event.record()
        main.wait_stream(other)
    graph.replay()
    graph.replay()
    assert x.item() == 210


def capture_shift(x, out):
    """A graph that gives 2 * (x + shift), where an update chooses the shift."""
    graph, event = NPUGraph(), ExternalEvent()
    with torch.npu.graph(graph):
        stream = torch.npu.current_stream()
        event.wait(stream)
        event.reset(stream)
        torch.npu.graph_task_group_begin(stream)
        torch.add(x, x.sign(), alpha=0, out=out)
        handle = torch.npu.graph_task_group_end(stream)
        y = out * 2
    return graph, event, handle, y, stream


@pytest.mark.parametrize("replay_first", [True, False])
def test_an_update_replaces_the_arguments_of_a_task_group(other, replay_first):
    x, out = torch.ones(3, device="npu"), torch.zeros(3, device="npu")
    graph, event, handle, y, _ = capture_shift(x, out)
    for shift in (5, 7):
        before = out.clone()
        if replay_first:
            graph.replay()
            after_replay = y + 1
        with torch.npu.stream(other):
            torch.npu.graph_task_update_begin(other, handle)
            torch.add(x, x.sign(), alpha=shift, out=out)
            torch.npu.graph_task_update_end(other)
            assert torch.equal(out, before), "an update runs nothing"
            event.record(other)
        if not replay_first:
            graph.replay()
            after_replay = y + 1
        assert after_replay.tolist() == [2 * (1 + shift) + 1] * 3


def test_an_update_that_does_not_match_changes_nothing(other):
    x, out = torch.ones(3, device="npu"), torch.zeros(3, device="npu")
    graph, event, handle, y, capture_stream = capture_shift(x, out)
    with pytest.raises(RuntimeError, match="needs another stream"):
        torch.npu.graph_task_update_begin(capture_stream, handle)
    with pytest.raises(TypeError, match="graph_task_group_end"):
        torch.npu.graph_task_update_begin(other, None)
    with pytest.raises(RuntimeError, match="not being captured"):
        torch.npu.graph_task_group_begin(other)
    with pytest.raises(RuntimeError, match="no update is open"):
        torch.npu.graph_task_update_end(other)
    with torch.npu.stream(other):
        torch.npu.graph_task_update_begin(other, handle)
        x.sign()
        with pytest.raises(RuntimeError, match=r"aten::mul.* where the task group has aten::add"):
            torch.mul(x, x, out=out)
        with pytest.raises(RuntimeError, match="group is unchanged"):
            torch.npu.graph_task_update_end(other)
    event.record(other)
    graph.replay()
    assert y.tolist() == [2] * 3


@pytest.fixture
def register(monkeypatch):
    """register_npu_graph_handler, for one test."""
    handlers = dict(_graph_handlers.handlers)
    for module in (_graph_handlers, _task_groups):
        monkeypatch.setattr(module, "handlers", handlers)
    return torch.npu.register_npu_graph_handler


def test_each_call_has_its_own_overrides_and_keeps_them(register):
    @register("roll.default")
    class Roll(NpuGraphOpHandler):
        @classmethod
        def get_update_specs(cls, op_name):
            return [(1, "shifts"), (2, "dims")]

    x, graph = torch.arange(6.0).view(2, 3).npu(), NPUGraph()
    with torch.inference_mode(), torch.npu.graph(graph, auto_dispatch_capture=True):
        y = (x.roll(0) * 2).roll(0) + 1

    def expected(first, second, dims=()):
        return ((x.cpu().roll(first, dims) * 2).roll(second) + 1).tolist()

    graph.replay()
    kept = y.clone()
    graph.replay()
    graph.update([{"shifts": [1]}])
    graph.update([{"dims": [1]}, {"shifts": [3]}])
    assert (kept.tolist(), y.tolist()) == (expected(1, 1), expected(1, 3, 1))

    graph.replay()
    for inputs, error, message in (
        ([{}] * 3, RuntimeError, "each of the 2 captured calls, but got 3"),
        ({"shifts": [1]}, TypeError, "list of dicts"),
        ([{"shifts": "far"}], RuntimeError, "shifts"),
    ):
        with pytest.raises(error, match=message):
            graph.update(inputs)
    graph.update([{}])
    assert y.tolist() == expected(1, 3, 1)


def test_a_handler_may_swap_the_overload_and_translate_the_update(register):
    @register(["add.Tensor"])
    class Add(NpuGraphOpHandler):
        @classmethod
        def prepare_capture(cls, func, args, kwargs):
            return torch.ops.aten.add.out, args, {**kwargs, "out": torch.empty_like(args[0])}

        @classmethod
        def postprocess_result(cls, result, kwargs):
            return kwargs["out"][:2]

        @classmethod
        def record_wrap_kwarg(cls, key, value, tensor_param_names):
            return value if key in tensor_param_names else value * 10

        @classmethod
        def update_args(cls, dispatch_record, update_input):
            assert dispatch_record.op_cache_entry.__name__ == "add.Tensor"
            dispatch_record.args[1] = rows[update_input["row"]]

    rows, graph = torch.arange(9.0).view(3, 3).npu(), NPUGraph()
    with torch.npu.graph(graph, auto_dispatch_capture=True):
        y = torch.add(rows[0], rows[0], alpha=2).neg()
    graph.update([{"row": 2}])
    graph.replay()
    assert y.tolist() == [-120, -141]
    graph.update([{"row": 1, "alpha": 3}])
    graph.replay()
    assert y.tolist() == [-9, -13]


def test_what_cannot_be_a_handler(register):
    class Stateful(NpuGraphOpHandler):
        def update_args(self, dispatch_record, update_input):
            pass

    for names, handler, message in (
        (torch.ops.aten.add, NpuGraphOpHandler, "op_names must be a str"),
        ("add.Tensor", dict, "subclass of NpuGraphOpHandler"),
        ("add.Tensor", Stateful, "Stateful.update_args must be a classmethod"),
    ):
        with pytest.raises(TypeError, match=message):
            register(names)(handler)


def test_a_llama_decodes_through_a_graph_and_gives_the_eager_tokens():
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "graph_decode.py")
    llama, prompt = example["tiny_llama"](), [5, 17, 101]
    decoder = example["Decoder"](llama)
    with torch.no_grad():
        tokens = decoder.decode(decoder.graphed_step(), prompt, 12)
    expected = llama.generate(torch.tensor([prompt]).npu(), max_new_tokens=12, do_sample=False)
    assert tokens == expected[0].tolist()
    assert len(set(tokens)) > 8


def test_updates_of_paged_attention_by_hand_and_of_an_out_overload(other):
    query = torch.randn(2, 2, 16, device="npu").half()
    keys, values = torch.randn(2, 4, 16, 2, 16, device="npu").half()
    table = torch.tensor([[0, 1], [3, 2]], dtype=torch.int32).npu()

    def paged(lengths, out):
        lengths = torch.tensor(lengths, dtype=torch.int32)
        torch_npu._npu_paged_attention(query, keys, values, 2, 2, 0.25, table, lengths, out)
        return out

    def fused(lengths, out):
        torch_npu.npu_fused_infer_attention_score.out(
            query.view(2, 1, 32),
            *(cache.flatten(2) for cache in (keys, values)),
            **{"block_table": table, "block_size": 16, "num_heads": 2, "scale": 0.25},
            actual_seq_lengths_kv=lengths,
            out=[out.view(2, 1, 32), out.new_empty(1)],
        )
        return out

    for attend, name in ((paged, "context_lens"), (fused, "actual_seq_lengths_kv")):
        by_hand, automatic, out = NPUGraph(), NPUGraph(), torch.empty_like(query)
        with torch.npu.graph(by_hand):
            torch.npu.graph_task_group_begin(torch.npu.current_stream())
            attend([1, 1], out)
            handle = torch.npu.graph_task_group_end(torch.npu.current_stream())
        with torch.npu.stream(other):
            torch.npu.graph_task_update_begin(other, handle)
            attend([20, 3], out)
            torch.npu.graph_task_update_end(other)
        by_hand.replay()
        assert_close(out, paged([20, 3], torch.empty_like(query)))

        with torch.npu.graph(automatic, auto_dispatch_capture=True):
            attend([1, 1], out)
        with pytest.raises(RuntimeError, match="no captured call has an argument 'lengths'"):
            automatic.update([{"lengths": [7, 32]}])
        automatic.update([{name: torch.tensor([7, 32]).int() if attend is paged else [7, 32]}])
        automatic.replay()
        assert_close(out, paged([7, 32], torch.empty_like(query)))


def test_a_dump_shows_events_and_the_latest_task_of_a_group(other, tmp_path):
    x, out = torch.ones(2, device="npu"), torch.empty(2, device="npu")
    graph, event = NPUGraph(), ExternalEvent()
    with torch.npu.graph(graph):
        event.reset()
        torch.npu.graph_task_group_begin(torch.npu.current_stream())
        torch.add(x, x, alpha=2, out=out)
        handle = torch.npu.graph_task_group_end(torch.npu.current_stream())
    with torch.npu.stream(other):
        torch.npu.graph_task_update_begin(other, handle)
        torch.add(x, x, alpha=0.123456789, out=out)
        torch.npu.graph_task_update_end(other)
    graph.debug_dump(tmp_path / "graph.json")
    reset, task = json.loads((tmp_path / "graph.json").read_text())
    assert reset["kind"] == "reset external event" and reset["event"] > 0
    assert (task["operator"], task["arguments"][2]) == ("aten::add.out", 0.123456789)
