// What the ledger counts, under the names of `memory_stats()`.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace softnpu::device {

struct Stat {
  int64_t current = 0;
  int64_t peak = 0;
  int64_t allocated = 0;
  int64_t freed = 0;

  void change(int64_t amount) {
    current += amount;
    if (amount > 0) {
      allocated += amount;
      peak = std::max(peak, current);
    } else {
      freed -= amount;
    }
  }
};

struct PoolStats {
  Stat all;
  Stat small_pool;
  Stat large_pool;

  void change(bool small, int64_t amount) {
    all.change(amount);
    (small ? small_pool : large_pool).change(amount);
  }
};

struct Statistics {
  PoolStats allocation;
  PoolStats segment;
  PoolStats active;
  PoolStats inactive_split;
  PoolStats allocated_bytes;
  PoolStats reserved_bytes;
  PoolStats active_bytes;
  PoolStats inactive_split_bytes;
  PoolStats requested_bytes;
  Stat oversize_allocations;
  Stat oversize_segments;
  int64_t num_alloc_retries = 0;
  int64_t num_ooms = 0;
  int64_t num_sync_all_streams = 0;
  int64_t num_device_alloc = 0;
  int64_t num_device_free = 0;
  int64_t num_oom_rejections = 0;
  int64_t max_split_size = -1;

  void reset_peaks();
  void reset_accumulated();
};

template <class Member>
struct StatName {
  const char* name;
  Member Statistics::* member;
};

inline constexpr StatName<PoolStats> kPoolStats[] = {
    {"allocation", &Statistics::allocation},
    {"segment", &Statistics::segment},
    {"active", &Statistics::active},
    {"inactive_split", &Statistics::inactive_split},
    {"allocated_bytes", &Statistics::allocated_bytes},
    {"reserved_bytes", &Statistics::reserved_bytes},
    {"active_bytes", &Statistics::active_bytes},
    {"inactive_split_bytes", &Statistics::inactive_split_bytes},
    {"requested_bytes", &Statistics::requested_bytes},
};

inline constexpr StatName<Stat> kOversizeStats[] = {
    {"oversize_allocations", &Statistics::oversize_allocations},
    {"oversize_segments", &Statistics::oversize_segments},
};

inline constexpr StatName<int64_t> kEventCounts[] = {
    {"num_alloc_retries", &Statistics::num_alloc_retries},
    {"num_ooms", &Statistics::num_ooms},
    {"num_sync_all_streams", &Statistics::num_sync_all_streams},
    {"num_device_alloc", &Statistics::num_device_alloc},
    {"num_device_free", &Statistics::num_device_free},
    {"num_oom_rejections", &Statistics::num_oom_rejections},
};

}  // namespace softnpu::device
