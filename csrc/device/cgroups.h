// The control groups that limit this process, as in a container.
// `root` is put before the paths in /proc and /sys.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace softnpu::device {

// Version 2 has one hierarchy, which names no controller.
inline constexpr const char* kUnifiedHierarchy = "";

// The process's own group, and those above it, which limit it too.
std::vector<std::string> cgroup_folders(std::string_view controller, const std::string& root);

// The number after the word `key` in a file; with no key, the file's first word.
std::optional<int64_t> read_number(const std::string& path, std::string_view key = "");

// The least of `cores` and the groups' CPU quotas, each rounded up to whole cores.
int cores_within_quota(int cores, const std::string& root = "");

}  // namespace softnpu::device
