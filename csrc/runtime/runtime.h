// The machine of devices that first use creates, and each thread's position in it.
#pragma once

#include <c10/core/Stream.h>

#include "device/memory/memory.h"
#include "device/streams.h"

namespace softnpu::runtime {

struct Runtime {
  Runtime(const device::Settings& settings, device::AllocatorConfig config,
          c10::DeviceIndex devices);

  c10::DeviceIndex devices;
  device::Streams streams;
  device::Memory memory;
};

// Initializes on first use, and throws as ensure_initialized does.
Runtime& instance();

// For what must work in a forked child too, such as freeing. First use must have come before.
Runtime& unchecked_instance();

// This thread's current stream and MemPool on a device. A capture brings a pool of its own.
device::Place current_place(c10::DeviceIndex device);
void set_current_stream(device::StreamId stream);
// Returns the one that it replaces.
uint64_t exchange_pool(c10::DeviceIndex device, uint64_t pool);

// Makes a stream and a pool this thread's current ones on their device.
class PlaceScope {
 public:
  explicit PlaceScope(device::Place place);
  ~PlaceScope();
  PlaceScope(const PlaceScope&) = delete;
  PlaceScope& operator=(const PlaceScope&) = delete;

 private:
  device::Place outer_;
};

c10::Stream to_stream(device::StreamId id);
// Throws unless `stream` is one of the machine's.
device::StreamId checked_stream(c10::Stream stream);

// The host's waits, which the sync debug mode checks.
void synchronize_stream(device::StreamId stream);
void synchronize_device(c10::DeviceIndex device);

}  // namespace softnpu::runtime
