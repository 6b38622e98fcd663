// mm, bmm, mv and their kin. linear and matmul arrive as these.
//
// A call that is wrong in any way is declined, so that the CPU's kernel raises PyTorch's message.
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/baddbmm.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/mm.h>

#include "compat/kernels.h"
#include "kernels/gemm/gemm.h"
#include "launch/kernel.h"
#include "ops/aten/out.h"
#include "ops/host_libraries.h"
#include "ops/matrices.h"
#include "runtime/context.h"
#include "tensor/tensors.h"

namespace softnpu::ops {
namespace {

using at::Scalar;
using at::Tensor;
using c10::ScalarType;
using Result = std::optional<Tensor>;

// Each value is the rank of the right operand, and of the result.
enum Rank : int64_t { kVector = 1, kMatrix = 2, kBatch = 3 };

bool fits_float(const Scalar& factor) {
  return !factor.isComplex() && std::abs(factor.toDouble()) <= std::numeric_limits<float>::max();
}

// beta * addend + alpha * left @ right
struct Call {
  Rank rank;
  const Tensor& left;
  const Tensor& right;
  ScalarType dtype;  // of the result
  const Tensor* addend = nullptr;
  Scalar beta = 1;
  Scalar alpha = 1;
  bool may_decline = true;  // though it is right, for the CPU's greater speed

  c10::DimVector sizes() const {
    c10::DimVector sizes(left.sizes().slice(0, left.dim() - 1));
    if (rank != kVector) {
      sizes.push_back(right.sizes().back());
    }
    return sizes;
  }

