// Layer, group and batch norm: out = (in - mean) * rstd * gain + bias, in float32 and rounded once.
// Elements that are all equal have exactly their value as the mean, so they normalize to 0.
#pragma once

#include "kernels/elementwise/layers.h"

namespace softnpu::kernels {

// The input is row-major, [batch, channels, pixels]. Only the batch may be 0. Each channel has a
// gain, and each group of channels in an image has a mean and rstd. So layer norm is one group of
// channels with one pixel each.
struct Norm {
  Element type;
  int64_t batch;
  int64_t channels;
  int64_t pixels;
  int64_t groups;
  const void* in;
  Gain gain;
  float* mean;
  float* rstd;
  bool over_batch = false;  // the images share their statistics, and a group is one channel
  bool frozen = false;      // with over_batch: the statistics are given, and have no gradient
};

struct NormOutput {
  Gain bias;  // null for zeros
  double epsilon;
  void* out;
  float* variance = nullptr;  // biased; one for each mean
};

struct NormGradients {
  const void* out;
  void* in;  // null if it is not wanted
  float* gain;
  float* bias;
  bool mean_is_rounded = false;  // it was kept in 16 bits, and is made exact in place
};

void compute(const Norm& norm, const NormOutput& output, const Cores& cores);
void compute(const Norm& norm, const NormGradients& gradients, const Cores& cores);

}  // namespace softnpu::kernels
