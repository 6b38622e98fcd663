"""The checker finds each hazard at its line, and raises no false alarm."""

import itertools
import pickle
import random
import threading

import numpy as np
import pytest
import torch

import softnpu
from support.checking import blamed, check_source, marked

PRELUDE = """
main, side = torch.npu.current_stream(), torch.npu.Stream()
on_side = torch.npu.stream(side)
x = torch.ones(8, 8, device="npu")
rows = torch.tensor([[0, 1], [2, 3], [3, 4]], device="npu")
pinned = torch.zeros(8, 8).pin_memory()
hole = torch.empty(8, 8, device="npu")
hole[:6] = 1
torch.npu.synchronize()
"""

# A line that ends in a rule's id is reported, and no other.
PROGRAMS = {
    "write after read": """
with on_side: y = x + 1
x.zero_()  # stream-race""",
    "two reads": """
with on_side: y = x + 1
z = x * 2""",
    "disjoint and interleaved views": """
with on_side: x[::2, ::2] += 1; x[1::2, 1::2] += 1
x[::2, 1::2] += 1; x.t()[::2, 1::2] += 1""",
    "views that share one element": """
with on_side: x[3].add_(1)
x[:, 5].sum()  # stream-race""",
    "a view in another dtype": """
with on_side: x.view(torch.uint8)[0, 3].zero_()
x[0, 1:].sum()
x[0, 0].neg()  # stream-race""",
    "an event that was recorded too early": """
with on_side: early = side.record_event(); x.add_(1)
main.wait_event(early)
x.sum()  # stream-race""",
    "order by way of the host": """
with on_side: x.add_(1); x.sum().item()
x.add_(1); done = main.record_event()
assert done.query()
with on_side: x.add_(1)""",
    "a blocking download waits for its own stream only": """
with on_side: x.add_(1)
x.cpu()  # stream-race""",
    "out=, and results of a list": """
with on_side: torch._foreach_add_([x], 1)
torch.mul(hole[:1].expand(8, 8), 2, out=x)  # stream-race""",
    "slices by index": """
with on_side: x.index_fill_(0, rows[0], 0); x[rows[1]] = 2
x[4:].sum()
x.index_select(0, rows[2])  # stream-race""",
    "gather races only with a write of everything": """
with on_side: x[7].zero_()
x.gather(1, rows); torch.npu.synchronize()
with on_side: x.zero_()
x.gather(1, rows)  # stream-race""",
    "batch norm writes its statistics in training only": """
norm = torch.nn.BatchNorm1d(8).npu().eval()
with on_side: norm(x)
norm(x); torch.npu.synchronize()
with on_side: norm.train()(x)
norm.running_var.sum()  # stream-race""",
    "a tiled tensor": """
tiled = torch_npu.npu_format_cast(x.half(), 29); side.wait_stream(main)
with on_side: tiled[:4].zero_()
tiled[4:].zero_()
tiled[3].zero_()  # stream-race""",
    "a copy between devices waits for both": """
x.add_(1)
y = x.to("npu:1"); x.add_(1); y.add_(1)""",
    "autograd orders its own streams": """
x.requires_grad_()
with on_side: y = (x * x).sum()
main.wait_stream(side); (y * 2).backward(); x.grad.sum()""",
    "a replay is work of the current stream": """
graph = torch.npu.NPUGraph()
with torch.npu.graph(graph): y = x * 2
with on_side: x.add_(1)
graph.replay()  # stream-race
main.wait_stream(side); graph.replay()
with on_side: y.sum()  # stream-race""",
    "a refill through NumPy": """
y = pinned.to("npu", non_blocking=True)
pinned.numpy()[3] = 1  # upload-overwritten
main.synchronize()""",
    "a refill through an older array": """
array = pinned.numpy()
for step in range(3):
    array[:] = step  # upload-overwritten
    x.copy_(pinned, non_blocking=True)""",
    "a refill that only the bytes give away": """
import numpy
array = numpy.asarray(pinned)
for step in range(3):
    array[:] = step
    x.copy_(pinned, non_blocking=True)  # upload-overwritten
main.synchronize(); x.copy_(pinned, non_blocking=True)
numpy.asarray(pinned)[3] = 7  # upload-overwritten
main.synchronize()""",
    "an older array, by byte range": """
import numpy
array = pinned.numpy()
pinned[2].copy_(x[2], non_blocking=True)
array[1].sum(); array[:2] += 1; array[::-1][4].tolist(); array[3, 0]; array[2].reshape(2, 4).T
array[[0, 1]]; numpy.zeros_like(array); numpy.copyto(array[0], array[1]); array[:, 1].shape
array[2, 7]  # download-not-awaited
array[::-1][5].tolist()  # download-not-awaited
numpy.sum(array[:, 1])  # download-not-awaited
array[2].fill(1)  # download-not-awaited
numpy.add(array[0], 1, out=array[2])  # download-not-awaited
array[0] = array[2]  # download-not-awaited
repr(array)  # download-not-awaited""",
    "the other half of a buffer, and reads of it": """
x[0].copy_(pinned[0], non_blocking=True)
pinned[1] = 5; pinned.numpy()[2] = 1; pinned.sum(); pinned.tolist()
main.synchronize(); pinned.numpy()[0] = 1""",
    "a wait of the stream is none of the host": """
with on_side: y = pinned.to("npu", non_blocking=True)
main.wait_stream(side)
pinned.copy_(torch.ones(8, 8))  # upload-overwritten""",
    "blocking and pageable copies": """
y = pinned.npu(); pinned.zero_(); pinned.copy_(x); pinned.sum()
pageable = torch.ones(8, 8); x.copy_(pageable, non_blocking=True); pageable.zero_()""",
    "a pinned buffer may be dropped at once": """
for step in range(3):
    x.copy_(torch.full((8, 8), step).pin_memory(), non_blocking=True)""",
    "there and back on one stream": """
x.copy_(pinned, non_blocking=True); pinned.copy_(x + 1, non_blocking=True)
main.synchronize(); pinned.sum()""",
    "every way to read a download": """
import numpy
pinned.copy_(x, non_blocking=True)
pinned[0]; pinned.shape; pinned.t(); torch.empty_like(pinned); pinned.is_pinned()
pinned[0, 0].item()  # download-not-awaited
pinned.numpy()  # download-not-awaited
numpy.asarray(pinned)  # download-not-awaited
pinned.mean()  # download-not-awaited
pinned.clone()  # download-not-awaited
pinned.double()  # download-not-awaited
torch.cat([pinned, pinned])  # download-not-awaited
x * pinned[0, 0]  # download-not-awaited
str(pinned)  # download-not-awaited""",
    "saving a download": """
import io, pickle
torch.save(x.cpu(), io.BytesIO())
state = {"x": x.to("cpu", non_blocking=True)}
torch.save(state, io.BytesIO())  # download-not-awaited
pickle.dumps(state)  # download-not-awaited
main.synchronize(); pinned[0].copy_(x[0], non_blocking=True)
torch.save([state, pinned[1]], io.BytesIO())""",
    "NumPy's functions that are no ufuncs": """
import numpy
array = pinned.numpy()
pinned[2].copy_(x[2], non_blocking=True)
numpy.concatenate([array[0], array[1]]); array.item(0); array[0].argmax(); numpy.transpose(array)
numpy.concatenate([array[0], array[2]])  # download-not-awaited
numpy.where(array)  # download-not-awaited
array.argmax()  # download-not-awaited
array[2].item(0)  # download-not-awaited
float(array[2, 0, ...])  # download-not-awaited""",
    "the host waits for a size that depends on values": """
pinned.copy_(x, non_blocking=True); x[x > 0]; pinned.sum()
pinned.copy_(x, non_blocking=True); x[:2].repeat_interleave(rows[1], 0); pinned.sum()
pinned.copy_(x, non_blocking=True); x[rows]; x.repeat_interleave(2)
x[:2].repeat_interleave(rows[1], 0, output_size=5)
pinned.sum()  # download-not-awaited""",
    "indices that are a strided view": """
with on_side: x[1].zero_()
x[rows[:, 0]]
x[rows[:, 1]]  # stream-race
x[rows.t()]  # stream-race""",
    "adding by index to what nothing wrote": """
new = lambda: torch.empty(8, 8, dtype=torch.int64, device="npu")
ones = x.long()
new().scatter_add_(0, ones, ones)  # unwritten-read
new().scatter_add(0, ones, ones)  # unwritten-read
new().index_put_((rows[0],), ones[:2], accumulate=True)  # unwritten-read
new().index_add_(0, ones.repeat(5, 1).flatten(), ones.repeat(40, 1))  # unwritten-read
new().scatter_reduce_(0, ones, ones, "amax")  # unwritten-read
new().scatter_reduce_(0, ones, ones, "amax", include_self=False)[1].sum()
new().scatter_add_(0, ones[:0], ones); hole.scatter_add_(0, ones, x)[:6].sum()""",
    "operators that only rearrange": """
pad = torch.nn.functional.pad
pad(hole[None], (1, 1), mode="replicate")[0, :6].sum(); torch.diag_embed(hole)[:6].sum()
hole.narrow_copy(1, 0, 2)[:6].sum(); torch_npu.npu_slice(hole, [0, 0], [6, 8]).sum()
turned = torch_npu.npu_transpose(hole, [1, 0]); turned[:, :6].sum()
turned.sum()  # unwritten-read
hole.fill_diagonal_(1).trace()""",
    "a prefetcher with no record_stream": """
for step in range(3):
    with on_side:
        batch = pinned.to("npu", non_blocking=True)  # freed-while-in-use
    main.wait_stream(side); batch.sum(); del batch""",
    "a wait between the free and the reuse": """
with on_side: y = x * 2
del x; main.wait_stream(side); torch.ones(8, 8, device="npu")""",
    "a hole follows its copies": """
moved = torch.cat([x, hole.clone().t().contiguous().half().float()]).flip(0)
moved[:8, :6].sum(); moved[8:].sum(); hole.cpu(); hole[rows[0]].sum()
moved[0].sum()  # unwritten-read
hole[rows[2] + 3].sum()  # unwritten-read""",
    "in place, and item": """
hole[7, 0].item()  # unwritten-read
hole.mul_(0)  # unwritten-read
hole.sum()""",
    "arguments that are not read": """
torch.addmm(hole, x, x, beta=0); torch.zeros_like(hole).sum(); hole.new_ones(3).sum()
torch.nn.grad.conv2d_input((1, 1, 8, 8), x[None, None, :3, :3], x[None, None, :6, :6])
torch.addmm(hole, x, x)  # unwritten-read""",
    "ways to fill": """
import ctypes
new = lambda dtype=None: torch.empty(8, 8, dtype=dtype, device="npu")
new().normal_().sum(); torch.mm(x, x, out=new()).sum(); new().addmm_(x, x, beta=0).sum()
new().masked_fill_(x > 0, 1).sum(); new(torch.uint8).masked_fill_(x > 0, 253).sum()
new().scatter_(1, x.cumsum(1).long() - 1, x).sum(); torch.where(x > 0, x, new()).sum()
hole[rows[1] + 4] = 1; hole.sum()
raw = new(); ctypes.memset(raw.data_ptr(), 0, 256); raw.sum()""",
    "a write by index that leaves a hole": """
hole[rows[2] + 2] = 1
hole.sum()  # unwritten-read""",
    "small integers": """
small = torch.empty(9, dtype=torch.uint8, device="npu"); small[:8] = 253; small[:8].sum()
small.sum()  # unwritten-read""",
    "a cast keeps small integers that look unwritten": """
cache = torch.empty(64, dtype=torch.int8, device="npu"); cache[:16] = -3
assert cache.float()[:16].tolist() == [-3] * 16""",
    "resize_ keeps the old bytes only": """
x.resize_(9, 8); x[:8].sum()
x.sum()  # unwritten-read""",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name):
    report = check_source(PRELUDE + PROGRAMS[name])
    assert set(blamed(report.errors)) == set(marked(PROGRAMS[name])), report


