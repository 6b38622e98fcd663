// The arguments that the versions of npu_fusion_attention and of its gradient share.
#pragma once

#include <string>

#include "kernels/attention/attention.h"
#include "ops/declare/call.h"

namespace softnpu::ops::npu {

// Each softmax statistic fills 32 bytes.
inline constexpr int64_t kCopies = 8;

// A call's layout and sizes. Making one checks all that can be checked without an element.
struct FusionForm {
  explicit FusionForm(const Call& call);

  // For a plan.
  void check_limits(const Call& call) const;

  Shape out() const;
  Shape statistic() const;
  // Of the pairs of a query and a key, in all heads.
  SymInt pairs(const Call& call) const;

  std::string layout;
  bool packed;
  ScalarType dtype;
  SymInt batch, queries, keys;  // if packed, a batch of 1 that has all the rows
  SymInt heads, key_heads, width, value_width;
  int64_t mode;
  bool alibi = false;  // pse holds only the last rows
};

// The same call as the kernel takes it, but for the results and the seed. It checks the lengths.
class FusionOperands {
 public:
  FusionOperands(const HostCall& call, const FusionForm& form);

  // A tensor in the call's layout.
  kernels::Heads laid_out(const Tensor& tensor, int64_t heads) const;
  // The query and the key, with their rotary parts after them.
  const Tensor& query() const { return query_; }
  const Tensor& key() const { return key_; }

  // Room for a result with a row for each query, or each key. Rows of no sequence are zero.
  Tensor for_queries(c10::IntArrayRef sizes, ScalarType dtype) const;
  Tensor for_keys(c10::IntArrayRef sizes, ScalarType dtype) const;

  // Between a statistic in the order that the call asks for and in the order of the tokens.
  Tensor from_card(const Tensor& statistic) const;
  Tensor to_card(Tensor statistic) const;
  kernels::Heads as_statistic(const Tensor& statistic) const;

  kernels::Attention attention;

 private:
  void place_sequences();
  void apply_mask();
  void apply_pse();
  void apply_dropout();

  const HostCall& call_;
  const FusionForm& form_;
  std::vector<int64_t> query_lengths_;  // if the statistics are head-major
  int64_t used_queries_ = 0;
  int64_t used_keys_ = 0;
  Tensor query_, key_, bias_, sinks_, kept_bits_;
};

// Packed statistics have sizes [T, N, copies] in either order. Head-major ones hold a block [N,
// length] for each sequence.
Tensor to_token_major(const Tensor& statistic, c10::IntArrayRef lengths);
Tensor to_head_major(const Tensor& statistic, c10::IntArrayRef lengths);

}  // namespace softnpu::ops::npu
