#include "kernels/elementwise/layers.h"

#include "kernels/table.h"

namespace softnpu::kernels {

void compute(const RmsNorm& work, const Cores& cores) { cores.isa->kernels.rms_norm(work, cores); }

void compute(const RmsNormGradient& work, const Cores& cores) {
  cores.isa->kernels.rms_norm_gradient(work, cores);
}

void compute(const Swiglu& work, const Cores& cores) { cores.isa->kernels.swiglu(work, cores); }

void compute(const Rotary& work, const Cores& cores) { cores.isa->kernels.rotary(work, cores); }

}  // namespace softnpu::kernels
