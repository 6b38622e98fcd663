#include "kernels/elementwise/layers.h"

namespace softnpu::kernels {

void compute(const RmsNorm& work, const Cores& cores) {
  SOFTNPU_FOR_ISA(cores.isa, rms_norm)(work, cores);
}

void compute(const RmsNormGradient& work, const Cores& cores) {
  SOFTNPU_FOR_ISA(cores.isa, rms_norm_gradient)(work, cores);
}

void compute(const Swiglu& work, const Cores& cores) {
  SOFTNPU_FOR_ISA(cores.isa, swiglu)(work, cores);
}

void compute(const Rotary& work, const Cores& cores) {
  SOFTNPU_FOR_ISA(cores.isa, rotary)(work, cores);
}

}  // namespace softnpu::kernels
