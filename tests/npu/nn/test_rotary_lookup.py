"""Rotary embeddings whose tables are looked up by position, against float64."""

import pytest
import torch

import torch_npu
from support.accuracy import assert_accurate
from support.npu_operators import check_operator, check_traceable, randn

HALF = torch.float16


def rotated(positions, query, key, cache, size, rows, pairs):
    """`rows` gives the row of the positions that each of the 12 angles follows."""
    results = [each.unflatten(1, (-1, size)).clone() for each in (query, key)]
    for column, row in enumerate(rows):
        own = positions.view(-1, len(query))[row]
        cos, sin = cache[own, column, None], cache[own, 12 + column, None]
        i, j = (2 * column, 2 * column + 1) if pairs else (column, column + 12)
        for x in results:
            x[..., i], x[..., j] = (
                x[..., i] * cos - x[..., j] * sin,
                x[..., j] * cos + x[..., i] * sin,
            )
    return [each.flatten(1) for each in results]


def rotation_arguments(*leading):
    tensors = (randn(*sizes, dtype=HALF) for sizes in ((5, 96), (5, 32), (9, 24)))
    return torch.randint(9, (*leading, 5)), *tensors, 32


@pytest.mark.parametrize("mode", ["half", "interleaved"])
@pytest.mark.parametrize(
    ("sections", "cache_mode", "rows"),
    [
        ([0, 0, 0], "default", "000000000000"),
        ([2, 5, 5], "default", "001111122222"),
        ([3, 3, 3, 3], "default", "000111222333"),
        ([6, 3, 3], "interleave", "012012012000"),
    ],
)
def test_each_section_follows_its_own_positions(sections, cache_mode, rows, mode):
    check_operator(
        torch_npu.npu_mrope,
        lambda *arguments, **_: rotated(*arguments, map(int, rows), mode != "half"),
        *rotation_arguments(*[len(sections)] * any(sections)),
        mrope_section=sections,
        rotary_mode=mode,
        cache_mode=cache_mode,
    )


@pytest.mark.parametrize("is_neox", [False, True])
def test_the_atb_rotation_is_in_place(is_neox):
    positions, *given, size = rotation_arguments()
    query, key, cache = (each.npu() for each in given)
    with pytest.raises(RuntimeError, match="_npu_rotary_embedding: 'positions'"):
        torch_npu._npu_rotary_embedding(positions.npu() + 9, query, key, size, cache, is_neox)
    torch_npu._npu_rotary_embedding(positions.npu(), query, key, size, cache, is_neox)
    expected = rotated(positions, *(each.double() for each in given), size, [0] * 12, not is_neox)
    assert_accurate(query, expected[0], HALF)
    assert_accurate(key, expected[1], HALF)


def test_mrope_can_be_traced():
    check_traceable(torch_npu.npu_mrope, *rotation_arguments())
