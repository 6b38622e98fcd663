"""npu_fusion_attention and its kin, against float64."""

import numpy as np
import pytest
import torch

import torch_npu
from support.accuracy import FLOATING, assert_accurate, exact
from support.naive_attention import (
    attend,
    compressed_mask,
    ends,
    laid_out,
    masked_by,
    random_sequences,
    to_npu,
)
from support.npu_operators import Tasks, check_traceable, ones

HEADS = 6


class Case:
    """Random sequences, in float64 and on the device."""

    def __init__(
        self, layout="BNSD", rows=(19, 19), columns=(37, 37), dtype=torch.float32, size=20
    ):
        self.layout, self.dtype = layout, dtype
        self.sequences = [
            random_sequences(rows, HEADS, size, dtype),
            random_sequences(columns, 2, size, dtype),
            random_sequences(columns, 2, size - 7, dtype),
        ]
        for sequence in (each for role in self.sequences for each in role):
            sequence.requires_grad_()
        self.inputs = [
            to_npu(laid_out(role, layout), dtype).requires_grad_() for role in self.sequences
        ]
        self.lengths = {}
        if layout == "TND":
            query, key, _ = self.sequences
            self.lengths = {"actual_seq_qlen": ends(query), "actual_seq_kvlen": ends(key)}

    def run(self, operator=None, **options):
        operator = operator or torch_npu.npu_fusion_attention
        return operator(*self.inputs, HEADS, self.layout, **{**self.lengths, **options})

    def naive(self, scale=1.0, sink=None, **per_sequence):
        results = [
            attend(*sequence, scale, sink=sink, **{k: v[b] for k, v in per_sequence.items()})
            for b, sequence in enumerate(zip(*self.sequences, strict=True))
        ]
        out, self.maxima, self.sums = zip(*results, strict=True)
        return laid_out(out, self.layout)

    def check(self, actual, expected):
        assert_accurate(actual, expected.detach(), self.dtype)
        weight = torch.randn(expected.shape).to(self.dtype)
        actual.backward(weight.npu())
        expected.backward(weight.double())
        for tensor, role in zip(self.inputs, self.sequences, strict=True):
            wanted = laid_out([each.grad for each in role], self.layout)
            assert_accurate(tensor.grad, wanted, self.dtype)


def packed(**options):
    return Case("TND", rows=(5, 70, 1, 13), columns=(9, 75, 4, 13), **options)


def eightfold(statistic):
    return statistic[..., None].expand(*statistic.shape, 8)


@pytest.mark.parametrize("dtype", FLOATING)
@pytest.mark.parametrize("layout", ["BSH", "SBH", "BSND", "BNSD", "TND"])
def test_layouts(layout, dtype):
    case = packed(dtype=dtype) if layout == "TND" else Case(layout, dtype=dtype)
    case.check(case.run(scale=0.2)[0], case.naive(0.2))


def test_the_other_results():
    case = Case("SBH")
    _, maximum, total, unused, seed, offset, scores = case.run(scale=0.2)
    case.naive(0.2)
    assert_accurate(maximum, eightfold(torch.stack(case.maxima)), torch.float32)
    assert_accurate(total, eightfold(torch.stack(case.sums)), torch.float32)
    assert not maximum.requires_grad
    assert (unused.shape, seed, offset, scores) == ((0,), 0, 0, 2 * HEADS * 19 * 37)


@pytest.mark.parametrize("order", ["", "TND"])
def test_packed_statistics_are_head_major_unless_asked(order):
    case = packed()
    out, maximum, *_, scores = case.run(softmax_layout=order)
    expected = case.naive()
    if order:
        wanted = torch.cat(case.maxima, 1).T
    else:
        wanted = torch.cat([each.flatten() for each in case.maxima]).view(-1, HEADS)
    assert_accurate(maximum, eightfold(wanted), torch.float32)
    assert scores == HEADS * (5 * 9 + 70 * 75 + 4 + 13 * 13)
    case.check(out, expected)


