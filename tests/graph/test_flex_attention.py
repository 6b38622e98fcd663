"""flex_attention against its formula in float64."""

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.testing import assert_close

pytestmark = [
    pytest.mark.usefixtures("fresh_dynamo"),
    pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse"),
]

LENGTH = 20
DOCUMENTS = torch.arange(LENGTH) // 7


def operands(device, dtype=torch.float32):
    """Grouped heads, a transposed query, and a bias for each head and distance."""
    torch.manual_seed(1)
    query = torch.randn(2, LENGTH, 4, 16).transpose(1, 2)
    tensors = query, *torch.randn(2, 2, 2, LENGTH, 16), torch.randn(4, LENGTH)
    return [each.to(device, dtype).requires_grad_() for each in tensors]


def formula(query, key, value, bias):
    distance = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
    scores = (query @ key.repeat_interleave(2, 1).mT / 4).tanh() + bias[:, distance.abs()]
    scores = scores.masked_fill((distance < 0) | (DOCUMENTS[:, None] != DOCUMENTS), -torch.inf)
    return scores.softmax(-1) @ value.repeat_interleave(2, 1), scores.logsumexp(-1)


def flex(attend, query, key, value, bias):
    documents = DOCUMENTS.npu()
    mask = create_block_mask(
        lambda b, h, i, j: (i >= j) & (documents[i] == documents[j]), None, None, LENGTH, LENGTH
    )

    def change(score, b, h, i, j):
        return score.tanh() + bias[h, (i - j).abs()]

    return attend(query, key, value, change, mask, enable_gqa=True, return_lse=True)


def with_gradients(results, inputs):
    gradients = torch.autograd.grad(sum(each.sin().sum() for each in results), inputs)
    return [each.detach().cpu().double() for each in (*results, *gradients)]


@pytest.mark.parametrize("backend", [None, "inductor", "aot_eager", "npugraphs"])
def test_values_and_gradients(backend):
    attend = torch.compile(flex_attention, backend=backend) if backend else flex_attention
    exact = operands("cpu", torch.float64)
    expected = with_gradients(formula(*exact), exact)
    for _ in range(3):
        inputs = operands("npu")
        assert_close(with_gradients(flex(attend, *inputs), inputs), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("backend", [None, "npu"])
def test_autocast_in_inference_mode(backend):
    attend = torch.compile(flex_attention, backend=backend) if backend else flex_attention
    with torch.inference_mode(), torch.autocast("npu", torch.bfloat16):
        out, _ = flex(attend, *(each.detach() for each in operands("npu")))
    assert out.dtype == torch.bfloat16
    assert_close(out.cpu().double(), formula(*operands("cpu", torch.float64))[0], rtol=0, atol=0.03)


def test_a_compiled_call_attends_only_to_the_listed_blocks():
    def blocks(*rows):
        return torch.tensor([[rows]], dtype=torch.int32, device="npu")

    # Blocks of 8: the diagonal ones are causal, and the last row has the first one in full.
    mask = BlockMask.from_kv_blocks(
        *(blocks(1, 1, 1), blocks([0, 1, 2], [1, 0, 2], [2, 0, 1])),
        *(blocks(0, 0, 1), blocks([0, 1, 2], [0, 1, 2], [0, 1, 2])),
        BLOCK_SIZE=8,
        mask_mod=lambda b, h, i, j: i % 8 >= j % 8,
    )
    kept = torch.block_diag(*torch.ones(3, 8, 8).tril()).bool()
    kept[16:, :8] = True
    exact = [each.requires_grad_() for each in torch.randn(3, 2, 2, 24, 16, dtype=torch.float64)]
    inputs = [each.detach().float().npu().requires_grad_() for each in exact]
    out = torch.compile(flex_attention, backend="aot_eager")(*inputs, block_mask=mask)
    expected = torch.nn.functional.scaled_dot_product_attention(*exact, kept)
    assert_close(
        with_gradients([out], inputs), with_gradients([expected], exact), rtol=1e-4, atol=1e-4
    )


def test_the_cpu_keeps_its_own_limit():
    query = torch.randn(1, 1, 4, 16, requires_grad=True)
    with pytest.raises(NotImplementedError, match="backward on CPU"):
        flex_attention(query, query, query)
