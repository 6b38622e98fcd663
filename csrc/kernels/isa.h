// Instruction sets. CMakeLists.txt lists them, and builds each *.simd.cpp file once for each.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace softnpu::kernels {

struct KernelTable;

struct Isa {
  std::string_view name;
  int64_t lanes;  // floats in a vector
  bool is_neon;
  const KernelTable& kernels;
};

// In rising order, with those of other processors: a setting is valid on every machine.
std::span<const std::string_view> isa_names();

// The last one, up to the one named `cap`, that this host can run.
const Isa& best_isa(std::string_view cap = {});

}  // namespace softnpu::kernels