def test_the_conventions_that_people_get_wrong():
    query = torch.ones(1, 1, 2, 4).npu()
    key = torch.tensor([0.0, 1.0]).view(1, 1, 2, 1).repeat(1, 1, 1, 4).npu()

    def first_row(**options):
        return torch_npu.npu_fusion_attention(query, key, key, 1, "BNSD", **options)[0][0, 0, 0, 0]

    unscaled = pytest.approx(torch.tensor(4.0).sigmoid().item())
    assert first_row().item() == unscaled, "scale defaults to 1"
    assert first_row(sparse_mode=3).item() == unscaled, "no mask is full attention"
    assert first_row(sparse_mode=3, atten_mask=compressed_mask()) == 0
    hide_first = torch.tensor([[True, False], [True, False]]).npu()
    assert first_row(atten_mask=hide_first) == 1, "True means masked"

    value = torch.arange(6.0).view(6, 1, 1).npu()
    cumulative = {"actual_seq_qlen": [2, 5, 6], "actual_seq_kvlen": [2, 5, 6]}
    out = torch_npu.npu_fusion_attention(value * 0, value, value, 1, "TND", **cumulative)[0]
    assert out.flatten().tolist() == pytest.approx([0.5, 0.5, 3, 3, 3, 5])


@pytest.mark.parametrize(("rows", "columns"), [(70, 150), (150, 70)])
@pytest.mark.parametrize(
    ("mode", "pre", "following"), [(2, 1, 1), (3, 1, 1), (4, 9, 3), (4, 40, -2), (4, 2**63 - 1, 0)]
)
def test_compressed_masks(mode, pre, following, rows, columns):
    case = Case("BSND", rows=(rows,), columns=(columns,))
    out = case.run(
        atten_mask=compressed_mask(), sparse_mode=mode, pre_tockens=pre, next_tockens=following
    )[0]
    case.check(out, case.naive(masked=[masked_by(mode, rows, columns, min(pre, 999), following)]))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8])
@pytest.mark.parametrize("leading", [(), (1, 1), (2, 1), (2, HEADS)])
def test_full_masks(leading, dtype):
    case = Case()
    mask = torch.rand(*leading, 19, 37) < 0.4
    mask[..., 3, :] = True
    out = case.run(atten_mask=mask.to(dtype).npu(), sparse_mode=1, pre_tockens=0, next_tockens=0)[0]
    case.check(out, case.naive(masked=mask.expand(2, HEADS, 19, 37)))


def test_mode_0_skips_what_lies_outside_its_band():
    case = Case()
    band = masked_by(0, 19, 37, 4, 6)
    mask = band | (torch.rand(19, 37) < 0.2)
    out = case.run(atten_mask=mask.npu(), pre_tockens=4, next_tockens=6)[0]
    case.check(out, case.naive(masked=[mask] * 2))

    case = Case()
    with pytest.warns(UserWarning, match="keeps pairs outside"):
        out = case.run(atten_mask=torch.zeros_like(band).npu(), pre_tockens=4, next_tockens=6)[0]
    case.check(out, case.naive(masked=[band] * 2))


def test_a_compressed_mask_with_other_contents_is_flagged():
    with pytest.warns(UserWarning, match="above the diagonal"):
        Case().run(atten_mask=~compressed_mask(), sparse_mode=3)


@pytest.mark.parametrize("mode", [5, 6])
def test_prefixes(mode):
    case = Case()
    masked = torch.stack([masked_by(5, 19, 37, prefix=each) for each in (20, 33)])
    mask = masked[:, None].npu() if mode == 5 else compressed_mask(6)
    case.check(
        case.run(atten_mask=mask, sparse_mode=mode, prefix=[20, 33])[0], case.naive(masked=masked)
    )


@pytest.mark.parametrize(
    ("mode", "each"),
    [(2, [2] * 4), (3, [3] * 4), (4, [4] * 4), (6, [6] * 4), (7, [3, 3, 3, 4]), (8, [4, 2, 2, 2])],
)
def test_packed_modes(mode, each):
    case = packed()
    prefix = [6, 30, 4, 0]
    out = case.run(
        atten_mask=compressed_mask(mode),
        sparse_mode=mode,
        pre_tockens=15,
        next_tockens=-1,
        prefix=prefix if mode == 6 else None,
    )[0]
    shapes = [(5, 9), (70, 75), (1, 4), (13, 13)]
    masked = [masked_by(each[b], *shapes[b], 15, -1, prefix[b]) for b in range(4)]
    case.check(out, case.naive(masked=masked))


def test_packed_sequences_share_the_corner_of_one_mask():
    case = packed()
    mask = torch.rand(70, 75) < 0.3
    masked = [mask[:5, :9], mask, mask[:1, :4], mask[:13, :13]]
    case.check(case.run(atten_mask=mask.npu())[0], case.naive(masked=masked))


