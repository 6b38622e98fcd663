"""Runs a compiled graph as replays: once eagerly, then captured, for each set of inputs' shapes."""

import functools
import threading
import weakref
from collections.abc import Callable, Collection, Hashable
from typing import Any, Literal

import torch

from softnpu import _native
from torch_npu._compat import compiler
from torch_npu._errors import warn
from torch_npu._tensors import without_repeats
from torch_npu.npu import _devices, streams
from torch_npu.npu.graphs import NPUGraph, _capture_stream

Boxed = Callable[[list[Any]], Any]  # it may empty the list
Phase = Literal["inference", "forward", "backward"]
# What becomes of outputs that are still in use at the next call. Guarded ones are left alone within
# a step, and raise once a later step has overwritten them.
Outputs = Literal["guarded", "overwritten", "cloned"]

_OVERWRITTEN = (
    "Error: accessing tensor output of NPUGraphs that has been overwritten by a subsequent run. "
    "Clone the tensor outside of torch.compile() to keep it."
)
_REFUSALS = "[rule capture-", "cannot be captured"
_MOST_WARM_UPS = 1024

_lock = threading.RLock()
# The storages that each recording gives out or takes by address, for its backward to do likewise.
_stable: "weakref.WeakValueDictionary[int, _Recording]" = weakref.WeakValueDictionary()
# Of those, the ones that it gives out.
_producers: "weakref.WeakValueDictionary[int, _Recording]" = weakref.WeakValueDictionary()


