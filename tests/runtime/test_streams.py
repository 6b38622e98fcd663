"""Streams and events."""

import ctypes
import re
import time

import pytest
import torch

npu = torch.npu

MILLISECOND = 1_000_000


def test_streams_come_from_pools_of_32():
    normal = {npu.Stream() for _ in range(70)}
    high = {npu.Stream(priority=-5) for _ in range(70)}
    assert len(normal) == len(high) == 32
    assert len({stream.npu_stream for stream in normal | high | {npu.default_stream()}}) == 65
    assert {stream.priority for stream in high} == {-1} and npu.Stream(priority=3) in normal


def test_a_stream_is_equal_only_to_itself():
    stream = npu.Stream("npu:1")
    assert re.fullmatch(r"<torch_npu.npu.Stream device=npu:1 npu_stream=0x[0-9a-f]+>", repr(stream))
    assert npu.ExternalStream(stream.npu_stream) == stream != npu.default_stream(1)
    assert stream != "stream" and stream not in (None, 0)
    assert npu.ExternalStream(0x1000) == npu.ExternalStream(0x1000) != npu.ExternalStream(0x2000)
    assert npu.ExternalStream(0x1000).npu_stream == 0x1000


def test_a_context_restores_the_device_and_both_streams():
    here, there = npu.SyncLaunchStream(), npu.Stream(1)
    with npu.stream(here):
        with pytest.raises(KeyError), npu.stream(there), npu.stream(None):
            assert npu.current_device() == 1 and npu.current_stream() == there
            raise KeyError
        assert npu.current_device() == 0 and npu.current_stream() == here
        assert npu.current_stream(1) == npu.default_stream(1)
    assert npu.current_stream() == npu.default_stream()


def test_pytorchs_own_streams_and_events_mix_with_ours():
    generic = torch.Stream(device="npu")
    with generic:
        assert npu.current_stream() == generic == torch.accelerator.current_stream()
        start, end = torch.Event(enable_timing=True), torch.Event(enable_timing=True)
        start.record()
        npu._sleep(2 * MILLISECOND)
        npu.current_stream().record_event(end)
    npu.current_stream().wait_stream(generic)
    torch.accelerator.synchronize()
    assert start.elapsed_time(end) >= 2
    with npu.Stream() as ours:
        assert torch.accelerator.current_stream() == ours


def test_a_sleep_holds_up_its_stream_and_those_that_wait_for_it():
    sleeper, follower = npu.Stream(), npu.Stream(1)
    start, end = npu.Event(enable_timing=True), npu.Event(enable_timing=True)
    before = time.monotonic()
    with npu.stream(sleeper):
        start.record()
        npu._sleep(200 * MILLISECOND)
    follower.wait_stream(sleeper)
    follower.record_event(end)
    finished = end.query() or sleeper.query() or follower.query()
    assert not finished or time.monotonic() - before >= 0.2
    assert npu.default_stream().query()
    end.synchronize()
    assert time.monotonic() - before >= 0.2 and end.query() and sleeper.query()
    assert start.elapsed_time(end) >= 200
    assert end.recorded_time() - start.recorded_time() >= 200_000


def test_an_event_before_it_is_recorded():
    event, timed = npu.Event(), npu.Event(enable_timing=True)
    assert repr(event) == "<torch_npu.npu.Event uninitialized>" and event.query()
    event.wait(), event.synchronize(), timed.record()
    with pytest.raises(RuntimeError, match="Both events must be recorded"):
        timed.elapsed_time(event)
    event.record()
    assert repr(event) == f"<torch_npu.npu.Event {event.npu_event:#x}>"
    with pytest.raises(RuntimeError, match="enable_timing=True"):
        timed.elapsed_time(event)


def test_bad_streams_and_events_are_refused():
    event = npu.current_stream().record_event()
    with pytest.raises(RuntimeError, match="does not match recording stream's device 1"):
        event.record(npu.Stream(1))
    with pytest.raises(RuntimeError, match="no stream with id 999"):
        npu.set_stream(npu.Stream(stream_id=999, device_index=0))
    with pytest.raises(ValueError, match="is on npu:1, not on 0"):
        npu.ExternalStream(npu.Stream(1).npu_stream, 0)
    for misuse in (event.record, event.wait, event.elapsed_time, npu.current_stream().wait_event):
        with pytest.raises((TypeError, AttributeError)):
            misuse("stream")


def test_the_autograd_profiler_times_operators_quietly(capfd):
    values = torch.ones(64, 64, device="npu")
    with torch.autograd.profiler.profile(use_device="npu", profile_memory=True) as profile:
        values.sin()
    (sine,) = [event for event in profile.function_events if event.name == "aten::sin"][:1]
    assert sine.device_time_total > 0 and sine.device_memory_usage == 64 * 64 * 4 + 512
    assert "frame #" not in capfd.readouterr().err


def test_ctypes_takes_streams_and_events_as_their_handles():
    stream = npu.Stream()
    event = stream.record_event()
    assert ctypes.c_void_p.from_param(stream).value == stream.npu_stream
    assert ctypes.c_void_p.from_param(event).value == event.npu_event


@pytest.mark.parametrize("use", [npu.set_stream, npu.stream])
def test_what_is_not_a_stream_is_named(use):
    with pytest.raises(TypeError, match="must be a Stream, but got <class 'int'>"):
        use(3)


def test_a_subclass_of_event_can_be_shared():
    class Named(torch.npu.Event):
        pass

    event = Named(interprocess=True)
    assert isinstance(event, Named)
    assert torch.npu.Event.from_ipc_handle(0, event.ipc_handle()).query()
