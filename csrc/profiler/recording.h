// What a profiler gathers between its start and its stop. Times are the host's, in nanoseconds of
// the steady clock.
#pragma once

#include <cstdint>
#include <deque>
#include <string>

#include "card/kernel_labels.h"

namespace softnpu::profiler {

inline constexpr int kNoScope = -1;

// Of each tensor: "4,512;512", "Half;Float", "FRACTAL_NZ;ND".
struct Operands {
  std::string shapes;
  std::string dtypes;
  std::string formats;
};

// A span of the host's time: an operator, a range of the user's, or a Python call.
struct Scope {
  std::string name;
  bool is_python = false;
  int thread = 0;
  int64_t start = 0;
  int64_t end = 0;
  int parent = kNoScope;  // of the same kind
  int caller = kNoScope;  // the Python call that an operator is in
  int64_t sequence = -1;
  uint64_t forward_thread = 0;
  Operands inputs;
};

// A task of launch.
struct Work {
  std::string op;  // "aten::add.Tensor"
  card::KernelPath route = card::KernelPath::kAclnn;
  bool with_scalar = false;
  int device = 0;
  int stream = 0;
  int64_t start = 0;
  int64_t end = 0;
  int64_t launcher = kNoScope;  // a scope, or for Kineto its correlation id
  Operands inputs;
  Operands outputs;
};

struct MemoryChange {
  int64_t time;
  int device;
  uintptr_t address;
  int64_t size;  // negative for a free
  int64_t allocated;
  int64_t reserved;
  int64_t active;
  uint64_t stream;
  int scope;
};

struct Recording {
  int64_t start = 0;
  int64_t end = 0;
  int64_t to_epoch = 0;  // added to a time, it gives nanoseconds since 1970
  std::deque<Scope> scopes;
  std::deque<Work> work;
  std::deque<MemoryChange> memory;
};

}  // namespace softnpu::profiler
