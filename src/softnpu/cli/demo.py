"""`softnpu demo`: a transformer learns to sort digits on npu, then runs from tiled weights."""

import copy
import ctypes
import functools
import linecache
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import nn

import softnpu
import torch_npu
from softnpu._demo import DIGITS, PREFETCH, STEPS, TILE, Sorter, _training_step


def _heading(text: str) -> None:
    print(f"\n{text}\n{'-' * len(text)}", flush=True)


def _train() -> Sorter:
    _heading(f"1. Train a transformer on npu to sort {DIGITS} digits")
    model = Sorter().to("npu")
    step = _training_step(model)
    losses = []
    for number in range(1, STEPS + 1):
        losses.append(step())
        if number % 60 == 0:
            print(f"step {number:3}: loss {losses[-1]:.3f}", flush=True)
    print(f"The loss fell from {losses[0]:.3f} to {losses[-1]:.3f} in {STEPS} steps.")
    question = [3, 1, 4, 1, 5, 9, 2, 6]
    answer = model(torch.tensor([question], device="npu")).argmax(-1)[0]
    print(f"{question} -> {answer}")
    return model


def _tile_weights(model: Sorter) -> Sorter:
    _heading("2. Cast its weights to float16 in FRACTAL_NZ, the card's format for matrices")
    tiled = copy.deepcopy(model).half()
    weights = [layer.weight for layer in tiled.modules() if isinstance(layer, nn.Linear)]
    for weight in weights:
        weight.data = torch_npu.npu_format_cast(weight.data, torch_npu.Format.FRACTAL_NZ)
    last = weights[-1]
    print(f"{len(weights)} weights are now {torch_npu.get_npu_format(last)}.", end=" ")
    print(f"The last is still {last.size(0)} x {last.size(1)} to PyTorch, but its")
    print(f"{last.numel()} elements take {torch_npu.get_storage_size(last)} places:", end=" ")
    print(f"tiles are {TILE} x {TILE}, and zeros fill them up.")
    return tiled


def _show_tiles(size: int = 20) -> None:
    _heading(f"3. Where the elements of a {size} x {size} matrix land")
    labels = torch.arange(1, size * size + 1, dtype=torch.float16).view(size, size)
    tiled = torch_npu.npu_format_cast(labels.to("npu"), torch_npu.Format.FRACTAL_NZ)
    memory = ctypes.string_at(tiled.data_ptr(), tiled.untyped_storage().nbytes())
    offsets = {label: offset for offset, label in enumerate(np.frombuffer(memory, np.float16))}

    def line(head: object, cell: Callable[[int], object]) -> None:
        first = "".join(f"{cell(column):>5}" for column in range(3))
        rest = "".join(f"{cell(column):>5}" for column in range(TILE, size))
        print(f"{head:>8} |{first}  ...{cell(TILE - 1):>5} |{rest}")

    def offset_of(row: int, column: int) -> int:
        return offsets[labels[row, column].item()]

    rule = "-" * 9 + "+" + "-" * 26 + "+" + "-" * 5 * (size - TILE)
    print("Each number is an element's offset, found in the bytes at data_ptr().")
    print("A tile is stored row by row, and tiles go down before they go across.\n")
    line("column", str)
    for row in (0, 1, 2, TILE - 1, *range(TILE, size)):
        if row % TILE == 0:
            print(rule)
        elif row == TILE - 1:
            line("...", lambda _: "")
        line(f"row {row}", functools.partial(offset_of, row))


def _median_milliseconds(*runs: Callable[[], object], rounds: int = 7) -> list[float]:
    """The runs take turns, so that a busy moment on the host hits all of them alike."""
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(rounds):
        for run, samples in zip(runs, times, strict=True):
            start = time.perf_counter()
            run()
            samples.append(1000 * (time.perf_counter() - start))
    return [statistics.median(samples) for samples in times]


def _compare(model: Sorter, tiled: Sorter, rows: int = 512) -> None:
    _heading("4. Beside the CPU")
    digits = torch.randint(10, (rows, DIGITS))
    timings = {}
    with torch.no_grad():
        for name, on_npu in [("float32", model), ("float16, tiled", tiled)]:
            on_cpu = copy.deepcopy(on_npu).cpu()
            runs = functools.partial(on_cpu, digits), functools.partial(on_npu, digits.to("npu"))
            expected, scores = (run().cpu().float() for run in runs)
            same = (scores.argmax(-1) == expected.argmax(-1)).all(1).sum()
            gap = (scores - expected).abs().max()
            print(
                f"{name + ':':16}{same} of {rows} answers agree; scores differ by at most {gap:.1e}"
            )
            timings[f"{rows} rows, {name}"] = _median_milliseconds(*runs)
    steps = (_training_step(copy.deepcopy(model).to(device)) for device in ("cpu", "npu"))
    timings["training step, float32"] = _median_milliseconds(*steps)

    print(f"\n{'':26}{'cpu':>10}{'npu':>10}{'speed':>8}")
    for name, (cpu, npu) in timings.items():
        print(f"{name:26}{cpu:7.1f} ms{npu:7.1f} ms{cpu / npu:7.2f}x")
    print("\nBoth columns are this host's cores; they say nothing of a card's speed.")


def _find_a_race() -> None:
    _heading("5. Find a race that would strike only now and then on a card")
    name = "prefetch.py"
    lines = PREFETCH.splitlines(keepends=True)
    linecache.cache[name] = (len(PREFETCH), None, lines, name)
    print("".join(f"{number} | {line}" for number, line in enumerate(lines, 1)))
    with softnpu.check() as report:
        exec(compile(PREFETCH, name, "exec"), {"torch": torch})
    print(report)
    print("\nThe same for your own program: softnpu check train.py")


def run() -> None:
    torch.manual_seed(0)
    print(f"SoftNPU is acting as an {torch_npu.npu.get_device_name()}.")
    model = _train()
    tiled = _tile_weights(model)
    _show_tiles()
    _compare(model, tiled)
    _find_a_race()
