#include "card/view_patterns.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace softnpu::card {
namespace {

int64_t product(layout::Dims sizes) {
  // Unsigned, because sizes that come before a zero may overflow.
  uint64_t count = 1;
  for (const int64_t size : sizes) {
    count *= static_cast<uint64_t>(size);
  }
  return static_cast<int64_t>(count);
}

// An offset in the mixed radix of `strides`.
std::vector<int64_t> unravel(int64_t offset, layout::Dims strides) {
  std::vector<int64_t> digits;
  for (const int64_t stride : strides) {
    digits.push_back(offset / stride);
    offset %= stride;
  }
  return digits;
}

Geometry without(Geometry geometry, size_t dim) {
  geometry.sizes.erase(geometry.sizes.begin() + static_cast<ptrdiff_t>(dim));
  geometry.strides.erase(geometry.strides.begin() + static_cast<ptrdiff_t>(dim));
  return geometry;
}

Geometry with(Geometry geometry, size_t dim, int64_t size, int64_t stride) {
  geometry.sizes.insert(geometry.sizes.begin() + static_cast<ptrdiff_t>(dim), size);
  geometry.strides.insert(geometry.strides.begin() + static_cast<ptrdiff_t>(dim), stride);
  return geometry;
}

// Dimensions by descending stride, and the larger size first among equals.
std::vector<size_t> stride_order(const Geometry& view) {
  std::vector<size_t> order(view.rank());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater<>(), [&](size_t dim) {
    return std::pair(view.strides[dim], view.sizes[dim]);
  });
  return order;
}

Geometry permuted(const Geometry& view, const std::vector<size_t>& order) {
  Geometry result = view;
  for (size_t i = 0; i < order.size(); ++i) {
    result.sizes[i] = view.sizes[order[i]];
    result.strides[i] = view.strides[order[i]];
  }
  return result;
}

// A dense copy of `intermediate`, from the element that lay `offset` after its first.
Geometry dense_copy(const Geometry& intermediate, int64_t offset) {
  Geometry copy = Geometry::dense(intermediate.sizes);
  const std::vector<int64_t> start = unravel(offset, intermediate.strides);
  copy.offset = std::inner_product(start.begin(), start.end(), copy.strides.begin(), int64_t{0});
  return copy;
}

TwoSteps ending_in_permute(const Geometry& view) {
  const std::vector<size_t> order = stride_order(view);
  TwoSteps steps = {permuted(view, order), view};
  const Geometry copy = dense_copy(steps.intermediate, 0);
  for (size_t i = 0; i < order.size(); ++i) {
    steps.second.strides[order[i]] = copy.strides[i];
  }
  steps.second.offset = 0;
  return steps;
}

std::optional<TwoSteps> ending_in_select(const Geometry& view, const Geometry& base) {
  const auto span = [&](size_t dim) { return view.sizes[dim] * view.strides[dim]; };
  size_t added = 0;
  for (size_t i = 1; i < view.rank(); ++i) {
    if (view.strides[i - 1] != span(i)) {
      if (view.strides[i - 1] % span(i) != 0 || view.offset % span(i) != 0 ||
          view.strides[0] != base.strides[0]) {
        return std::nullopt;
      }
      added = i;
    }
  }
  if (view.strides.back() != 1) {
    added = view.rank();
  } else if (added == 0) {
    return std::nullopt;
  }
  const int64_t stride = added == view.rank() ? 1 : span(added);
  const int64_t share = view.offset % view.strides[added - 1];
  Geometry intermediate = with(view, added, view.strides[added - 1] / stride, stride);
  intermediate.offset -= share;
  return TwoSteps{intermediate, without(dense_copy(intermediate, share), added)};
}

std::optional<TwoSteps> ending_in_slice(const Geometry& view, const Geometry& base) {
  Geometry intermediate = {view.sizes, view.strides, 0};
  intermediate.sizes[0] = base.numel();
  for (size_t i = 1; i < view.rank(); ++i) {
    if (view.strides[i - 1] % view.strides[i] != 0) {
      return std::nullopt;
    }
    intermediate.sizes[i] = view.strides[i - 1] / view.strides[i];
    intermediate.sizes[0] /= intermediate.sizes[i];
  }
  if (intermediate.numel() <= view.numel()) {
    return std::nullopt;
  }
  TwoSteps steps = {intermediate, dense_copy(intermediate, view.offset)};
  steps.second.sizes = view.sizes;
  return steps;
}

}  // namespace

Geometry Geometry::of(const layout::View& view) {
  if (view.sizes.empty()) {
    return {{1}, {1}, view.offset};
  }
  return {{view.sizes.begin(), view.sizes.end()},
          {view.strides.begin(), view.strides.end()},
          view.offset};
}

