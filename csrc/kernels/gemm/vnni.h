// int8 products on AVX-512 VNNI, which multiplies four times as many bytes a cycle as floats.
#pragma once

#include "kernels/gemm/gemm.h"

namespace softnpu::kernels {

// False, with nothing written, if the host or the layouts do not suit it.
SOFTNPU_DECLARE_PER_ISA(bool multiply_with_vnni(const Gemm& problem, const Cores& cores))

}  // namespace softnpu::kernels
