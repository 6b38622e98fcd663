"""Attention in float64, one sequence at a time, and the card's ways of laying it out.

A sequence's query, key and value are [heads, rows, size] here.
"""

import functools

import torch

UNBOUNDED = 2**31 - 1


def attend(query, key, value, scale=1.0, masked=None, bias=0.0, sink=None, dropped=1.0):
    """The output, each row's maximum score, and its sum of exponentials."""
    group = len(query) // len(key)
    key, value = key.repeat_interleave(group, 0), value.repeat_interleave(group, 0)
    scores = scale * query @ key.mT + bias
    if masked is not None:
        scores = scores.masked_fill(masked, -torch.inf)
    last = torch.full((len(query),), -torch.inf, dtype=torch.float64) if sink is None else sink
    scores = torch.cat([scores, last[:, None, None].expand(-1, query.shape[1], 1)], -1)
    highest = scores.detach().amax(-1, keepdim=True)
    weights = (scores - highest.nan_to_num(neginf=0)).exp()
    total = weights.sum(-1, keepdim=True)
    out = (weights[..., :-1] / total.clamp(min=1e-30) * dropped) @ value
    return out, highest[..., 0], total[..., 0].detach()


def masked_by(mode, rows, columns, pre=UNBOUNDED, following=UNBOUNDED, prefix=0):
    """True where `sparse_mode` drops a pair."""
    i, j = torch.arange(rows)[:, None], torch.arange(columns)[None]
    shift = columns - rows
    kept = {
        0: (i - pre <= j) & (j <= i + following),
        2: j <= i,
        3: j <= i + shift,
        4: (i + shift - pre <= j) & (j <= i + shift + following),
        5: (j <= i + shift) | (j < prefix),
    }
    return ~kept[5 if mode == 6 else mode]


@functools.cache
def compressed_mask(mode=3):
    mask = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
    if mode == 6:
        mask = torch.cat([mask, (torch.arange(2048) >= 1024).expand(1024, -1)])
    return mask.npu()


def random_sequences(lengths, heads, size, dtype):
    """Float64 values that `dtype` holds exactly."""
    return [torch.randn(heads, rows, size).to(dtype).double() for rows in lengths]


def laid_out(sequences, layout):
    if layout in ("TND", "NTD"):
        packed = torch.cat(list(sequences), 1)
        return packed.transpose(0, 1) if layout == "TND" else packed
    batch = torch.stack(list(sequences))
    return {
        "BNSD": batch,
        "NSD": batch[0],
        "NBSD": batch.transpose(0, 1),
        "BSND": batch.transpose(1, 2),
        "BSH": batch.transpose(1, 2).flatten(2),
        "SBH": batch.permute(2, 0, 1, 3).flatten(2),
    }[layout]


def to_npu(tensor, dtype):
    return tensor.detach().to(dtype).contiguous().npu()


def ends(sequences):
    return torch.tensor([each.shape[1] for each in sequences]).cumsum(0).tolist()


def block_table(lengths, block_size):
    """Shuffled blocks, -1 where a sequence needs none, and the number of blocks in the cache."""
    needed = [-(-length // block_size) for length in lengths]
    blocks = sum(needed) + 2
    table = torch.full((len(lengths), max(needed) + 1), -1, dtype=torch.int32)
    free = iter(torch.randperm(blocks).tolist())
    for row, count in zip(table, needed, strict=True):
        row[:count] = torch.tensor([next(free) for _ in range(count)])
    return table, blocks


def paged(sequences, table, blocks, block_size, unused=torch.nan):
    """A cache [blocks, block_size, heads, size]."""
    heads, _, size = sequences[0].shape
    cache = torch.full((blocks, block_size, heads, size), unused, dtype=torch.float64)
    for row, sequence in zip(table.tolist(), sequences, strict=True):
        for token in range(sequence.shape[1]):
            cache[row[token // block_size], token % block_size] = sequence[:, token]
    return cache
