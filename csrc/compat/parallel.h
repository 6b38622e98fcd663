// Note [Threads under clang]: at::parallel_for is serial, silently, unless it is compiled with
// OpenMP. clang would compile it into calls that only LLVM's runtime has, and PyTorch's wheels load
// GNU's. Every runtime has GNU's entry point, so under clang that is called by hand. Take
// at::parallel_for from this header, never from ATen/Parallel.h.
#pragma once

#if defined(_OPENMP)
#include <ATen/Parallel.h>
#else
#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <atomic>
#include <exception>

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" void GOMP_parallel(void (*work)(void*), void* context, unsigned threads, unsigned flags);
extern "C" int omp_get_num_threads();
extern "C" int omp_get_thread_num();

namespace at::internal {
inline void invoke_parallel(int64_t begin, int64_t end, int64_t grain,
                            c10::function_ref<void(int64_t, int64_t)> body);
}

#define INTRA_OP_PARALLEL
#include <ATen/Parallel.h>

inline void at::internal::invoke_parallel(int64_t begin, int64_t end, int64_t grain,
                                          c10::function_ref<void(int64_t, int64_t)> body) {
  std::atomic_flag failed;
  std::exception_ptr failure;
  auto take_share = [&] {
    const int64_t shares =
        std::min<int64_t>(omp_get_num_threads(), divup(end - begin, std::max<int64_t>(grain, 1)));
    const int64_t size = divup(end - begin, shares);
    const int thread = omp_get_thread_num();
    const int64_t first = begin + thread * size;
    try {
      if (first < end) {
        const ThreadIdGuard guard(thread);
        body(first, std::min(end, first + size));
      }
    } catch (...) {
      if (!failed.test_and_set()) {
        failure = std::current_exception();
      }
    }
  };
  GOMP_parallel([](void* share) { (*static_cast<decltype(take_share)*>(share))(); }, &take_share,
                /*threads=*/0, /*flags=*/0);
  if (failure) {
    std::rethrow_exception(failure);
  }
}
#endif
