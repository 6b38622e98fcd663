// Element-by-element arithmetic on flat arrays of one floating type. It is done in float32 and
// rounded once. `out` may be an input, but may not partly overlap one.
#pragma once

#include "kernels/cores.h"
#include "kernels/element.h"

namespace softnpu::kernels {

enum class Binary { kAdd, kMultiply, kDivide };

struct Arithmetic {
  Binary op;
  Element type;
  int64_t count;
  void* out;
  const void* left;
  const void* right;  // null for `scalar` in every place
  float scalar = 0;
  float alpha = 1;  // kAdd gives left + alpha * right
};

enum class Unary { kSquare, kCube, kTanh };

struct Function {
  Unary op;
  Element type;
  int64_t count;
  void* out;
  const void* in;
};

struct Conversion {
  int64_t count;
  Element to_type;
  void* to;
  Element from_type;
  const void* from;
};

// out = in * (kept ? scale : 0)
struct Masking {
  Element type;
  int64_t count;
  void* out;
  const void* in;
  uint8_t* kept;
  float scale;
};

// Where dropout's mask comes from. It is the same on any number of threads and instruction set.
struct MaskSource {
  uint64_t seed;
  uint64_t offset;
  double dropped;  // the probability of a 0, below 1
};

void compute(const Arithmetic& work, const Cores& cores);
void compute(const Function& work, const Cores& cores);
void cast(const Conversion& work, const Cores& cores);
// With a source it writes `kept`, and without one it reads it.
void mask(const Masking& work, const MaskSource* source, const Cores& cores);

}  // namespace softnpu::kernels
