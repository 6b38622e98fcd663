#include "device/memory/host_memory.h"

#include <sys/resource.h>

#include <algorithm>
#include <atomic>

#include "base/sizes.h"
#include "device/cgroups.h"

namespace softnpu::device {
namespace {

// Never given to tensors. A process with none left is killed, or cannot start a thread, before it
// can raise the error.
constexpr int64_t kHeadroom = 64 * kMiB;

int64_t less_headroom(int64_t bytes) { return std::max<int64_t>(bytes - kHeadroom, 0); }

struct CgroupFiles {
  const char* controller;
  const char* limit;
  const char* usage;
  const char* statistic_prefix;
};

constexpr CgroupFiles kCgroupVersions[] = {
    {"memory", "/memory.limit_in_bytes", "/memory.usage_in_bytes", "total_"},
    {kUnifiedHierarchy, "/memory.max", "/memory.current", ""},
};

int64_t cgroup_room(const std::string& folder, const CgroupFiles& files) {
  const auto limit = read_number(folder + files.limit);
  // Version 1 spells "no limit" as a huge number.
  if (!limit || *limit >= int64_t{1} << 60) {
    return HostRoom().bytes;
  }
  int64_t used = read_number(folder + files.usage).value_or(0);
  // The kernel drops cached files before it kills.
  for (const char* cache : {"inactive_file", "active_file"}) {
    used -= read_number(folder + "/memory.stat", std::string(files.statistic_prefix) + cache)
                .value_or(0);
  }
  return less_headroom(std::min(*limit - used, *limit));
}

std::atomic<int64_t> resident_limit = 0;  // 0: none

int64_t resident_bytes(const std::string& root) {
  return read_number(root + "/proc/self/status", "RssAnon:").value_or(0) * kKiB;
}

}  // namespace

void share_host_memory(int ranks, const std::string& root) {
  resident_limit = 0;
  if (ranks > 1) {
    resident_limit = resident_bytes(root) + physical_room(root).bytes / ranks;
  }
}

HostRoom physical_room(const std::string& root) {
  HostRoom room;
  if (const auto available = read_number(root + "/proc/meminfo", "MemAvailable:")) {
    room = {less_headroom(*available * kKiB), "the host's memory"};
  }
  for (const CgroupFiles& files : kCgroupVersions) {
    for (const std::string& folder : cgroup_folders(files.controller, root)) {
      if (const int64_t left = cgroup_room(folder, files); left < room.bytes) {
        room = {left, "the container's memory limit"};
      }
    }
  }
  if (const int64_t limit = resident_limit; limit != 0) {
    const int64_t left = std::max<int64_t>(limit - resident_bytes(root), 0);
    if (left < room.bytes) {
      room = {left, "this rank's share of the host's memory"};
    }
  }
  return room;
}

HostRoom address_room() {
  rlimit limit{};
  if (getrlimit(RLIMIT_AS, &limit) != 0 ||
      limit.rlim_cur >= static_cast<rlim_t>(HostRoom().bytes)) {
    return {};
  }
  const int64_t used = read_number("/proc/self/status", "VmSize:").value_or(0) * kKiB;
  return {less_headroom(static_cast<int64_t>(limit.rlim_cur) - used),
          "the process's address space (ulimit -v)"};
}

}  // namespace softnpu::device
