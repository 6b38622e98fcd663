// Instruction sets, and the choice among the copies of a kernel that a *.simd.cpp file gives.
#pragma once

#include <array>
#include <string_view>

namespace softnpu::kernels {

// In rising order: a host that has one has those before it.
enum class Isa { kPortable, kAvx2, kAvx512 };

inline constexpr std::array<std::string_view, 3> kIsaNames = {"portable", "avx2", "avx512"};

Isa best_isa();

}  // namespace softnpu::kernels

// SOFTNPU_DECLARE_PER_ISA declares a function once in each instruction set's namespace, and
// SOFTNPU_FOR_ISA names the copy to call.
#if defined(__x86_64__)
#define SOFTNPU_DECLARE_PER_ISA(...) \
  namespace portable {               \
  __VA_ARGS__;                       \
  }                                  \
  namespace avx2 {                   \
  __VA_ARGS__;                       \
  }                                  \
  namespace avx512 {                 \
  __VA_ARGS__;                       \
  }
#define SOFTNPU_FOR_ISA(isa, name) \
  ((isa) == Isa::kAvx512 ? avx512::name : (isa) == Isa::kAvx2 ? avx2::name : portable::name)
#else
#define SOFTNPU_DECLARE_PER_ISA(...) \
  namespace portable {               \
  __VA_ARGS__;                       \
  }
#define SOFTNPU_FOR_ISA(isa, name) ((void)(isa), portable::name)
#endif
