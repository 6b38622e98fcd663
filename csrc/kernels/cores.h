// What a kernel runs on. It is passed in, so that this folder links nothing of PyTorch.
#pragma once

#include <cstdint>

#include "kernels/isa.h"

namespace softnpu::kernels {

struct Cores {
  using Task = void (*)(const void* context, int64_t index);

  const Isa* isa = nullptr;
  int threads = 1;
  // Runs tasks [0, count) and returns when all have ended. Each thread takes one run of
  // neighbouring indices. Tasks must not wait for each other: they may all run on one thread.
  void (*run)(int64_t count, Task task, const void* context) = nullptr;

  template <class Body>
  void for_each(int64_t count, const Body& body) const {
    if (threads == 1 || count <= 1) {
      for (int64_t index = 0; index < count; ++index) {
        body(index);
      }
      return;
    }
    run(
        count,
        [](const void* context, int64_t index) { (*static_cast<const Body*>(context))(index); },
        &body);
  }
};

}  // namespace softnpu::kernels
