#include "ops/npu/attention/fusion_attention_form.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cctype>

#include "ops/npu/attention/attention_layouts.h"

namespace softnpu::ops::npu {
namespace {

constexpr int64_t kAlibiRows = 1024;
constexpr int64_t kMostRows = int64_t{1} << 20;

// The versions spell some names differently.
Name either(const Call& call, Name one, Name other) { return call.has(one) ? one : other; }
Name pre_tokens(const Call& call) { return either(call, "pre_tockens", "pre_tokens"); }
Name next_tokens(const Call& call) { return either(call, "next_tockens", "next_tokens"); }

bool has_sizes(const Tensor& tensor, c10::SymIntArrayRef sizes) {
  return tensor.sym_sizes().equals(sizes);
}

SymInt entries_in(const Call& call, Name argument) {
  if (call.has(argument) && call[argument].isTensor()) {
    call.check_dtype(argument, c10::kLong);
    call.check_rank(argument, 1);
    return call.tensor(argument).sym_numel();
  }
  return std::ssize(call.sym_integers(argument));
}

std::string layout_of(const Call& call) {
  std::string layout(call.text("input_layout"));
  std::ranges::transform(layout, layout.begin(), [](unsigned char c) { return std::toupper(c); });
  call.check(is_in(layout, {"BSH", "SBH", "BSND", "BNSD", "TND"}), "input_layout",
             "must be BSH, SBH, BSND, BNSD or TND, got \"", call.text("input_layout"), '"');
  return layout;
}

void read_sizes(const Call& call, FusionForm& form) {
  const auto sizes_of = [&](Name argument, const SymInt& heads) {
    return sizes_as_heads(call.name(), argument, call.tensor(argument), form.layout, heads);
  };
  const int64_t head_num = call.integer("head_num");
  call.check(head_num > 0, "head_num", "must be positive, got ", head_num);
  call.check_dtype("query", kFloats);
  call.check_dtype("key", form.dtype);
  call.check_dtype("value", form.dtype);

  const c10::SymDimVector query = sizes_of("query", head_num);
  const SymInt& width = query[3];
  call.check(query[1] == head_num, "head_num", "must be the query's ", query[1], " heads, got ",
             head_num);
  call.check(width > 0, "query", "cannot have heads of size 0");
  const c10::SymDimVector unsplit = sizes_of("key", 1);
  const SymInt key_heads = form.layout.ends_with('H') ? unsplit[3] / width : unsplit[1];
  call.check(key_heads > 0 && head_num % key_heads == 0, "key",
             "must have a number of heads that divides ", head_num, ", got sizes ",
             call.tensor("key").sym_sizes());
  call.check_sizes("key", sizes_in(form.layout, {query[0], key_heads, unsplit[2], width}));
  const SymInt value_width = sizes_of("value", key_heads)[3];
  call.check_sizes("value", sizes_in(form.layout, {query[0], key_heads, unsplit[2], value_width}));
  call.check(value_width <= width, "value", "cannot have wider heads than the key's ", width,
             ", got ", value_width);

  form.batch = query[0];
  form.heads = head_num;
  form.key_heads = key_heads;
  form.queries = query[2];
  form.keys = unsplit[2];
  form.width = width;
  form.value_width = value_width;
}

void check_packing(const Call& call, const FusionForm& form) {
  const Name order = call.text_or("softmax_layout", "");
  call.check(order.empty() || (order == "TND" && form.packed), "softmax_layout",
             "must be \"\", or \"TND\" with that input_layout, got \"", order, '"');
  if (form.packed) {
    const SymInt count = entries_in(call, "actual_seq_qlen");
    const SymInt key_count = entries_in(call, "actual_seq_kvlen");
    call.check(count > 0, "actual_seq_qlen", "is needed with the layout TND, and cannot be empty");
    call.check(key_count == count, "actual_seq_kvlen", "must have the ", count,
               " entries of actual_seq_qlen, got ", key_count);
  }
}

void check_mask(const Call& call, const FusionForm& form) {
  const int64_t mode = form.mode;
  call.check(mode >= 0 && (form.packed ? mode <= 8 && mode != 5 : mode <= 6), "sparse_mode",
             "must be ", form.packed ? "0 to 4 or 6 to 8" : "0 to 6", " with the layout ",
             form.layout, ", got ", mode);
  if (!call.has("atten_mask")) {
    return;
  }
  const Tensor& mask = call.tensor("atten_mask");
  const SymInt &rows = form.queries, &columns = form.keys;
  call.check_dtype("atten_mask", {c10::kBool, c10::kByte});
  if (takes_compressed_mask(mode)) {
    check_compressed_shape(call.name(), mask, mode);
  } else if (form.packed) {
    call.check_rank("atten_mask", 2);
  } else {
    call.check(has_sizes(mask, {rows, columns}) || has_sizes(mask, {1, 1, rows, columns}) ||
                   has_sizes(mask, {form.batch, 1, rows, columns}) ||
                   has_sizes(mask, {form.batch, form.heads, rows, columns}),
               "atten_mask", "must have sizes [Sq, Skv], [1, 1, Sq, Skv], [B, 1, Sq, Skv] or ",
               "[B, N, Sq, Skv], which is ",
               c10::SymIntArrayRef({form.batch, form.heads, rows, columns}), ", got ",
               mask.sym_sizes());
  }
  if (mode == 0 || mode == 4 || mode >= 7) {
    const kernels::Band band =
        band_of(0, {}, call.integer(pre_tokens(call)), call.integer(next_tokens(call)));
    call.check(band.behind + band.ahead >= 0, pre_tokens(call), "and '", next_tokens(call),
               "' leave an empty band: got ", band.behind, " and ", band.ahead);
  }
}

void check_pse(const Call& call, FusionForm& form) {
  const int64_t type = call.integer_or("pse_type", 1);
  call.check(type >= 0 && type <= 3, "pse_type", "must be 0 to 3, got ", type);
  if (type >= 2) {
    call.not_built("pse_type 2 and 3");
  }
  if (!call.has("pse")) {
    return;
  }
  const Tensor& pse = call.tensor("pse");
  call.check_dtype("pse", form.dtype);
  call.check(form.mode < 7, "pse", "cannot be given with sparse_mode ", form.mode);
  if (form.packed && pse.dim() == 1) {
    call.not_built("a flat 'pse'");
  }
  call.check_rank("pse", 4);
  form.alibi = (form.packed || form.queries > kAlibiRows) && pse.sym_size(2) == kAlibiRows;
  if (form.alibi) {
    call.check(call.has("atten_mask") && (form.mode == 0 || form.mode == 2 || form.mode == 3),
               "pse", "may hold only its last 1024 rows under a causal mask alone");
    return;
  }
  call.check(!form.packed, "pse", "must have 1024 rows with the layout TND, got sizes ",
             pse.sym_sizes());
  call.check(has_sizes(pse, {form.batch, form.heads, form.queries, form.keys}) ||
                 has_sizes(pse, {form.batch, form.heads, 1, form.keys}) ||
                 has_sizes(pse, {1, form.heads, form.queries, form.keys}),
             "pse", "must have sizes [B, N, Sq, Skv], [B, N, 1, Skv] or [1, N, Sq, Skv], with ",
             c10::SymIntArrayRef({form.batch, form.heads, form.queries, form.keys}), ", got ",
             pse.sym_sizes());
}

void check_rope(const Call& call, const FusionForm& form) {
  if (!call.has("query_rope") && !call.has("key_rope")) {
    return;
  }
  call.check(call.has("query_rope") && call.has("key_rope"), "query_rope",
             "and 'key_rope' must be given together");
  call.check(
      form.packed && call.has("atten_mask") && !call.has("pse") && call.real("keep_prob") == 1,
      "query_rope", "needs the layout TND and an atten_mask, and no pse or dropout");
  call.check_dtype("query", c10::kBFloat16);
  call.check_dtype("query_rope", form.dtype);
  call.check_dtype("key_rope", form.dtype);
  call.check_rank("query_rope", 3);
  const SymInt width = call.tensor("query_rope").sym_size(2);
  call.check_sizes("query_rope", {form.queries, form.heads, width});
  call.check_sizes("key_rope", {form.keys, form.key_heads, width});
}

// Trailing zeros mark sequences that are not in use.
std::vector<kernels::Sequence> packed_sequences(const Call& call, const FusionForm& form) {
  std::vector<int64_t> query_ends = call.integers_in("actual_seq_qlen");
  std::vector<int64_t> key_ends = call.integers_in("actual_seq_kvlen");
  while (!query_ends.empty() && query_ends.back() == 0 && key_ends.back() == 0) {
    query_ends.pop_back();
    key_ends.pop_back();
  }
  const auto lengths = [&](Name name, c10::IntArrayRef ends, const SymInt& rows) {
    return lengths_from_ends(call.name(), name, ends, rows.maybe_as_int().value_or(INT64_MAX));
  };
  const std::vector<int64_t> queries = lengths("actual_seq_qlen", query_ends, form.queries);
  const std::vector<int64_t> keys = lengths("actual_seq_kvlen", key_ends, form.keys);
  std::vector<kernels::Sequence> sequences;
  sequences.reserve(queries.size());
  for (size_t index = 0; index < queries.size(); ++index) {
    sequences.push_back({queries[index], keys[index], query_ends[index] - queries[index],
                         key_ends[index] - keys[index]});
  }
  return sequences;
}

bool has_lengths_in_tensors(const Call& call, const FusionForm& form) {
  return form.packed && call["actual_seq_qlen"].isTensor();
}

constexpr Name kShortPrefix = "is below Skv - Sq";

bool prefixes_reach_diagonal(const Call& call, const FusionForm& form) {
  const std::vector<int64_t> prefixes = call.integers("prefix");
  const std::vector<kernels::Sequence> sequences =
      form.packed
          ? packed_sequences(call, form)
          : std::vector<kernels::Sequence>(form.batch.expect_int(),
                                           {form.queries.expect_int(), form.keys.expect_int()});
  for (size_t index = 0; index < std::min(prefixes.size(), sequences.size()); ++index) {
    if (prefixes[index] < sequences[index].keys - sequences[index].queries) {
      return false;
    }
  }
  return true;
}

// Modes 5 to 8 are mixtures of the first five.
int64_t plain_mode(int64_t mode, bool is_first, bool is_last) {
  if (mode == 7) {
    return is_last ? 4 : 3;
  }
  if (mode == 8) {
    return is_first ? 4 : 2;
  }
  return mode >= 5 ? 3 : mode;
}

Tensor with_rope(const Call& call, Name argument, Name rope) {
  const Tensor& tensor = call.tensor(argument);
  return call.has(rope) ? at::cat({tensor, call.tensor(rope)}, -1) : tensor;
}

// Transposes each sequence's block, which is [length, N] if `from_tokens` and else [N, length].
Tensor transposed_blocks(const Tensor& statistic, c10::IntArrayRef lengths, bool from_tokens) {
  const Tensor source = statistic.contiguous();
  Tensor result = source.clone();
  const int64_t heads = source.size(1);
  const int64_t copies = source.size(2);
  const float* from = source.const_data_ptr<float>();
  float* to = result.mutable_data_ptr<float>();
  for (const int64_t length : lengths) {
    const int64_t rows = from_tokens ? length : heads;
    const int64_t columns = from_tokens ? heads : length;
    for (int64_t column = 0; column < columns; ++column) {
      for (int64_t row = 0; row < rows; ++row) {
        to = std::copy_n(from + (row * columns + column) * copies, copies, to);
      }
    }
    from += length * heads * copies;
  }
  return result;
}

}  // namespace

FusionForm::FusionForm(const Call& call)
    : layout(layout_of(call)),
      packed(is_packed(layout)),
      dtype(call.tensor("query").scalar_type()),
      mode(call.integer_or("sparse_mode", 0)) {
  read_sizes(call, *this);
  if (!call.has("keep_prob")) {  // a query for the shapes, which takes nothing more
    return;
  }
  const double keep = call.real("keep_prob");
  call.check(keep > 0 && keep <= 1, "keep_prob", "must be above 0 and at most 1, got ", keep);
  check_packing(call, *this);
  check_mask(call, *this);
  check_pse(call, *this);
  check_rope(call, *this);
  call.check_dtype("sink", c10::kFloat);
  call.check_sizes("sink", {heads});
}

void FusionForm::check_limits(const Call& call) const {
  const auto sequences = [&] { return packed ? entries_in(call, "actual_seq_qlen") : batch; };
  call.limit("head_num", "is above 256", [&] { return heads <= 256; });
  call.limit("query", "has heads wider than 768", [&] {
    return width + (call.has("query_rope") ? call.tensor("query_rope").size(2) : 0) <= 768;
  });
  call.limit("query", "or 'key' has over 1,048,576 rows",
             [&] { return queries <= kMostRows && keys <= kMostRows; });
  call.limit("actual_seq_qlen", "has over 2,048 sequences",
             [&] { return !packed || sequences() <= 2048; });
  call.limit("padding_mask", "is not supported, and has no effect",
             [&] { return !call.has("padding_mask"); });
  if (call.has("atten_mask") && (mode == 5 || mode == 6)) {
    call.limit("prefix", kShortPrefix, [&] {
      return has_lengths_in_tensors(call, *this) || prefixes_reach_diagonal(call, *this);
    });
    call.limit("prefix", "is for over 32 sequences", [&] { return sequences() <= 32; });
  }
}

Shape FusionForm::out() const {
  const c10::SymDimVector sizes = sizes_in(layout, {batch, heads, queries, value_width});
  return {{sizes.begin(), sizes.end()}, dtype};
}

Shape FusionForm::statistic() const {
  return {packed ? Sizes{queries, heads, kCopies} : Sizes{batch, heads, queries, kCopies},
          c10::kFloat};
}

SymInt FusionForm::pairs(const Call& call) const {
  if (!packed) {
    return batch * heads * queries * keys;
  }
  int64_t count = 0;
  for (const kernels::Sequence& sequence : packed_sequences(call, *this)) {
    count += sequence.queries * sequence.keys;
  }
  return heads * count;
}

FusionOperands::FusionOperands(const HostCall& call, const FusionForm& form)
    : call_(call),
      form_(form),
      query_(with_rope(call, "query", "query_rope")),
      key_(with_rope(call, "key", "key_rope")),
      sinks_(call.dense("sink")) {
  kernels::Attention& a = attention;
  a.heads = form.heads.expect_int();
  a.key_heads = form.key_heads.expect_int();
  a.key_width = sizes_as_heads(call.name(), "query", query_, form.layout, a.heads)[3].expect_int();
  a.value_width = form.value_width.expect_int();
  a.query = laid_out(query_, a.heads);
  a.key = laid_out(key_, a.key_heads);
  a.value = laid_out(call.tensor("value"), a.key_heads);
  a.scale = static_cast<float>(call.real(either(call, "scale", "scale_value")));
  a.sinks = sinks_.defined() ? sinks_.const_data_ptr<float>() : nullptr;
  a.statistic_copies = kCopies;
  place_sequences();
  apply_mask();
  apply_pse();
  apply_dropout();
}

void FusionOperands::place_sequences() {
  used_queries_ = form_.queries.expect_int();
  used_keys_ = form_.keys.expect_int();
  if (!form_.packed) {
    attention.sequences.assign(form_.batch.expect_int(), {used_queries_, used_keys_});
    return;
  }
  attention.sequences = packed_sequences(call_, form_);
  used_queries_ = used_keys_ = 0;
  for (const kernels::Sequence& sequence : attention.sequences) {
    used_queries_ += sequence.queries;
    used_keys_ += sequence.keys;
    if (call_.text("softmax_layout").empty()) {
      query_lengths_.push_back(sequence.queries);
    }
  }
}

void FusionOperands::apply_mask() {
  const Tensor& mask = call_.tensor("atten_mask");
  if (!mask.defined()) {
    return;
  }
  std::vector<kernels::Sequence>& sequences = attention.sequences;
  const bool compressed = takes_compressed_mask(form_.mode);
  const bool prefixed = form_.mode == 5 || form_.mode == 6;
  const std::vector<int64_t> prefixes = call_.integers("prefix");
  call_.check(!prefixed || prefixes.size() >= sequences.size(), "prefix",
              "needs an entry for each of the ", sequences.size(), " sequences with sparse_mode ",
              form_.mode, ", got ", prefixes.size());
  for (size_t index = 0; index < sequences.size(); ++index) {
    kernels::Sequence& sequence = sequences[index];
    sequence.band =
        band_of(plain_mode(form_.mode, index == 0, index + 1 == sequences.size()), sequence,
                call_.integer(pre_tokens(call_)), call_.integer(next_tokens(call_)));
    call_.check(compressed || (mask.size(-2) >= sequence.queries && mask.size(-1) >= sequence.keys),
                "atten_mask", "must cover the ", sequence.queries, " by ", sequence.keys,
                " pairs of sequence ", index, ", got sizes ", mask.sizes());
    if (prefixed) {
      sequence.prefix = prefixes[index];
      call_.check(sequence.prefix >= 0 && sequence.prefix <= sequence.keys, "prefix",
                  "must be between 0 and the ", sequence.keys, " keys of sequence ", index,
                  ", got ", sequence.prefix);
    }
  }
  if (prefixed && has_lengths_in_tensors(call_, form_)) {
    call_.limit_on_values(prefixes_reach_diagonal(call_, form_), "prefix", kShortPrefix);
  }
  attention.mask = compressed ? kernels::Heads() : heads_of(mask);
  if (!call_.has("dy")) {  // or the forward call has warned
    compressed ? check_compressed_mask_values(call_.name(), mask)
               : check_pairs_outside_band(call_.name(), attention);
  }
}

void FusionOperands::apply_pse() {
  bias_ = call_.tensor("pse");
  attention.bias_scale = call_.integer_or("pse_type", 1) == 1 ? attention.scale : 1;
  if (!form_.alibi) {
    attention.bias = heads_of(bias_);
    return;
  }
  // ALiBi depends only on the distance of a pair, so each row is the last one, moved to the left.
  const int64_t length = bias_.size(3);
  const int64_t count = std::ssize(attention.sequences);
  const auto fits = [&](const kernels::Sequence& sequence) {
    return sequence.queries == sequence.keys &&
           (form_.packed ? sequence.keys <= length : sequence.keys == length);
  };
  call_.check((bias_.size(0) == 1 || bias_.size(0) >= count) && bias_.size(1) == attention.heads &&
                  std::ranges::all_of(attention.sequences, fits),
              "pse", "must have sizes [B or 1, N, 1024, Skv], for as many queries as keys, got ",
              bias_.sizes());
  const Tensor last = bias_.narrow(2, kAlibiRows - 1, 1);
  bias_ = at::cat({last, last.new_zeros(last.sizes())}, 3);
  attention.bias = heads_of(bias_.narrow(3, std::max<int64_t>(length - 1, 0), length));
  attention.bias.row_stride = -1;
}

void FusionOperands::apply_dropout() {
  attention.dropout.dropped = 1 - call_.real("keep_prob");
  if (attention.dropout.dropped == 0 || !call_.has("dropout_mask")) {
    return;
  }
  call_.check_dtype("dropout_mask", c10::kByte);
  kept_bits_ = call_.dense("dropout_mask");
  const int64_t pairs = form_.pairs(call_).expect_int();
  call_.check(kept_bits_.numel() * 8 >= pairs, "dropout_mask", "needs a bit for each of ", pairs,
              " scores, got ", kept_bits_.numel(), " bytes");
  attention.dropout.kept_bits = kept_bits_.const_data_ptr<uint8_t>();
}

kernels::Heads FusionOperands::laid_out(const Tensor& tensor, int64_t heads) const {
  return heads_of(view_as_heads(call_.name(), "operand", tensor, form_.layout, heads));
}

Tensor FusionOperands::for_queries(c10::IntArrayRef sizes, ScalarType dtype) const {
  return form_.queries == used_queries_ ? at::empty(sizes, dtype) : at::zeros(sizes, dtype);
}

Tensor FusionOperands::for_keys(c10::IntArrayRef sizes, ScalarType dtype) const {
  return form_.keys == used_keys_ ? at::empty(sizes, dtype) : at::zeros(sizes, dtype);
}

Tensor FusionOperands::from_card(const Tensor& statistic) const {
  return query_lengths_.empty() ? statistic : to_token_major(statistic, query_lengths_);
}

Tensor FusionOperands::to_card(Tensor statistic) const {
  return query_lengths_.empty() ? std::move(statistic) : to_head_major(statistic, query_lengths_);
}

kernels::Heads FusionOperands::as_statistic(const Tensor& statistic) const {
  return heads_of(form_.packed ? statistic.transpose(0, 1) : statistic);
}

Tensor to_token_major(const Tensor& statistic, c10::IntArrayRef lengths) {
  return transposed_blocks(statistic, lengths, /*from_tokens=*/false);
}

Tensor to_head_major(const Tensor& statistic, c10::IntArrayRef lengths) {
  return transposed_blocks(statistic, lengths, /*from_tokens=*/true);
}

}  // namespace softnpu::ops::npu
