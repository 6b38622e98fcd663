// The events that the card's aclop path records, one test for each kind of view.
#include <algorithm>
#include <string>

#include "card/copy_strategy.h"
#include "check.h"
#include "naive_layout.h"

namespace softnpu::test {
namespace {

using enum layout::Format;

// Just enough of a tensor to make views of.
struct Tensor {
  layout::Format format;
  Sizes base;
  Sizes sizes;
  Sizes strides;
  int64_t offset = 0;

  explicit Tensor(const Sizes& shape = {6, 32, 20, 16}, layout::Format as = kNCHW)
      : format(as), base(shape) {
    *this = view(shape);
  }

  layout::Buffer buffer() const { return {format, base, 2}; }
  layout::View window() const { return {sizes, strides, offset, 2}; }

  Tensor as_strided(const Sizes& new_sizes, const Sizes& new_strides) const {
    Tensor result = *this;
    result.sizes = new_sizes;
    result.strides = new_strides;
    return result;
  }
  Tensor view(const Sizes& shape) const {
    Sizes dense = shape;
    std::exclusive_scan(shape.rbegin(), shape.rend(), dense.rbegin(), int64_t{1},
                        std::multiplies<>());
    return as_strided(shape, dense);
  }
  Tensor slice(int dim, int64_t start, int64_t end, int64_t step = 1) const {
    Tensor result = *this;
    result.offset += start * strides[dim];
    result.sizes[dim] = tiles(end - start, step);
    result.strides[dim] *= step;
    return result;
  }
  Tensor select(int dim, int64_t index) const {
    Tensor result = slice(dim, index, index + 1);
    result.sizes.erase(result.sizes.begin() + dim);
    result.strides.erase(result.strides.begin() + dim);
    return result;
  }
  Tensor permute(const Sizes& order) const {
    Tensor result = *this;
    for (size_t i = 0; i < order.size(); ++i) {
      result.sizes[i] = sizes[order[i]];
      result.strides[i] = strides[order[i]];
    }
    return result;
  }
};

// The scopes, without their prefixes and without the kernels that run inside them.
std::string scopes(const std::vector<const char*>& events) {
  std::string text;
  for (std::string_view event : events) {
    if (event.starts_with("contiguous_")) {
      event.remove_prefix(std::string_view("contiguous_d_").size());
    } else if (event != "Identity" && !event.starts_with("d2d")) {
      continue;
    }
    text += (text.empty() ? "" : " ") + std::string(event);
  }
  return text;
}

std::string cloned(const Tensor& t, bool combined = true) {
  return scopes(card::strategy_for_clone(t.buffer(), t.window(), combined).events);
}

bool keeps_format(const Tensor& t) {
  return card::strategy_for_clone(t.buffer(), t.window(), true).keeps_format;
}

std::string copied(const Tensor& to, const Tensor& from) {
  return scopes(
      card::strategy_for_copy(to.buffer(), to.window(), from.buffer(), from.window(), true).events);
}

card::InputTreatment treated(const Tensor& t) {
  return card::treatment_of_input(t.buffer(), t.window(), true);
}

const Tensor x;

}  // namespace

TEST(strategy_of_expand) {
  CHECK(cloned(Tensor({6, 1, 20}).as_strided({3, 6, 32, 20}, {0, 20, 0, 1})) == "BroadcastTo");
}

TEST(strategy_of_permute) {
  CHECK(cloned(x.permute({1, 3, 0, 2})) == "Transpose");
  CHECK(cloned(x.view({192, 320}).permute({1, 0})) == "Transpose");
}

TEST(strategy_of_squeeze_and_transpose) {
  CHECK(cloned(Tensor({6, 1, 20, 16}).view({6, 20, 16}).permute({1, 0, 2})) == "Transpose");
  CHECK(cloned(x.view({6, 1, 32, 20, 16}).permute({0, 1, 3, 2, 4})) == "Transpose");
}

TEST(strategy_of_narrow_in_every_format) {
  for (const auto format :
       {kNCHW, kNC1HWC0, kFractalZ, kFractalNZ, kNCDHW, kNDC1HWC0, kFractalZ3D}) {
    const Tensor t(base_of(format) == kNCDHW ? Sizes{6, 32, 20, 16, 3} : x.base, format);
    for (const Tensor& part : {t.slice(1, 0, 16), t.slice(2, 1, 16), t.slice(3, 2, 16)}) {
      CHECK(cloned(part) == "Slice" && keeps_format(part));
    }
  }
}

TEST(strategy_of_steps) {
  CHECK(cloned(x.slice(0, 0, 6, 2)) == "StridedSlice");
  CHECK(cloned(x.slice(1, 1, 17, 4)) == "StridedSlice");
  CHECK(cloned(x.slice(0, 0, 6, 2).slice(1, 1, 17, 4).slice(2, 2, 16, 5)) == "StridedSlice");
}

TEST(strategy_of_a_step_in_the_last_dimension) {
  CHECK(cloned(x.slice(3, 3, 9, 2)) == "AsStrided");
}

TEST(strategy_of_select) {
  CHECK(cloned(x.select(1, 2)) == "StridedSlice");
  CHECK(cloned(x.select(3, 2), false) == "AsStrided");
}

TEST(strategy_of_narrow_and_select_of_the_last_dimension) {
  CHECK(cloned(x.slice(1, 2, 4).select(3, 1)) == "Slice");
}

TEST(strategy_of_view_and_narrow) {
  CHECK(cloned(x.view({6, 640, 16}).slice(1, 1, 10)) == "combined match Slice");
  CHECK(cloned(x.view({6, 1, 32, 20, 16}).slice(3, 1, 10)) == "combined match Slice");
  CHECK(cloned(x.view({6, 640, 16}).slice(1, 1, 10), false) == "AsStrided");
}

TEST(strategy_of_flatten_and_select) {
  CHECK(cloned(x.view({6, 32, 320}).select(1, 1)) == "combined match StridedSlice");
}

TEST(strategy_of_view_and_select_of_the_last_dimension) {
  CHECK(cloned(x.view({6, 640, 16}).select(2, 1)) == "combined match AsStrided");
}

TEST(strategy_of_permute_and_narrow) {
  CHECK(cloned(x.permute({1, 3, 2, 0}).slice(0, 0, 10)) == "combined Slice Transpose");
  CHECK(cloned(x.slice(2, 1, 5).permute({1, 0, 3, 2})) == "combined Slice Transpose");
}

TEST(strategy_of_select_and_permute) {
  CHECK(cloned(x.select(1, 0).permute({1, 0, 2})) == "combined StridedSlice Transpose");
}

TEST(strategy_of_a_reshape_and_a_step) {
  CHECK(cloned(x.view({numel(x.base)}).slice(0, 2, 100, 10)) == "combined Reshape AsStrided");
  CHECK(cloned(x.slice(0, 2, 4).slice(3, 0, 16, 2)) == "combined Reshape AsStrided");
  CHECK(cloned(x.slice(0, 2, 4).select(2, 2)) == "combined Reshape AsStrided");
}

TEST(strategy_of_views_that_no_two_steps_explain) {
  CHECK(cloned(x.permute({1, 3, 2, 0}).slice(0, 0, 32, 2)) == "AsStrided");
  CHECK(cloned(Tensor({6, 1, 20}).as_strided({6, 32, 20}, {20, 0, 1}).permute({2, 1, 0})) ==
        "AsStrided");
  CHECK(cloned(x.view({6, 640, 16}).slice(1, 1, 10).permute({1, 0, 2})) == "AsStrided");
}

TEST(strategy_of_as_strided) {
  CHECK(cloned(Tensor({5, 5}, kND).as_strided({3, 3}, {1, 2})) == "AsStrided");
  CHECK(cloned(Tensor({2, 13, 23}, kNC1HWC0).as_strided({10, 19}, {1, 2})) == "Identity AsStrided");
}

TEST(strategy_of_a_contiguous_clone) {
  CHECK(cloned(x.select(0, 1).view({640, 16})) == "Reshape");
  const Tensor matrices = Tensor(x.base, kFractalNZ).view({192, 20, 16});
  CHECK(cloned(matrices) == "Reshape" && keeps_format(matrices));
}

TEST(strategy_of_a_clone_of_reshaped_tiles) {
  const Tensor reshaped = Tensor(x.base, kNC1HWC0).view({192, 320});
  CHECK(cloned(reshaped) == "Identity d2dCopyAsync" && !keeps_format(reshaped));
}

TEST(strategy_of_a_clone_of_leading_tiles) {
  CHECK(cloned(Tensor({20, 16, 16}, kNC1HWC0).slice(0, 1, 10)) == "Slice");
  CHECK(cloned(Tensor({20, 15, 16}, kFractalNZ).slice(0, 1, 10)) == "Slice");
  CHECK(cloned(Tensor({20, 16, 16}, kFractalNZ).slice(0, 1, 10)) == "Reshape");
}

TEST(strategy_of_an_operators_input) {
  CHECK(scopes(treated(Tensor({1}, kND).select(0, 0)).events) == "memRepoint");
  CHECK(scopes(treated(Tensor({1}, kNC1HWC0).select(0, 0)).events) == "Identity");
  CHECK(scopes(treated(Tensor({4, 16, 16}, kFractalNZ).select(0, 1)).events) == "memRepoint");
  CHECK(scopes(treated(x.slice(1, 0, 16)).events) == "Slice");
  CHECK(treated(x).events.empty() && !treated(x).redescribes);
  CHECK(treated(Tensor({4, 6}, kND).view({24})).redescribes);
}

TEST(strategy_of_copy_depends_on_the_destination) {
  const Tensor tiled(x.base, kNC1HWC0);
  const Tensor swapped = Tensor({32, 6, 20, 16}).permute({1, 0, 2, 3});
  CHECK(copied(x, x) == "Reshape");
  CHECK(copied(x, swapped) == "Transpose");
  CHECK(copied(swapped, x) == "ViewCopy");
  CHECK(copied(x, Tensor({16})) == "ViewCopy");
  CHECK(copied(x.select(0, 1), x.select(0, 2)) == "d2dCopyAsync");
  CHECK(copied(x.select(0, 1), swapped.select(0, 2)) == "AsStrided");
  CHECK(copied(tiled, tiled) == "Reshape");
  CHECK(copied(tiled.view({192, 320}), tiled.view({192, 320})) == "d2dCopyAsync with format");
  CHECK(copied(tiled, x) == "Identity d2dCopyAsync Identity");
  CHECK(copied(x.slice(0, 0, 0), x.slice(0, 0, 0)).empty());
}

}  // namespace softnpu::test
