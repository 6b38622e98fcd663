// The integer codes of quantized values: int8, and int4 packed eight to an int32.
#pragma once

#include "kernels/elementwise/token_rows.h"
#include "ops/declare/call.h"
#include "ops/matrices.h"

namespace softnpu::ops::npu {

enum class Width { kInt8, kInt4 };

inline constexpr int64_t kInt4PerWord = 8;
inline constexpr ScalarType kPackedScales[] = {c10::kLong, c10::kUInt64};

// Of a row-major tensor.
inline kernels::DenseRows dense_rows(const Tensor& tensor) {
  const kernels::Matrix matrix = matrix_of(tensor);
  return {matrix.data, matrix.type};
}

// What a dtype argument asks for; None is int8.
Width width_of(const Call& call, Name argument);
void check_int8_only(const Call& call, Name argument);

// Of the codes for values of these sizes. An error blames `argument`.
Shape shape_of_codes(const Call& call, Name argument, Sizes sizes, Width width = Width::kInt8);
// float32, with one element for each row.
Shape shape_of_row_scales(Sizes sizes);

// A 1-d tensor with one element, or `count`.
void check_one_or(const Call& call, Name argument, const SymInt& count);

// rint(values * scale + offset), saturated. Either term may be undefined.
Tensor codes_of(const Tensor& values, const Tensor& scale = {}, const Tensor& offset = {},
                Width width = Width::kInt8);

// The codes, and each row's scale: the one that gives its largest magnitude the highest code.
Tensors quantized_rows(const Tensor& values, Width width = Width::kInt8);

// int8, with the last axis 8 times as long.
Tensor unpacked_int4(const Tensor& words);

// In float32, from a floating scale or one that npu_trans_quant_param packed. The offset that goes
// with a floating scale is undefined.
Tensor scale_values(const Tensor& scale);
Tensor packed_offset(const Tensor& scale);

}  // namespace softnpu::ops::npu
