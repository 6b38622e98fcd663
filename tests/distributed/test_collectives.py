"""The calls of the hccl backend against what one process computes from every rank's operand."""

import csv
import functools
import tempfile
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional
from torch.distributed import ReduceOp

import torch_npu
from support.checking import blamed, check_source, marked
from support.ranks import Ranks, scenarios
from torch_npu import profiler
from torch_npu._C._distributed_c10d import ProcessGroupHCCL
from torch_npu.distributed import all_gather_into_tensor_uneven, reduce_scatter_tensor_uneven

REDUCIBLE = [torch.int8, torch.int16, torch.int32, torch.int64]
REDUCIBLE += [torch.float16, torch.bfloat16, torch.float32]
MOVABLE = [torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64, torch.float64]
MOVABLE += [torch.float8_e4m3fn, torch.float8_e5m2, torch.complex64, *REDUCIBLE]
FOLDS = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
}
NZ = 29


def term(rank, *sizes, dtype=torch.float32):
    """Small integers, so that every dtype holds their sums and products exactly."""
    return torch.randint(5, sizes, generator=torch.Generator().manual_seed(rank)).to(dtype)


def total(size, *sizes, dtype=torch.float32, op=ReduceOp.SUM):
    return functools.reduce(FOLDS[op], (term(rank, *sizes, dtype=dtype) for rank in range(size)))


def blank(*sizes, dtype=torch.float32):
    return torch.full(sizes, 7).to(dtype).npu()


def tiled(tensor):
    return torch_npu.npu_format_cast(tensor.npu(), NZ)


def same(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0)


def backend(group=None):
    return (group or dist.group.WORLD)._get_backend(torch.device("npu"))


def reductions(rank, size):
    for dtype in REDUCIBLE:
        for op in FOLDS:
            mine, expected = (
                term(rank, size, 5, dtype=dtype),
                total(size, size, 5, dtype=dtype, op=op),
            )
            x = mine.npu()
            out = blank(5, dtype=dtype)
            dist.reduce_scatter_tensor(out, x.view(-1), op)
            same(out, expected[rank])
            dist.reduce(x, 1, op)
            same(x, expected if rank == 1 else mine)
            dist.all_reduce(x := mine.npu(), op)
            same(x, expected)


def sizes_around_a_header_and_a_piece(rank, size):
    for count in (0, 1, 256, 257, 256 * size, 256 * size + 1, (8 << 20) + 1):
        mine, expected = term(rank, count), total(size, count)
        dist.all_reduce(x := mine.npu(), ReduceOp.AVG)
        same(x, expected / size)
        for root in (0, size - 1):
            dist.reduce(x := mine.npu(), root)
            same(x, expected if rank == root else mine)
            dist.broadcast(x := mine.npu(), root)
            same(x, term(root, count))

    # In place, with a block that travels in the header beside blocks that do not.
    counts = [300] * size
    counts[(1 - rank) % size] = 5
    x = term(rank, sum(counts)).npu()
    dist.all_to_all_single(x, x, counts, counts)
    sent = [
        [5 if peer + to in (1, size + 1) else 300 for to in range(size)] for peer in range(size)
    ]
    same(x, torch.cat([term(n, sum(row)).split(row)[rank] for n, row in enumerate(sent)]))


def every_rank_and_size_gets_the_same_bits(rank, size):
    terms = [torch.randn(999, generator=torch.Generator().manual_seed(n)) for n in range(size)]
    for count in (99, 999):
        dist.all_reduce(x := terms[rank][:count].npu())
        same(x, functools.reduce(torch.add, terms)[:count])


