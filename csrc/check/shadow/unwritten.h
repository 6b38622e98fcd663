// The bytes of one block that nothing has written.
//
// Note [Finding unwritten bytes]
// A new block is filled with poison, and its range is suspect. A write of known extent clears the
// suspicion, and a copy passes it on. A read is blamed only where suspect bytes still hold poison.
// So a writer whose extent is unknown, or that launch never sees, causes no false alarm.
#pragma once

#include "check/shadow/finding.h"
#include "check/shadow/range_map.h"

namespace softnpu::check {

// Repeated, it is NaN in float16, about -4e37 in float32 and bfloat16, and no bool.
inline constexpr unsigned char kPoison = 0xfd;

struct Element {
  int64_t size = 1;
  bool may_equal_poison = false;  // as a small integer may: then only a long run of it is reported
};

class Unwritten {
 public:
  struct Hole {
    Address at;
    Operation allocation;
  };

  void suspect(const Footprint& footprint, const Operation& allocation);
  void clear(const Footprint& footprint);

  // The first element of the footprint that nothing wrote.
  std::optional<Hole> find(const Footprint& footprint, Element element);

 private:
  std::optional<Hole> find(Address begin, Address end, Element element) const;

  RangeMap<Operation> suspects_;
};

// After a cast: poisons each element of `to` whose source is poison. Strides are in elements.
struct Elements {
  Address first;
  std::span<const int64_t> strides;
  int64_t size;
};
void pass_poison_on(std::span<const int64_t> sizes, Elements to, Elements from);

}  // namespace softnpu::check
