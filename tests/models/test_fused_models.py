"""Tiny models whose layers are swapped for the fused operators train as the plain ones do."""

import copy
import types
from collections import Counter

import pytest
import torch
import transformers

import torch_npu
from support.npu_operators import Tasks


def rms_norm(self, x):
    return torch_npu.npu_rms_norm(x, self.weight, self.variance_epsilon)[0]


def mlp(self, x):
    return self.down_proj(torch_npu.npu_swiglu(torch.cat((self.gate_proj(x), self.up_proj(x)), -1)))


def attention(self, hidden_states, position_embeddings, **unused):
    query, key, value = (
        project(hidden_states).unflatten(-1, (-1, self.head_dim))
        for project in (self.q_proj, self.k_proj, self.v_proj)
    )
    cos, sin = (table.unsqueeze(2) for table in position_embeddings)
    length = hidden_states.size(1)
    out, *_ = torch_npu.npu_fusion_attention(
        torch_npu.npu_rotary_mul(self.q_norm(query), cos, sin),
        torch_npu.npu_rotary_mul(self.k_norm(key), cos, sin),
        value,
        query.size(2),
        "BSND",
        atten_mask=torch.ones(length, length, dtype=torch.bool, device="npu").triu(1),
        scale=self.scaling,
    )
    return self.o_proj(out.flatten(2)), None


def grouped(x, weight, counts, group_type):
    return torch_npu.npu_grouped_matmul(
        [x], [weight], group_list=counts, split_item=2, group_type=group_type, group_list_type=1
    )[0]


class GroupedLinear(torch.autograd.Function):
    """The card's grouped product has no backward, so training code writes this."""

    @staticmethod
    def forward(ctx, x, weight, counts):
        ctx.save_for_backward(x, weight, counts)
        return grouped(x, weight.mT, counts, 0)

    @staticmethod
    def backward(ctx, dy):
        x, weight, counts = ctx.saved_tensors
        return grouped(dy, weight, counts, 0), grouped(dy.t(), x, counts, 2), None


def experts(self, x, chosen, weights):
    rows, places = torch_npu.npu_moe_token_permute(x, chosen.int())
    counts = torch.bincount(chosen.flatten(), minlength=self.num_experts)
    hidden = torch_npu.npu_swiglu(GroupedLinear.apply(rows, self.gate_up_proj, counts))
    rows = GroupedLinear.apply(hidden, self.down_proj, counts)
    return torch_npu.npu_moe_token_unpermute(rows, places, weights)


FUSED = {"RMSNorm": rms_norm, "MLP": mlp, "Attention": attention, "Experts": experts}


def fused_copy(model):
    model = copy.deepcopy(model).npu()
    for module in model.modules():
        for kind, forward in FUSED.items():
            if type(module).__name__.endswith(kind):
                module.forward = types.MethodType(forward, module)
    return model


def losses(model, optimizer, batches):
    curve = []
    for tokens in batches.to(model.device):
        optimizer.zero_grad(set_to_none=False)
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        curve.append(loss.item())
    return curve


SIZES = {
    "vocab_size": 53,
    "hidden_size": 40,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.1,
    "use_cache": False,
}
ROUTING = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24}


@pytest.mark.parametrize("family", ["Qwen3", "Qwen3Moe"])
def test_the_loss_curve_is_the_plain_models(family):
    routed = family == "Qwen3Moe"
    config = getattr(transformers, f"{family}Config")(**SIZES, **(ROUTING if routed else {}))
    plain = getattr(transformers, f"{family}ForCausalLM")(config)
    fused = fused_copy(plain)
    batches = (torch.randint(53, (20, 3, 1)) + torch.arange(19)) % 53

    with Tasks() as tasks, torch.no_grad():
        fused(batches[0].npu())
    calls = Counter(call[0].name().partition("::")[2] for call in tasks.calls)
    assert (calls["npu_rms_norm"], calls["npu_rotary_mul"], calls["npu_swiglu"]) == (9, 4, 2)
    assert calls["npu_grouped_matmul"] == 4 * routed

    expected = losses(plain, torch.optim.AdamW(plain.parameters(), 5e-3), batches)
    curve = losses(fused, torch_npu.optim.NpuFusedAdamW(fused.parameters(), 5e-3), batches)
    assert expected[-1] < expected[0] / 2
    assert curve == pytest.approx(expected, rel=1e-4)