def special_reductions(rank, size):
    dist.all_reduce(x := torch.tensor([rank == 1, False]).npu())
    assert x.tolist() == [True, False]
    dist.all_reduce(x := torch.tensor([200], dtype=torch.uint8).npu())
    assert x.item() == 200 * size % 256
    dist.all_reduce(x := torch.tensor([7 * (rank == 0), -7 * (rank == 0)]).npu(), ReduceOp.AVG)
    assert x.tolist() == [7 // size, -(7 // size)]
    dist.all_reduce(x := torch.tensor([6e4, 1]).half().npu(), ReduceOp.AVG)
    assert x.tolist() == [float("inf"), 1]
    dist.all_reduce(x := torch.tensor([30_000 * (rank < 2)]).short().npu(), ReduceOp.AVG)
    assert x.item() == int((60_000 - 2**16) / size)
    dist.all_reduce(x := term(rank, 4, dtype=torch.complex64).npu())
    same(x, total(size, 4, dtype=torch.complex64))

    scaled = torch_npu.distributed._make_hccl_premul_sum(0.5)
    dist.all_reduce(x := term(rank, 6).npu(), scaled)
    same(x, total(size, 6) / 2)
    for op, divisor in ((scaled, 2), (ReduceOp.AVG, size)):
        dist.reduce_scatter_tensor(out := blank(2), x := term(rank, 2 * size).npu(), op)
        torch.testing.assert_close(out.cpu(), total(size, 2 * size).view(size, 2)[rank] / divisor)
        same(x, term(rank, 2 * size))


def the_gradient_of_a_flat_gather(rank, size):
    x = term(rank, 2, 3).npu().requires_grad_()
    gathered = torch.distributed.nn.functional._all_gather_base(blank(2 * size, 3), x)
    gathered.backward(term(rank, 3, 2 * size).npu().t())
    same(x.grad, total(size, 3, 2 * size).t().chunk(size)[rank])


def a_profile_has_the_operands_and_the_waits(rank, size):
    x, gathered = term(rank, 4).npu(), blank(4 * size)
    with tempfile.TemporaryDirectory() as folder:
        handler = profiler.tensorboard_trace_handler(folder)
        with profiler.profile(on_trace_ready=handler, record_shapes=True):
            dist.all_gather_into_tensor(gathered, x)
            if rank == 0:
                work = dist.irecv(x, 1)
                threading.Timer(0.2, dist.send, [blank(1), 1]).start()
                work.wait()
            elif rank == 1:
                dist.recv(blank(1), 0)
                dist.send(x, 0)
        kernels, (step,) = (
            list(
                csv.DictReader(next(Path(folder).glob(f"*/*/{name}.csv")).read_text().splitlines())
            )
            for name in ("kernel_details", "step_trace_time")
        )
    columns = "Name", "Input Shapes", "Output Shapes"
    rows = [[row[column].strip('"') for column in columns] for row in kernels]
    assert rows[0] == ["hcom_all_gather", "4", str(4 * size)]
    if rank == 0:
        assert ["hcom_wait", "", "4"] in rows
        assert float(step["Bubble"]) > 1000
        same(x, term(1, 4))


def every_dtype_moves(rank, size):
    for dtype in MOVABLE:
        mine = term(rank, 3, 4, dtype=dtype)
        dist.broadcast(x := mine.npu(), 1)
        same(x, term(1, 3, 4, dtype=dtype))
        dist.all_gather_into_tensor(out := blank(size, 3, 4, dtype=dtype), mine.npu())
        for peer in range(size):
            same(out.cpu()[peer], term(peer, 3, 4, dtype=dtype))


def uneven_blocks(rank, size):
    rows = list(range(size))  # the first block is empty
    parts = [term(peer, peer, 3) for peer in rows]
    dist.all_gather(outs := [blank(peer, 3) for peer in rows], parts[rank].npu())
    same(torch.cat(outs), torch.cat(parts))
    all_gather_into_tensor_uneven(out := blank(sum(rows), 3), parts[rank].npu(), rows)
    same(out, torch.cat(parts))

    whole, expected = term(rank, sum(rows), 3).npu(), total(size, sum(rows), 3).split(rows)[rank]
    dist.reduce_scatter(out := blank(rank, 3), list(whole.split(rows)))
    same(out, expected)
    reduce_scatter_tensor_uneven(out := blank(rank, 3), whole, rows, async_op=True).wait()
    same(out, expected)

    outs = [blank(peer, 3) for peer in rows] if rank == 1 else None
    dist.gather(parts[rank].npu(), outs, dst=1)
    if outs:
        same(torch.cat(outs), torch.cat(parts))


def all_to_all_and_scatter(rank, size):
    def parcel(source, target):
        return term(10 * source + target, source + 2 * target, 2)

    sent = [parcel(rank, peer) for peer in range(size)]
    due = [parcel(peer, rank) for peer in range(size)]
    dist.all_to_all(outs := [blank(*part.shape) for part in due], [part.npu() for part in sent])
    same(torch.cat(outs), torch.cat(due))
    out = blank(*torch.cat(due).shape)
    dist.all_to_all_single(out, torch.cat(sent).npu(), [*map(len, due)], [*map(len, sent)])
    same(out, torch.cat(due))

    dist.all_to_all_single(x := term(rank, size, 999).npu(), x)
    same(x, torch.stack([term(peer, size, 999)[rank] for peer in range(size)]))
    columns = list(term(0, 4, size).npu().unbind(1)) if rank == 0 else None
    dist.scatter(out := blank(4), columns)
    same(out, term(0, 4, size)[:, rank])


def operands_that_alias(rank, size):
    for slot in (rank, 0):
        whole = blank(size, 5)
        dist.all_gather_into_tensor(whole, whole[slot].copy_(term(rank, 5)))
        same(whole, torch.stack([term(peer, 5) for peer in range(size)]))
        whole = term(rank, size, 5).npu()
        dist.reduce_scatter_tensor(whole[slot], whole)
        same(whole[slot], total(size, size, 5)[rank])
    whole = term(rank, 3, 4).npu()
    dist.all_reduce(whole[1])
    same(whole, torch.stack([term(rank, 3, 4)[0], total(size, 3, 4)[1], term(rank, 3, 4)[2]]))


def layouts(rank, size):
    mine = term(rank, 20, 40).half()
    dist.all_reduce(x := tiled(mine))
    same(x, total(size, 20, 40).half())
    dist.broadcast(y := tiled(mine), 0)
    same(y, term(0, 20, 40).half())
    outs = [tiled(mine) if peer else blank(40, 20).half().t() for peer in range(size)]
    dist.all_gather(outs, tiled(mine))
    for peer, out in enumerate(outs):
        same(out, term(peer, 20, 40).half())
    assert [torch_npu.get_npu_format(each) for each in (x, y, outs[1])] == [NZ] * 3

    dist.all_reduce((x := tiled(mine))[:3])
    same(x, torch.cat([total(size, 20, 40).half()[:3], mine[3:]]))
    dist.all_reduce(x := term(rank, 2, 3, 4, 5).npu().permute(0, 3, 1, 2))
    same(x, total(size, 2, 3, 4, 5).permute(0, 3, 1, 2))


def coalesced_and_functional(rank, size):
    xs = [term(rank, 3).npu(), term(rank, 2, 4).npu().t()]
    with dist._coalescing_manager(device=torch.device("npu"), async_ops=True) as batch:
        for x in xs:
            dist.all_reduce(x)
    batch.wait()
    same(xs[0], total(size, 3))
    same(xs[1], total(size, 2, 4).t())

    group, x = dist.group.WORLD, term(rank, size, 2).npu()
    everyone = torch.cat([term(peer, size, 2) for peer in range(size)])
    same(functional.all_reduce(x, "sum", group) + 0, total(size, size, 2))
    gathered = functional.all_gather_into_tensor_coalesced([x, x.int()], group)
    same(gathered[0] + 0, everyone)
    same(gathered[1] + 0, everyone.int())
    for part in functional.reduce_scatter_tensor_coalesced([x, x], "sum", [0, 0], group):
        same(part + 0, total(size, size, 2)[rank : rank + 1])
    same(functional.all_to_all_single(x, None, None, group) + 0, everyone[rank::size])


def flat_gather(rank, size):
    gathered = blank(size, 3) if rank == 1 else None
    dist.gather_single(term(rank, 3).npu(), gathered, dst=1)
    if rank == 1:
        same(gathered, torch.stack([term(peer, 3) for peer in range(size)]))


if not hasattr(dist, "gather_single"):  # before PyTorch 2.14
    del flat_gather


def objects(rank, size):
    dist.all_gather_object(everyone := [None] * size, {"rank": "x" * rank})
    assert everyone == [{"rank": "x" * peer} for peer in range(size)]
    dist.broadcast_object_list(shared := [rank], src=1)
    dist.scatter_object_list(mine := [None], list(range(size)) if rank == 0 else None)
    dist.gather_object(rank, gathered := [None] * size if rank == 0 else None)
    assert (shared, mine, gathered) == ([1], [rank], None if rank else list(range(size)))
    with pytest.raises(TypeError, match="group_dst"):
        dist.gather_object(rank, group_dst=0)


def work_and_futures(rank, size):
    before = dist.group.WORLD._get_sequence_number_for_group()
    x = term(rank, 4).npu()
    torch.npu._sleep(1_000_000_000)
    work = dist.all_reduce(x, async_op=True)
    assert not work.is_completed() and work.wait()
    assert work.result()[0] is x and work.get_future().done()
    same(work.get_future().then(lambda done: done.value()[0] * 2).wait(), total(size, 4) * 2)
    dist.barrier()
    assert work.is_completed()
    assert dist.group.WORLD._get_sequence_number_for_group() == before + 2


def transfers(rank, size):
    after, before = (rank + 1) % size, (rank - 1) % size
    # A new group, so that these are the first calls: they must not wait for the peer either.
    group = dist.new_group()
    sends = [dist.isend(term(rank, n).npu(), after, group, tag=n) for n in (3, 0, 300_000)]
    for n in (3, 0, 300_000):
        dist.recv(x := blank(n), before, group)
        same(x, term(before, n))
    assert all(work.wait() for work in sends)

    mine, into, own = term(rank, 20, 40).half(), tiled(torch.zeros(20, 40).half()), blank(2)
    (work,) = dist.batch_isend_irecv(
        [
            dist.P2POp(dist.irecv, into, before),
            dist.P2POp(dist.isend, tiled(mine), after),
            dist.P2POp(dist.isend, term(rank, 2).npu(), rank),
            dist.P2POp(dist.irecv, own, rank),
        ]
    )
    work.wait()
    same(into, term(before, 20, 40).half())
    same(own, term(rank, 2))
    assert torch_npu.get_npu_format(into) == NZ
    dist.destroy_process_group(group)


def transfers_without_wait(rank, size):
    after, before = (rank + 1) % size, (rank - 1) % size
    polled, promised, synchronized = blank(4), blank(4), blank(4)
    work = dist.irecv(polled, before)
    future = dist.irecv(promised, before).get_future()
    dist.irecv(synchronized, before)
    assert not work.is_completed() and not future.done()
    dist.barrier()
    for step in range(3):
        time.sleep(0.02)
        dist.isend(term(rank + step, 4).npu(), after)
    while not work.is_completed():
        time.sleep(0.001)
    same(polled, term(before, 4))
    same(future.wait()[0], term(before + 1, 4))
    torch.npu.synchronize()
    same(synchronized, term(before + 2, 4))


def groups_and_options(rank, size):
    options = ProcessGroupHCCL.Options()
    options.hccl_config = {"hccl_buffer_size": 10, "group_name": "tp", "unknown": 1.5}
    pair = dist.new_group([0, size - 1], pg_options=options)
    if rank in (0, size - 1):
        assert backend(pair).options.global_ranks_in_group == [0, size - 1]
        assert backend(pair).get_hccl_comm_name(rank, init_comm=False) == ""
        assert backend(pair).get_hccl_comm_name(rank) == "tp"
        dist.broadcast(x := term(rank, 4).npu(), size - 1, pair)
        same(x, term(size - 1, 4))
    assert backend().name() == dist.get_default_backend_for_device("npu") == "hccl"
    assert backend().get_hccl_comm_name(rank) == "group_name_0"
    assert backend()._get_stream_id() == backend().get_coll_stream_id(torch.device("npu")) != 0

    mixed = dist.new_group(backend="cpu:gloo,npu:hccl", timeout=timedelta(seconds=60))
    for x in (term(rank, 4), term(rank, 4).npu()):
        dist.all_reduce(x, group=mixed)
        same(x, total(size, 4))
        assert dist.reinit_process_group(mixed) is mixed

    options.hccl_config = {"hccl_buffer_size": "10"}
    with pytest.raises(RuntimeError, match="Value type of hccl_buffer_size should be int"):
        dist.barrier(dist.new_group(pg_options=options))
    small = dist.new_group(backend="lccl")
    dist.all_reduce(x := term(rank, 4).npu(), group=small)
    same(x, total(size, 4))
    with pytest.raises(RuntimeError, match="LCCL does not support reduce"):
        dist.reduce(x, 0, group=small)


def refusals(rank, size):
    matrix, nz = term(rank, 4, 6).npu(), tiled(term(rank, 16 * size, 20).half())
    doubles, flags = blank(size, dtype=torch.float64), blank(size, dtype=torch.bool)
    one, row = blank(1), blank(size)
    for text, call in {
        "allreduce: Unsupported data type at::kDouble": lambda: dist.all_reduce(doubles),
        "reduce: Unsupported data type at::kUInt16": lambda: dist.reduce(
            blank(1, dtype=torch.uint16), 0
        ),
        "at::kByte/at::kBool": lambda: dist.reduce_scatter_tensor(flags[:1], flags),
        "Unsupported data type for HCCL": lambda: dist.all_reduce(
            blank(1, dtype=torch.float8_e4m3fnuz)
        ),
        "Cannot use ReduceOp.BXOR with HCCL": lambda: dist.all_reduce(row.int(), ReduceOp.BXOR),
        "must be contiguous": lambda: dist.all_reduce(matrix[:, ::2]),
        r"must be contiguous.*in recv": lambda: dist.batch_isend_irecv(
            [dist.P2POp(dist.isend, one, 0), dist.P2POp(dist.irecv, matrix.t(), 0)]
        ),
        "non-overlapping and dense": lambda: dist.all_gather([matrix[:, 0]] * size, blank(4)),
        "storage_offset must be 0": lambda: dist.all_reduce(nz[1:]),
        "collective-tiled-operand": lambda: dist.all_gather_into_tensor(nz, blank(16, 20).half()),
        "must be NPU and dense": lambda: backend().allreduce([torch.ones(1)]),
        "No backend type associated with device type cpu": lambda: dist.all_reduce(torch.ones(1)),
        "world_size times input": lambda: dist.all_gather_into_tensor(one, one),
        "same type as input": lambda: dist.all_gather_into_tensor(row.int(), one),
        "output size times world size": lambda: dist.reduce_scatter_tensor(one, one),
        "does not divide equally": lambda: dist.all_to_all_single(blank(5), blank(5)),
        "not equal in size or data type": lambda: dist.all_to_all_single(row, blank(2 * size)),
        "splits not equal to group size": lambda: all_gather_into_tensor_uneven(row, one, [size]),
        "doesn't match total dim 0": lambda: reduce_scatter_tensor_uneven(one, row, [2] * size),
        "_uneven: .* of type npu, got one on cpu": lambda: all_gather_into_tensor_uneven(
            row, one.cpu()
        ),
        "limited to those of type npu": lambda: reduce_scatter_tensor_uneven(one.cpu(), row),
        "does not support recv": lambda: dist.recv(one),
    }.items():
        with pytest.raises(RuntimeError, match=text):
            call()
            pytest.fail(f"not refused: {text}")
    with pytest.raises(ValueError, match="ProcessGroupHCCL::scatter: "):
        dist.scatter(one, [one] if rank == 0 else None, rank and size)
    external = torch.npu.stream(torch.npu.ExternalStream(0x1234))
    with external, pytest.raises(RuntimeError, match="collective-external-stream"):
        dist.all_reduce(matrix)
    dist.all_reduce(matrix)
    same(matrix, total(size, 4, 6))


def disagreements(rank, size):
    odd = rank == size - 1
    x, half = blank(4), term(rank, 16, 32).half()
    for call, usual, unusual in [
        (lambda: dist.broadcast(x, 0) if odd else dist.all_reduce(x), "all_reduce", "broadcast"),
        (lambda: dist.barrier() if odd else dist.all_reduce(x), "all_reduce", "barrier"),
        (lambda: dist.all_reduce(x.int() if odd else x), "float32", "int32"),
        (lambda: dist.all_reduce(x[:3] if odd else x), r"\[4\]", r"\[3\]"),
        (lambda: dist.all_reduce(x, ReduceOp.MAX if odd else ReduceOp.SUM), "SUM", "MAX"),
        (lambda: dist.broadcast(x, int(odd)), "root 0", "root 1"),
        (lambda: dist.all_reduce(tiled(half) if odd else half.npu()), "32] with", "FRACTAL_NZ"),
        (
            lambda: dist.all_gather([x] * size, x[:3] if odd else x),
            r"of float32 \[4",
            r"of \w+ \[3",
        ),
    ]:
        with pytest.raises(dist.DistBackendError, match="ranks disagree") as raised:
            call()
        raised.match(rf"ranks? 0[, 1]*: [^\n]*{usual}")
        raised.match(rf"rank {size - 1}: [^\n]*{unusual}")

    # Only the last two ranks are at odds, and all are told.
    rows = [1] * (size - 2) + [1 + odd, 1]
    with pytest.raises(dist.DistBackendError, match=r"blocks of \[(1, )?2, 1\]"):
        dist.all_to_all_single(blank(size), blank(sum(rows)), [1] * size, rows)
    if rank < 2:
        with pytest.raises(dist.DistBackendError, match=r"rank 0: send .*\n.*rank 1: recv .*\[3\]"):
            dist.recv(x[:3], 0) if rank else dist.send(x, 1)
    dist.all_reduce(x)
    same(x, torch.full((4,), 7.0 * size))


def refusal_on_one_rank(rank, size):
    doubles = blank(1, dtype=torch.float64)
    with pytest.raises(RuntimeError, match="at::kDouble") as raised:
        dist.all_reduce(doubles if rank == 1 else blank(1))
    assert rank == 1 or "rank 1: all_reduce of float64" in str(raised.value)
    if rank == 0:  # the others never make this call
        with pytest.raises(RuntimeError, match="at::kDouble"):
            dist.reduce(doubles, 0)
    dist.all_reduce(x := term(rank, 4).npu())
    same(x, total(size, 4))


def a_reduction_that_is_refused_on_one_rank(rank, size):
    op = dist._make_nccl_premul_sum(torch.ones(1)) if rank == 0 else ReduceOp.SUM
    with pytest.raises((TypeError, RuntimeError), match="must be a Python number"):
        dist.all_reduce(blank(1), op)
    dist.all_reduce(x := term(rank, 4).npu())
    same(x, total(size, 4))


def an_operand_is_resized_in_flight(rank, size):
    sent, received = torch.full((1000,), 7.0).npu(), torch.zeros(1000).npu()
    if rank == 0:
        works = [dist.isend(sent, 1), dist.irecv(received, 1)]
        sent.untyped_storage().resize_(0)
        received.resize_(1 << 20)
        torch.npu.empty_cache()
    bystanders = [torch.zeros(1000, device="npu") for _ in range(40)]
    dist.barrier()
    if rank == 0:
        assert all(work.wait() for work in works)
    elif rank == 1:
        dist.recv(received, 0)
        dist.send(sent, 0)
        same(received, sent.cpu())
    assert not torch.stack(bystanders).any()


def a_finished_transfer_lets_its_operand_go(rank, size):
    if rank < 2:
        torch.npu.synchronize()
        before = torch.npu.memory_allocated()
        (dist.recv if rank else dist.send)(torch.ones(1 << 20, device="npu"), 1 - rank)
        assert torch.npu.memory_allocated() <= before


def callbacks_receive_and_destroy(rank, size):
    group = dist.new_group()
    first, second = term(rank, 4).npu(), term(rank, 5).npu()

    def go_on(_):
        dist.recv(second, 1, group)
        dist.destroy_process_group(group)

    if rank == 0:
        future = dist.irecv(first, 1, group).get_future().then(go_on)
    dist.barrier()
    if rank == 0:
        future.wait()
        same(second, term(1, 5))
    elif rank == 1:
        dist.send(first, 0, group)
        dist.send(second, 0, group)
    dist.barrier()


def a_timeout_of_centuries(rank, size):
    group = dist.new_group()
    backend(group)._set_default_timeout(timedelta(days=200_000))
    time.sleep(0.1 * rank)
    dist.all_reduce(x := term(rank, 4).npu(), group=group)
    same(x, total(size, 4))


def two_ranks_on_one_device(rank, size):
    x = torch.ones(1, device=f"npu:{max(rank - 1, 0)}")
    with pytest.raises(RuntimeError, match=r"(?s)hcclCommInit.*ranks 0, 1 on device 0.*ERR02200"):
        dist.all_reduce(x)
    assert x.item() == 1


def a_graph_replays_them(rank, size):
    after, before = (rank + 1) % size, (rank - 1) % size
    x, passed, graph = blank(4), blank(4), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        for work in [dist.isend(x, after), dist.irecv(passed, before)]:
            work.wait()
        dist.all_reduce(summed := x * 2)
        result = summed + passed
    for scale in (1, 3):
        x.copy_(term(rank, 4) * scale)
        graph.replay()
        same(result, (2 * total(size, 4) + term(before, 4)) * scale)


def the_checker_sees_a_missing_wait(rank, size):
    source = """
        import torch.distributed as dist

        early, late = torch.ones(2, 4, device="npu")
        works = [dist.all_reduce(x, async_op=True) for x in (early, late)]
        early.sum()  # collective-not-awaited
        works[1].wait()
        late.sum()
        dist.all_reduce(late.cpu().double().npu())  # reduction-64-bits
    """
    assert blamed(check_source(source).errors) == marked(source)


@pytest.fixture(scope="module", params=[2, 3])
def ranks(request):
    with Ranks(request.param) as started:
        yield started


@scenarios(globals())
def test_on_each_rank(ranks, scenario):
    ranks.run(scenario)


def lifted(rank, size, bitwise):
    for dtype in (torch.float64, torch.uint64):
        dist.all_reduce(x := term(rank, 4, dtype=dtype).npu())
        same(x, total(size, 4).to(dtype))
    dist.all_reduce(x := torch.tensor([2**63 * rank + 1], dtype=torch.uint64).npu(), ReduceOp.MAX)
    assert x.cpu().item() == 2**63 + 1
    if bitwise:
        dist.all_reduce(x := torch.tensor([3 << rank]).npu(), ReduceOp.BXOR)
        assert x.item() == 5
        expected = term(rank, 4, 6)
        expected[:, ::2] = total(size, 4, 6)[:, ::2]
        dist.all_reduce((x := term(rank, 4, 6).npu())[:, ::2])
        same(x, expected)


@pytest.mark.parametrize("setting", [{"SOFTNPU_RULES": "off"}, {"SOFTNPU_CHIP": "Ascend950"}])
def test_where_the_rules_are_lifted(setting):
    with Ranks(2, **setting) as ranks:
        ranks.run(lifted, "SOFTNPU_RULES" in setting)
