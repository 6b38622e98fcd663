// 2-d max pooling with its indices, over contiguous planes.
#pragma once

#include "kernels/conv/convolution.h"
#include "kernels/cores.h"
#include "kernels/element.h"

namespace softnpu::kernels {

// The windows have no dilation, and each holds at least one element. Along x the stride is 1 or 2.
// The first of equal values wins, and the last NaN. A plane has fewer than 2^31 elements.
struct MaxPooling {
  Element type;
  int64_t planes;
  Window y;
  Window x;
  const void* in;
  void* out;
  int64_t* indices;
};

void pool(const MaxPooling& work, const Cores& cores);

}  // namespace softnpu::kernels
