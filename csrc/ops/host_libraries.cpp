#include "ops/host_libraries.h"

#include <ATen/Context.h>

#include <cstdlib>

#include "compat/releases.h"
#include "kernels/gemm/gemm.h"

namespace softnpu::ops {
namespace {

using compat::host_has;

// oneDNN takes some microseconds to start a product.
constexpr double kLeastMultiplyAdds = 1 << 21;

// Under a cap it may go without the host's instructions, and then its int8 products saturate.
bool onednn_is_capped() {
  return std::getenv("ONEDNN_MAX_CPU_ISA") != nullptr || std::getenv("DNNL_MAX_CPU_ISA") != nullptr;
}

}  // namespace

bool onednn_multiplies_natively(c10::ScalarType dtype) {
  static const bool bfloat16 = host_has("avx512_bf16") || host_has("bf16");
  static const bool float16 = host_has("amx_fp16");
  static const bool int8 = host_has("amx_int8");
  const bool native = (dtype == c10::kBFloat16 && bfloat16) || (dtype == c10::kHalf && float16) ||
                      (dtype == c10::kChar && int8);
  return native && at::hasMKLDNN() && at::globalContext().userEnabledMkldnn() &&
         !onednn_is_capped();
}

bool onednn_multiplies_in_tiles(c10::ScalarType dtype) {
  static const bool amx = host_has("amx_tile");
  return amx && onednn_multiplies_natively(dtype);
}

bool onednn_multiplies_faster(c10::ScalarType dtype, int64_t rows, int64_t columns, int64_t depth) {
  return std::min(rows, columns) > kernels::kFewRows &&
         static_cast<double>(rows * columns) * static_cast<double>(depth) >= kLeastMultiplyAdds &&
         onednn_multiplies_natively(dtype);
}

}  // namespace softnpu::ops
