#include "tensor/partial_copy.h"

#include <c10/util/strides.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "compat/parallel.h"
#include "kernels/copy/copy.h"
#include "layout/plan.h"
#include "runtime/context.h"
#include "tensor/tensors.h"

namespace softnpu::tensor {
namespace {

constexpr int64_t kBytesPerThread = 128 << 10;

std::byte* bytes_of(const at::Tensor& tensor) {
  return static_cast<std::byte*>(const_cast<void*>(storage_of(tensor).data()));
}

// See Note [Slices].
class Slicing {
 public:
  Slicing(const at::Tensor& tensor, c10::IntArrayRef indexed) : tensor_(tensor), indexed_(indexed) {
    for (int64_t d = 0; d < tensor.dim(); ++d) {
      if (!std::ranges::binary_search(indexed, d)) {
        sizes_.push_back(tensor.size(d));
        strides_.push_back(tensor.stride(d));
        nbytes_ *= tensor.size(d);
      }
    }
  }

  const c10::DimVector& sizes() const { return sizes_; }

  // The copy of one slice is planned once, and shifted for each.
  void copy(std::span<const int64_t> positions, const at::Tensor& slices, bool writes) const {
    if (nbytes_ == 0) {
      return;
    }
    const c10::DimVector row_major = c10::contiguous_strides(sizes_);
    const layout::View own{sizes_, strides_, tensor_.storage_offset(), item_size_};
    const layout::View dense{sizes_, row_major, slices.storage_offset(), item_size_};
    const layout::CopyPlan first = writes ? layout::plan_copy(buffer_of(tensor_), own, {}, dense)
                                          : layout::plan_copy({}, dense, buffer_of(tensor_), own);
    std::byte* const to = bytes_of(writes ? tensor_ : slices);
    const std::byte* const from = bytes_of(writes ? slices : tensor_);
    const bool any_order =
        !writes || std::ranges::adjacent_find(positions, std::greater_equal()) == positions.end();
    const int64_t count = std::ssize(positions);
    const int64_t grain = any_order ? kBytesPerThread / nbytes_ + 1 : count;
    at::parallel_for(0, count, grain, [&](int64_t begin, int64_t end) {
      const kernels::Cores threads = runtime::cores();
      layout::CopyPlan plan = first;
      for (int64_t i = begin; i < end; ++i) {
        if (positions[i] >= 0) {
          const int64_t start = start_of(positions[i]);
          plan.logical.to = first.logical.to + (writes ? start : i * nbytes_);
          plan.logical.from = first.logical.from + (writes ? i * nbytes_ : start);
          kernels::copy(plan, to, from, threads);
        }
      }
    });
  }

 private:
  int64_t start_of(int64_t position) const {
    int64_t start = 0;
    for (auto d = indexed_.rbegin(); d != indexed_.rend(); ++d) {
      start += position % tensor_.sizes()[*d] * tensor_.strides()[*d];
      position /= tensor_.sizes()[*d];
    }
    return start * item_size_;
  }

  const at::Tensor& tensor_;
  c10::IntArrayRef indexed_;
  c10::DimVector sizes_;
  c10::DimVector strides_;
  int64_t item_size_ = tensor_.element_size();
  int64_t nbytes_ = item_size_;
};

struct Change {
  std::byte* to;
  const std::byte* after;
  const std::byte* before;

