"""Upstream's test helpers. Importing them also points PyTorch's device-generic tests at npu."""

from torch_npu._patches import test_suite as _test_suite

_test_suite.install()
