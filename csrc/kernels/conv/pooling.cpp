#include "kernels/conv/pooling.h"

namespace softnpu::kernels {

void pool(const MaxPooling& work, const Cores& cores) {
  SOFTNPU_FOR_ISA(cores.isa, pool_planes)(work, cores);
}

}  // namespace softnpu::kernels