def test_empty_and_unused_sequences():
    case = Case("TND", rows=(3, 0, 4, 2), columns=(5, 2, 0, 6))
    out = case.run(actual_seq_qlen=[3, 3, 7, 9, 0], actual_seq_kvlen=[5, 7, 7, 13, 0])[0]
    case.check(out, case.naive())


def test_rows_of_no_sequence_are_zero():
    case = Case("TND", rows=(3, 4), columns=(5, 6))
    out = case.run(actual_seq_qlen=[3, 0], actual_seq_kvlen=[5, 0])[0]
    expected = case.naive()
    case.check(out, torch.cat([expected[:3], expected[3:] * 0]))


@pytest.mark.parametrize("shape", [(2, HEADS, 19, 37), (2, HEADS, 1, 37), (1, HEADS, 19, 37)])
def test_pse_is_added_before_scaling(shape):
    case = Case("BSH")
    pse = torch.randn(shape).double().requires_grad_()
    on_device = to_npu(pse, torch.float32).requires_grad_()
    out = case.run(pse=on_device, scale=0.3)[0]
    case.check(out, case.naive(0.3, bias=0.3 * pse.expand(2, -1, -1, -1)))
    assert_accurate(on_device.grad, pse.grad, torch.float32)


@pytest.mark.parametrize("layout", ["BSND", "TND"])
def test_sink(layout):
    case = packed() if layout == "TND" else Case(layout)
    sink = (torch.randn(HEADS) + 2).double().requires_grad_()
    on_device = to_npu(sink, torch.float32).requires_grad_()
    case.check(case.run(sink=on_device, scale=0.2)[0], case.naive(0.2, sink=sink))
    assert_accurate(on_device.grad, sink.grad, torch.float32)


def test_strided_operands():
    case = Case("BSND")
    case.inputs = [each.mT.contiguous().mT.detach().requires_grad_() for each in case.inputs]
    out, expected = case.run(scale=0.2)[0], case.naive(0.2)
    out.sum().backward()
    expected.sum().backward()
    wanted = laid_out([each.grad for each in case.sequences[2]], "BSND")
    assert_accurate(case.inputs[2].grad, wanted, torch.float32)


def kept_by_dropout(seed):
    """With even scores and the identity for values, the output is the dropout mask."""
    zeros = torch.zeros(2, HEADS, 19, 40).npu()
    value = torch.eye(37).expand(2, 2, 37, 37).npu()
    torch.npu.manual_seed(seed)
    key = torch.zeros(2, 2, 37, 40).npu()
    return torch_npu.npu_fusion_attention(zeros, key, value, HEADS, "BNSD", keep_prob=0.7)[0] > 0


@pytest.mark.parametrize("operator", ["npu_fusion_attention", "npu_fusion_attention_v3"])
def test_dropout_is_the_same_in_backward(operator):
    kept = kept_by_dropout(5).cpu()
    assert kept.float().mean() == pytest.approx(0.7, abs=0.03)
    assert not torch.equal(kept[0], kept[1])
    assert not torch.equal(kept, kept_by_dropout(6).cpu())
    case = Case()
    torch.npu.manual_seed(5)
    out, *_ = results = case.run(getattr(torch_npu, operator), scale=0.2, keep_prob=0.7)
    later = case.run(getattr(torch_npu, operator), scale=0.2, keep_prob=0.7)
    assert results[4] == later[4] == 5
    assert results[5] < later[5]
    case.check(out, case.naive(0.2, dropped=kept.double() / 0.7))


def test_a_given_dropout_mask():
    case = Case()
    kept = torch.rand(2, HEADS, 19, 37) < 0.6
    bits = torch.from_numpy(np.packbits(kept.flatten().numpy(), bitorder="little")).npu()
    out, *_, seed, offset, _ = case.run(keep_prob=0.6, dropout_mask=bits, seed=3, offset=8)
    assert (seed, offset) == (3, 8)
    case.check(out, case.naive(dropped=kept.double() / 0.6))


def test_the_seed_is_true_under_a_dispatch_mode():
    case = Case()
    torch.npu.manual_seed(5)
    with Tasks():
        assert case.run(keep_prob=0.5)[4] == 5