def test_a_race_names_both_ends_and_folds_its_repeats():
    report = check_source(
        PRELUDE
        + """
for step in range(4):
    with on_side:
        x.add_(1)
    x.sum()
    torch.npu.synchronize()"""
    )
    [race] = report.errors
    write, read = race.ends
    assert (write.source, write.operator, write.action) == ("x.add_(1)", "add_", "writes")
    assert (read.source, read.stream, read.action) == ("x.sum()", "npu:0 default stream", "reads")
    assert (race.count, race.at, read.line - write.line) == (4, read, 1)


def test_tensors_older_than_the_check_and_other_threads_are_watched():
    x, side = torch.ones(4, device="npu"), torch.npu.Stream()

    def work():
        with torch.npu.stream(side):
            x.add_(1)

    with softnpu.check() as report:
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        x.sum()
    assert blamed(report.errors) == [("stream-race", "x.sum()")]


def test_an_array_over_pinned_memory_acts_as_any_other():
    def work(tensor):
        array = same = tensor.numpy()
        array += 1
        array[array > 9] = 0
        array[1, ::-1] = [5, 6, 7, 8]
        np.add.at(array, (0, 0), 2)
        assert array is same and torch.from_numpy(array).data_ptr() == tensor.data_ptr()
        results = [
            array,
            array[0],
            array[1, 2],
            array.mean(0),
            array @ array.T,
            array[None, ..., 1],
        ]
        results += [np.concatenate([array, array]), np.sort(array), divmod(array, 2), list(array)]
        return repr(results), pickle.dumps(array), tensor.tolist()

    values = torch.arange(12.0).view(3, 4)
    with softnpu.check():
        torch.ones(1, device="npu").to("cpu", non_blocking=True)
        assert work(values.pin_memory()) == work(values)


