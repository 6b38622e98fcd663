// Many products of unequal sizes, as a mixture of experts has.
#pragma once

#include <vector>

#include "kernels/gemm/gemm.h"

namespace softnpu::kernels {

// The results must not overlap. Which thread takes which product does not change them.
void multiply_each(std::vector<Gemm> problems, const Cores& cores);

}  // namespace softnpu::kernels
