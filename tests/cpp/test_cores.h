#pragma once

#include <thread>
#include <vector>

#include "kernels/cores.h"

namespace softnpu::test {

// Three threads, so that work divides unevenly.
inline void run_on_three_threads(int64_t count, kernels::Cores::Task task, const void* context) {
  constexpr int64_t kThreads = 3;
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (int64_t thread = 0; thread < kThreads; ++thread) {
    threads.emplace_back([=] {
      for (int64_t i = count * thread / kThreads; i < count * (thread + 1) / kThreads; ++i) {
        task(context, i);
      }
    });
  }
}

// Every instruction set of this host, serial and threaded. The first is the reference.
inline std::vector<kernels::Cores> all_cores() {
#ifdef __SANITIZE_THREAD__
  // A serial run cannot race, and the instruction sets divide their work by the same code.
  return {{&kernels::best_isa(), 3, run_on_three_threads}};
#endif
  std::vector<kernels::Cores> all;
  for (const std::string_view name : kernels::isa_names()) {
    if (const kernels::Isa* isa = &kernels::best_isa(name); all.empty() || all.back().isa != isa) {
      all.push_back({isa, 1, nullptr});
      all.push_back({isa, 3, run_on_three_threads});
    }
  }
  return all;
}

}  // namespace softnpu::test