  Change shifted(int64_t to_bytes, int64_t from_bytes) const {
    return {to + to_bytes, after + from_bytes, before + from_bytes};
  }
};

template <size_t kUnit>
void write_run(Change change, int64_t nbytes) {
  constexpr int64_t kBlock = 512;
  std::array<std::byte, kBlock> unchanged;
  for (int64_t block = 0; block < nbytes; block += kBlock) {
    const auto [to, after, before] = change.shifted(block, block);
    const int64_t length = std::min(kBlock, nbytes - block);
    if (std::memcmp(after, before, length) == 0) {
      continue;
    }
    // No branch: which elements have changed cannot be predicted.
    const std::array targets = {to, unchanged.data()};
    for (int64_t at = 0; at < length; at += kUnit) {
      const bool same = std::memcmp(after + at, before + at, kUnit) == 0;
      std::memcpy(targets[same ? 1 : 0] + at, after + at, kUnit);
    }
  }
}

template <size_t kUnit>
void write_axes(Change change, const layout::Box& box, int axes) {
  if (axes == 0) {
    write_run<kUnit>(change, box.run);
    return;
  }
  const layout::Axis& axis = box.axes[axes - 1];
  for (int64_t i = 0; i < axis.size; ++i) {
    write_axes<kUnit>(change.shifted(i * axis.to, i * axis.from), box, axes - 1);
  }
}

template <size_t kUnit>
void write_box(Change change, const layout::Box& box) {
  constexpr auto kStep = static_cast<int64_t>(kUnit);
  if (box.axes.empty()) {
    at::parallel_for(0, box.run / kStep, kBytesPerThread / kStep, [&](int64_t begin, int64_t end) {
      write_run<kUnit>(change.shifted(begin * kStep, begin * kStep), (end - begin) * kStep);
    });
    return;
  }
  const layout::Axis& outer = box.axes.back();
  const int64_t grain = kBytesPerThread / (box.bytes() / outer.size) + 1;
  at::parallel_for(0, outer.size, grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      write_axes<kUnit>(change.shifted(i * outer.to, i * outer.from), box, box.axes.size() - 1);
    }
  });
}

}  // namespace

bool may_overlap_itself(c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  c10::SmallVector<std::pair<int64_t, int64_t>, 8> dimensions;
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] > 1) {
      dimensions.emplace_back(strides[d], sizes[d]);
    }
  }
  std::ranges::sort(dimensions);
  int64_t reach = 0;
  for (const auto& [stride, size] : dimensions) {
    if (stride <= reach) {
      return true;
    }
    reach += stride * (size - 1);
  }
  return false;
}

at::Tensor read_slices(const at::Tensor& tensor, c10::IntArrayRef indexed,
                       std::span<const int64_t> positions) {
  const Slicing slicing(tensor, indexed);
  c10::DimVector sizes = slicing.sizes();
  sizes.insert(sizes.begin(), std::ssize(positions));
  at::Tensor slices = compat::empty_cpu(sizes, tensor.scalar_type());
  slicing.copy(positions, slices, /*writes=*/false);
  return slices;
}

void write_slices(const at::Tensor& tensor, c10::IntArrayRef indexed,
                  std::span<const int64_t> positions, const at::Tensor& slices) {
  Slicing(tensor, indexed).copy(positions, slices, /*writes=*/true);
}

void write_changes(const at::Tensor& to, const at::Tensor& after, const at::Tensor& before) {
  TORCH_INTERNAL_ASSERT(after.sizes() == to.sizes() && before.sizes() == to.sizes());
  if (to.numel() == 0) {
    return;
  }
  layout::View view = view_of(after);
  view.offset = 0;
  const Change whole{bytes_of(to), static_cast<const std::byte*>(after.const_data_ptr()),
                     static_cast<const std::byte*>(before.const_data_ptr())};
  const layout::CopyPlan plan = layout::plan_copy(buffer_of(to), view_of(to), {}, view);
  layout::for_each_copied_box(plan, [&](const layout::Box& box) {
    constexpr std::array kByUnit = {write_box<1>, write_box<2>, write_box<4>, write_box<8>};
    // Tiles may cut the elements of a view with a wider dtype.
    const auto unit = static_cast<uint64_t>(std::gcd(std::gcd(box.run, view.item_size), 8));
    kByUnit.at(std::countr_zero(unit))(whole.shifted(box.to, box.from), box);
  });
}

}  // namespace softnpu::tensor
