// Lists that cut the rows of a matrix into groups, one for each expert.
#pragma once

#include "ops/declare/call.h"

namespace softnpu::ops::npu {

// As the card's group_list_type numbers them.
enum class Grouping : int64_t { kEnds, kSizes, kIndexedSizes };

struct Group {
  int64_t index;
  int64_t first;
  int64_t size;

  Tensor rows_of(const Tensor& tensor) const {
    return tensor.defined() ? tensor.narrow(0, first, size) : tensor;
  }
  Tensor entry_of(const Tensor& table) const { return table.defined() ? table[index] : table; }
};
using Groups = std::vector<Group>;

// Reads a list or a tensor, and checks that it stays within `rows`. It may leave some rows over.
inline Groups groups_of(const HostCall& call, Name argument, Grouping grouping, int64_t rows) {
  const std::vector<int64_t> values = call.integers_in(argument);
  const int64_t width = grouping == Grouping::kIndexedSizes ? 2 : 1;
  const int64_t count = std::ssize(values) / width;
  Groups groups;
  for (int64_t i = 0, first = 0; i < count; first += groups.back().size, ++i) {
    const int64_t index = width == 2 ? values[2 * i] : i;
    const int64_t value = values[(i + 1) * width - 1];
    const int64_t lowest = grouping == Grouping::kEnds ? first : 0;
    call.check(index >= 0 && index < count, argument, "names group ", index, " of ", count);
    call.check(value >= lowest, argument,
               grouping == Grouping::kEnds ? "holds cumulative ends, which cannot decrease"
                                           : "holds sizes, which cannot be negative",
               ", got ", value, " at entry ", i);
    call.check(value - lowest <= rows - first, argument, "runs past the ", rows,
               " rows that there are, with ", value, " at entry ", i);
    groups.push_back({index, first, value - lowest});
  }
  return groups;
}

inline Group rows_left_over(const Groups& groups, int64_t rows) {
  const int64_t end = groups.empty() ? 0 : groups.back().first + groups.back().size;
  return {0, end, rows - end};
}

// The same for a list that must reach the last row.
inline Groups covering_groups(const HostCall& call, Name argument, Grouping grouping,
                              int64_t rows) {
  Groups groups = groups_of(call, argument, grouping, rows);
  const int64_t end = rows_left_over(groups, rows).first;
  call.check(end == rows, argument, "must cover all ", rows, " rows, but ends at ", end);
  return groups;
}

// Each group of a matrix's rows times its row of `table`. Rows left over become zero.
inline Tensor scaled_by_group(const Tensor& rows, const Tensor& table, const Groups& groups) {
  Tensor scaled = rows.to(c10::kFloat, /*non_blocking=*/false, /*copy=*/true);
  for (const Group& group : groups) {
    group.rows_of(scaled).mul_(group.entry_of(table));
  }
  rows_left_over(groups, rows.size(0)).rows_of(scaled).zero_();
  return scaled;
}

}  // namespace softnpu::ops::npu
