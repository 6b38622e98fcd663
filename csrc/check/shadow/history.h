// The reads and writes of one block that some stream may not have finished.
#pragma once

#include "check/shadow/finding.h"
#include "check/shadow/range_map.h"

namespace softnpu::check {

struct Access {
  Footprint footprint;
  bool writes = false;
  // An unknown part of the footprint is touched. So this access races only with one that touches
  // all of it.
  bool partial = false;

  auto operator<=>(const Access&) const = default;
};

struct Mark {
  uint64_t tick = 0;
  bool writes = false;
  Operation operation;

  bool operator==(const Mark&) const = default;
  Finding::End end() const { return {writes ? "writes" : "reads", operation}; }
};

class History {
 public:
  // One stream's accesses. A later one replaces an earlier one of the same bytes and kind: whatever
  // races with the earlier races with it too.
  struct Lane {
    size_t timeline;
    Mark last;
    uint64_t forgotten = 0;  // accesses up to this tick were dropped, to bound memory
    RangeMap<Mark> dense_reads;
    RangeMap<Mark> dense_writes;
    std::map<Access, Mark> others;
  };

  // An earlier access that conflicts with this one and is not over by `clock`.
  const Mark* race(const Access& access, const device::Clock& clock) const;

  void add(const Access& access, size_t timeline, const Mark& mark);

  // Drops the lanes that are over for every stream, since the host has waited for them.
  void forget(const device::Clock& host);

  std::span<const Lane> lanes() const { return lanes_; }

 private:
  std::vector<Lane> lanes_;
};

}  // namespace softnpu::check
