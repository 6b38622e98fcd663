#include "launch/kernel.h"

#include <unordered_map>

namespace softnpu::launch {
namespace {

std::unordered_map<std::string_view, Kernel>& registry() {
  static auto& kernels = *new std::unordered_map<std::string_view, Kernel>;
  return kernels;
}

std::unordered_map<std::string, OwnOperator>& own_operators() {
  static auto& operators = *new std::unordered_map<std::string, OwnOperator>;
  return operators;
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
    }
  }
}

Kernel kernel_for(std::string_view name) {
  const auto found = registry().find(name);
  return found == registry().end() ? Kernel{} : found->second;
}

void add_own_operator(std::string name, OwnOperator facts) {
  own_operators().emplace(std::move(name), facts);
}

const OwnOperator* own_operator(const std::string& name) {
  const auto found = own_operators().find(name);
  return found == own_operators().end() ? nullptr : &found->second;
}

}  // namespace softnpu::launch
