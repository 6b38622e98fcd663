#include "kernels/elementwise/pointwise.h"

namespace softnpu::kernels {

void compute(const Arithmetic& work, const Cores& cores) {
  SOFTNPU_FOR_ISA(cores.isa, compute_flat)(work, cores);
}

void compute(const Function& work, const Cores& cores) {
  SOFTNPU_FOR_ISA(cores.isa, apply_flat)(work, cores);
}

void cast(const Conversion& work, const Cores& cores) {
  SOFTNPU_FOR_ISA(cores.isa, cast_flat)(work, cores);
}

void mask(const Masking& work, const MaskSource* source, const Cores& cores) {
  SOFTNPU_FOR_ISA(cores.isa, mask_flat)(work, source, cores);
}

}  // namespace softnpu::kernels
