"""Indexed writes to the first page of a tensor whose other pages are protected.

An access that strays ends the process with SIGSEGV, after it has printed the name of the call.
"""

import contextlib
import ctypes
import mmap

import torch

import torch_npu

libc = ctypes.CDLL(None, use_errno=True)
torch.npu.config.allow_internal_format = True
SIZES = 256, 4, 16, 16  # every format keeps the first index outermost


@contextlib.contextmanager
def guarded(tensor, allowed, first=1):
    """Only `allowed` may be done to the whole pages from item `first` on."""
    start = tensor.data_ptr() + first * tensor.untyped_storage().nbytes() // len(tensor)
    end = tensor.data_ptr() + tensor.untyped_storage().nbytes()
    start += -start % mmap.PAGESIZE
    pages = ctypes.c_void_p(start), ctypes.c_size_t(end - end % mmap.PAGESIZE - start)
    assert libc.mprotect(*pages, allowed) == 0
    try:
        yield
    finally:
        assert libc.mprotect(*pages, mmap.PROT_READ | mmap.PROT_WRITE) == 0


def writes(count):
    """Calls that name `count` places, all in item 0."""
    zeros = torch.zeros(count, dtype=torch.long, device="npu")
    items = torch.ones(count, *SIZES[1:], device="npu").half()
    column = zeros.view(-1, 1, 1, 1)
    ones = items[:, 0, 0, 0]
    mask = (torch.arange(SIZES[0], device="npu") == 0).view(-1, 1, 1, 1)
    tokens = items[:, 0].contiguous()
    return {
        "index_add_": lambda t: t.index_add_(0, zeros, items),
        "index_copy_": lambda t: t.index_copy_(0, zeros, items),
        "index_fill_": lambda t: t.index_fill_(0, zeros, 1),
        "index_reduce_": lambda t: t.index_reduce_(0, zeros, items, "mean"),
        "index_put_": lambda t: t.index_put_((zeros,), items),
        "index_put_, adding": lambda t: t.index_put_((zeros, zeros), items[:, 0], accumulate=True),
        "put_": lambda t: t.put_(zeros, ones, accumulate=True),
        "scatter_": lambda t: t.scatter_(0, column, 1),
        "scatter_ of a tensor": lambda t: t.scatter_(0, column, items),
        "scatter_add_": lambda t: t.scatter_add_(0, column.expand_as(items), items),
        "scatter_reduce_": lambda t: t.scatter_reduce_(0, column, items, "mean"),
        "masked_fill_": lambda t: t.masked_fill_(mask, 1),
        "masked_scatter_": lambda t: t.masked_scatter_(mask, items),
        "npu_scatter_nd_update_": lambda t: torch_npu.npu_scatter_nd_update_(
            t, zeros[:, None], items
        ),
        "scatter_update_": lambda t: torch_npu.scatter_update_(t, zeros[:1], items[:1], 1),
        "npu_scatter_pa_kv_cache": lambda t: torch_npu.npu_scatter_pa_kv_cache(
            tokens, tokens, t, t, zeros, cache_mode="Norm"
        ),
    }


def target(tiled):
    plain = torch.zeros(SIZES, device="npu").half()
    return torch_npu.npu_format_cast(plain, torch_npu.Format.FRACTAL_NZ) if tiled else plain


# A few places cost only themselves. Many may cost a reading of the whole.
for count, allowed in ((1, 0), (2048, mmap.PROT_READ)):
    for name, write in writes(count).items():
        for tiled in {False, name != "scatter_reduce_"}:  # the card refuses its tiles
            print(name, count, tiled, flush=True)
            tensor = target(tiled)
            with guarded(tensor, allowed):
                write(tensor)
            assert tensor.cpu()[0].any()

capturable = {**writes(1), "columns": lambda t: t[..., ::2].add_(1)}
del capturable["index_reduce_"], capturable["scatter_reduce_"]  # the card may run them on the host
for name, write in capturable.items():
    print(name, "in a capture", flush=True)
    tensor, graph = target(tiled=False), torch.npu.NPUGraph()
    with guarded(tensor, 0, first=0), torch.npu.graph(graph):
        write(tensor)
    assert not tensor.any()
    graph.replay()
    assert tensor[0].any()

print("compiled", flush=True)
tensor, row = target(tiled=True), torch.zeros(1, dtype=torch.long, device="npu")
with torch._inductor.config.patch({"cpp.vec_isa_ok": True}), guarded(tensor, mmap.PROT_READ):
    torch.compile(lambda t, row: t.index_put_((row,), t.new_ones(())))(tensor, row)
assert tensor.cpu().sum((1, 2, 3)).tolist() == [1024] + [0] * 255
