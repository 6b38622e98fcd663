#include "kernels/elementwise/pointwise.h"

#include "kernels/table.h"

namespace softnpu::kernels {

void compute(const Arithmetic& work, const Cores& cores) {
  cores.isa->kernels.compute_flat(work, cores);
}

void compute(const Function& work, const Cores& cores) {
  cores.isa->kernels.apply_flat(work, cores);
}

void cast(const Conversion& work, const Cores& cores) { cores.isa->kernels.cast_flat(work, cores); }

void mask(const Masking& work, const MaskSource* source, const Cores& cores) {
  cores.isa->kernels.mask_flat(work, source, cores);
}

}  // namespace softnpu::kernels
