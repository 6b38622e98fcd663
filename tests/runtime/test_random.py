import struct

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from support import run_python

DRAWS = {
    "rand": lambda device: torch.rand(64, device=device),
    "randn": lambda device: torch.randn(64, device=device),
    "randint": lambda device: torch.randint(1000, (64,), device=device),
    "randperm": lambda device: torch.randperm(64, device=device),
    "bernoulli": lambda device: torch.full((64,), 0.5, device=device).bernoulli(),
    "multinomial": lambda device: torch.ones(64, device=device).multinomial(32),
    "dropout": lambda device: torch.dropout(torch.ones(64, device=device), 0.5, True),
    "rrelu": lambda device: torch.rrelu(-torch.ones(64, device=device), training=True),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_follows_its_devices_state_alone(name):
    cpu_state, other_state = torch.get_rng_state(), torch.npu.get_rng_state(0)
    state = torch.npu.get_rng_state(1)
    first, second = DRAWS[name]("npu:1"), DRAWS[name]("npu:1")
    assert torch.equal(torch.get_rng_state(), cpu_state)
    assert torch.equal(torch.npu.get_rng_state(0), other_state)
    assert not torch.equal(first, second)
    assert not torch.equal(first.cpu(), DRAWS[name]("cpu"))
    torch.npu.set_rng_state(state, "npu:1")
    assert torch.equal(DRAWS[name]("npu:1"), first)


def test_the_state_is_the_seed_and_then_the_offset():
    torch.npu.manual_seed(2**40 + 5)
    torch.rand(3, device="npu")
    state = torch.npu.get_rng_state()
    seed, offset = struct.unpack("<Qq", bytes(state.tolist()))
    assert (state.dtype, seed, offset > 0, offset % 4) == (torch.uint8, 2**40 + 5, True, 0)
    torch.npu.set_rng_state(state[:8])
    assert torch.npu.default_generators[0].get_offset() == 0
    with pytest.raises(RuntimeError, match=r"RNG state is wrong size.* got 12"):
        torch.npu.set_rng_state(state[:12])
    with pytest.raises(RuntimeError, match="multiple of 4, got 3"):
        torch.npu.set_rng_state(torch.tensor([1, 3]).view(torch.uint8))
    assert torch.npu.initial_seed() == 2**40 + 5


def test_all_64_bits_of_a_seed_count():
    draws = []
    for seed in (5, 2**32 + 5):
        torch.npu.manual_seed(seed)
        draws.append(torch.rand(4, device="npu"))
    assert not torch.equal(*draws)


def test_a_generator_of_ones_own():
    generator = torch.Generator(device="npu").manual_seed(3)
    state = torch.npu.get_rng_state()
    drawn = torch.randn(8, device="npu", generator=generator)
    assert torch.equal(torch.npu.get_rng_state(), state)
    torch.manual_seed(3)
    assert torch.equal(torch.randn(8, device="npu"), drawn)
    with pytest.raises(RuntimeError, match="Expected a 'npu' device type for generator"):
        torch.randn(8, device="npu", generator=torch.Generator())


def test_seeding_does_not_initialize_and_holds_at_first_use():
    run_python("""
        import torch
        torch.manual_seed(7)
        torch.npu.manual_seed(8)
        assert not torch.npu.is_initialized() and torch.npu.default_generators == ()
        torch.ops.aten.empty([1], device="npu")
        assert [each.initial_seed() for each in torch.npu.default_generators] == [8] + [7] * 7
        torch.npu.seed_all()
        assert len({each.initial_seed() for each in torch.npu.default_generators} - {7, 8}) == 1
    """)


def test_distributions_have_their_moments():
    count = 200_000
    uniform, normal = torch.rand(count, device="npu"), torch.randn(count, device="npu")
    assert uniform.mean().item() == pytest.approx(0.5, abs=0.005)
    assert normal.std().item() == pytest.approx(1, abs=0.01)
    # The first number of each call is where a weak seeding would show.
    firsts = torch.cat([torch.rand(1, device="npu") for _ in range(2000)])
    assert firsts.var().item() == pytest.approx(1 / 12, abs=0.01)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_dropout_scales_what_it_keeps(dtype):
    x = torch.rand(300, 500, dtype=dtype).add_(1).npu().requires_grad_()
    y = torch.dropout(x.t(), 0.75, True)
    y.sum().backward()
    kept = y != 0
    assert kept.float().mean().item() == pytest.approx(0.25, abs=0.005)
    assert torch.equal(y, x.t() * kept * 4)
    assert torch.equal(x.grad.t(), kept.to("npu", dtype) * 4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout(reentrant):
    x = torch.ones(1000, device="npu", requires_grad=True)
    y = checkpoint(lambda x: torch.dropout(x, 0.5, True) * x, x, use_reentrant=reentrant)
    torch.rand(5, device="npu")
    y.sum().backward()
    assert torch.equal(x.grad, 2 * y)
