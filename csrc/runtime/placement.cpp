// The memory of a graph's replay: its blocks, and the Placement that puts results in them.
#include <algorithm>
#include <utility>

#include "runtime/allocator_internal.h"

namespace softnpu::runtime {
namespace {

void free_nothing_of_graph(void* /*serial*/) {}

}  // namespace

Placement::Placement(std::span<const Offer> offers)
    : offers_(offers.first(std::min(offers.size(), kMostOffers))),
      outer_(std::exchange(placement, this)) {}

Placement::~Placement() { placement = outer_; }

void* Placement::take(size_t nbytes) {
  for (size_t index = 0; index < offers_.size(); ++index) {
    if (offers_[index].nbytes == nbytes && !taken_[index]) {
      taken_[index] = true;
      return offers_[index].data;
    }
  }
  return nullptr;
}

bool Placement::give_back(const void* data) {
  const auto offer = std::ranges::find(offers_, data, &Offer::data);
  if (offer != offers_.end()) {
    taken_[offer - offers_.begin()] = false;
  }
  return offer != offers_.end();
}

c10::DataPtr block_of_graph(void* data, int64_t serial, c10::Device device) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return {data, reinterpret_cast<void*>(serial + 1), free_nothing_of_graph, device};
}

uintptr_t graph_block_id(const c10::DataPtr& memory) {
  return reinterpret_cast<uintptr_t>(memory.cast_context<void>(free_nothing_of_graph));
}

}  // namespace softnpu::runtime