def test_grad_rebuilds_dropout_from_seed_and_offset():
    case = Case()
    out, maximum, total, _, seed, offset, _ = case.run(keep_prob=0.5)
    weight = torch.randn(out.shape).npu()
    saved = {"softmax_max": maximum, "softmax_sum": total, "attention_in": out}
    *direct, dpse, dsink = torch_npu.npu_fusion_attention_grad(
        *case.inputs, weight, HEADS, "BNSD", keep_prob=0.5, seed=seed, offset=offset, **saved
    )
    assert all(map(torch.equal, direct, torch.autograd.grad(out, case.inputs, weight)))
    assert dpse.numel() == dsink.numel() == 0


def test_grad_uses_the_statistics_it_is_handed():
    """As in ring attention: part of the keys, with the log-sum-exp of them all."""
    case = Case("TND", rows=(11,), columns=(30,))
    expected = case.naive(0.2)
    weight = torch.randn(expected.shape)
    expected.backward(weight.double())
    merged = to_npu(eightfold((case.maxima[0] + case.sums[0].log()).T), torch.float32)
    query, key, value = case.inputs
    parts = [
        torch_npu.npu_fusion_attention_grad(
            *(query, key[part], value[part], weight.npu(), HEADS, "TND"),
            softmax_max=merged,
            softmax_sum=torch.ones_like(merged),
            attention_in=to_npu(expected, torch.float32),
            scale_value=0.2,
            actual_seq_qlen=[11],
            actual_seq_kvlen=[len(key[part])],
            softmax_layout="TND",
        )
        for part in (slice(0, 13), slice(13, 30))
    ]
    dq, dk, dv = zip(*(part[:3] for part in parts), strict=True)
    for actual, role in zip((sum(dq), torch.cat(dk), torch.cat(dv)), case.sequences, strict=True):
        assert_accurate(actual.detach(), role[0].grad.transpose(0, 1), torch.float32)


@pytest.mark.parametrize("layout", ["BNSD", "TND"])
def test_alibi_from_its_last_1024_rows(layout):
    lengths = (1030,) if layout == "BNSD" else (1030, 45)
    query, key, value = (random_sequences(lengths, 2, 8, torch.float32) for _ in range(3))
    steps = torch.arange(1030.0)
    alibi = torch.tensor([0.5, 0.01]).view(2, 1, 1) * (steps - steps[:, None])
    out = torch_npu.npu_fusion_attention(
        *(to_npu(laid_out(role, layout), torch.float32) for role in (query, key, value)),
        head_num=2,
        input_layout=layout,
        pse=alibi[None, :, -1024:].npu(),
        atten_mask=compressed_mask(),
        sparse_mode=3,
        scale=0.3,
        actual_seq_qlen=ends(query),
        actual_seq_kvlen=ends(key),
    )[0]
    expected = [
        attend(q, k, v, 0.3, masked_by(3, n, n), 0.3 * alibi[:, :n, :n])[0]
        for q, k, v, n in zip(query, key, value, lengths, strict=True)
    ]
    assert_accurate(out, laid_out(expected, layout), torch.float32)


def test_v2_can_add_pse_after_scaling():
    case = Case()
    pse = torch.randn(2, HEADS, 19, 37)
    band = masked_by(4, 19, 37, 9, 3)
    out = case.run(
        torch_npu.npu_fusion_attention_v2,
        pse=pse.npu(),
        pse_type=0,
        scale=0.3,
        atten_mask=compressed_mask(),
        sparse_mode=4,
        pre_tokens=9,
        next_tokens=3,
    )[0]
    case.check(out, case.naive(0.3, bias=pse.double(), masked=[band] * 2))
    for missing in ({"pse_type": 2}, {"q_start_idx": [0]}):
        with pytest.raises(NotImplementedError, match=next(iter(missing))):
            case.run(torch_npu.npu_fusion_attention_v2, **missing)


def test_v2_takes_the_rotary_part_of_a_head_apart():
    case = packed(dtype=torch.bfloat16, size=24)
    query, key, value = case.inputs
    arguments = (query[..., :17], key[..., :17], value, HEADS, "TND")
    options = {"atten_mask": compressed_mask(), "sparse_mode": 2, **case.lengths}
    options |= {"query_rope": query[..., 17:], "key_rope": key[..., 17:]}
    out, maximum, total, *_ = torch_npu.npu_fusion_attention_v2(*arguments, scale=0.2, **options)
    masked = [masked_by(2, *shape) for shape in [(5, 9), (70, 75), (1, 4), (13, 13)]]
    saved = {"softmax_max": maximum, "softmax_sum": total, "attention_in": out}
    direct = torch_npu.npu_fusion_attention_grad_v2(
        *arguments[:3], out, *arguments[3:], scale_value=0.2, **options, **saved
    )
    through_autograd = torch.autograd.grad(out, (query, key), out, retain_graph=True)
    for role in (0, 1):
        assert torch.equal(torch.cat([direct[role], direct[4 + role]], -1), through_autograd[role])
    case.check(out, case.naive(0.2, masked=masked))


