#include "kernels/conv/pooling.h"

#include "kernels/table.h"

namespace softnpu::kernels {

void pool(const MaxPooling& work, const Cores& cores) {
  cores.isa->kernels.pool_planes(work, cores);
}

}  // namespace softnpu::kernels
