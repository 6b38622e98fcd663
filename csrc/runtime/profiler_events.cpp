#include "runtime/profiler_events.h"

namespace softnpu::runtime {

EventScope begin_event(const std::string& name) {
  auto scope = std::make_unique<at::RecordFunction>(at::RecordScope::FUNCTION);
  if (scope->isActive()) {
    scope->before(name);
  }
  return scope;
}

void record_events(std::span<const char* const> names) {
  for (const char* name : names) {
    begin_event(name);
  }
}

}  // namespace softnpu::runtime