def test_one_run_lists_every_refusal_for_every_chip():
    source = """
        x = torch.ones(4, device="npu")
        assert x.to(torch.float8_e4m3fn).float().tolist() == [1] * 4
        x.view([1] * 8 + [4]).neg()
        x.bfloat16()
    """
    report = check_source(source)
    assert [found.rule for found in report.errors] == ["float8-cast", "rank-above-8"]
    errors = {chip: verdict.errors for chip, verdict in report.verdicts.items()}
    assert (errors["Ascend950"], errors["Ascend910B4"], errors["Ascend310P3"]) == (1, 2, 3)
    assert len(check_source(source, chips="ascend910a").errors) == 3
    with pytest.raises(RuntimeError, match="float8-cast"):
        torch.ones(4, device="npu").to(torch.float8_e4m3fn)


def test_an_overflow_is_blamed_where_it_arises():
    source = """
        x = torch.full((9,), 300.0, device="npu").half()
        masked = x.masked_fill(x > 0, float("-inf")) + 1
        x.clamp(max=float("inf")); torch.full((3,), float("inf"), dtype=x.dtype, device="npu")
        big = (x.float() * 300).half()  # float16-overflow
        (big - big).add_(1); torch.empty(4, device="npu").half()
        x[8:].mul_(300)  # float16-overflow
    """
    report = check_source(source, chips="Ascend310P3")
    assert blamed(report.warnings) == marked(source)
    assert report.passed and not check_source(source, chips="Ascend310P3", strict=True).passed


