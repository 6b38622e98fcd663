"""Limits on sizes are checked by the plan, so a call that runs no kernel reports them too."""

import pytest
import torch

import softnpu
import torch_npu

pytestmark = pytest.mark.filterwarnings("ignore:.*rule size-limit")


def halves(device, *shapes):
    return [torch.ones(sizes, dtype=torch.float16, device=device) for sizes in shapes]


def attention(device, width):
    return torch_npu.npu_fusion_attention(*halves(device, *[(1, 1, 4, width)] * 3), 1, "BNSD")


def infer_attention(device, width):
    operands = halves(device, *[(1, 1, 4, width)] * 3)
    return torch_npu.npu_fused_infer_attention_score(*operands, num_heads=1, input_layout="BNSD")


def prefixed_attention(device, prefix):
    operands = halves(device, (1, 1, 2, 8), (1, 1, 6, 8), (1, 1, 6, 8))
    mask = (torch.ones(2, 6).triu(5).bool() & (torch.arange(6) >= prefix)).to(device)
    options = {"atten_mask": mask, "sparse_mode": 5, "prefix": [prefix]}
    return torch_npu.npu_fusion_attention(*operands, 1, "BNSD", **options)


def gelu_mul(device, width):
    return torch_npu.npu_gelu_mul(*halves(device, (2, width)))


def rotary_mul(device, width):
    return torch_npu.npu_rotary_mul(*halves(device, *[(1, 2, 1, width)] * 3))


def convolution(device, rows):
    return torch_npu.npu_masked_causal_conv1d(*halves(device, (5, 2, 8), (rows, 8)))


def rotate_in_place(query, key, table):
    torch_npu.npu_apply_rotary_pos_emb(query, key, table, table)


def limits(report):
    return [(each.detail, each.count) for each in report.findings if each.rule == "size-limit"]


@pytest.mark.parametrize("device", ["npu", "meta"])
@pytest.mark.parametrize(
    ("call", "within", "outside", "detail"),
    [
        (attention, 768, 769, "npu_fusion_attention: 'query' has heads wider than 768"),
        (infer_attention, 512, 513, "'query' should have heads of at most 512 columns"),
        (prefixed_attention, 4, 3, "'prefix' is below Skv - Sq"),
        (gelu_mul, 1024, 1026, "npu_gelu_mul: 'input' is wider than 1024"),
        (rotary_mul, 894, 896, "'input' has a head size of 896 or more"),
        (convolution, 3, 4, "'weight' should have 3 rows"),
    ],
)
def test_a_limit_is_reported_once_with_or_without_bytes(call, within, outside, detail, device):
    with softnpu.check() as report:
        call(device, within)
    assert limits(report) == []
    with softnpu.check() as report:
        call(device, outside)
    [(found, count)] = limits(report)
    assert found.endswith(detail) and count == 1


def test_a_capture_reports_a_limit_without_a_trial_run_and_a_replay_does_not_repeat_it():
    operands = halves("npu", *[(1, 2, 1, 32)] * 3)
    graph = torch.npu.NPUGraph()
    with softnpu.check() as report, torch.npu.graph(graph):
        rotate_in_place(*operands)
    detail = "npu_apply_rotary_pos_emb: 'query' has a head size other than 64 or 128"
    assert limits(report) == [(detail, 1)]
    with softnpu.check() as report:
        graph.replay()
        torch.npu.synchronize()
    assert limits(report) == [] and operands[0].sum().item() == 64


@pytest.mark.parametrize(
    ("function", "detail"),
    [
        (torch_npu.npu_gelu_mul, "'input' is wider than 1024"),
        (lambda x: torch_npu.npu_moe_gating_top_k(x, 1)[0], "'x' has over 2048 experts"),
    ],
)
def test_a_limit_adds_no_guard_and_is_reported_by_the_real_call(function, detail):
    compiled = torch.compile(lambda x: function(x), backend="aot_eager", dynamic=True)
    compiled(*halves("npu", (3, 16)))
    with torch.compiler.set_stance("fail_on_recompile"), softnpu.check() as report:
        compiled(*halves("npu", (3, 4096)))
    [(found, _)] = limits(report)
    assert found.endswith(detail)


def test_a_meta_tensor_is_not_blamed_for_its_format():
    def details(device):
        x, weight = (torch.ones(s, dtype=torch.int8, device=device) for s in ((2, 32), (1, 32, 64)))
        scales = torch.ones(1, 64, device=device), torch.ones(2, device=device)
        with softnpu.check() as report:
            ends = torch.tensor([2], device=device)
            torch_npu.npu_grouped_matmul_swiglu_quant(x, weight, ends, *scales)
        return [detail for detail, _ in limits(report)]

    assert details("npu") == ["npu_grouped_matmul_swiglu_quant: 'weight' is not in FRACTAL_NZ"]
    assert details("meta") == []
