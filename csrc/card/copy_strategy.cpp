#include "card/copy_strategy.h"

#include <algorithm>

#include "card/view_patterns.h"

namespace softnpu::card {
namespace {

using Events = std::vector<const char*>;

// One copy on the card: the scope that it records, and the kernel that runs inside, if any.
struct Step {
  const char* scope;
  const char* kernel = nullptr;
};

constexpr Step kReshape = {"contiguous_d_Reshape"};
constexpr Step kSlice = {"contiguous_d_Slice", "Slice"};
constexpr Step kStridedSlice = {"contiguous_d_StridedSlice", "StridedSlice"};
constexpr Step kTranspose = {"contiguous_d_Transpose", "Transpose"};
constexpr Step kBroadcast = {"contiguous_d_BroadcastTo", "BroadcastTo"};
constexpr Step kAsStrided = {"contiguous_d_AsStrided", "AsStrided"};
constexpr Step kViewCopy = {"contiguous_d_ViewCopy", "ViewCopy"};
constexpr Step kMatch = {"contiguous_h_match"};
constexpr Step kFlatCopy = {"d2dCopyAsync"};
constexpr const char* kConversion = "Identity";

void record(Events& events, const Step& step) {
  events.push_back(step.scope);
  if (step.kernel != nullptr) {
    events.push_back(step.kernel);
  }
}

const Step* step_in_own_format(const Geometry& view, const layout::Buffer& buffer) {
  if (matches_reshape(view, buffer)) {
    return &kReshape;
  }
  const Geometry base = Geometry::dense(buffer.base_sizes);
  return matches_slice(view, base, !layout::is_tiled(buffer.format)) ? &kSlice : nullptr;
}

const Step* slice_or_select(const Geometry& view, const Geometry& base) {
  if (matches_slice(view, base, /*plain=*/true)) {
    return &kSlice;
  }
  return matches_select(view, base) ? &kStridedSlice : nullptr;
}

const Step* single_step(const Geometry& view, const Geometry& base) {
  if (view.has_zero_stride()) {
    return matches_broadcast(view, base) ? &kBroadcast : nullptr;
  }
  if (view.has_rising_stride()) {
    return matches_permute(view, base) ? &kTranspose : nullptr;
  }
  if (view.numel() >= base.numel()) {
    return nullptr;
  }
  if (const Step* step = slice_or_select(view, base)) {
    return step;
  }
  return matches_indexing(view, base) ? &kStridedSlice : nullptr;
}

const Step* first_of_two(const Geometry& intermediate, const Geometry& base) {
  if (intermediate.is_contiguous()) {
    return intermediate.offset == 0 && intermediate.numel() == base.numel() ? &kMatch : &kReshape;
  }
  return slice_or_select(intermediate, base);
}

const Step& second_of_two(const TwoSteps& steps) {
  const Geometry copy = Geometry::dense(steps.intermediate.sizes);
  if (steps.second.is_contiguous()) {
    return kReshape;
  }
  if (matches_permute(steps.second, copy)) {
    return kTranspose;
  }
  const Step* step = slice_or_select(steps.second, copy);
  return step != nullptr ? *step : kAsStrided;
}

// A plain source that is not contiguous, into a dense destination of its own sizes.
void record_gather(Events& events, const Geometry& view, const layout::Buffer& buffer,
                   bool combined) {
  const Geometry base = Geometry::dense(buffer.base_sizes);
  if (const Step* step = single_step(view, base)) {
    record(events, *step);
    return;
  }
  const std::optional<TwoSteps> steps = combined ? as_two_steps(view, base) : std::nullopt;
  const Step* first = steps ? first_of_two(steps->intermediate, base) : nullptr;
  if (first == nullptr) {
    record(events, kAsStrided);
    return;
  }
  events.push_back("contiguous_h_combined");
  record(events, *first);
  record(events, first == &kReshape ? kAsStrided : second_of_two(*steps));
}

bool is_whole(const layout::Buffer& buffer, const layout::View& view) {
  return view.offset == 0 && std::ranges::equal(view.sizes, buffer.base_sizes) &&
         Geometry::of(view).is_contiguous();
}

}  // namespace

CopyStrategy strategy_for_clone(const layout::Buffer& from, const layout::View& from_view,
                                bool combined) {
  const Geometry view = Geometry::of(from_view);
  const Step* own = step_in_own_format(view, from);
  CopyStrategy strategy = {.keeps_format = own != nullptr};
  if (view.numel() == 0) {
    return strategy;
  }
  if (own != nullptr) {
    record(strategy.events, *own);
    return strategy;
  }
  if (layout::is_tiled(from.format)) {
    strategy.events.push_back(kConversion);
  }
  if (view.is_contiguous()) {
    record(strategy.events, kFlatCopy);
  } else {
    record_gather(strategy.events, view, from, combined);
  }
  return strategy;
}

CopyStrategy strategy_for_copy(const layout::Buffer& to, const layout::View& to_view,
                               const layout::Buffer& from, const layout::View& from_view,
                               bool combined) {
  const Geometry destination = Geometry::of(to_view);
  const Geometry source = Geometry::of(from_view);
  if (destination.numel() == 0) {
    return {};
  }
  CopyStrategy strategy;
  Events& events = strategy.events;
  const bool like_a_clone =
      is_whole(to, to_view) && std::ranges::equal(to_view.sizes, from_view.sizes);
  const bool both_plain = !layout::is_tiled(to.format) && !layout::is_tiled(from.format);
  if (like_a_clone && (both_plain || to.format == from.format)) {
    if (const Step* own = step_in_own_format(source, from)) {
      record(events, *own);
      strategy.keeps_format = true;
      return strategy;
    }
  }
  if (!both_plain && to.format == from.format && destination == source && source.offset == 0 &&
      std::ranges::equal(to.base_sizes, from.base_sizes)) {
    return {{"d2dCopyAsync with format"}};
  }
  for (const layout::Format format : {from.format, to.format}) {
    if (layout::is_tiled(format)) {
      events.push_back(kConversion);
    }
  }
  if (!destination.is_contiguous()) {
    record(events, kViewCopy);
  } else if (source.is_contiguous()) {
    record(events, source.numel() == destination.numel() ? kFlatCopy : kViewCopy);
  } else if (like_a_clone) {
    record_gather(events, source, from, combined);
  } else {
    record(events, kAsStrided);
  }
  if (layout::is_tiled(to.format)) {
    events.push_back(kConversion);
  }
  return strategy;
}

InputTreatment treatment_of_input(const layout::Buffer& buffer, const layout::View& view,
                                  bool combined) {
  const Geometry geometry = Geometry::of(view);
  if (geometry.numel() == 0 || is_whole(buffer, view)) {
    return {};
  }
  Events events = {"format_contiguous"};
  if (!geometry.is_contiguous()) {
    const Events copy = strategy_for_clone(buffer, view, combined).events;
    events.insert(events.end(), copy.begin(), copy.end());
    return {events};
  }
  if (buffer.format == layout::Format::kND && !view.sizes.empty() && view.offset == 0 &&
      geometry.numel() == Geometry::dense(buffer.base_sizes).numel()) {
    return {.redescribes = true};
  }
  const bool in_place = !layout::is_tiled(buffer.format) ||
                        (buffer.format == layout::Format::kFractalNZ && !has_padding(buffer));
  events.push_back(in_place ? "contiguous_h_memRepoint" : kConversion);
  return {events};
}

}  // namespace softnpu::card
