"""The small transformer that `softnpu demo` teaches to sort digits."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

DIGITS = 8
WIDTH = 64
HEADS = 4
BATCH = 64
STEPS = 300
TILE = 16

PREFETCH = """\
side = torch.npu.Stream()
batch = torch.randn(64, 8).pin_memory()
with torch.npu.stream(side):
    on_device = batch.to("npu", non_blocking=True)
loss = on_device.square().mean()
"""


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.project(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Sorter(nn.Module):
    """Scores, for each place in a row of digits, which digit belongs there once it is sorted."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(10, WIDTH)
        self.places = nn.Parameter(torch.randn(DIGITS, WIDTH))
        self.layers = nn.Sequential(Block(), Block(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 10))

    def forward(self, digits: torch.Tensor) -> torch.Tensor:
        return self.layers(self.embed(digits) + self.places)


def _training_step(model: Sorter) -> Callable[[], float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    # At a steady rate the loss spikes now and then, and the host's rounding decides when.
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

    def step() -> float:
        digits = torch.randint(10, (BATCH, DIGITS)).to(model.places.device)
        loss = F.cross_entropy(model(digits).flatten(0, 1), digits.sort().values.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        return loss.item()

    return step
