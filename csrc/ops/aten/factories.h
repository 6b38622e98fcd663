#pragma once

#include <ATen/core/Tensor.h>

namespace softnpu::ops {

inline c10::TensorOptions options_of(std::optional<c10::ScalarType> dtype,
                                     std::optional<c10::Layout> layout,
                                     std::optional<c10::Device> device,
                                     std::optional<bool> pin_memory) {
  return c10::TensorOptions().dtype(dtype).layout(layout).device(device).pinned_memory(pin_memory);
}

// The device that a factory allocates on, once its options have passed the card's checks.
c10::DeviceIndex device_to_allocate_on(const char* factory, const c10::TensorOptions& options);

// Fills memory that holds no values yet, if deterministic mode does so on the card.
at::Tensor filled_if_deterministic(at::Tensor tensor);

inline bool is_channels_last(std::optional<c10::MemoryFormat> format) {
  return format == c10::MemoryFormat::ChannelsLast || format == c10::MemoryFormat::ChannelsLast3d;
}

}  // namespace softnpu::ops
