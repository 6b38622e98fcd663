"""Runs the samples with rules off, and fails on any disagreement that is not a listed exception."""

import argparse
import contextlib
import os
import random
import sys
import warnings

os.environ["SOFTNPU_RULES"] = "off"

import torch

from conformance.cases import entries
from conformance.compare import HALVES, assert_agree, placed, tensors_in
from conformance.exceptions import EXACT_BACKWARD, EXCEPTIONS, FLOAT32_STATISTICS, UNINITIALIZED

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int64)
DIRECTIONS = ("forward", "backward")


def check(name, call, tiles):
    """Returns how the call was compared, or None if the CPU itself refuses it."""
    try:
        expected = call.run(*placed(call.operands, "cpu"))
    except Exception:
        return None
    if expected is None:
        return None
    torch.npu.manual_seed(0)
    operands = placed(call.operands, "npu", tiles=tiles)
    actual = call.run(*operands)
    # The device draws other numbers than the CPU, as the card does.
    values = torch.npu.default_generators[0].get_offset() == 0 and name not in UNINITIALIZED

    def exact():
        return call.run(*placed(call.operands, "cpu", widen=HALVES))

    if name in FLOAT32_STATISTICS and call.direction == "forward":
        statistics = [each.float() for each in exact()[1:3]]
        if statistics[0].numel() == 0 and "batch" in name:
            actual, expected = actual[0], expected[0]
        else:
            expected = (expected[0], *statistics, *expected[3:])
    if name in EXACT_BACKWARD and call.direction == "backward":
        wide = call.run(*placed(call.operands, "cpu", widen=(*HALVES, torch.float32)))
        expected = [each.to(model.dtype) for each, model in zip(wide, expected, strict=True)]
    assert_agree(actual, expected, exact, values=values)
    if tensors_in(operands):
        assert all(result.is_npu for result in tensors_in(actual)), "a result is not on npu"
    return "values" if values else "shapes"


def run_entry(name, samples_of, options):
    """Returns the comparisons made and the first failure, both by direction."""
    compared = {direction: set() for direction in DIRECTIONS}
    failures = {}
    choice = random.Random(f"{options.seed} {name}")
    for dtype in DTYPES:
        torch.manual_seed(options.seed)
        samples = list(enumerate(samples_of(dtype)))
        if options.samples and len(samples) > options.samples:
            samples = choice.sample(samples, options.samples)
        for number, calls in samples:
            passes = (None, choice) if choice.random() < options.tiled else (None,)
            for call in calls:
                for tiles in passes:
                    try:
                        compared[call.direction].add(check(name, call, tiles))
                    except Exception as error:
                        where = f"{dtype}, sample {number}, {call.form}{', tiled' if tiles else ''}"
                        text = " ".join(str(error).split())[:300]
                        failures.setdefault(call.direction, f"{where}: {text}")
    return compared, failures


def use_the_cpus_cross_entropy_policy():
    """PyTorch picks an algorithm by the device's name. Both sides must run the same one."""
    module = torch.nn.modules.linear_cross_entropy_options
    for (device, dtype), policy in list(module._AUTO_DEFAULTS.items()):
        if device == "cpu":
            module._AUTO_DEFAULTS["npu", dtype] = policy
    options = module.LinearCrossEntropyOptions
    resolve = options._resolve_auto_acc_dtype
    options._resolve_auto_acc_dtype = staticmethod(
        lambda dtype, _: resolve(dtype, torch.device("cpu"))
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m conformance", description=__doc__)
    parser.add_argument("names", nargs="*", help="entries to run; all by default")
    parser.add_argument("--samples", type=int, help="at most this many per entry and dtype")
    parser.add_argument("--tiled", type=float, default=0.25, help="share run again with tiles")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    # Random entries restore the generator, which would hide that they drew from it.
    torch.testing._utils.freeze_rng_state = contextlib.nullcontext

    if hasattr(torch.nn, "LinearCrossEntropyOptions"):
        use_the_cpus_cross_entropy_policy()

    all_entries = entries()
    outcomes = {direction: [] for direction in DIRECTIONS}
    for name in options.names or all_entries:
        compared, failures = run_entry(name, all_entries[name], options)
        for direction in DIRECTIONS:
            if direction in failures:
                reason = EXCEPTIONS.get((name, direction))
                outcomes[direction].append("listed" if reason else "failed")
                print(
                    f"{name} {direction}: {reason or 'FAILED ' + failures[direction]}", flush=True
                )
            elif compared[direction] - {None}:
                outcomes[direction].append(
                    "values" if "values" in compared[direction] else "shapes"
                )

    agrees = True
    for direction, found in outcomes.items():
        agreeing = found.count("values") + found.count("shapes")
        print(
            f"{direction}: {agreeing} of {len(found)} entries agree, {found.count('shapes')}"
            f" (random or uninitialized) in shape and dtype only; {found.count('listed')} listed"
            f" exceptions; {found.count('failed')} failures"
        )
        agrees &= "failed" not in found and (bool(options.names) or agreeing >= 0.99 * len(found))
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main())
