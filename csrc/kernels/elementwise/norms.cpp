#include "kernels/elementwise/norms.h"

#include "kernels/table.h"

namespace softnpu::kernels {

void compute(const Norm& norm, const NormOutput& output, const Cores& cores) {
  cores.isa->kernels.normalize(norm, output, cores);
}

void compute(const Norm& norm, const NormGradients& gradients, const Cores& cores) {
  cores.isa->kernels.differentiate_norm(norm, gradients, cores);
}

}  // namespace softnpu::kernels
