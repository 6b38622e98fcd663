#include "launch/kernel.h"

#include <unordered_map>

namespace softnpu::launch {
namespace {

std::unordered_map<std::string_view, Kernel>& registry() {
  static auto& kernels = *new std::unordered_map<std::string_view, Kernel>;
  return kernels;
}

}  // namespace

Kernels::Kernels(std::initializer_list<Kernel> kernels) {
  for (const Kernel& added : kernels) {
    Kernel& kernel = registry()[added.name];
    kernel.name = added.name;
    Kernel::Boxed& slot = added.on_host ? kernel.on_host : kernel.on_device;
    TORCH_INTERNAL_ASSERT(slot == nullptr, "two kernels for ", added.name);
    slot = added.on_host ? added.on_host : added.on_device;
    if (added.on_host) {
      kernel.tiles = added.tiles;
    } else {
      kernel.check = added.check;
    }
  }
}

Kernel kernel_for(std::string_view name) {
  const auto found = registry().find(name);
  return found == registry().end() ? Kernel{} : found->second;
}

}  // namespace softnpu::launch