  int64_t batch() const { return rank == kBatch ? left.size(0) : 1; }
  int64_t rows() const { return left.size(-2); }
  int64_t columns() const { return rank == kVector ? 1 : right.size(-1); }
  int64_t depth() const { return left.size(-1); }
};

bool has_right_shapes(const Call& call) {
  return call.left.dim() == std::max(call.rank, kMatrix) && call.right.dim() == call.rank &&
         call.right.size(call.rank == kBatch ? 1 : 0) == call.depth() &&
         (call.rank != kBatch || call.right.size(0) == call.batch()) &&
         (call.addend == nullptr || at::is_expandable_to(call.addend->sizes(), call.sizes()));
}

// What the CPU makes of an empty side or of alpha = 0 is left to it.
bool is_computable(const Call& call) {
  const ScalarType dtype = call.left.scalar_type();
  const bool known =
      call.dtype == c10::kInt ? dtype == c10::kChar : dtype == c10::kFloat || is_half(dtype);
  return known && call.right.scalar_type() == dtype && has_right_shapes(call) &&
         call.left.numel() > 0 && call.right.numel() > 0 && holds_its_values(call.left) &&
         holds_its_values(call.right) &&
         (call.addend == nullptr ||
          (call.addend->scalar_type() == call.dtype && holds_its_values(*call.addend) &&
           fits_float(call.beta) && fits_float(call.alpha) && call.alpha.toFloat() != 0));
}

// The CPU hands oneDNN an int8 matrix's strides unchecked, and leaves the result unwritten if its
// lines overlap.
bool has_separate_lines(const Tensor& matrix) {
  return matrix.stride(1) == 1 ? matrix.stride(0) >= matrix.size(1)
                               : matrix.stride(0) == 1 && matrix.size(0) > 1 &&
                                     matrix.size(1) > 1 && matrix.stride(1) >= matrix.size(0);
}

enum class Route { kOurKernel, kCpu, kCpuInFloat32 };

// For a call that is computable.
Route route_of(const Call& call, const kernels::Isa& isa) {
  if (!call.may_decline) {
    return Route::kOurKernel;
  }
  const ScalarType dtype = call.left.scalar_type();
  // The CPU's narrow products have no float32 result.
  if (call.dtype != c10::kFloat &&
      onednn_multiplies_faster(dtype, call.rows(), call.columns(), call.depth()) &&
      (dtype != c10::kChar || (has_separate_lines(call.left) && has_separate_lines(call.right)))) {
    return Route::kCpu;
  }
  // Without wide vectors the BLAS keeps what it is tuned for. NEON takes the narrow dtypes, and the
  // few rows that are bound by reading the weight.
  const bool few = std::min(call.rows(), call.columns()) <= kernels::kFewRows;
  if (isa.lanes < 8 && dtype != c10::kChar && !(isa.is_neon && (is_half(dtype) || few))) {
    return is_half(dtype) && !few ? Route::kCpuInFloat32 : Route::kCpu;
  }
  // The CPU's plain loops start sooner on a batch of tiny matrices.
  const bool tiny = call.batch() > 8 && call.rows() * call.columns() * call.depth() < 128;
  return tiny ? Route::kCpu : Route::kOurKernel;
}

void run_gemm(const Call& call, const Tensor& out, const kernels::Cores& cores) {
  // A vector is read as a row, and is a column here.
  const auto upright = [&](const kernels::Matrix& matrix) {
    return call.rank == kVector ? matrix.transposed() : matrix;
  };
  const MatrixOperand left(call.left);
  const MatrixOperand right(call.right);
  kernels::Gemm product{call.batch(),           call.rows(),   call.columns(),
                        call.depth(),           left.matrix(), upright(right.matrix()),
                        upright(matrix_of(out))};
  product.alpha = call.alpha.toFloat();
  product.beta = call.beta.toFloat();
  Tensor addend;
  if (call.addend != nullptr && product.beta != 0) {
    addend = tensor::plain(*call.addend);
    product.addend = upright(matrix_of(addend));
  }
  kernels::multiply(product, cores);
}

// Also raises PyTorch's message for a wrong shape.
Tensor run_on_cpu_as(ScalarType dtype, const Call& call) {
  const auto cast = [&](const Tensor& tensor) { return tensor::plain(tensor).to(dtype); };
  const Tensor left = cast(call.left);
  const Tensor right = cast(call.right);
  if (call.addend == nullptr) {
    return call.rank == kBatch ? at::bmm(left, right) : at::mm(left, right);
  }
  return call.rank == kBatch ? at::baddbmm(cast(*call.addend), left, right, call.beta, call.alpha)
                             : at::addmm(cast(*call.addend), left, right, call.beta, call.alpha);
}

Result compute(const Call& call) {
  if (!is_computable(call)) {
    return std::nullopt;
  }
  const kernels::Cores cores = runtime::cores();
  const Route route = route_of(call, *cores.isa);
  if (route == Route::kOurKernel) {
    Tensor out = empty_beside(call.left, call.sizes(), call.dtype);
    run_gemm(call, out, cores);
    return out;
  }
  if (route == Route::kCpuInFloat32 && call.left.is_cpu()) {
    return run_on_cpu_as(c10::kFloat, call).to(call.dtype);
  }
  return std::nullopt;
}

bool overwrites_an_operand(const Call& call, const Tensor& out) {
  return out.is_alias_of(call.left) || out.is_alias_of(call.right) ||
         (call.addend != nullptr && !out.is_same(*call.addend) && out.is_alias_of(*call.addend));
}

Result compute_into(const Tensor& out, Call call) {
  if (!is_computable(call) || out.scalar_type() != call.dtype ||
      at::has_internal_overlap(out) == at::MemOverlap::Yes) {
    return std::nullopt;
  }
  const bool fits = out.sizes().equals(call.sizes());
  // An operand is never resized.
  if (!fits && call.addend != nullptr && out.is_same(*call.addend)) {
    return std::nullopt;
  }
  const bool overwrites = overwrites_an_operand(call, out);
  call.may_decline = call.may_decline && !overwrites;
  const kernels::Cores cores = runtime::cores();
  const Route route = route_of(call, *cores.isa);
  if (route == Route::kCpu) {
    return std::nullopt;
  }
  if (route == Route::kOurKernel && fits && !overwrites && holds_its_values(out) &&
      out.is_non_overlapping_and_dense()) {
    run_gemm(call, out, cores);
    return out;
  }
  return copy_into(out, *compute(call));
}

template <Rank kRank>
Result product(const Tensor& left, const Tensor& right) {
  return compute({kRank, left, right, left.scalar_type()});
}

template <Rank kRank>
Result product_out(const Tensor& left, const Tensor& right, const Tensor& out) {
  return compute_into(out, {kRank, left, right, left.scalar_type()});
}

template <Rank kRank>
Result add_product(const Tensor& self, const Tensor& left, const Tensor& right, const Scalar& beta,
                   const Scalar& alpha) {
  return compute({kRank, left, right, left.scalar_type(), &self, beta, alpha});
}

template <Rank kRank>
Result add_product_out(const Tensor& self, const Tensor& left, const Tensor& right,
                       const Scalar& beta, const Scalar& alpha, const Tensor& out) {
  return compute_into(out, {kRank, left, right, left.scalar_type(), &self, beta, alpha});
}

template <auto kOutForm>
Result in_place(const Tensor& self, const Tensor& left, const Tensor& right, const Scalar& beta,
                const Scalar& alpha) {
  return kOutForm(self, left, right, beta, alpha, self);
}

// The forms with out_dtype have no CPU kernel to decline to.
Tensor compute_in_dtype(const Call& call) {
  const ScalarType dtype = call.left.scalar_type();
  TORCH_CHECK(call.right.scalar_type() == dtype, "mat1 and mat2 must have the same dtype, but got ",
              dtype, " and ", call.right.scalar_type());
  TORCH_CHECK(call.dtype == dtype || (call.dtype == c10::kFloat && is_half(dtype)),
              "out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs, but got ",
              call.dtype, " for ", dtype);
  Result result = compute(call);
  return result ? *std::move(result) : run_on_cpu_as(call.dtype, call);
}

void check_out_dtype(const Tensor& out, ScalarType dtype) {
  TORCH_CHECK(out.scalar_type() == dtype,
              "out_dtype must be the same as the dtype of the provided out tensor, but got ", dtype,
              " and ", out.scalar_type());
}

template <Rank kRank>
Tensor product_dtype(const Tensor& left, const Tensor& right, ScalarType dtype) {
  return compute_in_dtype({kRank, left, right, dtype});
}

template <Rank kRank>
Tensor product_dtype_out(const Tensor& left, const Tensor& right, ScalarType dtype,
                         const Tensor& out) {
  check_out_dtype(out, dtype);
  return copy_into(out, product_dtype<kRank>(left, right, dtype));
}

template <Rank kRank>
Tensor add_product_dtype(const Tensor& self, const Tensor& left, const Tensor& right,
                         ScalarType dtype, const Scalar& beta, const Scalar& alpha) {
  TORCH_CHECK(self.scalar_type() == dtype || self.scalar_type() == left.scalar_type(),
              "self dtype must match either out_dtype or mat1 dtype, but got ", self.scalar_type());
  const Tensor addend = tensor::plain(self).to(dtype);
  return compute_in_dtype({kRank, left, right, dtype, &addend, beta, alpha});
}

template <Rank kRank>
Tensor add_product_dtype_out(const Tensor& self, const Tensor& left, const Tensor& right,
                             ScalarType dtype, const Scalar& beta, const Scalar& alpha,
                             const Tensor& out) {
  check_out_dtype(out, dtype);
  return copy_into(out, add_product_dtype<kRank>(self, left, right, dtype, beta, alpha));
}

Result activated(Result result, bool use_gelu) {
  if (result) {
    use_gelu ? at::gelu_(*result) : result->relu_();
  }
  return result;
}

Result addmm_activation(const Tensor& self, const Tensor& left, const Tensor& right,
                        const Scalar& beta, const Scalar& alpha, bool use_gelu) {
  return activated(add_product<kMatrix>(self, left, right, beta, alpha), use_gelu);
}

Result addmm_activation_out(const Tensor& self, const Tensor& left, const Tensor& right,
                            const Scalar& beta, const Scalar& alpha, bool use_gelu,
                            const Tensor& out) {
  return activated(add_product_out<kMatrix>(self, left, right, beta, alpha, out), use_gelu);
}

// addbmm as one product with the batch joined to the depth, so that it rounds once. The CPU's
// rounds after each item, which in float32 is no worse, and copies nothing.
template <class Compute>
Result with_batch_joined(const Tensor& self, const Tensor& left, const Tensor& right,
                         const Scalar& beta, const Scalar& alpha, const Compute& compute) {
  const ScalarType dtype = left.scalar_type();
  if (!is_half(dtype) || !is_computable({kBatch, left, right, dtype})) {
    return std::nullopt;
  }
  return compute({kMatrix, left.transpose(0, 1).flatten(1), right.flatten(0, 1), dtype, &self, beta,
                  alpha, /*may_decline=*/false});
}

Result addbmm(const Tensor& self, const Tensor& left, const Tensor& right, const Scalar& beta,
              const Scalar& alpha) {
  return with_batch_joined(self, left, right, beta, alpha, compute);
}

Result addbmm_out(const Tensor& self, const Tensor& left, const Tensor& right, const Scalar& beta,
                  const Scalar& alpha, const Tensor& out) {
  return with_batch_joined(self, left, right, beta, alpha,
                           [&](const Call& call) { return compute_into(out, call); });
}

Result int_mm(const Tensor& left, const Tensor& right) {
  return compute({kMatrix, left, right, c10::kInt});
}

Result int_mm_out(const Tensor& left, const Tensor& right, const Tensor& out) {
  const Call call{kMatrix, left, right, c10::kInt};
  // Unlike the others, it neither resizes `out` nor takes a strided one.
  const bool fits =
      has_right_shapes(call) && out.sizes().equals(call.sizes()) && out.is_contiguous();
  return fits ? compute_into(out, call) : std::nullopt;
}

template <auto kFunction>
launch::Kernel on_host(std::string_view name) {
  return launch::on_host<kFunction>(name, launch::Tiles::kKept);
}

const launch::Kernels kMatmulKernels = {
    // The commonest forms are tried on the npu tensors first, which spares relabelling them.
    launch::on_device<product<kVector>>("aten::mv"),
    launch::on_device<product<kMatrix>>("aten::mm"),
    launch::on_device<product<kBatch>>("aten::bmm"),
    launch::on_device<add_product<kMatrix>>("aten::addmm"),
    launch::on_device<add_product<kBatch>>("aten::baddbmm"),
    launch::on_device<int_mm>("aten::_int_mm"),

    on_host<product<kVector>>("aten::mv"),
    on_host<product<kMatrix>>("aten::mm"),
    on_host<product<kBatch>>("aten::bmm"),
    on_host<add_product<kVector>>("aten::addmv"),
    on_host<add_product<kMatrix>>("aten::addmm"),
    on_host<add_product<kBatch>>("aten::baddbmm"),
    on_host<int_mm>("aten::_int_mm"),
    on_host<product_out<kVector>>("aten::mv.out"),
    on_host<product_out<kMatrix>>("aten::mm.out"),
    on_host<product_out<kBatch>>("aten::bmm.out"),
    on_host<add_product_out<kVector>>("aten::addmv.out"),
    on_host<add_product_out<kMatrix>>("aten::addmm.out"),
    on_host<add_product_out<kBatch>>("aten::baddbmm.out"),
    on_host<int_mm_out>("aten::_int_mm.out"),
    on_host<in_place<add_product_out<kVector>>>("aten::addmv_"),
    on_host<in_place<add_product_out<kMatrix>>>("aten::addmm_"),
    on_host<in_place<add_product_out<kBatch>>>("aten::baddbmm_"),
    on_host<product_dtype<kMatrix>>("aten::mm.dtype"),
    on_host<product_dtype<kBatch>>("aten::bmm.dtype"),
    on_host<add_product_dtype<kMatrix>>("aten::addmm.dtype"),
    on_host<add_product_dtype<kBatch>>("aten::baddbmm.dtype"),
    on_host<product_dtype_out<kMatrix>>("aten::mm.dtype_out"),
    on_host<product_dtype_out<kBatch>>("aten::bmm.dtype_out"),
    on_host<add_product_dtype_out<kMatrix>>("aten::addmm.dtype_out"),
    on_host<add_product_dtype_out<kBatch>>("aten::baddbmm.dtype_out"),
    on_host<addmm_activation>("aten::_addmm_activation"),
    on_host<addmm_activation_out>("aten::_addmm_activation.out"),
    launch::on_host<addbmm>("aten::addbmm"),
    launch::on_host<addbmm_out>("aten::addbmm.out"),
    launch::on_host<in_place<addbmm_out>>("aten::addbmm_"),
};

}  // namespace
}  // namespace softnpu::ops
