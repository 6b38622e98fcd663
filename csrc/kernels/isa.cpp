#include "kernels/isa.h"

namespace softnpu::kernels {

// The feature tests. Unlike the kernels, they are built to run on any host.
namespace portable {
bool is_supported() { return true; }
}  // namespace portable

#if defined(__x86_64__)
namespace avx2 {
// Every processor with AVX2 and FMA has F16C, which older compilers cannot ask about.
bool is_supported() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }
}  // namespace avx2

namespace avx512 {
bool is_supported() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
}
}  // namespace avx512
#endif

// CMake defines SOFTNPU_ALL_ISAS and SOFTNPU_BUILT_ISAS as X(portable) X(avx2) ...
#define X(name)          \
  namespace name {       \
  extern const Isa kIsa; \
  }
SOFTNPU_BUILT_ISAS
#undef X

std::span<const std::string_view> isa_names() {
#define X(name) #name,
  static constexpr std::string_view kNames[] = {SOFTNPU_ALL_ISAS};
#undef X
  return kNames;
}

const Isa& best_isa(std::string_view cap) {
  const Isa* best = &portable::kIsa;
  for (const std::string_view listed : isa_names()) {
#define X(name) best = listed == #name && name::is_supported() ? &name::kIsa : best;
    SOFTNPU_BUILT_ISAS
#undef X
    if (listed == cap) {
      break;
    }
  }
  return *best;
}

}  // namespace softnpu::kernels
