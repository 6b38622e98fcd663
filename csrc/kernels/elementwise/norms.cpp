#include "kernels/elementwise/norms.h"

namespace softnpu::kernels {

void compute(const Norm& norm, const NormOutput& output, const Cores& cores) {
  SOFTNPU_FOR_ISA(cores.isa, normalize)(norm, output, cores);
}

void compute(const Norm& norm, const NormGradients& gradients, const Cores& cores) {
  SOFTNPU_FOR_ISA(cores.isa, differentiate_norm)(norm, gradients, cores);
}

}  // namespace softnpu::kernels
