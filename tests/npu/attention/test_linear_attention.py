"""The gated delta rule and its causal convolution, against float64."""

import pytest
import torch

import torch_npu
from support.npu_operators import check_operator, check_traceable, moved, randn
from support.quantized import ints

pytestmark = pytest.mark.filterwarnings("ignore:.*rule size-limit")

HALF = torch.float16
BFLOAT = torch.bfloat16


def delta_arguments():
    query, key = (torch.nn.functional.normalize(randn(7, 2, 12), dim=-1) for _ in range(2))
    operands = query.bfloat16(), key.bfloat16(), randn(7, 4, 10, dtype=BFLOAT)
    gates = {"beta": torch.rand(7, 4).bfloat16(), "g": -torch.rand(7, 4)}
    return operands, dict(actual_seq_lengths=ints([4, 3]), scale=0.3, **gates)


def delta_step(state, t, query, key, value, beta, g, scale, gk=None, **_):
    """The state is [head, value column, key column]."""
    q, k = (each[t].repeat_interleave(2, 0)[..., None] for each in (query, key))
    state = state * g[t].exp()[:, None, None] * (1 if gk is None else gk[t].exp()[:, None])
    state = state + beta[t][:, None, None] * (value[t][..., None] - state @ k) @ k.mT
    return state, (state @ q)[..., 0] * scale


def test_the_chunked_delta_rule_is_the_recurrence():
    def chunked(*operands, initial_state, **options):
        out, final = [], []
        for state, tokens in zip(initial_state, (range(4), range(4, 7)), strict=True):
            for t in tokens:
                state, result = delta_step(state, t, *operands, **options)
                out.append(result)
            final.append(state)
        return torch.stack(out), torch.stack(final)

    operands, options = delta_arguments()
    options["initial_state"] = randn(2, 4, 10, 12, dtype=BFLOAT)
    check_operator(torch_npu.npu_chunk_gated_delta_rule, chunked, *operands, **options)


def recurrent_arguments():
    operands, options = delta_arguments()
    options |= {"ssm_state_indices": torch.randperm(9)[:7].int(), "gk": -torch.rand(7, 4, 12)}
    return (*operands, randn(9, 4, 10, 12, dtype=BFLOAT)), options


@pytest.mark.parametrize("accepted", [None, ints([3, 2])])
def test_the_recurrent_delta_rule_resumes_from_the_last_accepted_token(accepted):
    def recurrent(query, key, value, states, ssm_state_indices, **options):
        out = []
        for s, tokens in enumerate((range(4), range(4, 7))):
            state = states[ssm_state_indices[tokens[0 if accepted is None else accepted[s] - 1]]]
            for t in tokens:
                state, result = delta_step(state, t, query, key, value, **options)
                states[ssm_state_indices[t]] = state
                out.append(result)
        return torch.stack(out)

    def on_a_copy(*operands, **options):
        states = operands[3].clone()
        return recurrent(*operands[:3], states, **options), states

    operands, options = recurrent_arguments()
    options["num_accepted_tokens"] = accepted
    check_operator(torch_npu.npu_recurrent_gated_delta_rule, recurrent, *operands, **options)
    functional = torch_npu.npu_recurrent_gated_delta_rule_functional
    check_operator(functional, on_a_copy, *operands, **options)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("ssm_state_indices", range(3, 10)),
        ("actual_seq_lengths", [4, 4]),
        ("num_accepted_tokens", [1, 4]),
    ],
)
def test_a_bad_index_leaves_the_states_alone(name, values):
    given, options = recurrent_arguments()
    operands, options = moved(given, options | {name: ints(values)})
    with pytest.raises(RuntimeError, match=f"npu_recurrent_gated_delta_rule: '{name}'"):
        torch_npu.npu_recurrent_gated_delta_rule(*operands, **options)
    assert torch.equal(operands[3].cpu(), given[3])


@pytest.mark.parametrize("length", [2, 7])
def test_the_causal_convolution_zeroes_invalid_positions(length):
    def convolved(x, weight, mask):
        padded = torch.nn.functional.pad(x.permute(1, 2, 0), (2, 0))
        out = torch.nn.functional.conv1d(padded, weight.T[:, None], groups=5)
        return (out * mask[:, None]).permute(2, 0, 1)

    operands = randn(length, 3, 5, dtype=HALF), randn(3, 5, dtype=HALF)
    mask = torch.rand(3, length) < 0.7
    operator = torch_npu.npu_masked_causal_conv1d
    check_operator(operator, convolved, *operands, mask=mask, gradients=True)


def test_the_recurrent_delta_rule_can_be_traced():
    operands, options = recurrent_arguments()
    check_traceable(torch_npu.npu_recurrent_gated_delta_rule, *operands, **options)
