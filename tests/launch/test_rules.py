"""What the card refuses or changes, beside the nearest call that it allows."""

import warnings

import pytest
import torch

import torch_npu
from support import run_python

SETUP = """
import torch, torch_npu
def ones(*sizes, dtype=torch.float32): return torch.ones(sizes, dtype=dtype).npu()
def nz(tensor): return torch_npu.npu_format_cast(tensor, 29)
grouped = lambda x, w, **rest: torch_npu.npu_grouped_matmul([x], [nz(w)], group_type=-1, **rest)
last = torch.channels_last
"""

# rule, the card's text, a refused call, and one that works
REFUSALS = [
    (
        "rank-above-8",
        "cannot be larger than 8 dimensions",
        "ones(*[2] * 9) + 1",
        "ones(*[2] * 9).cpu()",
    ),
    (
        "rank-above-8",
        "aclnnInplaceCopy",
        "ones(2).expand([2] * 9).contiguous()",
        "ones(2).expand([2] * 9)",
    ),
    (
        "rank-above-8",
        "got rank 9",
        "ones(*[1] * 9).repeat_interleave(2, 0)",
        "ones(*[2] * 8).repeat_interleave(2, 0)",
    ),
    (
        "channels-last",
        "Only contiguous_format or preserve_format is supported.",
        "ones(2, 3, 4, 5).to(memory_format=last)",
        "ones(2, 3, 4, 5).clone(memory_format=last)",
    ),
    (
        "channels-last",
        "Only c10::MemoryFormat::Contiguous is supported",
        "torch.empty(2, 3, 4, 5, device='npu', memory_format=last)",
        "torch.empty_like(ones(2, 3, 4, 5), memory_format=last)",
    ),
    (
        "channels-last",
        "ERR01007",
        "ones(2, 3, 4, 5).contiguous(memory_format=last)",
        "ones(2, 4, 5, 3).permute(0, 3, 1, 2).contiguous(memory_format=last)",
    ),
    (
        "tiled-operand",
        "do not support internal format",
        "nz(ones(4, 4)).nansum()",
        "nz(ones(4, 4)).sort()",
    ),
    (
        "nz-side-of-1",
        "sizes [1, 8]",
        "torch.nn.functional.linear(ones(2, 8), nz(ones(1, 8)))",
        "ones(1, 8) @ nz(ones(8, 2))",
    ),
    (
        "nz-unaligned-groups",
        "sizes [16, 24]",
        "grouped(ones(2, 16).half(), ones(16, 24).half())",
        "grouped(ones(2, 16).half(), ones(16, 48).half())",
    ),
    (
        "nz-unaligned-groups",
        "aclnnGroupedMatmulWeightNz",
        "grouped(ones(2, 16).char(), ones(16, 48).char(), output_dtype=torch.int32)",
        "grouped(ones(2, 16).char(), ones(16, 64).char(), output_dtype=torch.int32)",
    ),
    (
        "quant-matmul-float16-scale",
        "a float16 'scale'",
        "torch_npu.npu_quant_matmul(ones(2, 2).char(), ones(2, 2).char(), ones(2).half())",
        "torch_npu.npu_quant_matmul(ones(2, 2).char(), ones(2, 2).char(), ones(2))",
    ),
    (
        "float8-cast",
        "Float8_e4m3fn",
        "ones(2).to(torch.float8_e4m3fn)",
        "ones(2, dtype=torch.float8_e4m3fn).clone()",
    ),
    (
        "repeat-interleave-float64",
        "torch.float64",
        "ones(2, dtype=torch.float64).repeat_interleave(2)",
        "ones(2, dtype=torch.float64) + 1",
    ),
    (
        "uint64-arithmetic",
        "aclnnInplaceRandom",
        "ones(2, dtype=torch.uint64).random_(9)",
        "repr(ones(2, dtype=torch.uint64).clone())",
    ),
    (
        "complex-indexing",
        "torch.complex64",
        "ones(2, dtype=torch.cfloat)[[0]]",
        "torch.view_as_real(ones(2, dtype=torch.cfloat) * 2)[[0]]",
    ),
    (
        "complex-indexing",
        "aclnnGather",
        "ones(2, dtype=torch.cdouble).gather(0, ones(1).long())",
        "ones(2).gather(0, ones(1).long())",
    ),
    (
        "normal-complex32",
        "torch.complex32",
        "torch.randn(2, dtype=torch.complex32, device='npu')",
        "torch.randn(2, dtype=torch.float64, device='npu')",
    ),
]


@pytest.mark.parametrize(("rule", "text", "refused", "allowed"), REFUSALS)
def test_refusals(rule, text, refused, allowed):
    names = {}
    exec(SETUP, names)
    eval(allowed, names)
    with pytest.raises(RuntimeError) as error:
        eval(refused, names)
    for part in (text, f"rule {rule}", "[ERROR] "):
        assert part in str(error.value)


def test_rules_off_lifts_them_all():
    calls = "\n".join(refused for _, _, refused, _ in REFUSALS)
    result = run_python(
        SETUP
        + calls
        + """
assert ones(2).double().dtype == torch.float64
assert (ones(3, 4).t() + 1).stride() == (1, 4)
assert ones(2, 3, 4, 5).clone(memory_format=last).is_contiguous(memory_format=last)
ones(2).lgamma()
torch.npu.set_compile_mode(jit_compile=True)
ones(2, dtype=torch.cfloat)
""",
        SOFTNPU_RULES="off",
    )
    assert "CAUTION" not in result.stderr


