// Passes over the rows of dense matrices that quantized products and expert routing make.
#pragma once

#include <cstdint>

#include "kernels/cores.h"
#include "kernels/element.h"

namespace softnpu::kernels {

struct DenseRows {
  void* data;
  Element type;
};

// out = (sums + sum_bias) * scale * row_scale + bias. Null terms are left out. `sums` are int32 or
// float32. `out` is floating, or int8 by rounding to even and saturating.
struct Rescaling {
  int64_t columns;
  DenseRows sums;
  const int32_t* sum_bias;  // these three have an entry for each column
  const float* scale;
  const float* bias;
  const float* row_scale;
  DenseRows out;
};

// scale = max|row| / largest, and out = rint(row / scale), or 0 for a row of zeros.
struct RowQuantization {
  int64_t columns;
  DenseRows values;  // floating
  float largest;
  int8_t* out;
  float* scales;
};

// out[r] = the sum of weight * source[row] over terms[starts[r]] to terms[starts[r + 1] - 1], in
// float32.
struct RowMixture {
  struct Term {
    int64_t row;
    float weight;
  };

  int64_t columns;
  DenseRows source;  // floating, like `out`
  const int64_t* starts;
  const Term* terms;
  DenseRows out;
};

void rescale(int64_t rows, const Rescaling& work, const Cores& cores);
void quantize(int64_t rows, const RowQuantization& work, const Cores& cores);
void mix(int64_t rows, const RowMixture& work, const Cores& cores);

// Each word gives eight codes, its lowest bits first.
void unpack_int4(int64_t count, const int32_t* words, int8_t* codes, const Cores& cores);

}  // namespace softnpu::kernels
