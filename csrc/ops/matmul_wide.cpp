#include "ops/matmul_wide.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty.h>

#include "launch/launch.h"
#include "runtime/launch_context.h"
#include "tensor/tensors.h"

namespace softnpu::ops {
namespace {

using at::Tensor;

Tensor matrix_product(const Tensor& left, const Tensor& right) {
  if (left.scalar_type() == c10::kChar) {
    return launch::execute_piece("aten::_int_mm", {left, right})[0].toTensor();
  }
  return launch::execute_piece("aten::mm.dtype", {left, right, c10::kFloat})[0].toTensor();
}

}  // namespace

Tensor matmul_wide(const Tensor& left, const Tensor& right) {
  if (runtime::launch_context.formula && left.is_floating_point()) {
    return left.to(c10::kFloat).matmul(right.to(c10::kFloat));
  }
  if (left.dim() == 2 && right.dim() == 2) {
    return matrix_product(left, right);
  }
  const auto batch_of = [](const Tensor& side) { return side.sizes().slice(0, side.dim() - 2); };
  const c10::DimVector batch = at::infer_size_dimvector(batch_of(left), batch_of(right));
  const auto sizes = [&](int64_t rows, int64_t columns) {
    c10::DimVector all = batch;
    all.append({rows, columns});
    return all;
  };
  const c10::DimVector result = sizes(left.size(-2), right.size(-1));
  if (right.dim() == 2) {
    return matrix_product(tensor::plain(left).flatten(0, -2), right).reshape(result);
  }
  const auto batched = [&](const Tensor& side) {
    // Folding more than one batch axis may copy, which the CPU would do wrongly from tiles.
    const Tensor readable = batch.size() > 1 ? tensor::plain(side) : side;
    return readable.expand(sizes(side.size(-2), side.size(-1))).flatten(0, -3);
  };
  const Tensor lefts = batched(left);
  const Tensor rights = batched(right);
  if (left.scalar_type() != c10::kChar) {
    return launch::execute_piece("aten::bmm.dtype", {lefts, rights, c10::kFloat})[0]
        .toTensor()
        .reshape(result);
  }
  Tensor sums = at::empty({lefts.size(0), left.size(-2), right.size(-1)}, c10::kInt);
  for (int64_t item = 0; item < lefts.size(0); ++item) {
    launch::execute_piece("aten::_int_mm.out", {lefts[item], rights[item], sums[item]});
  }
  return sums.view(result);
}

}  // namespace softnpu::ops
