// RMS norm, SwiGLU and rotary embedding. They compute in float32 and round once.
// Arrays are row-major and of the one floating `type`, unless said otherwise.
#pragma once

#include "kernels/cores.h"
#include "kernels/element.h"

namespace softnpu::kernels {

// What multiplies each row of a norm: `width` elements, or null for ones.
struct Gain {
  const void* data;
  Element type;
};

// s = in + addend; rstd = (mean(s * s) + epsilon) ^ -1/2; out = s * rstd * gain
struct RmsNorm {
  Element type;
  int64_t rows;
  int64_t width;
  Gain gain;
  float epsilon;
  const void* in;
  void* out;
  float* rstd;
  const void* addend = nullptr;
  void* sum = nullptr;  // receives s if there is an addend
};

struct RmsNormGradient {
  Element type;
  int64_t rows;
  int64_t width;
  Gain gain;
  const void* out_gradient;
  const void* in;
  const float* rstd;
  void* in_gradient;
  float* gain_gradient;
};

// A row of `in` is a and then b, each of `width` elements. out = a * sigmoid(a) * b.
// With `out_gradient`, `out` is instead the gradient of `in`.
struct Swiglu {
  Element type;
  int64_t rows;
  int64_t width;
  const void* in;
  void* out;
  const void* out_gradient = nullptr;
};

// Rows along three axes. A stride is in elements, and 0 where the array is broadcast.
struct StridedRows {
  void* data;
  int64_t strides[3];
};

// out = in * cos + rot(in) * sin, where rot takes each pair (a, b) to (-b, a). `out` may be `in`.
struct Rotary {
  Element type;
  int64_t sizes[3];
  int64_t width;    // even
  bool neighbours;  // a pair is two neighbours; otherwise its elements are half a row apart
  bool transposed;  // the gradient: out = in * cos - rot(in * sin)
  StridedRows in;
  StridedRows cos;
  StridedRows sin;
  StridedRows out;
};

void compute(const RmsNorm& work, const Cores& cores);
void compute(const RmsNormGradient& work, const Cores& cores);
void compute(const Swiglu& work, const Cores& cores);
void compute(const Rotary& work, const Cores& cores);

}  // namespace softnpu::kernels