Geometry Geometry::dense(layout::Dims sizes) {
  Geometry geometry = of({sizes, sizes});
  uint64_t stride = 1;
  for (size_t i = geometry.rank(); i-- > 0;) {
    geometry.strides[i] = std::max<int64_t>(static_cast<int64_t>(stride), 1);
    stride *= std::max<int64_t>(geometry.sizes[i], 1);
  }
  return geometry;
}

int64_t Geometry::numel() const { return product(sizes); }

bool Geometry::is_contiguous() const {
  const Geometry row_major = dense(sizes);
  for (size_t i = 0; i < rank(); ++i) {
    if (sizes[i] != 1 && strides[i] != row_major.strides[i]) {
      return numel() == 0;
    }
  }
  return true;
}

bool Geometry::has_zero_stride() const { return std::ranges::count(strides, 0) > 0; }

bool Geometry::has_rising_stride() const {
  return !std::ranges::is_sorted(strides, std::greater<>());
}

bool has_padding(const layout::Buffer& buffer) {
  return layout::is_tiled(buffer.format) &&
         product(layout::storage_sizes(buffer)) != product(buffer.base_sizes);
}

bool matches_reshape(const Geometry& view, const layout::Buffer& buffer) {
  if (!layout::is_tiled(buffer.format)) {
    return view.is_contiguous();
  }
  const layout::Dims base = buffer.base_sizes;
  if (!view.is_contiguous() || view.rank() < 2 || base.size() < 2) {
    return false;
  }
  if (buffer.format == layout::Format::kFractalNZ) {
    const layout::Dims matrix = base.last(2);
    return std::ranges::equal(layout::Dims(view.sizes).last(2), matrix) &&
           (view.offset == 0 || (matrix[0] % 16 == 0 && matrix[1] % 16 == 0));
  }
  return std::ranges::equal(view.sizes, base) && !has_padding(buffer);
}

bool matches_slice(const Geometry& view, const Geometry& base, bool plain) {
  if (plain && view.strides.back() != 1 && view.rank() < base.rank() &&
      view.numel() < product(layout::Dims(base.sizes).first(base.rank() - 1))) {
    return matches_slice(with(view, view.rank(), 1, 1), base, plain);
  }
  if (view.strides != base.strides) {
    return false;
  }
  const std::vector<int64_t> start = unravel(view.offset, base.strides);
  for (size_t i = 0; i < view.rank(); ++i) {
    if (start[i] + view.sizes[i] > base.sizes[i]) {
      return false;
    }
  }
  return true;
}

bool matches_select(const Geometry& view, const Geometry& base) {
  for (size_t dim = 0; dim + 1 < base.rank(); ++dim) {
    const Geometry rest = without(base, dim);
    if (view.sizes == rest.sizes && view.strides == rest.strides) {
      return true;
    }
  }
  return false;
}

bool matches_indexing(const Geometry& view, const Geometry& base) {
  if (view.rank() != base.rank() || view.numel() >= base.numel() || view.strides.back() != 1 ||
      view.strides == base.strides) {
    return false;
  }
  const std::vector<int64_t> start = unravel(view.offset, base.strides);
  for (size_t i = 0; i < view.rank(); ++i) {
    const int64_t step = view.strides[i] / base.strides[i];
    if (step < 1 || view.strides[i] % base.strides[i] != 0 ||
        (step == 1 ? view.sizes[i] != base.sizes[i] : view.sizes[i] <= 1) ||
        start[i] + (view.sizes[i] - 1) * step > base.sizes[i]) {
      return false;
    }
  }
  return true;
}

bool matches_permute(const Geometry& view, const Geometry& base) {
  const Geometry sorted = permuted(view, stride_order(view));
  return view.numel() == base.numel() && sorted.strides == Geometry::dense(sorted.sizes).strides;
}

bool matches_broadcast(const Geometry& view, const Geometry& base) {
  if (view.rank() < base.rank()) {
    return false;
  }
  const size_t extra = view.rank() - base.rank();
  for (size_t i = 0; i < view.rank(); ++i) {
    const int64_t size = view.sizes[i];
    const int64_t stride = view.strides[i];
    const bool fits = i < extra
                          ? size == 1 || stride == 0
                          : (size == base.sizes[i - extra] && stride == base.strides[i - extra]) ||
                                (stride == 0 && base.sizes[i - extra] == 1 && size != 1);
    if (!fits) {
      return false;
    }
  }
  return true;
}

std::optional<TwoSteps> as_two_steps(const Geometry& view, const Geometry& base) {
  if (view.has_zero_stride() || view.numel() == 0) {
    return std::nullopt;
  }
  if (view.has_rising_stride()) {
    return ending_in_permute(view);
  }
  if (std::optional<TwoSteps> steps = ending_in_select(view, base)) {
    return steps;
  }
  return ending_in_slice(view, base);
}

}  // namespace softnpu::card