@pytest.mark.parametrize("operator", ["npu_fusion_attention", "npu_fusion_attention_v3"])
def test_it_can_be_traced_with_dropout(operator):
    def output(*arguments):
        return getattr(torch_npu, operator)(*arguments, 2, "BSND", keep_prob=0.8)[0]

    check_traceable(output, *(torch.randn(2, 5, 2, 8, requires_grad=True) for _ in range(3)))


def test_v3_takes_its_lengths_as_host_tensors():
    case = packed()
    lengths = {name: torch.tensor(each) for name, each in case.lengths.items()}
    results = case.run(torch_npu.npu_fusion_attention_v3, scale=0.2, **lengths)
    assert [each.device.type for each in results] == ["npu"] * 6
    case.check(results[0], case.naive(0.2))


def test_v3_with_out_and_workspace():
    case = Case()
    query, key, value = inputs = [each.detach() for each in case.inputs]
    arguments = (*inputs, HEADS, "BNSD")
    out = list(torch_npu._npu_fusion_attention_v3_infer_output(*arguments))
    out += [query.new_empty(0), *torch.zeros(2, 1, dtype=torch.int64).npu()]
    workspace = torch_npu._npu_fusion_attention_v3_get_max_workspace(*arguments)
    results = torch_npu.npu_fusion_attention_v3.out(*arguments, workspace=workspace, out=out)
    assert results[0] is out[0]
    expected = case.naive()
    assert_accurate(out[0], expected.detach(), torch.float32)

    arguments = (*inputs, torch.ones_like(out[0]), HEADS, "BNSD")
    saved = {"attention_in": out[0], "softmax_max": out[1], "softmax_sum": out[2]}
    grads = list(torch_npu._npu_fusion_attention_grad_v3_infer_output(query, key, value))
    workspace = torch_npu._npu_fusion_attention_grad_v3_get_max_workspace(*arguments, **saved)
    torch_npu.npu_fusion_attention_grad_v3.out(*arguments, **saved, workspace=workspace, out=grads)
    expected.sum().backward()
    assert_accurate(grads[1], torch.stack([k.grad for k in case.sequences[1]]), torch.float32)


@pytest.mark.filterwarnings("ignore:.*not a multiple of 64")
@pytest.mark.parametrize("order", [None, "", "TND"])
def test_ring_update_merges_two_halves_of_the_keys(order):
    layout = "SBH" if order is None else "TND"
    whole = Case(layout) if order is None else packed()
    options = {"scale": 0.2, "softmax_layout": order or ""}
    halves = []
    for parity in (0, 1):
        query, key, value = whole.sequences
        key, value = ([each[:, parity::2] for each in role] for role in (key, value))
        lengths = {**whole.lengths, "actual_seq_kvlen": ends(key)} if whole.lengths else {}
        inputs = [to_npu(laid_out(role, layout), torch.float32) for role in (query, key, value)]
        halves += torch_npu.npu_fusion_attention(*inputs, HEADS, layout, **lengths, **options)[:3]
    merged = torch_npu.npu_ring_attention_update(
        *halves,
        actual_seq_qlen=None if order is None else torch.tensor([0, *ends(query)]).npu(),
        input_layout=layout,
        input_softmax_layout=order or "",
    )
    assert_accurate(merged[0], whole.naive(0.2).detach(), torch.float32)
    for actual, expected in zip(merged[1:], whole.run(**options)[1:3], strict=True):
        assert_accurate(actual, exact(expected), torch.float32)


def test_memory_is_linear_in_the_sequence():
    query = torch.randn(1, 1, 4096, 8).npu().requires_grad_()
    torch.npu.reset_peak_memory_stats()
    before = torch.npu.memory_allocated()
    torch_npu.npu_fusion_attention(query, query, query, 1, "BNSD")[0].sum().backward()
    assert torch.npu.max_memory_allocated() - before < 16 * query.nbytes


