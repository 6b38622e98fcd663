#include "kernels/table.h"

#include "kernels/simd/vec.h"

namespace softnpu::kernels::SOFTNPU_ISA {
namespace {

constexpr KernelTable kTable = {
#define SOFTNPU_KERNEL(Result, name, ...) name,
#include "kernels/table.inc"
#undef SOFTNPU_KERNEL
};

#if defined(SOFTNPU_VEC_NEON)
constexpr bool kIsNeon = true;
#else
constexpr bool kIsNeon = false;
#endif

constexpr std::string_view kName = SOFTNPU_ISA_NAME;

}  // namespace

// Every aarch64 processor has NEON, so there the portable build uses it.
extern constinit const Isa kIsa = {kIsNeon && kName == "portable" ? "neon" : kName, kLanes, kIsNeon,
                                   kTable};

}  // namespace softnpu::kernels::SOFTNPU_ISA
