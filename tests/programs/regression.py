"""A small problem for the launchers to train, and its answer from plain PyTorch on the CPU."""

import torch

STEPS = 5


def problem():
    """A model, and a batch of inputs and targets for each step."""
    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(nn.Linear(16, 48), nn.GELU(), nn.LayerNorm(48), nn.Linear(48, 3))
    inputs = torch.randn(STEPS, 8, 16)
    return model, list(zip(inputs, inputs[..., :3].sin(), strict=True))


def change_in(state):
    """What training added to the weights. An error would hide behind the weights themselves."""
    start = problem()[0].state_dict()
    return {name: value.detach().cpu().float() - start[name] for name, value in state.items()}


def change_on_cpu(optimizer_class, max_norm, **options):
    model, batches = problem()
    optimizer = optimizer_class(model.parameters(), **options)
    for inputs, targets in batches:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
    return change_in(model.state_dict())
