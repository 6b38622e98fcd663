// The shapes of view that the card's aclop path knows how to copy with one kernel, or with two.
#pragma once

#include <optional>
#include <vector>

#include "layout/format.h"

namespace softnpu::card {

// A view's sizes, strides and offset. A 0-d view counts as one element with stride 1.
struct Geometry {
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
  int64_t offset = 0;

  static Geometry of(const layout::View& view);
  static Geometry dense(layout::Dims sizes);

  size_t rank() const { return sizes.size(); }
  int64_t numel() const;
  bool is_contiguous() const;
  bool has_zero_stride() const;
  bool has_rising_stride() const;
  bool operator==(const Geometry&) const = default;
};

bool has_padding(const layout::Buffer& buffer);

bool matches_reshape(const Geometry& view, const layout::Buffer& buffer);

// In these, `base` is the dense geometry of the base sizes.
bool matches_slice(const Geometry& view, const Geometry& base, bool plain);
bool matches_select(const Geometry& view, const Geometry& base);
bool matches_indexing(const Geometry& view, const Geometry& base);
bool matches_permute(const Geometry& view, const Geometry& base);
bool matches_broadcast(const Geometry& view, const Geometry& base);

struct TwoSteps {
  Geometry intermediate;  // a view of the base
  Geometry second;        // the whole view, as a view of a dense copy of the intermediate
};

// Explains a view as a permute, select or slice of another view.
std::optional<TwoSteps> as_two_steps(const Geometry& view, const Geometry& base);

}  // namespace softnpu::card