@pytest.mark.parametrize("name", ["npu_prompt_flash_attention", "npu_fused_infer_attention_score"])
def test_inference_attention_tells_of_a_mask_made_for_sdpa(name):
    source = f"""
        q = torch.ones(2, 2, 4, 16, device="npu").half()
        keep = torch.ones(4, 4, dtype=torch.bool, device="npu").tril()
        attend, options = torch_npu.{name}, dict(num_heads=2, input_layout="BNSD")
        attend(q, q, q, atten_mask=~keep, **options)
        attend(q, q, q, atten_mask=keep, **options)  # row-masked-whole
    """
    warnings = blamed(check_source(source).warnings)
    assert [each for each in warnings if each[0] == "row-masked-whole"] == marked(source)


def test_float64_is_not_doubted_where_the_card_is_known_to_take_it():
    source = """
        x = torch.ones(4, dtype=torch.float64).npu()
        (x * x).sin() + x
        x.relu()  # undocumented-dtype
    """
    assert blamed(check_source(source).warnings) == marked(source)


def test_costs_count_calls_and_bytes_and_never_fail():
    report = check_source(
        """
        x = torch.rand(256, device="npu")
        x.sum().item()
        for step in range(7):
            x.cpu()
            x.lgamma()
            torch.ones(4).npu()
        """,
        strict=True,
    )
    costs = [(found.rule, found.count, found.bytes) for found in report.findings]
    assert costs == [("sync-in-loop", 7, 7 * 1024), ("host-fallback", 7, 7 * 1024)]
    assert report.passed