def test_a_cast_to_float64_gives_float32_and_warns_once():
    result = run_python(
        SETUP
        + """
assert ones(2).double().dtype == ones(2).half().to(torch.float64).dtype == torch.float32
assert ones(2, dtype=torch.float64).dtype == ones(2).to("npu", torch.float64).dtype == torch.float64
""",
        PYTHONWARNINGS="always",
    )
    assert result.stderr.count("Device do not support double dtype now") == 1


def test_channels_last_is_ignored_where_the_card_ignores_it():
    x = torch.ones(2, 3, 4, 5, device="npu")
    last = torch.channels_last
    assert x.clone(memory_format=last).is_contiguous()
    assert torch.zeros_like(x, memory_format=last).is_contiguous()
    assert x.resize_(2, 3, 4, 5, memory_format=last).is_contiguous()


def test_complex_needs_the_aclnn_path_and_rank_9_the_older_one():
    torch.npu.set_compile_mode(jit_compile=True)
    with pytest.raises(RuntimeError, match="Current settings do not support Complex dtype"):
        torch.empty(2, dtype=torch.complex64, device="npu")
    assert (torch.ones([2] * 9, device="npu") + 1).sum().item() == 1024


def test_only_cpu_tensors_can_be_pinned():
    with pytest.raises(RuntimeError, match="Only dense CPU tensors can be pinned"):
        torch.empty(2, device="npu", pin_memory=True)


def test_a_host_fallback_warns_once_under_the_cards_name():
    x = torch.ones(3, device="npu")
    with pytest.warns(UserWarning, match="CAUTION") as caught:
        torch.special.bessel_y1(x)
        torch.special.bessel_y1(x)
    assert len(caught) == 1
    assert "'aten::special_bessel_y1.out' is not currently supported" in str(caught[0].message)


def test_what_the_card_runs_whole_gives_no_fallback_warning():
    x = torch.eye(4, device="npu", requires_grad=True)
    heads = x.view(1, 1, 4, 4)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.inverse(x), torch.slogdet(x), torch.linalg.cholesky(x), x.argmax(), x.cumprod(0)
        torch.nn.functional.scaled_dot_product_attention(heads, heads, heads).sum().backward()
        torch.nn.GRU(4, 4).npu()(x)[0].sum().backward()
        torch.nn.functional.gelu(x).sum().backward()


def test_a_host_fallback_can_be_forbidden():
    result = run_python(SETUP + "ones(2).lgamma()", check=False, TORCH_NPU_FALLBACK_CPU_DISABLE="1")
    assert "RuntimeError: The operator 'aten::lgamma.out'" in result.stderr


REFUSED_BY = """
def refused_by(call):
    try:
        call()
    except RuntimeError as error:
        return str(error).split("[rule ")[1].split()[0]
"""


def test_the_first_generation_only_stores_bfloat16():
    run_python(
        SETUP
        + REFUSED_BY
        + """
x = ones(4, dtype=torch.bfloat16)
assert x.clone().cpu().tolist() == [1] * 4
assert torch.zeros(2, dtype=torch.bfloat16, device="npu").tolist() == [0, 0]
assert refused_by(lambda: x * x) == "bfloat16-arithmetic"
assert refused_by(ones(4).bfloat16) == "bfloat16-cast"
assert not torch.npu.is_jit_compile_false()
assert torch_npu.get_npu_format(nz(ones(4, 4)) + 1) == 29
""",
        SOFTNPU_CHIP="Ascend910A",
    )


def test_the_950_casts_float8_and_copies_no_tiles():
    result = run_python(
        SETUP
        + REFUSED_BY
        + """
assert ones(2).to(torch.float8_e4m3fn).float().tolist() == [1, 1]
torch.npu.config.allow_internal_format = True
x = nz(ones(20, 20))
assert torch_npu.get_npu_format(x) == 29 and x.cpu().sum() == 400
assert refused_by(lambda: ones(20, 20).copy_(x)) == "tiled-copy"
assert refused_by(lambda: torch_npu.npu_format_cast(x.t(), 2)) == "tiled-copy"
""",
        SOFTNPU_CHIP="Ascend950",
    )
    assert "allow_internal_format=True is not supported" in result.stderr


def test_options_are_checked():
    with pytest.raises(TypeError, match="must be a dict"):
        torch.npu.set_option([])
    with pytest.raises(ValueError, match=r"ACL_PRECISION_MODE takes .*; got 'fast'"):
        torch.npu.set_option({"MM_BMM_ND_ENABLE": "disable", "ACL_PRECISION_MODE": "fast"})
    assert torch.npu.get_mm_bmm_format_nd()
    assert (torch.npu.matmul.allow_hf32, torch.npu.conv.allow_hf32) == (False, True)
    with pytest.raises(TypeError, match="allow_hf32 must be a bool, got 1"):
        torch.npu.matmul.allow_hf32 = 1
    with pytest.raises(AttributeError):
        torch_npu.npu.config.allow_internal_format  # noqa: B018


def test_core_limits():
    run_python("""
        import pytest, torch
        assert torch.npu.get_device_limit(0) == {"cube_core_num": 24, "vector_core_num": 48}
        with pytest.raises(RuntimeError, match="from 0 to 24, got 25"):
            torch.npu.set_device_limit(0, cube_num=25)
        torch.npu.set_device_limit(0, cube_num=12)
        with pytest.raises(RuntimeError, match="only be called once"):
            torch.npu.set_device_limit(0, cube_num=6)
        stream = torch.npu.Stream()
        torch.npu.set_stream_limit(stream, vector_num=4)
        assert torch.npu.get_stream_limit(stream) == {"cube_core_num": 12, "vector_core_num": 4}
        torch.npu.reset_stream_limit(stream)
        assert torch.npu.get_stream_limit(stream) == {"cube_core_num": 12, "vector_core_num": 48}
    """)
