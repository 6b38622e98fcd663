// The device's random generators: a seed and a Philox offset, as on the card.
#pragma once

#include <ATen/core/Generator.h>

#include <optional>

namespace softnpu::runtime {

const at::Generator& default_generator(c10::DeviceIndex device);
at::Generator new_generator(c10::DeviceIndex device);

// Names the numbers of one operator, however many it needs.
struct Draw {
  uint64_t seed;
  uint64_t offset;
};

// Advances `generator`, or the device's default one. Throws if it is not an npu generator.
Draw next_draw(const std::optional<at::Generator>& generator, c10::DeviceIndex device);

// A CPU generator whose whole state follows from the draw, for a CPU kernel to use up.
at::Generator host_generator(Draw draw);

}  // namespace softnpu::runtime
