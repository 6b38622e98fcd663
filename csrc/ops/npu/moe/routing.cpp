// Laying the tokens out for their experts.
#include <ATen/TensorOperators.h>
#include <limits>
#include "ops/declare/declaration.h"
#include "ops/npu/moe/permute.h"
#include "ops/npu/quant/quantization.h"
#include "ops/npu/quant/row_groups.h"

namespace softnpu::ops::npu {
namespace {

constexpr int64_t kAnyId = std::numeric_limits<int32_t>::max();
constexpr ScalarType kTokenDtypes[] = {c10::kHalf, c10::kBFloat16, c10::kFloat, c10::kChar};

// Gives the number of pairs of a token and an expert.
SymInt check_pairs(const Call& call, Dtypes token_dtypes) {
  const Tensor& ids = call.tensor("expert_idx");
  call.check_dtype("x", token_dtypes);
  call.check_rank("x", 2);
  call.check_dtype("expert_idx", c10::kInt);
  call.check_rank("expert_idx", 2);
  call.check_sizes("expert_idx", {call.tensor("x").sym_size(0), ids.sym_size(1)});
  return ids.sym_numel();
}

Shapes plan_init_routing(const Call& call) {
  const Tensor& x = call.tensor("x");
  const Tensor& ids = call.tensor("expert_idx");
  const SymInt pairs = check_pairs(call, kFloats);
  call.check_like("row_idx", ids);
  const SymInt active = x.sym_size(0).min(call.option_up_to("active_num", INT64_MAX));
  return {{{active * ids.sym_size(1), x.sym_size(1)}, x.scalar_type()},
          {{pairs}, c10::kInt},
          {{pairs}, c10::kInt}};
}

Tensors init_routing(const HostCall& call) {
  const Tensor& x = call.tensor("x");
  const Tensor ids = call.tensor("expert_idx").flatten();
  call.check_range("expert_idx", 0, kAnyId);
  call.check_range("row_idx", 0, ids.numel() - 1);
  const Tensor order = sorting_order(ids);
  const Tensor sources = call.tensor("row_idx").flatten().index_select(0, order).to(c10::kLong);
  const Tensor owners = sources.narrow(0, 0, call.result_sizes(0)[0]).remainder(x.size(0));
  return {x.index_select(0, owners), inverse_of(sources), ids.index_select(0, order)};
}

enum class Quantizing { kNone = -1, kStatic, kDynamic };
enum class Tally { kEnds, kCounts, kIdsAndCounts };

// The options of npu_moe_init_routing_v2.
struct Routing {
  explicit Routing(const Call& call)
      : experts(call.integer("expert_num")),
        capacity(call.integer("expert_capacity")),
        padded(call.option_up_to("drop_pad_mode", 1) == 1),
        lists_sources(call.option_up_to("row_idx_type", 1) == 1),
        tally(static_cast<Tally>(call.option_up_to("expert_tokens_num_type", 2))) {
    const int64_t mode = call.integer("quant_mode");
    call.check(mode >= -1, "quant_mode", "must be -1, 0 or 1, got ", mode);
    if (mode > 1) {
      call.not_built(c10::str("quant_mode ", mode));
    }
    quantizing = static_cast<Quantizing>(mode);
    const std::vector<int64_t> range = call.integers("active_expert_range");
    call.check(range.empty() || range.size() == 2, "active_expert_range",
               "must have 2 entries, got ", range.size());
    first = range.empty() ? 0 : range[0];
    end = range.empty() ? experts : range[1];
    call.check(experts > 0 && experts <= kAnyId, "expert_num", "must be positive, got ", experts);
    call.check(0 <= first && first <= end && end <= experts, "active_expert_range",
               "must lie within [0, ", experts, "], got ", c10::IntArrayRef(range));
  }

