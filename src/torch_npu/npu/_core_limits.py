"""Limits on the cores of a device or a stream. They are kept, and change no value here."""

from torch_npu._errors import ErrorCode, error_suffix
from torch_npu.npu._properties import get_device_properties
from torch_npu.npu._utils import _checked_index
from torch_npu.npu.streams import Stream

_device_limits: dict[int, dict[str, int]] = {}
_stream_limits: dict[Stream, dict[str, int]] = {}


def _limited(limits: dict[str, int], device: int, cube_num: int, vector_num: int) -> dict[str, int]:
    properties = get_device_properties(device)
    for key, count in (("cube_core_num", cube_num), ("vector_core_num", vector_num)):
        if count == -1:
            continue
        if not isinstance(count, int) or not 0 <= count <= getattr(properties, key):
            raise RuntimeError(
                f"{key} must be -1 or from 0 to {getattr(properties, key)}, got {count!r}"
                + error_suffix(ErrorCode.VALUE)
            )
        limits = {**limits, key: count}
    return limits


def get_device_limit(device: int) -> dict[str, int]:
    """The cores that a device may use."""
    index = _checked_index(device, AssertionError)
    properties = get_device_properties(index)
    all_cores = {key: getattr(properties, key) for key in ("cube_core_num", "vector_core_num")}
    return dict(_device_limits.get(index, all_cores))


def set_device_limit(device: int, cube_num: int = -1, vector_num: int = -1) -> None:
    """Limits the cores of a device, once per process."""
    if _device_limits:
        raise RuntimeError(
            f"set_device_limit can only be called once{error_suffix(ErrorCode.PARAMETER)}"
        )
    index = _checked_index(device, AssertionError)
    _device_limits[index] = _limited(get_device_limit(index), index, cube_num, vector_num)


def _check_stream(stream: object) -> None:
    if not isinstance(stream, Stream):
        raise AssertionError(
            f"stream must be a torch.npu.Stream, got {stream!r}{error_suffix(ErrorCode.TYPE)}"
        )


def get_stream_limit(stream: Stream) -> dict[str, int]:
    """The cores that a stream may use: its own limit, or else its device's."""
    _check_stream(stream)
    return dict(_stream_limits.get(stream) or get_device_limit(stream.device_index))


def set_stream_limit(stream: Stream, cube_num: int = -1, vector_num: int = -1) -> None:
    """Limits the cores of a stream."""
    limits = get_stream_limit(stream)
    _stream_limits[stream] = _limited(limits, stream.device_index, cube_num, vector_num)


def reset_stream_limit(stream: Stream) -> None:
    """Gives a stream its device's limit again."""
    _check_stream(stream)
    _stream_limits.pop(stream, None)
