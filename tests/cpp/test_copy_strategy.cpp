// The events that the card's aclop path records, one test for each kind of view.
#include <algorithm>
#include <string>

#include "card/copy_strategy.h"
#include "matchers.h"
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

TEST_CASE("strategy of expand") {
  REQUIRE(cloned(Tensor({6, 1, 20}).as_strided({3, 6, 32, 20}, {0, 20, 0, 1})) == "BroadcastTo");
}

TEST_CASE("strategy of permute") {
  REQUIRE(cloned(x.permute({1, 3, 0, 2})) == "Transpose");
  REQUIRE(cloned(x.view({192, 320}).permute({1, 0})) == "Transpose");
}

TEST_CASE("strategy of squeeze and transpose") {
  REQUIRE(cloned(Tensor({6, 1, 20, 16}).view({6, 20, 16}).permute({1, 0, 2})) == "Transpose");
  REQUIRE(cloned(x.view({6, 1, 32, 20, 16}).permute({0, 1, 3, 2, 4})) == "Transpose");
}

TEST_CASE("strategy of narrow in every format") {
  for (const auto format :
       {kNCHW, kNC1HWC0, kFractalZ, kFractalNZ, kNCDHW, kNDC1HWC0, kFractalZ3D}) {
    const Tensor t(base_of(format) == kNCDHW ? Sizes{6, 32, 20, 16, 3} : x.base, format);
    for (const Tensor& part : {t.slice(1, 0, 16), t.slice(2, 1, 16), t.slice(3, 2, 16)}) {
      REQUIRE(cloned(part) == "Slice");
      REQUIRE(keeps_format(part));
    }
  }
}

TEST_CASE("strategy of steps") {
  REQUIRE(cloned(x.slice(0, 0, 6, 2)) == "StridedSlice");
  REQUIRE(cloned(x.slice(1, 1, 17, 4)) == "StridedSlice");
  REQUIRE(cloned(x.slice(0, 0, 6, 2).slice(1, 1, 17, 4).slice(2, 2, 16, 5)) == "StridedSlice");
}

TEST_CASE("strategy of a step in the last dimension") {
  REQUIRE(cloned(x.slice(3, 3, 9, 2)) == "AsStrided");
}

TEST_CASE("strategy of select") {
  REQUIRE(cloned(x.select(1, 2)) == "StridedSlice");
  REQUIRE(cloned(x.select(3, 2), false) == "AsStrided");
}

TEST_CASE("strategy of narrow and select of the last dimension") {
  REQUIRE(cloned(x.slice(1, 2, 4).select(3, 1)) == "Slice");
}

TEST_CASE("strategy of view and narrow") {
  REQUIRE(cloned(x.view({6, 640, 16}).slice(1, 1, 10)) == "combined match Slice");
  REQUIRE(cloned(x.view({6, 1, 32, 20, 16}).slice(3, 1, 10)) == "combined match Slice");
  REQUIRE(cloned(x.view({6, 640, 16}).slice(1, 1, 10), false) == "AsStrided");
}

TEST_CASE("strategy of flatten and select") {
  REQUIRE(cloned(x.view({6, 32, 320}).select(1, 1)) == "combined match StridedSlice");
}

TEST_CASE("strategy of view and select of the last dimension") {
  REQUIRE(cloned(x.view({6, 640, 16}).select(2, 1)) == "combined match AsStrided");
}

TEST_CASE("strategy of permute and narrow") {
  REQUIRE(cloned(x.permute({1, 3, 2, 0}).slice(0, 0, 10)) == "combined Slice Transpose");
  REQUIRE(cloned(x.slice(2, 1, 5).permute({1, 0, 3, 2})) == "combined Slice Transpose");
}

TEST_CASE("strategy of select and permute") {
  REQUIRE(cloned(x.select(1, 0).permute({1, 0, 2})) == "combined StridedSlice Transpose");
}

