// The scopes that the card records for PyTorch's profiler.
#pragma once

#include <ATen/record_function.h>

#include <memory>
#include <span>
#include <string>

namespace softnpu::runtime {

inline bool profiling() {
  return at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION).has_value();
}

// The scope ends with the object. Ask profiling() first.
using EventScope = std::unique_ptr<at::RecordFunction>;
EventScope begin_event(const std::string& name);

// Records the steps of the card's work, which the engine does here in one go.
void record_events(std::span<const char* const> names);

}  // namespace softnpu::runtime
