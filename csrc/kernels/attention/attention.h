// Attention, forward and backward, in memory linear in the sequence.
//
// Everything is summed in float32 and rounded once. The order of the sums depends only on the
// sizes, the instruction set and the number of threads. Nothing here checks an index.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/cores.h"
#include "kernels/gemm/matrix.h"

namespace softnpu::kernels {

// An array [item, head, row, column], with strides in elements. A stride may be 0 or negative.
// Optional ones are left out if their data is null.
struct Heads {
  void* data = nullptr;
  Element type = Element::kFloat32;
  int64_t item_stride = 0;
  int64_t head_stride = 0;
  int64_t row_stride = 0;
  Axis columns{.stride = 1};  // only keys and values may be tiled
};

// The pairs of query row i and key column j with i - behind <= j <= i + ahead. Either may be
// negative. Causal attention is {.ahead = 0}, or {.ahead = keys - queries} from the bottom right.
struct Band {
  static constexpr int64_t kUnbounded = int64_t{1} << 60;

  int64_t behind = kUnbounded;
  int64_t ahead = kUnbounded;
};

// Sequence s lies in item s of every array. Packed sequences have an item stride of 0 and differ in
// their first rows. Rows of results that belong to no sequence are not written.
struct Sequence {
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t first_query = 0;  // its first row in the query, the output and the statistics
  int64_t first_key = 0;    // and in the key and the value
  int64_t mask_row = 0;     // where its pair (0, 0) lies in the mask and the bias
  int64_t mask_column = 0;
  Band band;
  int64_t prefix = 0;  // columns before this one are never too far ahead
};

// With a table, row t of sequence s is row t % rows of item table[s * stride + t / rows], in the
// key, the value and the extra key.
struct Pages {
  const int32_t* table = nullptr;
  int64_t stride = 0;
  int64_t rows = 0;
};

// Which weights are dropped depends on the seed, the offset and the sizes, and on nothing else.
struct Dropout {
  double dropped = 0;  // the probability, from 0 to 1
  uint64_t seed = 0;
  uint64_t offset = 0;
  // Used in place of the seed if not null: a bit a pair, lowest first and 1 to keep, for each
  // sequence in turn as [head, row, column].
  const uint8_t* kept_bits = nullptr;
};

// Z = scale * (query keyT + extra_query extra_keyT) + bias_scale * bias, and -infinity for the
// pairs that the band or the mask hides; out = dropout(softmax(Z)) value.
struct Attention {
  std::vector<Sequence> sequences;
  int64_t heads = 1;
  int64_t key_heads = 1;  // divides `heads`; head h reads key head h / (heads / key_heads)
  int64_t key_width = 0;
  int64_t value_width = 0;

  // Floating, each of its own type. Forward, the key and the value may also be int8.
  Heads query, key, value, out;
  // Forward only: more columns of the query and the key that lie elsewhere, as in latent attention.
  Heads extra_query, extra_key;
  int64_t extra_width = 0;
  Pages pages;  // forward only

  float scale = 1;
  Heads bias;  // floating, optional; its columns are the keys
  float bias_scale = 1;
  Heads mask;              // of bytes (kInt8), optional; its columns are the keys
  bool true_hides = true;  // or else zero does
  // One more logit a head, unscaled, that has no value. Optional.
  const float* sinks = nullptr;
  Dropout dropout;

  // Optional float32 statistics, one column each: max Z, and the sum of exp(Z - max), both with the
  // sink. Without `sum`, `max` holds the logarithm of the sum of exp(Z). A row that has nothing to
  // attend to gives an output of 0, a max of -infinity and a sum of 0.
  Heads max, sum;
  int64_t statistic_copies = 1;  // each is written to this many adjacent floats
};

struct AttentionGradients {
  Heads out;                // read
  Heads query, key, value;  // written
  // Optional, float32, with a place for every pair (no stride of 0), and zero beforehand.
  Heads bias;
  float* sinks = nullptr;  // optional
};

void attend(const Attention& attention, const Cores& cores);

// Uses `attention.out` and the statistics as given. They may cover more keys than this call has, as
// in ring attention.
void attend_backward(const Attention& attention, const AttentionGradients& gradients,
                     const Cores& cores);

}  // namespace softnpu::kernels
