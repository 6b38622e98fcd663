"""npu tensors and events that torch.multiprocessing sends to another process."""

import pickle
import threading
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch

import torch_npu
from support.ranks import Ranks
from torch_npu.multiprocessing.reductions import rebuild_npu_tensor

kept = []


@pytest.fixture(scope="module")
def other():
    with Ranks(1, join=False) as process:
        yield lambda function, *arguments: process.run(function, *arguments)[0]


def double(rank, size, *tensors):
    for tensor in tensors:
        tensor.data.mul_(2)
    facts = [(type(t), t.device, t.stride(), t.storage_offset(), t.requires_grad) for t in tensors]
    return facts, len({tensor.untyped_storage().data_ptr() for tensor in tensors})


def keep(rank, size, *things):
    kept[:] = things


def read_kept(rank, size):
    return [tensor.tolist() for tensor in kept]


def test_both_processes_use_the_same_memory(other):
    base = torch.arange(12.0).view(3, 4).to("npu:2")
    large, parameter = torch.ones(1 << 21).npu(), torch.nn.Parameter(torch.ones(3).npu())
    neighbour, address = torch.ones(3).npu(), large.data_ptr()
    sent = [base[0], base[1:].t(), large, parameter, torch.empty(0, 2).npu()]
    facts, storages = other(double, *sent)
    assert storages == 4 and large.data_ptr() == address
    assert facts == [
        (type(t), t.device, t.stride(), t.storage_offset(), t.requires_grad) for t in sent
    ]
    assert torch.equal(base.cpu(), 2 * torch.arange(12.0).view(3, 4))
    assert (large == 2).all() and parameter.tolist() == [2] * 3 and neighbour.tolist() == [1] * 3

    other(keep, neighbour)
    neighbour += 4
    assert other(read_kept) == [[5] * 3]
    assert pickle.loads(ForkingPickler.dumps(base)).data_ptr() == base.data_ptr()


def shared_kilobytes():
    return int(Path("/proc/self/status").read_text().split("RssShmem:")[1].split()[0])


def test_memory_is_held_until_the_receiver_lets_go(other):
    other(keep)
    torch.npu.ipc_collect()
    allocated, shared = torch.npu.memory_allocated(), shared_kilobytes()
    other(keep, (sent := torch.zeros(1 << 22).npu())[:2])
    sent += 3
    assert shared_kilobytes() - shared > 16000
    del sent
    torch.npu.ipc_collect()
    torch.zeros(1 << 22).npu()
    assert other(read_kept) == [[3, 3]] and torch.npu.memory_allocated() > allocated
    other(keep)
    torch.npu.ipc_collect()
    assert torch.npu.memory_allocated() == allocated and shared_kilobytes() - shared < 100


def test_no_write_is_lost_while_a_queue_s_thread_shares():
    for _ in range(5):
        counts = torch.zeros(1 << 21).npu()
        feeder = threading.Thread(target=ForkingPickler.dumps, args=[counts])
        writer = threading.Thread(target=lambda counts=counts: [counts.add_(1) for _ in range(20)])
        writer.start()
        feeder.start()
        feeder.join()
        writer.join()
        assert (counts == 20).all()


def event_is_over(rank, size, wait):
    if wait:
        kept[0].wait()
        torch.npu.current_stream().synchronize()
    return kept[0].query()


def test_events(other):
    event = torch.npu.Event(interprocess=True)
    other(keep, event)
    assert other(event_is_over, False)
    torch.npu._sleep(1_000_000_000)
    event.record()
    assert not other(event_is_over, False) and other(event_is_over, True) and event.query()
    twin = torch.npu.Event.from_ipc_handle(0, event.ipc_handle())
    assert twin.query() and twin.device == torch.device("npu:0")
    with pytest.raises(RuntimeError, match="interprocess=True"):
        ForkingPickler.dumps(torch.npu.Event())


def send_on(rank, size, tensor):
    with pytest.raises(RuntimeError, match="came from another process"):
        ForkingPickler.dumps(tensor)


def reduced(rank, size):
    kept.append(torch.ones(2).npu())
    return torch.multiprocessing.reductions.reduce_tensor(kept[-1])


def test_refusals(other):
    x = torch.ones(16, 16).half().npu()
    for thing, text in [
        (x.untyped_storage(), "Cannot pickle NPU storage"),
        (torch_npu.npu_format_cast(x, 29), "without base format"),
        (x.clone().requires_grad_() * 2, "non-leaf"),
    ]:
        with pytest.raises(RuntimeError, match=text):
            ForkingPickler.dumps(thing)
    other(send_on, x)

    with Ranks(1, join=False) as sender:
        ((rebuild, arguments),) = sender.run(reduced)
        assert rebuild is rebuild_npu_tensor and len(arguments) == 15
        assert rebuild(*arguments[:6], 3, *arguments[7:]).device == torch.device("npu:3")
        for position, value in [(7, b"1,2,/etc"), (8, 1 << 60), (9, -1), (12, -1), (1, (1 << 20,))]:
            with pytest.raises(RuntimeError):
                rebuild(*arguments[:position], value, *arguments[position + 1 :])
    with pytest.raises(RuntimeError, match="must still be running"):
        rebuild(*arguments)