PACKED = {"input_layout": "TND", "actual_seq_qlen": [2, 5], "actual_seq_kvlen": [2, 5]}


@pytest.mark.parametrize(
    ("named", "changes"),
    [
        ("head_num", lambda: {"head_num": 0}),
        ("head_num", lambda: {"head_num": 2}),
        ("input_layout", lambda: {"input_layout": "NTD"}),
        ("query", lambda: {"input_layout": "BSH"}),
        ("query", lambda: {"query": ones(2, 4, 5, 8, dtype=torch.int32)}),
        ("key", lambda: {"key": ones(2, 4, 5, 8, dtype=torch.float16)}),
        ("key", lambda: {"key": torch.ones(2, 4, 5, 8)}),
        ("key", lambda: {"key": ones(1, 4, 5, 8)}),
        ("key", lambda: {"key": ones(2, 4, 5, 9)}),
        ("key", lambda: {"key": ones(2, 3, 5, 8), "value": ones(2, 3, 5, 8)}),
        ("value", lambda: {"value": ones(2, 4, 6, 8)}),
        ("value", lambda: {"value": ones(2, 4, 5, 9)}),
        ("keep_prob", lambda: {"keep_prob": 0.0}),
        ("keep_prob", lambda: {"keep_prob": 1.5}),
        ("sparse_mode", lambda: {"sparse_mode": 7}),
        ("sparse_mode", lambda: {**PACKED, "sparse_mode": 5}),
        ("softmax_layout", lambda: {"softmax_layout": "TND"}),
        ("atten_mask", lambda: {"atten_mask": ones(5, 5)}),
        ("atten_mask", lambda: {"atten_mask": ones(2, 1, 1, 5, dtype=torch.bool)}),
        ("atten_mask", lambda: {"atten_mask": ones(1, 4, 5, 5, dtype=torch.bool)}),
        ("atten_mask", lambda: {"atten_mask": ones(5, 5, dtype=torch.bool), "sparse_mode": 3}),
        ("atten_mask", lambda: {**PACKED, "atten_mask": ones(2, 2, dtype=torch.bool)}),
        (
            "pre_tockens",
            lambda: {"atten_mask": ones(5, 5).bool(), "pre_tockens": -3, "next_tockens": 2},
        ),
        ("prefix", lambda: {"atten_mask": compressed_mask(6), "sparse_mode": 6}),
        ("prefix", lambda: {"atten_mask": compressed_mask(6), "sparse_mode": 6, "prefix": [1, 6]}),
        ("pse", lambda: {"pse": ones(2, 1, 5, 5)}),
        ("sink", lambda: {"sink": ones(3)}),
        ("dropout_mask", lambda: {"keep_prob": 0.5, "dropout_mask": ones(3, dtype=torch.uint8)}),
        ("actual_seq_qlen", lambda: {**PACKED, "actual_seq_qlen": None}),
        ("actual_seq_qlen", lambda: {**PACKED, "actual_seq_qlen": [3, 2]}),
        ("actual_seq_qlen", lambda: {**PACKED, "actual_seq_qlen": [-1, 5]}),
        ("actual_seq_kvlen", lambda: {**PACKED, "actual_seq_kvlen": [2, 6]}),
        ("actual_seq_kvlen", lambda: {**PACKED, "actual_seq_kvlen": [5]}),
    ],
)
def test_bad_input(named, changes):
    changes = changes()
    tensor = ones(5, 4, 8) if changes.get("input_layout") == "TND" else ones(2, 4, 5, 8)
    good = {"query": tensor, "key": tensor, "value": tensor, "head_num": 4, "input_layout": "BNSD"}
    with pytest.raises(RuntimeError, match=f"npu_fusion_attention.*{named}"):
        torch_npu.npu_fusion_attention(**{**good, **changes})


@pytest.mark.parametrize("name", ["dy", "softmax_max", "softmax_sum", "attention_in"])
def test_grad_checks_what_it_is_handed(name):
    tensor = ones(2, 4, 5, 8)
    names = ["query", "key", "value", "dy", "softmax_max", "softmax_sum", "attention_in"]
    arguments = {**dict.fromkeys(names, tensor), name: ones(2, 4, 4, 8)}
    with pytest.raises(RuntimeError, match=f"npu_fusion_attention_grad.*{name}"):
        torch_npu.npu_fusion_attention_grad(**arguments, head_num=4, input_layout="BNSD")
