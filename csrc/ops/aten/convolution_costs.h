// Which is faster for a convolution: our kernels, or oneDNN in float32.
#pragma once

#include "kernels/conv/convolution.h"

namespace softnpu::ops {

// What is computed, from the other two.
enum class ConvolutionPart { kInput, kWeight, kOutput };

bool suits_our_kernels(const kernels::Convolution& convolution, ConvolutionPart part,
                       const kernels::Isa& isa);

}  // namespace softnpu::ops
