"""Upstream's users import this before they compile. Here importing Inductor does as much."""

import torch_npu._patches.inductor  # noqa: F401