TEST_CASE("strategy of a reshape and a step") {
  REQUIRE(cloned(x.view({numel(x.base)}).slice(0, 2, 100, 10)) == "combined Reshape AsStrided");
  REQUIRE(cloned(x.slice(0, 2, 4).slice(3, 0, 16, 2)) == "combined Reshape AsStrided");
  REQUIRE(cloned(x.slice(0, 2, 4).select(2, 2)) == "combined Reshape AsStrided");
}

TEST_CASE("strategy of views that no two steps explain") {
  REQUIRE(cloned(x.permute({1, 3, 2, 0}).slice(0, 0, 32, 2)) == "AsStrided");
  REQUIRE(cloned(Tensor({6, 1, 20}).as_strided({6, 32, 20}, {20, 0, 1}).permute({2, 1, 0})) ==
          "AsStrided");
  REQUIRE(cloned(x.view({6, 640, 16}).slice(1, 1, 10).permute({1, 0, 2})) == "AsStrided");
}

TEST_CASE("strategy of as strided") {
  REQUIRE(cloned(Tensor({5, 5}, kND).as_strided({3, 3}, {1, 2})) == "AsStrided");
  REQUIRE(cloned(Tensor({2, 13, 23}, kNC1HWC0).as_strided({10, 19}, {1, 2})) ==
          "Identity AsStrided");
}

TEST_CASE("strategy of a contiguous clone") {
  REQUIRE(cloned(x.select(0, 1).view({640, 16})) == "Reshape");
  const Tensor matrices = Tensor(x.base, kFractalNZ).view({192, 20, 16});
  REQUIRE(cloned(matrices) == "Reshape");
  REQUIRE(keeps_format(matrices));
}

TEST_CASE("strategy of a clone of reshaped tiles") {
  const Tensor reshaped = Tensor(x.base, kNC1HWC0).view({192, 320});
  REQUIRE(cloned(reshaped) == "Identity d2dCopyAsync");
  REQUIRE(!keeps_format(reshaped));
}

TEST_CASE("strategy of a clone of leading tiles") {
  REQUIRE(cloned(Tensor({20, 16, 16}, kNC1HWC0).slice(0, 1, 10)) == "Slice");
  REQUIRE(cloned(Tensor({20, 15, 16}, kFractalNZ).slice(0, 1, 10)) == "Slice");
  REQUIRE(cloned(Tensor({20, 16, 16}, kFractalNZ).slice(0, 1, 10)) == "Reshape");
}

TEST_CASE("strategy of an operators input") {
  REQUIRE(scopes(treated(Tensor({1}, kND).select(0, 0)).events) == "memRepoint");
  REQUIRE(scopes(treated(Tensor({1}, kNC1HWC0).select(0, 0)).events) == "Identity");
  REQUIRE(scopes(treated(Tensor({4, 16, 16}, kFractalNZ).select(0, 1)).events) == "memRepoint");
  REQUIRE(scopes(treated(x.slice(1, 0, 16)).events) == "Slice");
  REQUIRE(treated(x).events.empty());
  REQUIRE(!treated(x).redescribes);
  REQUIRE(treated(Tensor({4, 6}, kND).view({24})).redescribes);
}

TEST_CASE("strategy of copy depends on the destination") {
  const Tensor tiled(x.base, kNC1HWC0);
  const Tensor swapped = Tensor({32, 6, 20, 16}).permute({1, 0, 2, 3});
  REQUIRE(copied(x, x) == "Reshape");
  REQUIRE(copied(x, swapped) == "Transpose");
  REQUIRE(copied(swapped, x) == "ViewCopy");
  REQUIRE(copied(x, Tensor({16})) == "ViewCopy");
  REQUIRE(copied(x.select(0, 1), x.select(0, 2)) == "d2dCopyAsync");
  REQUIRE(copied(x.select(0, 1), swapped.select(0, 2)) == "AsStrided");
  REQUIRE(copied(tiled, tiled) == "Reshape");
  REQUIRE(copied(tiled.view({192, 320}), tiled.view({192, 320})) == "d2dCopyAsync with format");
  REQUIRE(copied(tiled, x) == "Identity d2dCopyAsync Identity");
  REQUIRE(copied(x.slice(0, 0, 0), x.slice(0, 0, 0)).empty());
}

}  // namespace softnpu::test