class RandomProgram:
    """Runs random steps, and keeps the graph of happens-before, with a set of elements for each
    access. It knows nothing of clocks or of byte ranges."""

    SIZE = 6
    HOST = "host"

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.streams = [torch.npu.current_stream(), torch.npu.Stream(), torch.npu.Stream()]
        self.last = dict.fromkeys([0, 1, 2, self.HOST], frozenset())  # with all before it
        self.steps = itertools.count()
        self.events, self.tensors, self.freed = [], [], []
        self.pinned = self.block(torch.zeros(self.SIZE, self.SIZE).pin_memory(), None)
        self.expected = set()

    def block(self, tensor, home):
        return {"tensor": tensor, "home": home, "accesses": [], "recorded": set()}

    def enqueue(self, stream, after=frozenset()):
        step = next(self.steps)
        self.last[stream] = self.last[stream] | self.last[self.HOST] | after | {step}
        return step

    def view(self, block):
        """A random view of the block, and its elements."""
        parts = []
        for _ in range(2):
            start = self.random.randrange(self.SIZE)
            stop = self.random.randint(start + 1, self.SIZE)
            parts.append(slice(start, stop, self.random.randint(1, 3)))
        labels = torch.arange(self.SIZE**2).view(self.SIZE, -1)
        pair = block["tensor"], labels
        if self.random.random() < 0.3:
            pair = [each.t() for each in pair]
        view, elements = (each[tuple(parts)] for each in pair)
        return view, set(elements.flatten().tolist())

    def access(self, stream, block, elements, writes):
        step = self.enqueue(stream)
        before = self.last[stream]
        for earlier, _, theirs, wrote in block["accesses"]:
            if earlier not in before and elements & theirs and (writes or wrote):
                self.expected.add("race")
        block["accesses"].append((step, stream, elements, writes))
        for freed in self.freed:
            if writes and freed["home"] == block["home"] and freed["died"] < block["born"]:
                safe = before | self.last[freed["home"]] | freed["awaited"]
                if any(use not in safe for use, *_ in freed["accesses"]):
                    self.expected.add("reuse")

    def allocate(self, stream):
        block = self.block(torch.zeros(self.SIZE, self.SIZE, device="npu"), stream)
        block["born"] = next(self.steps)
        self.tensors.append(block)
        self.access(stream, block, set(range(self.SIZE**2)), writes=True)
        if self.random.random() < 0.7:
            self.synchronize(stream)

    def write(self, stream):
        block = self.random.choice(self.tensors)
        view, elements = self.view(block)
        view.add_(1)
        self.access(stream, block, elements, writes=True)

    def read(self, stream):
        block = self.random.choice(self.tensors)
        view, elements = self.view(block)
        view.to("cpu", non_blocking=True)
        self.access(stream, block, elements, writes=False)

    def transfer(self, stream):
        """Between the pinned buffer and the corner of a tensor."""
        block, down = self.random.choice(self.tensors), self.random.random() < 0.5
        view, elements = self.view(self.pinned)
        corner = block["tensor"][: view.size(0), : view.size(1)]
        to, source = (view, corner) if down else (corner, view)
        to.copy_(source, non_blocking=True)
        cells = itertools.product(*map(range, view.shape))
        self.access(stream, block, {row * self.SIZE + column for row, column in cells}, not down)
        self.access(stream, self.pinned, elements, writes=down)

    def use_on_host(self, stream):
        view, elements = self.view(self.pinned)
        writes = self.random.random() < 0.5
        view.add_(1) if writes else view.tolist()
        self.access(self.HOST, self.pinned, elements, writes)

    def record(self, stream):
        self.enqueue(stream)
        self.events.append((self.streams[stream].record_event(), self.last[stream]))

    def wait(self, stream):
        if self.events:
            event, before = self.random.choice(self.events)
            if self.random.random() < 0.25:
                event.synchronize()
                self.last[self.HOST] |= before
            else:
                event.wait()
                self.enqueue(stream, before)

    def wait_stream(self, stream):
        other = self.random.randrange(3)
        self.streams[stream].wait_stream(self.streams[other])
        self.enqueue(stream, self.last[other])

    def synchronize(self, stream):
        self.streams[stream].synchronize()
        self.last[self.HOST] |= self.last[stream]

    def record_stream(self, stream):
        block = self.random.choice(self.tensors)
        block["tensor"].record_stream(self.streams[stream])
        block["recorded"].add(stream)

    def free(self, stream):
        if len(self.tensors) > 1:
            block = self.tensors.pop(self.random.randrange(len(self.tensors)))
            block["tensor"], block["died"] = None, next(self.steps)
            block["awaited"] = frozenset().union(*(self.last[each] for each in block["recorded"]))
            self.freed.append(block)

    def run(self, limit):
        """Stops at the first hazard, and returns the count of steps before it."""
        weights = {
            self.allocate: 3,
            self.write: 3,
            self.read: 4,
            self.transfer: 1,
            self.use_on_host: 1,
            self.record: 2,
            self.wait: 2,
            self.wait_stream: 3,
            self.synchronize: 1,
            self.record_stream: 1,
            self.free: 3,
        }
        steps = [self.allocate, *self.random.choices([*weights], [*weights.values()], k=30)]
        for done, step in enumerate(steps[:limit]):
            stream = self.random.randrange(3)
            with torch.npu.stream(self.streams[stream]):
                step(stream)
            if self.expected:
                return done
        return None


def test_random_programs_agree_with_happens_before():
    def run(seed, limit=None):
        torch.npu.synchronize()
        with softnpu.check() as report:
            program = RandomProgram(seed)
            safe_steps = program.run(limit)
        rules = [finding.rule for finding in report.errors]
        found = {"reuse" if rule == "freed-while-in-use" else "race" for rule in rules}
        assert found == program.expected, f"seed {seed}\n{report}"
        return rules, safe_steps

    outcomes = []
    for seed in range(1000):
        rules, safe_steps = run(seed)
        if rules:
            run(seed, safe_steps)  # nothing is found any sooner
        outcomes += rules or ["clean"]
    for outcome in ("clean", "stream-race", "freed-while-in-use"):
        assert outcomes.count(outcome) > 30, outcome
    assert {"upload-overwritten", "download-not-awaited"} <= set(outcomes)