def _is_random(node: torch.fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def capturing_device(graph: torch.fx.GraphModule) -> int | None:
    """The one device whose replay does all that the graph does, if there is one.

    A replay repeats no work of the host's, so that may only compute constants.
    """
    devices = compiler.devices_at_edges(graph) | {
        device
        for node, device in compiler.devices_of_nodes(graph).items()
        if device.type != "cpu" or _is_random(node)
    }
    match [device for device in devices if device.type != "meta"]:
        case [only] if only.type == "npu":
            fits = compiler.get_first_incompatible_cudagraph_node(graph) is None
            return only.index if fits else None
    return None


class _Steps:
    """A step ends at a mark, or else at a call of a compiled function if no backward is due."""

    number = 0
    marks = 0
    backward_due = False
    _last: Hashable = None

    @classmethod
    def enter(cls, phase: Phase) -> None:
        marks = cls.marks + compiler.cuda_step_marks()  # CUDA's mark serves too
        now = marks, None if marks else compiler.calls_of_compiled_functions()
        if phase != "backward" and now != cls._last and (marks or not cls.backward_due):
            cls.number += 1
        cls._last = now
        if phase != "inference":
            cls.backward_due = phase == "forward"


def mark_step_begin() -> None:
    _Steps.marks += 1


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _Recording:
    """A graph, the buffers that its inputs are copied to, and its outputs."""

    def __init__(self, function: Boxed, inputs: list[Any], by_address: set[int], pool: Any) -> None:
        with torch.inference_mode(False):
            self.buffers = {
                index: each.new_empty_strided(each.shape, each.stride()).detach()
                for index, each in enumerate(inputs)
                if isinstance(each, torch.Tensor) and index not in by_address
            }
        self.graph = NPUGraph()
        with streams.stream(_capture_stream()):
            self.graph.capture_begin(pool, "thread_local")
            try:
                outputs = function([self.buffers.get(i, each) for i, each in enumerate(inputs)])
            except BaseException:
                self.graph.reset()
                raise
            self.graph.capture_end()

        # A view of a caller's tensor is made anew at each call: holding it would keep that alive.
        callers = {_address(inputs[index]): index for index in by_address}
        self.views: dict[int, tuple[Any, ...]] = {}
        self.outputs = list(outputs)
        for position, output in enumerate(outputs):
            if isinstance(output, torch.Tensor) and output.numel():
                _stable[_address(output)] = self
                if (index := callers.get(_address(output))) is not None:
                    self.views[position] = index, output.dtype, _geometry(output)
                    self.outputs[position] = None
                else:
                    _producers[_address(output)] = self
        _stable.update(dict.fromkeys(callers, self))
        self.lent: list[weakref.ref[torch.UntypedStorage]] = []
        self.step = 0

    def is_idle(self) -> bool:
        return not any(storage() is not None for storage in self.lent)

    def run(self, inputs: list[Any], policy: Outputs) -> list[Any]:
        for index, buffer in self.buffers.items():
            without_repeats(buffer).copy_(without_repeats(inputs[index]))
        self.graph.replay()
        for reference in self.lent:
            if (storage := reference()) is not None:
                _native.revoke_storage(storage, _OVERWRITTEN)

        storages: dict[int, torch.UntypedStorage] = {}
        results = [
            self._give(each, policy, storages) if isinstance(each, torch.Tensor) else each
            for each in self.outputs
        ]
        for position, (index, dtype, geometry) in self.views.items():
            results[position] = _over(inputs[index].untyped_storage(), dtype, geometry)
        if policy == "guarded":
            self.lent = [weakref.ref(storage) for storage in storages.values()]
        self.step = _Steps.number
        return results

    @staticmethod
    def _give(output: torch.Tensor, policy: Outputs, storages: dict[int, Any]) -> torch.Tensor:
        if policy == "overwritten":
            return output.detach()
        if output.is_conj() or output.is_neg():
            return output.clone()
        address = _address(output)
        if address not in storages:
            whole = output.untyped_storage()
            storages[address] = whole.clone() if policy == "cloned" else _native.lend_storage(whole)
        return _over(storages[address], output.dtype, _geometry(output))


def _geometry(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _over(storage: torch.UntypedStorage, dtype: torch.dtype, geometry: Any) -> torch.Tensor:
    return _native.empty_strided((0,), (1,), storage.device.index, dtype).set_(storage, *geometry)


class _Case:
    """The recordings for one set of shapes and addresses. It has none after its first call.

    A graph keeps the pages of its inputs from being reused, so it must go when one of them does.
    """

    def __init__(self, in_place: list[torch.Tensor], drop: Callable[[Any], None]) -> None:
        self.recordings: list[_Recording] = []
        # Another recording's output is a new storage at each step, over memory that stays.
        self._owners = [
            (weakref.ref(_producers.get(address) or each.untyped_storage(), drop), address)
            for each in in_place
            if (address := _address(each))
        ]

    def has_moved(self) -> bool:
        """Whether a storage has been given other memory, as by `resize_`."""
        return any(
            isinstance(owner := reference(), torch.UntypedStorage) and owner.data_ptr() != address
            for reference, address in self._owners
        )


class Replayed:
    """`static` and `mutated` inputs are used where they lie, and the others are copied."""

    def __init__(
        self,
        function: Boxed,
        *,
        device: int,
        phase: Phase,
        static: Collection[int],
        mutated: Collection[int],
        outputs: Outputs = "guarded",
        limit: int = 64,
        pool: Any = None,
    ) -> None:
        compiler.mark_boxed(self)
        self._function = function
        self._device = device
        self._phase = phase
        # A backward's saved tensors are static only if a replay made them.
        self._by_address = {*mutated, *(() if phase == "backward" else static)}
        # Autograd holds a forward's outputs, and may keep a backward's as gradients.
        self._outputs = outputs if phase == "inference" else "guarded"
        self._room = limit
        self._pool = pool
        # A case leaves these whenever a tensor dies, on any thread.
        self._recorded: dict[Hashable, _Case] = {}
        self._warm: dict[Hashable, _Case] = {}

    def __call__(self, inputs: list[Any]) -> Any:
        with _lock:
            _Steps.enter(self._phase)
            if not _native.is_capturing() and (recording := self._recording_for(inputs)):
                results = recording.run(inputs, self._outputs)
                inputs.clear()
                return results
        return self._function(inputs)

    def _recording_for(self, inputs: list[Any]) -> _Recording | None:
        by_address, parts = set(), []
        for index, each in enumerate(inputs):
            if not isinstance(each, torch.Tensor):
                parts.append(each)
            elif index in self._by_address or (
                self._phase == "backward" and _address(each) in _stable
            ):
                by_address.add(index)
                parts.append((each.data_ptr(), each.shape, each.stride()))
            else:
                parts.append((each.shape, each.stride()))
        key = tuple(parts)

        if (case := self._recorded.get(key) or self._warm.get(key)) is None:
            if len(self._warm) == _MOST_WARM_UPS:
                self._warm.clear()
            drop = functools.partial(_drop, weakref.ref(self), key)
            self._warm[key] = _Case([inputs[index] for index in by_address], drop)
            return None
        for recording in case.recordings:
            if recording.is_idle() or (
                self._phase != "backward" and recording.step < _Steps.number
            ):
                return recording
        if self._room <= 0:
            return None
        self._drop_moved()
        if new := self._record(inputs, by_address):
            self._room -= 1
            case.recordings.append(new)
            self._recorded[key] = self._warm.pop(key, case)
        return new

    def drop(self, key: Hashable) -> None:
        self._recorded.pop(key, None)
        self._warm.pop(key, None)

    def _drop_moved(self) -> None:
        for key, case in self._recorded.copy().items():
            if case.has_moved():
                self.drop(key)

    def _record(self, inputs: list[Any], by_address: set[int]) -> _Recording | None:
        try:
            with _devices.device(self._device):
                return _Recording(self._function, inputs, by_address, self._pool)
        except RuntimeError as error:
            if not any(sign in str(error) for sign in _REFUSALS):
                raise
            warn(f"torch.compile runs a graph without replay, as it cannot be captured: {error}")
            self._room = 0
            return None


def _drop(replayed: "weakref.ref[Replayed]", key: Hashable, _dead: Any) -> None:
    if (alive := replayed()) is not None:
        alive.drop(key)