  int64_t experts;
  int64_t capacity;
  bool padded;
  bool lists_sources;
  Tally tally;
  Quantizing quantizing;
  int64_t first;  // of the active experts
  int64_t end;
};

void check_routing_scales(const Call& call, const Routing& routing) {
  const Tensor& x = call.tensor("x");
  call.check_dtype("scale", c10::kFloat);
  call.check_dtype("offset", c10::kFloat);
  call.limit("offset", "is given without quant_mode 0, and has no effect",
             [&] { return !call.has("offset") || routing.quantizing == Quantizing::kStatic; });
  if (routing.quantizing == Quantizing::kStatic) {
    for (const Name argument : {"scale", "offset"}) {
      call.check(call.has(argument), argument, "is needed for quant_mode 0");
      call.check_sizes(argument, {1});
    }
  } else if (routing.quantizing == Quantizing::kNone) {
    call.check_sizes("scale", {x.sym_size(0)});
  } else if (call.has("scale")) {
    call.check_rank("scale", 2);
    const bool shared = call.tensor("scale").sym_size(0) == 1;
    call.check_sizes("scale", {shared ? 1 : routing.end - routing.first, x.sym_size(1)});
  }
}

Shapes plan_init_routing_v2(const Call& call) {
  const Tensor& x = call.tensor("x");
  call.check_unused({"x_dtype"});
  const Routing routing(call);
  const bool as_it_is = routing.quantizing == Quantizing::kNone;
  const SymInt pairs = check_pairs(call, as_it_is ? Dtypes(kTokenDtypes) : Dtypes(kFloats));
  check_routing_scales(call, routing);
  call.limit("expert_num", "is above 10240, or 5120 for expert_tokens_num_type 2", [&] {
    return routing.experts <= (routing.tally == Tally::kIdsAndCounts ? 5120 : 10240);
  });
  const int64_t active = call.integer("active_num");
  SymInt rows = active <= 0 ? pairs : pairs.min(active);
  Sizes expanded{rows, x.sym_size(1)};
  if (routing.padded) {
    call.check(routing.capacity > 0 && routing.capacity <= kAnyId, "expert_capacity",
               "must be positive for drop_pad_mode 1, got ", routing.capacity);
    call.check(routing.end - routing.first == routing.experts, "active_expert_range",
               "must hold all the experts for drop_pad_mode 1");
    call.check(!routing.lists_sources, "row_idx_type", "must be 0 for drop_pad_mode 1");
    rows = routing.experts * routing.capacity;
    expanded = {routing.experts, routing.capacity, x.sym_size(1)};
  }
  return {{expanded, as_it_is ? x.scalar_type() : c10::kChar},
          {{pairs}, c10::kInt},
          {routing.tally == Tally::kIdsAndCounts ? Sizes{routing.experts, 2}
                                                 : Sizes{routing.end - routing.first},
           c10::kLong},
          {{rows}, c10::kFloat}};
}

Tensor tallied(const Routing& routing, const Tensor& counts) {
  if (routing.tally != Tally::kIdsAndCounts) {
    return routing.tally == Tally::kEnds ? counts.cumsum(0) : counts;
  }
  const Tensor busy = counts.nonzero().flatten();
  Tensor table = counts.new_zeros({routing.experts, 2});
  const Tensor filled = table.narrow(0, 0, busy.numel());
  filled.select(1, 0).copy_(busy + routing.first);
  filled.select(1, 1).copy_(counts.index_select(0, busy));
  return table;
}

// The rows, and the scale of each. `experts` counts from the first active one.
Tensors routed_rows(const HostCall& call, const Routing& routing, const Tensor& owners,
                    const Tensor& experts) {
  const Tensor rows = call.tensor("x").index_select(0, owners);
  const Tensor& scale = call.tensor("scale");
  if (routing.quantizing == Quantizing::kNone) {
    return {rows, scale.defined() ? scale.index_select(0, owners) : scale};
  }
  if (routing.quantizing == Quantizing::kStatic) {
    return {codes_of(rows, scale, call.tensor("offset")), Tensor()};
  }
  if (!scale.defined()) {
    return quantized_rows(rows);
  }
  return quantized_rows(rows * (scale.size(0) == 1 ? scale : scale.index_select(0, experts)));
}

Tensors init_routing_v2(const HostCall& call) {
  const Routing routing(call);
  // -1 masks a pair, and the gate gives a finished token the id expert_num.
  call.check_range("expert_idx", -1, routing.experts);
  const int64_t k = std::max<int64_t>(call.tensor("expert_idx").size(1), 1);
  const int64_t width = routing.end - routing.first;
  Tensor keys = call.tensor("expert_idx").flatten().to(c10::kLong) - routing.first;
  keys.masked_fill_(keys.lt(0), width).clamp_max_(width);
  const Tensor counts = keys.bincount({}, width + 1).narrow(0, 0, width);

  // Pair order[i], of expert experts[i], goes to row places[i].
  Tensor order = sorting_order(keys).narrow(0, 0, counts.sum().item<int64_t>());
  Tensor experts = keys.index_select(0, order);
  Tensor places = repeated_range(order.numel());
  if (routing.padded) {
    places = places - (counts.cumsum(0) - counts).index_select(0, experts);
    const Tensor kept = places.lt(routing.capacity);
    places = (places + experts * routing.capacity).masked_select(kept);
    order = order.masked_select(kept);
    experts = experts.masked_select(kept);
  }
  const Tensor table = keys.new_full(keys.sizes(), -1);
  routing.lists_sources ? table.scatter_(0, places, order) : table.scatter_(0, order, places);

  const int64_t rows = call.result_sizes(3)[0];
  const Group filled{0, 0, std::min(rows, order.numel())};
  Tensors routed =
      routed_rows(call, routing, filled.rows_of(order).div(k, "floor"), filled.rows_of(experts));
  for (Tensor& values : routed) {
    if (values.defined() && filled.size < rows) {
      std::vector<int64_t> sizes = values.sizes().vec();
      sizes[0] = rows;
      values = values.new_zeros(sizes).index_copy_(0, filled.rows_of(places), values);
    }
  }
  const Tensor tally = call.flag("expert_tokens_num_flag") ? tallied(routing, counts) : Tensor();
  return {routed[0], table, tally, routed[1]};
}

Shapes plan_expert_tokens(const Call& call) {
  call.check_dtype("sorted_expert_for_source_row", c10::kInt);
  call.check_rank("sorted_expert_for_source_row", 1);
  const int64_t experts = call.count_up_to("num_expert", kAnyId);
  call.limit("num_expert", "is above 2048", [&] { return experts <= 2048; });
  return {{{experts}, c10::kInt}};
}

Tensors expert_tokens(const HostCall& call) {
  constexpr Name kIds = "sorted_expert_for_source_row";
  const Tensor& ids = call.tensor(kIds);
  const int64_t experts = call.integer("num_expert");
  call.check_range(kIds, 0, experts);
  call.check(ids.slice(0, 1).ge(ids.slice(0, 0, -1)).all().item<bool>(), kIds, "must be sorted");
  return {ids.bincount({}, experts).narrow(0, 0, experts).cumsum(0)};
}

Shapes plan_re_routing(const Call& call) {
  const Tensor& tokens = call.tensor("tokens");
  const Tensor& counts = call.tensor("expert_token_num_per_rank");
  call.check_unused({"expert_token_num_type", "idx_type", "tokens_dtype"});
  call.check_dtype("tokens", {c10::kHalf, c10::kBFloat16, c10::kChar});
  call.check_rank("tokens", 2);
  call.check_dtype("expert_token_num_per_rank", kIndices);
  call.check_rank("expert_token_num_per_rank", 2);
  call.check_dtype("per_token_scales", c10::kFloat);
  const Sizes rows{tokens.sym_size(0)};
  call.check_sizes("per_token_scales", rows);
  return {like(tokens),
          {rows, c10::kFloat},
          {rows, c10::kInt},
          {{counts.sym_size(1)}, counts.scalar_type()}};
}

Tensors re_routing(const HostCall& call) {
  const Tensor& tokens = call.tensor("tokens");
  const Tensor& counts = call.tensor("expert_token_num_per_rank");
  const Tensor& scales = call.tensor("per_token_scales");
  const Tensor experts = tokens.new_empty({tokens.size(0)}, c10::kLong);
  for (const Group& group :
       covering_groups(call, "expert_token_num_per_rank", Grouping::kSizes, tokens.size(0))) {
    std::fill_n(experts.data_ptr<int64_t>() + group.first, group.size,
                group.index % counts.size(1));
  }
  const Tensor order = sorting_order(experts);
  return {tokens.index_select(0, order), scales.defined() ? scales.index_select(0, order) : scales,
          order, counts.sum(0)};
}

Shapes plan_update_expert(const Call& call) {
  const Tensor& ids = call.tensor("expert_ids");
  call.check_unused({"balance_mode"});
  call.option_up_to("local_rank_id", call.count_up_to("world_size", kAnyId) - 1);
  call.check_dtype("expert_ids", kIndices);
  call.check_rank("expert_ids", 2);
  call.check_dtype("eplb_table", c10::kInt);
  call.check_rank("eplb_table", 2);
  call.check(call.tensor("eplb_table").sym_size(1) >= 2, "eplb_table",
             "needs a count and at least one replica in each row");
  call.check(call.has("expert_scales") == call.has("pruning_threshold"), "expert_scales",
             "and pruning_threshold must come together");
  call.check(call.has("expert_scales") || !call.has("active_mask"), "active_mask",
             "needs expert_scales");
  call.check_dtype("expert_scales", kFloats);
  call.check_sizes("expert_scales", ids.sym_sizes());
  call.check_dtype("pruning_threshold", c10::kFloat);
  const bool as_row = call.has("pruning_threshold") && call.tensor("pruning_threshold").dim() == 2;
  call.check_sizes("pruning_threshold",
                   as_row ? Sizes{1, ids.sym_size(1)} : Sizes{ids.sym_size(1)});
  call.check_dtype("active_mask", c10::kBool);
  call.check_sizes("active_mask", {ids.sym_size(0)});
  return {like(ids), like(ids, c10::kBool)};
}

Tensors update_expert(const HostCall& call) {
  const Tensor& table = call.tensor("eplb_table");
  const Tensor replicas = table.select(1, 0).to(c10::kLong);
  call.check_range("expert_ids", 0, table.size(0) - 1);
  call.check((replicas.ge(1) & replicas.lt(table.size(1))).all().item<bool>(), "eplb_table",
             "must start each row with a count of 1 to ", table.size(1) - 1);
  const Tensor ranks_each = (replicas + (call.integer("world_size") - 1)).div(replicas, "floor");
  const Tensor places =
      replicas.new_full(replicas.sizes(), call.integer("local_rank_id")).div(ranks_each, "floor");
  const Tensor ids = table.gather(1, places.unsqueeze(1) + 1)
                         .flatten()
                         .index_select(0, call.tensor("expert_ids").flatten());
  if (!call.has("expert_scales")) {
    return {ids, ids.new_ones(ids.sizes(), c10::kBool)};
  }
  const Tensor scales = call.wide("expert_scales");
  const Tensor kept = scales.gt(scales.sum(1, /*keepdim=*/true) * call.tensor("pruning_threshold"));
  return {ids, call.has("active_mask") ? kept & call.tensor("active_mask").unsqueeze(1) : kept};
}

const Declarations kRoutingOperators = {
    {.name = "npu_moe_init_routing", .plan = plan_init_routing, .compute = init_routing},
    {.name = "npu_moe_init_routing_v2",
     .plan = plan_init_routing_v2,
     .compute = init_routing_v2,
     .modes = "dropless or padded; a range of experts; every kind of index and, with "
              "`expert_tokens_num_flag`, of count; static and dynamic int8",
     .missing = "float8"},
    {.name = "npu_moe_compute_expert_tokens", .plan = plan_expert_tokens, .compute = expert_tokens},
    {.name = "npu_moe_re_routing",
     .plan = plan_re_routing,
     .compute = re_routing,
     .missing = "cumulative counts; scatter indices"},
    {.name = "npu_moe_update_expert",
     .plan = plan_update_expert,
     .compute = update_expert,
     .modes = "balancing by rank; pruning",
     .missing = "`balance_mode` 1"},
};

}  // namespace
}  // namespace softnpu::ops::npu
