// The functions that each instruction set has its own copy of. Call one through `cores.isa`.
//
// Note [No shared code in wide objects]: the linker keeps one copy of an inline function. If that
// came from an AVX-512 object, it would crash an older host. So whatever a *.simd.cpp file calls is
// in the namespace SOFTNPU_ISA, or is always inlined, or is defined in a plain .cpp file.
// cmake/CheckWideObjects.cmake holds the objects to that.
#pragma once

#include <type_traits>

#include "kernels/cores.h"

namespace softnpu::kernels {

struct KernelTable {
#define SOFTNPU_KERNEL(Result, name, ...) std::add_pointer_t<Result(__VA_ARGS__)> name;
#include "kernels/table.inc"
#undef SOFTNPU_KERNEL
};

#if defined(SOFTNPU_ISA)
namespace SOFTNPU_ISA {
#define SOFTNPU_KERNEL(Result, name, ...) Result name(__VA_ARGS__);
#include "kernels/table.inc"
#undef SOFTNPU_KERNEL
}  // namespace SOFTNPU_ISA
#endif

}  // namespace softnpu::kernels
