// A ledger's state and history, in the terms of PyTorch's memory viewer.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

#include "device/streams.h"

namespace softnpu::device {

// Where memory is asked for. What is freed in one place is reused only there.
struct Place {
  StreamId stream;
  uint64_t pool = 0;  // a MemPool's number, or 0

  auto operator<=>(const Place&) const = default;
};

// The call stack behind a request. It is opaque in this folder.
using Origin = std::shared_ptr<void>;

struct Action {
  const char* name;
  int64_t address;  // for "oom", the bytes that were free
  int64_t size;
  Place place;
  int64_t time_us;
  Origin origin;
};

struct BlockSnapshot {
  int64_t address;
  int64_t size;
  int64_t requested;
  bool allocated;
  bool active;  // allocated, or freed and still held for another stream
  Origin origin;
};

struct SegmentSnapshot {
  Place place;
  bool small;
  bool expandable;
  Origin origin;
  std::vector<BlockSnapshot> blocks;
};

struct Snapshot {
  std::vector<SegmentSnapshot> segments;
  std::deque<Action> history;
};

}  // namespace softnpu::device
